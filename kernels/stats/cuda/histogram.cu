/* Mapping: a thread takes an entry at a time, and at the end a cell. Lanes whose entries fall into
 *          one cell first add them up, so a warp makes at most one atomic addition to a word.
 * Traffic: the entries twice, which is 24 bytes each for f32 and i32; 28 bytes for a cell.
 * Bound:   the rate of atomics in L2: one for an entry, and a second if it is far below its cell's
 *          largest. When all hit one cell there are 32 times fewer, but they take turns. */
#include "kernels/common/cuda/warp.cuh"
#include "kernels/stats/cuda/stats.cuh"

namespace nd::stats
{
namespace
{

constexpr int64_t entries_per_launch = int64_t{1} << 24, cells_per_launch = int64_t{1} << 27;

__global__ void scale_kernel(nd_histogram_task task, int64_t begin, int64_t end)
{
    for (int64_t i = begin + grid_index(); i < end; i += grid_stride()) {
        const nd_histogram_entry entry = nd_read_entry(&task, i);
        if (entry.bad_row) note_bad(task.rows.first_bad, i);
        if (entry.bad_column) note_bad(task.columns.first_bad, i);
        /* A crowded cell soon has its scale. A stale reading of it costs only a needless atomic. */
        const uint32_t scale = nd_scale_of(entry.value);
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

__device__ void add_to(int64_t *word, int64_t term)
{
    if (term)
        atomicAdd(reinterpret_cast<unsigned long long *>(word),
                  static_cast<unsigned long long>(term));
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
        add_to(&task.sums[entry.cell].high, sum.high);
        add_to(&task.sums[entry.cell].low, sum.low);
    }
}

__global__ void finish_kernel(nd_histogram_task task, int64_t begin, int64_t end)
{
    for (int64_t cell = begin + grid_index(); cell < end; cell += grid_stride())
        nd_finish_cell(&task, cell);
}

} // namespace

nd_status histogram(nd_stream *stream, const nd_histogram_task *task)
{
    const int64_t cells = task->rows.bound * task->columns.bound;
    ND_TRY(launch_chunks<scale_kernel>(stream, task->count, entries_per_launch, *task));
    ND_TRY(launch_chunks<add_kernel>(stream, task->count, entries_per_launch, *task));
    return launch_chunks<finish_kernel>(stream, cells, cells_per_launch, *task);
}

} // namespace nd::stats
