/* The CUDA back end's table, and the passes that only read gradients. */
#include "kernels/common/cuda/chunks.cuh"
#include "kernels/optim/first_order/cuda/passes.cuh"

namespace nd::optim
{
namespace
{

/* ---- The workers' average ----
 *
 * Mapping: a block for each chunk. A lane keeps the sums of its share of eight elements in
 *          registers while it goes through the workers.
 * Traffic: every gradient once, and 4 bytes stored for each element.
 * Bound:   memory. */

static_assert(ND_AVERAGE_CHUNK % ND_STATE_BLOCK == 0);

template <typename Share>
__device__ void average_share(const nd_average_chunk &chunk, int workers, Share mine)
{
    floats sum;
    for (float &value : sum.at)
        value = ND_EMPTY_SUM;
    for (int worker = 0; worker < workers; worker++) {
        const nd_term term = chunk.terms[worker];
        const floats values =
            unpack(term.dtype, term.data ? mine.load_floats(term.dtype, term.data) : packed{});
        for (int i = 0; i < share_size; i++)
            sum.at[i] += values.at[i];
    }
    for (float &value : sum.at)
        value /= static_cast<float>(workers);
    mine.template store<uint32_t>(chunk.mean, pack(ND_F32, sum));
}

__global__ __launch_bounds__(threads) void average_chunks(nd_average_task task)
{
    const nd_average_chunk chunk = nd_find_average_chunk(&task, blockIdx.x);
    for_each_share({nullptr, chunk.start, chunk.length},
                   [&](auto mine) { average_share(chunk, task.workers, mine); });
}

nd_status average(nd_stream *stream, const nd_average_task *task)
{
    return task->chunks ? launch<average_chunks>(stream, block_each(task->chunks), *task) : nd_ok();
}

/* ---- Measuring ----
 *
 * Mapping: a block sums the squares of a chunk, then a block those of a tensor, then one block
 *          gives the verdict, and then a thread sets a tensor's clipping.
 * Traffic: the gradients, once.
 * Bound:   memory. */

__device__ double plus(double a, double b)
{
    return a + b;
}

__global__ __launch_bounds__(threads) void measure_chunks(nd_plan plan)
{
    if (!plan.chunks) return;
    const nd_chunk chunk = nd_find_chunk(&plan, chunk_size, blockIdx.x);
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

nd_status measure(nd_stream *stream, const nd_plan &plan)
{
    ND_TRY(launch<measure_chunks>(stream, block_each(plan.chunks), plan));
    ND_TRY(launch<measure_tensors>(stream, block_each(plan.count), plan));
    ND_TRY(launch<judge>(stream, block_each(1), plan));
    return launch<set_clipping>(stream, strided(stream, plan.count), plan);
}

/* ---- The step ---- */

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
