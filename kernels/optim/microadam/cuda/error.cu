/* Replaces the error, by what the new row left over or by its own fading.
 * Mapping: a thread block for each tile of each tensor (tile.cuh), and a warp to commit its ranges.
 * Traffic: with a bf16 gradient, 2.5 bytes an element for the ranges and 3 for the codes; 44 more
 *          for each block of codes.
 * Bound:   instructions: both passes decode and add. */
#include "kernels/optim/microadam/cuda/passes.cuh"

namespace nd::microadam
{
namespace
{

enum class pass { ranges, encode };

template <pass Pass, typename Values>
__device__ void take_pass(const nd_microadam_record &record, nd_stretch tile, nd_ruler ruler,
                          Values values_at)
{
    if constexpr (Pass == pass::ranges)
        widen_ranges(ruler, record.ranges, tile.length, values_at);
    else
        write_codes(ruler, record.ranges, record.error.codes + tile.start / 2, tile.length,
                    values_at);
}

/* Sets a bit for each element of the tile that is in the newest row. */
__device__ void mark_chosen(const nd_microadam_record &record, nd_stretch tile, unsigned *chosen)
{
    for (unsigned word = threadIdx.x; word < ND_TILE / 32; word += tile_threads)
        chosen[word] = 0;
    __syncthreads();
    const nd_overlap overlap = nd_overlap_of(&record, tile);
    const uint16_t *indices =
        record.indices + record.newest_row * record.entries + overlap.first_entry;
    for (int entry = static_cast<int>(threadIdx.x); entry < overlap.entries;
         entry += tile_threads) {
        const int place =
            nd_place_of(&overlap, nd_origin_of(&overlap, entry), __ldca(indices + entry));
        if (place >= 0) atomicOr(&chosen[place / 32], 1u << place % 32);
    }
    __syncthreads();
}

template <pass Pass>
__global__ void __launch_bounds__(tile_threads, tiles_per_processor)
    leftover_kernel(nd_microadam_plan plan)
{
    __shared__ unsigned chosen[ND_TILE / 32];
    if (plan.verdict->refused) return;
    const nd_microadam_record &record = *nd_owner_of(&plan, ND_BY_TILE, blockIdx.x);
    const nd_stretch tile = nd_tile_in(&record, blockIdx.x);
    const sums all(record, plan.verdict->factors, tile.start);
    all.prefetch(tile.length, static_cast<int>(threadIdx.x), tile_threads);
    mark_chosen(record, tile, chosen);
    take_pass<Pass>(record, tile, all.errors.ruler, [&](int i, int count) {
        octet values = all.load(i, count);
        const unsigned bits = reinterpret_cast<const uint8_t *>(chosen)[i >> 3];
        for (int j = 0; j < octet_size; j++)
            if (bits >> j & 1) values.at[j] = nd_left_over(values.at[j]);
        return values;
    });
}

template <pass Pass>
__global__ void __launch_bounds__(tile_threads, tiles_per_processor)
    fade_kernel(nd_microadam_plan plan)
{
    const nd_microadam_record &record = *nd_owner_of(&plan, ND_BY_TILE, blockIdx.x);
    if (record.alpha == 0 || plan.verdict->refused) return;
    const nd_stretch tile = nd_tile_in(&record, blockIdx.x);
    const decoder errors(record.error, tile.start);
    const float factor = record.fade;
    const nd_dtype dtype = record.arithmetic;
    take_pass<Pass>(record, tile, errors.ruler,
                    [&](int i, int count) { return errors.scaled(i, count, factor, dtype); });
}

__global__ void commit_kernel(nd_microadam_plan plan, bool fading, int64_t first_block)
{
    const int64_t piece = warp_team::number(first_block);
    if (piece >= plan.pieces[ND_BY_TILE] || plan.verdict->refused) return;
    const nd_microadam_record &record = *nd_owner_of(&plan, ND_BY_TILE, piece);
    if (fading && record.alpha == 0) return;
    nd_commit_ranges(&record.error, record.ranges, nd_tile_in(&record, piece), lane(), warp_size);
}

template <pass Pass>
nd_status launch_pass(nd_stream *stream, const nd_microadam_plan &plan, bool fading)
{
    const launch_shape shape = block_each(plan.pieces[ND_BY_TILE]);
    return fading ? launch<fade_kernel<Pass>>(stream, shape, plan)
                  : launch<leftover_kernel<Pass>>(stream, shape, plan);
}

} // namespace

nd_status replace_error(nd_stream *stream, const nd_microadam_plan &plan, bool fading)
{
    ND_TRY(nd_stream_fill(stream, plan.ranges, ND_EMPTY_RANGE_BYTE, plan.range_bytes));
    ND_TRY(launch_pass<pass::ranges>(stream, plan, fading));
    ND_TRY(launch_pass<pass::encode>(stream, plan, fading));
    return warp_team::launch_teams<commit_kernel>(stream, plan.pieces[ND_BY_TILE], warp_size, 0,
                                                  plan, fading);
}

} // namespace nd::microadam
