/* Mapping: a block sums the squares of a chunk, then a block those of a tensor, then one block
 *          gives the verdict, and then a thread sets a tensor's clipping.
 * Traffic: the gradients, once.
 * Bound:   memory. */
#include "kernels/optim/first_order/cuda/share.cuh"

namespace nd::optim
{
namespace
{

__device__ double plus(double a, double b)
{
    return a + b;
}

__global__ __launch_bounds__(threads) void measure_chunks(nd_plan plan)
{
    if (!plan.chunks) return;
    const nd_chunk chunk = nd_find_chunk(&plan, blockIdx.x);
    const nd_dtype dtype = chunk.entry->tensor.grad_dtype;
    const void *grad = chunk.entry->tensor.grad;
    const float unscale = chunk.entry->coefficients.unscale;
    double sum = 0;
    for_each_share(chunk, [&](auto mine) {
        sum = add_squares(sum, unpack(dtype, mine.load_floats(dtype, grad)), unscale);
    });
    sum = join_block<plus>(sum);
    if (threadIdx.x == 0) plan.grad_squares[blockIdx.x] = sum;
}

__global__ void measure_tensors(nd_plan plan)
{
    nd_step_entry &entry = plan.entries[blockIdx.x];
    const double sum = join_chunks<plus>(entry, plan.grad_squares);
    if (threadIdx.x == 0) entry.grad_squares = sum;
}

__global__ void judge(nd_plan plan)
{
    nd_measure all = nd_no_measure();
    for (int64_t i = threadIdx.x; i < plan.count; i += threads)
        all = nd_join_measures(all, nd_measure_of(&plan, i));
    all = join_block<nd_join_measures>(all);
    if (threadIdx.x == 0) *plan.verdict = nd_verdict_on(&plan, all);
}

__global__ void set_clipping(nd_plan plan)
{
    if (nd_is_refused(&plan)) return;
    for (int64_t i = grid_index(); i < plan.count; i += grid_stride())
        nd_set_clipping(&plan, &plan.entries[i]);
}

} // namespace

nd_status measure(nd_stream *stream, const nd_plan &plan)
{
    ND_TRY(launch<measure_chunks>(stream, block_each(plan.chunks), plan));
    ND_TRY(launch<measure_tensors>(stream, block_each(plan.count), plan));
    ND_TRY(launch<judge>(stream, block_each(1), plan));
    return launch<set_clipping>(stream, strided(stream, plan.count), plan);
}

} // namespace nd::optim
