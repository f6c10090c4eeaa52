/* The passes between a group's parameters and one row of all their elements.
 *
 * Mapping: a block takes a run of the row. Most runs lie in one parameter, which is then looked up
 *          once; in the others, each element looks up its own.
 * Traffic: 8 to 12 bytes for each f32 element, in accesses of one element, since a parameter starts
 *          anywhere in the row.
 * Bound:   memory.
 * Order:   elements never interact. Compiled without fused multiply-adds, as the error is exact. */
#include "kernels/optim/mfac/cuda/passes.cuh"

namespace nd::mfac
{
namespace
{

constexpr int threads = 256, run_size = 16 * threads;
constexpr int64_t elements_a_processor = 1 << 22; /* in one launch */

/* Calls visit(tensor, index in it, position in the row) for each of the thread's elements. */
template <typename Visit>
__device__ void for_each_element(const nd_mfac_members &members, int64_t first_run, Visit visit)
{
    const int64_t start = (first_run + blockIdx.x) * run_size;
    const int64_t end = ND_MIN(start + run_size, members.count);
    const nd_mfac_member first = *nd_mfac_member_at(&members, start);
    if (end <= first.start + first.tensor.count) {
#pragma unroll 1
        for (int64_t position = start + threadIdx.x; position < end; position += threads)
            visit(first.tensor, position - first.start, position);
        return;
    }
#pragma unroll 1
    for (int64_t position = start + threadIdx.x; position < end; position += threads) {
        const nd_mfac_member *member = nd_mfac_member_at(&members, position);
        visit(member->tensor, position - member->start, position);
    }
}

__global__ void __launch_bounds__(threads) gather_kernel(nd_mfac_gathering task, int64_t first_run)
{
    const nd_grad_factors factors = task.verdict->factors;
    for_each_element(task.members, first_run,
                     [&](const nd_step_tensor &tensor, int64_t i, int64_t at) {
                         nd_mfac_gather_at(&task, factors, &tensor, i, at);
                     });
}

__global__ void __launch_bounds__(threads) descend_kernel(nd_mfac_descent task, int64_t first_run)
{
    if (task.verdict->refused) return;
    for_each_element(task.members, first_run,
                     [&](const nd_step_tensor &tensor, int64_t i, int64_t at) {
                         nd_descend_at(&tensor, task.descent, i, task.update[at]);
                     });
}

template <auto Kernel, typename Task>
nd_status over_runs(nd_stream *stream, const Task &task)
{
    const int64_t runs = nd_ceil_div(task.members.count, run_size);
    const int64_t most = elements_a_processor / run_size * stream->device->processors;
    return launch_blocks<Kernel>(stream, {runs, most, threads}, task);
}

} // namespace

nd_status gather(nd_stream *stream, const nd_mfac_gathering *task)
{
    return over_runs<gather_kernel>(stream, *task);
}

nd_status descend(nd_stream *stream, const nd_mfac_descent *task)
{
    return over_runs<descend_kernel>(stream, *task);
}

} // namespace nd::mfac
