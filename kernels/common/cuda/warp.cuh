/* What the lanes of a warp do together. All of them must make each call. */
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

/* The value of lane source, counted within each group of width lanes. */
template <typename T>
__device__ __forceinline__ T warp_shuffle(T value, int source, int width = warp_size)
{
    return __shfl_sync(whole_warp, value, source, width);
}

/* For blocks of one dimension. The shuffle shows the compiler that all lanes have the same. */
__device__ __forceinline__ int warp_index()
{
    return warp_shuffle(static_cast<int>(threadIdx.x / warp_size), 0);
}

template <typename T>
__device__ __forceinline__ T warp_shuffle_xor(T value, int bits)
{
    return __shfl_xor_sync(whole_warp, value, bits);
}

template <typename T>
__device__ __forceinline__ T warp_shuffle_up(T value, int distance)
{
    return __shfl_up_sync(whole_warp, value, distance);
}

template <typename T>
__device__ __forceinline__ T warp_shuffle_down(T value, int distance)
{
    return __shfl_down_sync(whole_warp, value, distance);
}

__device__ __forceinline__ bool warp_any(bool vote)
{
    return __any_sync(whole_warp, vote);
}

__device__ __forceinline__ unsigned warp_ballot(bool vote)
{
    return __ballot_sync(whole_warp, vote);
}

/* The ballot of the lanes that have this lane's value. */
template <typename T>
__device__ __forceinline__ unsigned warp_match(T value)
{
    return __match_any_sync(whole_warp, value);
}

/* How many of the lanes below this one are in a ballot. */
__device__ inline int count_below(unsigned ballot)
{
    return __popc(ballot & ((1u << lane()) - 1));
}

/* These four reduce 32-bit integers in one instruction. Every lane gets the result. */
template <typename T>
__device__ __forceinline__ T warp_add(T value)
{
    return __reduce_add_sync(whole_warp, value);
}

template <typename T>
__device__ __forceinline__ T warp_min(T value)
{
    return __reduce_min_sync(whole_warp, value);
}

template <typename T>
__device__ __forceinline__ T warp_max(T value)
{
    return __reduce_max_sync(whole_warp, value);
}

template <typename T>
__device__ __forceinline__ T warp_or(T value)
{
    return __reduce_or_sync(whole_warp, value);
}

/* For floats, in a fixed order. Every lane gets the sum. */
template <typename T>
__device__ T sum_over_warp(T value)
{
    for (int distance = warp_size / 2; distance; distance /= 2)
        value += warp_shuffle_xor(value, distance);
    return value;
}

} // namespace nd
