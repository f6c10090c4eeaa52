/* From run-time sizes to a kernel's template arguments and launches. */
#pragma once

#include <algorithm>

#include "kernels/common/cuda/chunks.cuh"
#include "kernels/common/cuda/dtype.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace nd::cholesky
{

/* Calls run with the first of the sizes that holds n, as an integral_constant. */
template <int Size, int... Larger, typename Run>
nd_status with_size(int64_t n, Run run)
{
    if constexpr (sizeof...(Larger) > 0) {
        if (n > Size) return with_size<Larger...>(n, run);
    }
    return run(std::integral_constant<int, Size>{});
}

/* How many items, of so many elements each, make a launch of about a millisecond. */
inline int64_t per_launch(const nd_stream *stream, int64_t elements)
{
    return std::max<int64_t>((int64_t{stream->device->processors} << 20) / elements, 1);
}

/* The power of two, at most a warp, that shares out n items best. */
inline unsigned lanes_for(int64_t n)
{
    unsigned lanes = 1;
    while (lanes < warp_size && lanes < n)
        lanes *= 2;
    return lanes;
}

} // namespace nd::cholesky
