/* What the kernels that start a probe share. */
#pragma once

#include "kernels/cholesky/cuda/view.cuh"
#include "kernels/cholesky/probe.h"

namespace nd::cholesky
{

/* As nd_start_row, and stores the row's scale and b. */
template <typename T>
__device__ nd_probe_row start_row(const nd_probe_task &task, int64_t matrix, int row, T pivot,
                                  T squares)
{
    const nd_probe_row start = nd_start_row(&task, matrix, row, pivot, squares);
    static_cast<T *>(task.scales)[matrix * task.matrices.n + row] = start.scale;
    static_cast<T *>(task.b)[matrix * task.matrices.n + row] = start.b;
    return start;
}

/* Whole warps, of Threads in all, share a square of Side by Side, whose corner is at (top, left) of
 * a row-major matrix of order n. Whether this thread's share holds anything but zeros above the
 * diagonal. */
template <typename T, int Side, int Threads>
__device__ bool is_filled_above(const view &lower, int64_t matrix, int n, int top, int left)
{
    constexpr int step = Threads / Side, depth = ND_MIN((Side + step - 1) / step, 16);
    const int column = left + static_cast<int>(threadIdx.x % Side);
    const int end = column < n ? min(column, top + Side) : 0;
    bool filled = false;
    for (int band = 0; band < Side; band += depth * step) {
        const int row = top + band + static_cast<int>(threadIdx.x % Threads / Side);
        const T *const first = &lower.at<T>(matrix, row, column);
        T elements[depth];
#pragma unroll
        for (int i = 0; i < depth; i++)
            elements[i] = row + i * step < end ? first[i * step * n] : 0;
        __syncwarp(); /* Without it the compiler waits for each load before it issues the next. */
#pragma unroll
        for (const T element : elements)
            filled |= element != 0;
    }
    return filled;
}

} // namespace nd::cholesky
