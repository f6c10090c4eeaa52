/* Mapping: thread t of T takes elements t, t+T, t+2T... of a launch's share.
 * Traffic: each element is read once and written at most once.
 * Bound:   memory, or when narrowing indices the divisions that find a slot's block. Sparse rows
 *          are small beside their vectors, so the kernel is plain. */
#include "kernels/device/launch.cuh"
#include "kernels/parts/cuda/first_bad.cuh"
#include "kernels/screen/screen.h"

namespace
{

constexpr int64_t elements_per_launch = int64_t{1} << 27;

__global__ void screen_kernel(nd_screen_task task, int64_t begin, int64_t end)
{
    int64_t first_bad = -1;
    for (int64_t i = begin + nd::grid_index(); i < end; i += nd::grid_stride())
        if (!nd_screen_element(&task, i) && first_bad < 0) first_bad = i;
    if (first_bad >= 0) nd::note_bad(task.first_bad, first_bad);
}

nd_status screen(nd_stream *stream, const nd_screen_task *task)
{
    for (int64_t begin = 0; begin < task->count; begin += elements_per_launch) {
        const int64_t end = ND_MIN(begin + elements_per_launch, task->count);
        ND_TRY(
            nd::launch<screen_kernel>(stream, nd::strided(stream, end - begin), *task, begin, end));
    }
    return nd_ok();
}

} // namespace

const nd_screen_kernels nd_screen_cuda = {screen};
