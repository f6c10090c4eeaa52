/* The look above a factor's diagonal that the probe's kernels take while they have time to spare.
 */
#pragma once

#include "kernels/cholesky/cuda/view.cuh"

namespace nd::cholesky
{

/* The block's Threads share a square of Side by Side, whose corner is at (top, left) of a matrix of
 * order n. Whether this thread's share holds anything but zeros above the diagonal. */
template <typename T, int Side, int Threads>
__device__ bool is_filled_above(const view &lower, int64_t matrix, int n, int top, int left)
{
    constexpr int step = Threads / Side, depth = (Side + step - 1) / step;
    const int row = top + threadIdx.x / Side, column = left + threadIdx.x % Side;
    const int rows = column < n ? min(column, top + Side) - row : 0;
    const T *const first = &lower.at<T>(matrix, row, column);
    bool filled = false;
#pragma unroll 16
    for (int i = 0; i < depth * step; i += step)
        filled |= (i < rows ? __ldg(first + int64_t{i} * n) : 0) != 0;
    return filled;
}

} // namespace nd::cholesky
