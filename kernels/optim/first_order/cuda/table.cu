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

nd_status send_entries(nd_stream *stream, const nd_step_task *task, const nd_plan &plan)
{
    return send_table(stream, plan.entries, plan.count,
                      [&](int64_t i, const nd_step_entry *previous) {
                          return nd_plan_entry(task, &plan, i, previous);
                      });
}

nd_status queue_passes(nd_stream *stream, const nd_step_task *task, const nd_plan &plan)
{
    ND_TRY(send_entries(stream, task, plan));
    if (plan.has_codes)
        ND_TRY(nd_stream_copy(stream, plan.books, nd_dynamic_books(), 2 * sizeof *plan.books));
    if (plan.measures) ND_TRY(measure(stream, plan));
    if (plan.has_dry_runs) ND_TRY(dry_run(stream, plan));
    return apply(stream, plan);
}

nd_status queue_measure(nd_stream *stream, const nd_step_task *task, const nd_plan &plan)
{
    ND_TRY(send_entries(stream, task, plan));
    return measure(stream, plan);
}

template <auto Queue>
nd_status run(nd_stream *stream, const nd_step_task *task, void *workspace, nd_step_verdict *out)
{
    const nd_plan plan = nd_plan_step(task, chunk_size, workspace);
    *out = {0, -1};
    /* The workspace is the caller's again on return, so wait even after a failure. */
    const nd_status queued = Queue(stream, task, plan);
    const nd_status waited = nd_stream_wait(stream);
    if (queued.code) return queued;
    if (waited.code || !plan.measures) return waited;
    /* Only now, because a copy to pageable memory spins until the stream gets to it. */
    ND_TRY(nd_stream_copy(stream, out, plan.verdict, sizeof *out));
    return nd_stream_wait(stream);
}

} // namespace
} // namespace nd::optim

const nd_first_order_kernels nd_first_order_cuda = {nd::optim::workspace_bytes,
                                                    nd::optim::run<nd::optim::queue_passes>,
                                                    nd::optim::run<nd::optim::queue_measure>};
