/* How a tensor is shared among launches. */
#pragma once

#include <type_traits>

#include "kernels/common/cuda/warp.cuh"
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

/* Calls visit with the dtype as a constant. */
template <typename Visit>
nd_status with_dtype(nd_dtype dtype, Visit visit)
{
    if (dtype == ND_F32) return visit(std::integral_constant<nd_dtype, ND_F32>{});
    if (dtype == ND_F16) return visit(std::integral_constant<nd_dtype, ND_F16>{});
    return visit(std::integral_constant<nd_dtype, ND_BF16>{});
}

} // namespace nd::quant
