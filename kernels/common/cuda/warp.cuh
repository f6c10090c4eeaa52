#pragma once

#include "kernels/common/cuda/launch.cuh"

namespace nd
{

constexpr int warp_size = 32;
constexpr unsigned whole_warp = ~0u;

/* For blocks of one dimension. */
__device__ inline int lane()
{
    return static_cast<int>(threadIdx.x % warp_size);
}

/* In a fixed order. Every lane gets the sum. */
template <typename T>
__device__ T sum_over_warp(T value)
{
    for (int distance = warp_size / 2; distance; distance /= 2)
        value += __shfl_xor_sync(whole_warp, value, distance);
    return value;
}

} // namespace nd
