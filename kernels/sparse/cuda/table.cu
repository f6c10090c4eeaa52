/* Sparse rows on the card.
 * Mapping: select gives each block of each row a team (largest.cuh); the moves give each entry a
 *          thread; check gives each block a warp.
 * Traffic: select reads the dense rows once, and at a density of 0.01 a twelfth of them again.
 *          A move touches one 32-byte sector of the dense rows for each entry.
 * Bound:   memory, but for select on short blocks or at high densities, which counting bounds. */
#include "kernels/sparse/cuda/largest.cuh"
#include "kernels/sparse/rows.h"

namespace nd::sparse
{
namespace
{

/* Rows start anywhere, so octets are placed by address. */
struct dense_block : float_array {
    int lead;

    __device__ dense_block(const nd_sparse_task &task, int64_t start)
        : float_array(task.dense_dtype, task.dense, start),
          lead(static_cast<int>(reinterpret_cast<uintptr_t>(data) / (dtype == ND_F32 ? 4 : 2) %
                                octet_size))
    {
    }

    __device__ octet eight(int i) const
    {
        return load(i, octet_size).unpack();
    }
};

template <typename Team>
__global__ void __launch_bounds__(team_threads, 5)
    select_kernel(nd_sparse_task task, int64_t blocks, int room_words, int64_t first_block)
{
    const int64_t block = Team::number(first_block);
    if (block >= blocks) return;
    const nd_span span = nd_span_in_rows(&task, block);
    find_largest<Team>(dense_block(task, span.start), span.length, span.kept, room_words,
                       task.indices + span.first_entry, [&](int entry, float value) {
                           nd_store_f32(task.value_dtype, task.values, span.first_entry + entry,
                                        value);
                       });
}

nd_status select(nd_stream *stream, const nd_sparse_task *task)
{
    const int64_t blocks = nd_blocks_in_rows(task);
    return launch_searches<select_kernel<warp_team>, select_kernel<block_team>>(
        stream, task->pattern, blocks, *task, blocks);
}

constexpr int64_t entries_per_launch = int64_t{1} << 27;

template <auto Move>
__device__ void move_entry(const nd_sparse_task *task, int64_t row_entries, int64_t row_blocks,
                           int64_t entry)
{
    const int64_t row = entry / row_entries,
                  block = (entry - row * row_entries) / task->pattern.kept;
    const nd_span span = nd_span_in_rows(task, row * row_blocks + block);
    Move(task, &span, static_cast<int>(entry - span.first_entry));
}

template <auto Move>
nd_status move(nd_stream *stream, const nd_sparse_task *task)
{
    const int64_t entries = nd_pattern_entries(&task->pattern);
    return launch_items<move_entry<Move>>(stream, task->rows * entries, entries_per_launch, *task,
                                          entries, nd_pattern_blocks(&task->pattern));
}

/* Goes through a block 32 entries at a time, and returns span.kept if none is bad. seen has a bit
 * for each element; ascending indices cannot repeat, and need none. */
__device__ int first_bad_entry(const uint16_t *indices, const nd_span &span, bool ascending,
                               unsigned *seen)
{
    for (int start = 0; start < span.kept; start += warp_size) {
        const int entry = start + lane(), index = entry < span.kept ? indices[entry] : span.length;
        bool bad = index >= span.length;
        if (ascending) {
            bad = bad || (entry && index <= indices[entry - 1]);
        } else {
            const bool twin = count_below(warp_match(index));
            bad = bad || twin || seen[index / 32] >> index % 32 & 1;
            __syncwarp();
            if (!bad) atomicOr(&seen[index / 32], 1u << index % 32);
            __syncwarp();
        }
        const unsigned bads = warp_ballot(bad);
        if (bads) return start + __ffs(static_cast<int>(bads)) - 1;
    }
    return span.kept;
}

__global__ void check_kernel(nd_sparse_task task, bool ascending, int seen_words,
                             uint64_t *first_bad, int64_t begin, int64_t end)
{
    unsigned *seen = dynamic_shared<unsigned>() + threadIdx.x / warp_size * seen_words;
    for (int64_t block = begin + grid_index() / warp_size; block < end;
         block += grid_stride() / warp_size) {
        for (int word = lane(); word < seen_words; word += warp_size)
            seen[word] = 0;
        __syncwarp();
        const nd_span span = nd_span_in_rows(&task, block);
        const int entry = first_bad_entry(task.indices + span.first_entry, span, ascending, seen);
        if (entry == span.kept) continue;
        if (lane() == 0) note_bad(first_bad, span.first_entry + entry);
        return; /* this warp's other blocks come later */
    }
}

nd_status check(nd_stream *stream, const nd_sparse_task *task, bool ascending, uint64_t *first_bad)
{
    const int words = ascending ? 0 : (nd_pattern_span(&task->pattern, 0).length + 31) / 32;
    const int64_t chunk = entries_per_launch / (task->pattern.kept + words + warp_size);
    return for_chunks(nd_blocks_in_rows(task), chunk, [&](int64_t first, int64_t blocks) {
        launch_shape shape = strided(stream, blocks * warp_size);
        shape.shared_bytes = sizeof(unsigned) * words * (shape.threads.x / warp_size);
        return launch<check_kernel>(stream, shape, *task, ascending, words, first_bad, first,
                                    first + blocks);
    });
}

} // namespace
} // namespace nd::sparse

const nd_sparse_kernels nd_sparse_cuda = {nd::sparse::select, nd::sparse::move<nd_gather_entry>,
                                          nd::sparse::move<nd_scatter_entry>,
                                          nd::sparse::move<nd_zero_entry>, nd::sparse::check};
