/* Queues a step: the table, and then five launches, or eight if some tensor has an alpha. */
#include "kernels/microadam/cuda/passes.cuh"

namespace nd::microadam
{
namespace
{

/* Through the stack, so that a step allocates nothing. */
nd_status send_entries(nd_stream *stream, const nd_microadam_task *task,
                       const nd_microadam_plan &plan)
{
    constexpr int64_t batch_size = 512;
    nd_microadam_entry batch[batch_size];
    const nd_microadam_entry *previous = nullptr;
    for (int64_t first = 0; first < plan.count; first += batch_size) {
        const int64_t count = ND_MIN(plan.count - first, batch_size);
        for (int64_t i = 0; i < count; previous = &batch[i++])
            batch[i] = nd_microadam_entry_of(task, &plan, first + i, previous);
        /* A copy from pageable memory has read its source by the time it returns. */
        ND_TRY(nd_stream_copy(stream, plan.entries + first, batch, count * sizeof *batch));
    }
    return nd_ok();
}

nd_status step(nd_stream *stream, const nd_microadam_task *task, void *workspace)
{
    const nd_microadam_plan plan = nd_microadam_plan_of(task, workspace);
    if (!plan.largest.count) return nd_ok();
    ND_TRY(send_entries(stream, task, plan));
    ND_TRY(choose(stream, plan));
    ND_TRY(keep_leftovers(stream, plan));
    ND_TRY(apply(stream, plan));
    return plan.fades ? fade(stream, plan) : nd_ok();
}

} // namespace
} // namespace nd::microadam

const nd_microadam_kernels nd_microadam_cuda = {nd_microadam_workspace, nd::microadam::step,
                                                nd_minmax4_workspace, nd::microadam::encode,
                                                nd::microadam::decode};
