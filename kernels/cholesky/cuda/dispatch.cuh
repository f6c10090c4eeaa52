/* From run-time sizes to a kernel's template arguments and launches. */
#pragma once

#include <algorithm>
#include <type_traits>

#include "common/dtype.h"
#include "kernels/common/cuda/launch.cuh"

namespace nd::cholesky
{

constexpr int warp_lanes = 32;
constexpr unsigned whole_warp = 0xffffffff;

/* Calls run with a value of dtype's type. */
template <typename Run>
nd_status with_real(nd_dtype dtype, Run run)
{
    return dtype == ND_F32 ? run(float{}) : run(double{});
}

/* Calls run with the first of the sizes that holds n, as an integral_constant. */
template <int Size, int... Larger, typename Run>
nd_status with_size(int64_t n, Run run)
{
    if constexpr (sizeof...(Larger) > 0) {
        if (n > Size) return with_size<Larger...>(n, run);
    }
    return run(std::integral_constant<int, Size>{});
}

/* Calls run(first, count) over items of `elements` each, in slices of about a millisecond. Nothing
 * preempts a kernel, so this bounds another client's wait, and it keeps every grid in range. */
template <typename Run>
nd_status in_slices(const nd_stream *stream, int64_t items, int64_t elements, Run run)
{
    const int64_t budget = int64_t{stream->device->processors} << 20;
    const int64_t slice = std::max<int64_t>(budget / elements, 1);
    for (int64_t first = 0; first < items; first += slice)
        ND_TRY(run(first, static_cast<unsigned>(std::min(slice, items - first))));
    return nd_ok();
}

/* The power of two, at most a warp, that shares out n items best. */
inline unsigned lanes_for(int64_t n)
{
    unsigned lanes = 1;
    while (lanes < warp_lanes && lanes < n)
        lanes *= 2;
    return lanes;
}

} // namespace nd::cholesky
