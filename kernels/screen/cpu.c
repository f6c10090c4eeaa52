#include "kernels/device/team.h"
#include "kernels/parts/cpu/lower.h"
#include "kernels/screen/screen.h"

enum { PIECE = 4096, NANOSECONDS_PER_ELEMENT = 3 };

static void screen_piece(const void *context, int64_t index)
{
    const nd_screen_task task = *(const nd_screen_task *)context;
    uint64_t bad = UINT64_MAX;
    for (int64_t i = index * PIECE; i < ND_MIN((index + 1) * PIECE, task.count); i++)
        if (!nd_screen_element(&task, i)) bad = ND_MIN(bad, (uint64_t)i);
    if (task.first_bad) ND_LOWER_ATOMICALLY(task.first_bad, bad);
}

static nd_status screen(nd_stream *stream, const nd_screen_task *task)
{
    nd_spread(stream->device, nd_ceil_div(task->count, PIECE), PIECE * NANOSECONDS_PER_ELEMENT,
              screen_piece, task);
    return nd_ok();
}

const nd_screen_kernels nd_screen_cpu = {screen};
