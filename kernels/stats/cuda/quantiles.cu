/* Mapping: a block of 256 threads keeps a tally, and sorts its chunks one by one in shared memory,
 *          by a bitonic network. In each round a thread takes the 16 elements whose indices differ
 *          in one hexadecimal digit, and runs up to four of the 78 stages on them in registers.
 * Traffic: x, once. In shared memory, 21 rounds of a load and a store for each element.
 * Bound:   shared memory, and about equally the 78 minima or maxima for each element. */
#include "kernels/stats/cuda/stats.cuh"

namespace nd::stats
{
namespace
{

constexpr int digit_bits = 4, held = 1 << digit_bits, chunk_bits = 12;
constexpr int threads = ND_QUANTILE_CHUNK / held;
constexpr int64_t chunks_per_launch = 32 * ND_MOST_TALLIES;
static_assert(1 << chunk_bits == ND_QUANTILE_CHUNK && threads == ND_MOST_QUANTILES);

/* A gap after every 16 spreads each round's loads over the banks. */
__host__ __device__ constexpr int padded(int index)
{
    return index + index / held;
}

/* The stages of levels First to Last that compare across the digit at bit Low. Level n merges runs
 * of 2^n, downward where bit n of the index is set; those are negated, and merged upward. */
template <int First, int Last, int Low>
__device__ void run_round(float *chunk)
{
    const int thread = static_cast<int>(threadIdx.x);
    const int base = (thread >> Low << (Low + digit_bits)) + thread % (1 << Low);
    float *mine = chunk + padded(base), values[held];
#pragma unroll
    for (int j = 0; j < held; j++)
        values[j] = mine[padded(j << Low)];
#pragma unroll
    for (int level = First; level <= Last; level++) {
        const float sign = base >> level & 1 ? -1.0f : 1.0f;
#pragma unroll
        for (int j = 0; j < held; j++)
            values[j] *= (j << Low) >> level & 1 ? -1.0f : sign;
#pragma unroll
        for (int bit = digit_bits - 1; bit >= 0; bit--) {
#pragma unroll
            for (int j = 0; j < held; j++) {
                if (Low + bit >= level || j >> bit & 1) continue;
                const float a = values[j], b = values[j | 1 << bit];
                values[j] = fminf(a, b);
                values[j | 1 << bit] = fmaxf(a, b);
            }
        }
#pragma unroll
        for (int j = 0; j < held; j++)
            values[j] *= (j << Low) >> level & 1 ? -1.0f : sign;
    }
#pragma unroll
    for (int j = 0; j < held; j++)
        mine[padded(j << Low)] = values[j];
    __syncthreads();
}

template <int Level>
__device__ void merge_from(float *chunk)
{
    if constexpr (Level > 2 * digit_bits) run_round<Level, Level, 2 * digit_bits>(chunk);
    run_round<Level, Level, digit_bits>(chunk);
    run_round<Level, Level, 0>(chunk);
    if constexpr (Level < chunk_bits) merge_from<Level + 1>(chunk);
}

__device__ float load_checked(const nd_quantiles_task &task, int64_t i)
{
    const float value = nd_load_f32(task.dtype, task.x, i);
    if (!isfinite(value)) note_bad(task.first_bad, i);
    return value;
}

__global__ __launch_bounds__(threads) void tally_kernel(nd_quantiles_task task, int64_t begin,
                                                        int64_t end)
{
    __shared__ float chunk[padded(ND_QUANTILE_CHUNK)];
    const int thread = static_cast<int>(threadIdx.x), length = nd_chunk_length(task.count);
    const int64_t place = int64_t{blockIdx.x} * task.wanted + thread;
    const bool keeps = thread < task.wanted;
    const int rank = task.ranks[thread];
    double sum = keeps && begin ? task.tallies[place] : 0;
    for (int64_t c = begin + blockIdx.x; c < end; c += ND_MOST_TALLIES) {
        for (int i = thread; i < ND_QUANTILE_CHUNK; i += threads)
            chunk[padded(i)] = i < length ? load_checked(task, c * length + i) : INFINITY;
        __syncthreads();
        run_round<1, digit_bits, 0>(chunk);
        merge_from<digit_bits + 1>(chunk);
        if (keeps) sum += chunk[padded(rank)];
        __syncthreads();
    }
    if (keeps) task.tallies[place] = sum;
}

__global__ void finish_kernel(nd_quantiles_task task)
{
    const int thread = static_cast<int>(threadIdx.x);
    const int64_t sorted = task.count - task.count % nd_chunk_length(task.count);
    for (int64_t i = sorted + thread; i < task.count; i += threads)
        load_checked(task, i);
    if (thread < task.wanted) nd_finish_quantile(&task, thread);
}

/* Mapping: a thread takes an element at a time. Its block keeps the pivots and bins of its own in
 *          shared memory, and adds those to the task's at the end.
 * Traffic: x, once.
 * Bound:   shared memory: nine loads and an atomic addition for each element. */
__global__ void bins_kernel(nd_bins_task task, int64_t begin, int64_t end)
{
    __shared__ uint32_t pivots[ND_MOST_QUANTILES], bins[ND_BINS];
    for (unsigned j = threadIdx.x; j < ND_BINS; j += blockDim.x) {
        if (j < ND_MOST_QUANTILES) pivots[j] = task.pivots[j];
        bins[j] = 0;
    }
    __syncthreads();
    for (int64_t i = begin + grid_index(); i < end; i += grid_stride())
        atomicAdd(&bins[nd_bin_of(pivots, nd_load_f32(task.dtype, task.x, i))], 1u);
    __syncthreads();
    for (unsigned j = threadIdx.x; j < ND_BINS; j += blockDim.x)
        if (bins[j]) atomicAdd(reinterpret_cast<unsigned long long *>(&task.bins[j]), bins[j]);
}

} // namespace

nd_status quantiles(nd_stream *stream, const nd_quantiles_task *task)
{
    const int64_t chunks = nd_chunk_count(task->count);
    const launch_shape shape = {static_cast<unsigned>(nd_tally_count(task->count)), threads};
    ND_TRY(for_chunks(chunks, chunks_per_launch, [&](int64_t first, int64_t count) {
        return launch<tally_kernel>(stream, shape, *task, first, first + count);
    }));
    return launch<finish_kernel>(stream, {1, threads}, *task);
}

nd_status count_bins(nd_stream *stream, const nd_bins_task *task)
{
    return launch_chunks<bins_kernel>(stream, task->count, chunks_per_launch * ND_QUANTILE_CHUNK,
                                      *task);
}

} // namespace nd::stats
