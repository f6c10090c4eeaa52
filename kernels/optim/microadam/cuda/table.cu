/* Queues a step: the table, and then five launches, or eight if some tensor has an alpha. */
#include "kernels/common/cuda/chunks.cuh"
#include "kernels/optim/microadam/cuda/passes.cuh"

namespace nd::microadam
{
namespace
{

nd_status step(nd_stream *stream, const nd_microadam_task *task, void *workspace)
{
    const nd_microadam_plan plan = nd_microadam_plan_of(task, workspace);
    if (!plan.largest.count) return nd_ok();
    ND_TRY(send_table(stream, plan.records, plan.count, [&](int64_t i, const auto *previous) {
        return nd_microadam_record_of(task, &plan, i, previous);
    }));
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
