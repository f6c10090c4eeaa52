/* How a tensor is shared among launches. */
#pragma once

#include "kernels/common/cuda/chunks.cuh"
#include "kernels/common/cuda/dtype.cuh"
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

} // namespace nd::quant
