/* The CUDA back end's table: quantiles, and then the histogram. */
#include "kernels/common/cuda/chunks.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/stats/stats.h"

namespace nd::stats
{
namespace
{

/* ---- Quantiles ----
 *
 * Mapping: a block of 256 threads keeps a partial sum, and sorts its chunks in shared memory,
 *          by a bitonic network. In each round a thread takes the 16 elements whose indices differ
 *          in one hexadecimal digit, and runs up to four of the 78 stages on them in registers.
 * Traffic: x, once. In shared memory, 21 rounds of a load and a store for each element.
 * Bound:   shared memory, and about equally the 78 minima or maxima for each element. */

constexpr int digit_bits = 4, held = 1 << digit_bits, chunk_bits = 12;
constexpr int threads = ND_QUANTILE_CHUNK / held;
constexpr int64_t chunks_per_launch = 32 * ND_MOST_PARTIALS;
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

__global__ __launch_bounds__(threads) void sum_kernel(nd_quantiles_task task, int64_t begin,
                                                      int64_t end)
{
    __shared__ float chunk[padded(ND_QUANTILE_CHUNK)];
    const int thread = static_cast<int>(threadIdx.x), length = nd_chunk_length(task.count);
    const int64_t place = int64_t{blockIdx.x} * task.wanted + thread;
    const bool keeps = thread < task.wanted;
    const int rank = task.ranks[thread];
    double sum = keeps && begin ? task.partials[place] : 0;
    for (int64_t c = begin + blockIdx.x; c < end; c += ND_MOST_PARTIALS) {
        for (int i = thread; i < ND_QUANTILE_CHUNK; i += threads)
            chunk[padded(i)] = i < length ? load_checked(task, c * length + i) : INFINITY;
        __syncthreads();
        run_round<1, digit_bits, 0>(chunk);
        merge_from<digit_bits + 1>(chunk);
        if (keeps) sum += chunk[padded(rank)];
        __syncthreads();
    }
    if (keeps) task.partials[place] = sum;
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
        add_atomically(&task.bins[j], bins[j]);
}

nd_status quantiles(nd_stream *stream, const nd_quantiles_task *task)
{
    const int64_t chunks = nd_chunk_count(task->count);
    const launch_shape shape = {static_cast<unsigned>(nd_partial_count(task->count)), threads};
    ND_TRY(for_chunks(chunks, chunks_per_launch, [&](int64_t first, int64_t count) {
        return launch<sum_kernel>(stream, shape, *task, first, first + count);
    }));
    return launch<finish_kernel>(stream, {1, threads}, *task);
}

nd_status count_bins(nd_stream *stream, const nd_bins_task *task)
{
    return launch_chunks<bins_kernel>(stream, task->count, chunks_per_launch * ND_QUANTILE_CHUNK,
                                      *task);
}

/* ---- The histogram ----
 *
 * Mapping: a thread takes an entry at a time, and at the end a cell. Lanes whose entries fall into
 *          one cell first add them up, so a warp makes at most one atomic addition to a word.
 * Traffic: the entries twice, which is 24 bytes each for f32 and i32; 28 bytes for a cell.
 * Bound:   the rate of atomics in L2: one for an entry, and a second if it is far below its cell's
 *          largest. When all hit one cell there are 32 times fewer, but they take turns. */

constexpr int64_t entries_per_launch = int64_t{1} << 24, cells_per_launch = int64_t{1} << 27;

__global__ void scale_kernel(nd_histogram_task task, int64_t begin, int64_t end)
{
    for (int64_t i = begin + grid_index(); i < end; i += grid_stride()) {
        const nd_histogram_entry entry = nd_read_entry(&task, i);
        if (entry.bad_row) note_bad(task.rows.first_bad, i);
        if (entry.bad_column) note_bad(task.columns.first_bad, i);
        /* A crowded cell soon has its scale. A stale reading of it costs only a needless atomic. */
        const uint32_t scale = nd_size_bits(entry.value);
        if (entry.cell >= 0 && scale > task.scales[entry.cell])
            atomicMax(&task.scales[entry.cell], scale);
    }
}

/* Gives the lowest lane of each set of peers their sum. A lane adds what its next peer has, and
 * then takes that one's next for its own: no step if all differ, and five if all are one set. */
__device__ nd_fixed add_among(unsigned peers, int lane, nd_fixed sum)
{
    int next = __ffs(static_cast<int>(peers & (~1u << lane))) - 1;
    while (warp_any(next >= 0)) {
        const int source = next >= 0 ? next : lane;
        const int64_t high = warp_shuffle(sum.high, source);
        const int64_t low = warp_shuffle(sum.low, source);
        if (next >= 0) sum = {sum.high + high, sum.low + low};
        next = warp_shuffle(next, source);
    }
    return sum;
}

__global__ void add_kernel(nd_histogram_task task, int64_t begin, int64_t end)
{
    const int lane = static_cast<int>(threadIdx.x % warp_size);
    for (int64_t i = begin + grid_index(); i - lane < end; i += grid_stride()) {
        nd_histogram_entry entry = {false, false, -1, 0};
        nd_fixed sum = {0, 0};
        if (i < end) entry = nd_read_entry(&task, i);
        if (entry.cell >= 0) sum = nd_to_fixed(entry.value, task.scales[entry.cell], task.bits);
        const unsigned peers = warp_match(entry.cell);
        sum = add_among(peers, lane, sum);
        if (entry.cell < 0 || lane != __ffs(static_cast<int>(peers)) - 1) continue;
        add_atomically(&task.sums[entry.cell].high, sum.high);
        add_atomically(&task.sums[entry.cell].low, sum.low);
    }
}

nd_status histogram(nd_stream *stream, const nd_histogram_task *task)
{
    const int64_t cells = task->rows.bound * task->columns.bound;
    ND_TRY(launch_chunks<scale_kernel>(stream, task->count, entries_per_launch, *task));
    ND_TRY(launch_chunks<add_kernel>(stream, task->count, entries_per_launch, *task));
    return launch_items<nd_finish_cell>(stream, cells, cells_per_launch, *task);
}

} // namespace
} // namespace nd::stats

const nd_stats_kernels nd_stats_cuda = {nd::stats::quantiles, nd::stats::count_bins,
                                        nd::stats::histogram};
