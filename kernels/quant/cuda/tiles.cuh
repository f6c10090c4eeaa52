/* How a tensor is shared among launches, and a launch's part among thread blocks. */
#pragma once

#include <type_traits>

#include "kernels/parts/cuda/warp.cuh"
#include "kernels/quant/scale.h"

namespace nd::quant
{

nd_status encode(nd_stream *stream, nd_dtype dtype, const void *x, const nd_quantized *to,
                 uint64_t *first_bad, void *workspace);
nd_status decode(nd_stream *stream, const nd_quantized *from, nd_dtype dtype, void *y);

constexpr int threads = 256, warps = threads / warp_size;

/* About 2 ms of work, and few enough that an int can index them. */
constexpr int64_t elements_per_launch = int64_t{1} << 30;

/* Calls visit(part, first) for each launch's part, which is a tensor of its own. */
template <typename Visit>
nd_status for_each_part(const nd_quantized &whole, Visit visit)
{
    for (int64_t first = 0; first < whole.count; first += elements_per_launch) {
        nd_quantized part = whole;
        part.count = ND_MIN(whole.count - first, elements_per_launch);
        part.codes += whole.format == ND_DYNAMIC8 ? first : first / 2;
        if (part.absmax) part.absmax += first >> whole.block_shift;
        ND_TRY(visit(part, first));
    }
    return nd_ok();
}

/* Block b of B takes tiles b, b+B... Once the card is full each has a few, which pays for filling
 * its table and still leaves many short blocks to even out the end. */
inline launch_shape over_tiles(const nd_stream *stream, int64_t count, int tile_size)
{
    constexpr int tiles_per_block = 4, blocks_to_fill_a_processor = 8;
    const int64_t tiles = nd_ceil_div(count, tile_size);
    const int64_t full = ND_MIN(tiles, stream->device->processors * blocks_to_fill_a_processor);
    return {static_cast<unsigned>(ND_MAX(nd_ceil_div(tiles, tiles_per_block), full)), threads};
}

/* Calls visit with the dtype as a constant. */
template <typename Visit>
nd_status with_dtype(nd_dtype dtype, Visit visit)
{
    if (dtype == ND_F32) return visit(std::integral_constant<nd_dtype, ND_F32>{});
    if (dtype == ND_F16) return visit(std::integral_constant<nd_dtype, ND_F16>{});
    return visit(std::integral_constant<nd_dtype, ND_BF16>{});
}

} // namespace nd::quant
