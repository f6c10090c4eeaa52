#include <stdatomic.h>

#include "kernels/device/team.h"
#include "kernels/screen/screen.h"

enum { PIECE = 4096, NANOSECONDS_PER_ELEMENT = 3 };

typedef struct {
    nd_screen_task task;
    _Atomic uint64_t *first_bad;
} screen_job;

static void screen_piece(const void *context, int64_t index)
{
    const screen_job *job = context;
    const nd_screen_task task = job->task;
    uint64_t bad = UINT64_MAX;
    for (int64_t i = index * PIECE; i < ND_MIN((index + 1) * PIECE, task.count); i++)
        if (!nd_screen_element(&task, i)) bad = ND_MIN(bad, (uint64_t)i);

    uint64_t known = *job->first_bad;
    while (bad < known && !atomic_compare_exchange_weak(job->first_bad, &known, bad))
        continue;
}

static nd_status screen(nd_stream *stream, const nd_screen_task *task)
{
    _Atomic uint64_t first_bad = task->first_bad ? *task->first_bad : UINT64_MAX;
    nd_spread(stream->device, nd_ceil_div(task->count, PIECE), PIECE * NANOSECONDS_PER_ELEMENT,
              screen_piece, &(screen_job){*task, &first_bad});
    if (task->first_bad) *task->first_bad = first_bad;
    return nd_ok();
}

const nd_screen_kernels nd_screen_cpu = {screen};
