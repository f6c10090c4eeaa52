/* The three passes of plan.h on the card. Each queues a fixed number of launches, with a thread
 * block for each chunk, and leaves what it decides in the workspace for the next. */
#pragma once

#include "kernels/common/cuda/dtype.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/optim/first_order/reduce.h"

namespace nd::optim
{

constexpr int threads = 128, warps = threads / warp_size;
constexpr int chunk_size = 4096;

/* After a refusal, these two find the verdict and do nothing. */
nd_status dry_run(nd_stream *stream, const nd_plan &plan);
nd_status apply(nd_stream *stream, const nd_plan &plan);

/* Even for no items there is a block, since an empty launch is an error. */
inline launch_shape block_each(int64_t items)
{
    return {static_cast<unsigned>(ND_MAX(items, 1)), threads};
}

template <typename T>
__device__ T from_lane_above(T value, int distance)
{
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof value);
    for (uint32_t &word : words)
        word = warp_shuffle_down(word, distance);
    memcpy(&value, words, sizeof value);
    return value;
}

/* Joins a value from every thread, in a fixed order. Only thread 0 gets the result. Once a kernel.
 */
template <auto Join, typename T>
__device__ T join_block(T value)
{
    __shared__ T of_warp[warps];
    for (int distance = warp_size / 2; distance; distance /= 2)
        value = Join(value, from_lane_above(value, distance));
    if (threadIdx.x % warp_size == 0) of_warp[threadIdx.x / warp_size] = value;
    __syncthreads();
    if (threadIdx.x == 0)
        for (int warp = 1; warp < warps; warp++)
            value = Join(value, of_warp[warp]);
    return value;
}

/* The same for what a pass found in each of a tensor's chunks. */
template <auto Join, typename T>
__device__ T join_chunks(const nd_step_entry &entry, const T *found)
{
    T value{};
    for (int64_t k = threadIdx.x; k < entry.chunks; k += threads)
        value = Join(value, found[entry.first_chunk + k]);
    return join_block<Join>(value);
}

} // namespace nd::optim
