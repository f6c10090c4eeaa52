#include "kernels/common/cuda/chunks.cuh"
#include "kernels/optim/first_order/cuda/passes.cuh"

namespace nd::optim
{
namespace
{

size_t workspace_bytes(const nd_device *, const nd_step_task *task)
{
    return nd_plan_step(task, chunk_size, nullptr).bytes;
}

nd_status step(nd_stream *stream, const nd_step_task *task, void *workspace)
{
    const nd_plan plan = nd_plan_step(task, chunk_size, workspace);
    ND_TRY(send_table(stream, plan.entries, plan.count, [&](int64_t i, const auto *previous) {
        return nd_plan_entry(task, &plan, i, previous);
    }));
    if (plan.has_codes)
        ND_TRY(nd_stream_copy(stream, plan.books, nd_dynamic_books(), 2 * sizeof *plan.books));
    if (plan.measures) ND_TRY(measure(stream, plan));
    if (plan.has_dry_runs) ND_TRY(dry_run(stream, plan));
    return task->only_measures ? nd_ok() : apply(stream, plan);
}

} // namespace
} // namespace nd::optim

const nd_first_order_kernels nd_first_order_cuda = {nd::optim::workspace_bytes, nd::optim::step,
                                                    nd::optim::average};
