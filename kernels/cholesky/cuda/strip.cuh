/* Substitution by teams of lanes, with triangles that a block keeps in shared memory. */
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/cholesky/cuda/stages.cuh"

namespace nd::cholesky
{

constexpr int strip_threads = 256;

/* Where a row starts in a packed lower triangle. Adjacent rows start in different banks. */
__host__ __device__ inline int row_start(int row)
{
    return static_cast<unsigned>(row * (row + 1)) / 2;
}

/* One lane's part of Width vectors: their elements lane, lane + side, lane + 2 side... */
template <typename T, int Order, int Width, typename Stored = T>
struct strip {
    static constexpr int side = Order <= 16 ? 4 : Order <= 64 ? 8 : 16, cells = Order / side;
    static constexpr int teams = strip_threads / side;

    int lane, n;
    const Stored *triangle; /* packed, and readable as if its order were Order */
    T cell[cells][Width];

    template <bool Forward>
    __device__ __forceinline__ void sweep()
    {
#pragma unroll
        for (int turn = 0; turn < cells; turn++) {
            const int j = Forward ? turn : cells - 1 - turn;
            const int steps = min(side, n - side * j);
            if (steps <= 0) continue;
            const T scale = T{1} / element(lane + side * j, lane + side * j);
            T solved[Width] = {};
#pragma unroll 4
            for (int step = 0; step < steps; step++)
                eliminate<Forward>(j, Forward ? step : steps - 1 - step, scale, solved);
#pragma unroll
            for (int w = 0; w < Width; w++)
                cell[j][w] = solved[w];
        }
    }

    /* Solves for unknown side j + k, which its lane keeps in solved, and takes it out of the other
     * equations. No lane branches, so cells that are solved or past the end collect rubbish. */
    template <bool Forward>
    __device__ __forceinline__ void eliminate(int j, int k, T scale, T (&solved)[Width])
    {
        T unknown[Width];
#pragma unroll
        for (int w = 0; w < Width; w++) {
            unknown[w] = warp_shuffle(cell[j][w] * scale, k, side);
            if (lane == k) solved[w] = unknown[w];
        }
#pragma unroll
        for (int i = 0; i < cells; i++) {
            if (Forward ? i < j : i > j) continue;
            const int own = lane + side * i, other = side * j + k;
            const T weight = Forward ? element(own, other) : element(other, own);
#pragma unroll
            for (int w = 0; w < Width; w++)
                cell[i][w] = fma(-weight, unknown[w], cell[i][w]);
        }
    }

    __device__ T element(int row, int column) const
    {
        return triangle[row_start(row) + column];
    }
};

/* Starts copying count triangles into shared memory. A team takes a row, or a column if that is
 * what is adjacent in memory. */
template <typename T, int Side>
__device__ void fetch_triangles(T *to, const view &lower, int64_t first, int count, int n)
{
    const int lane = threadIdx.x % Side;
    for (int item = threadIdx.x / Side; item < count * n; item += strip_threads / Side) {
        const int matrix = item / n, line = item % n;
        T *const triangle = to + matrix * row_start(n);
        if (lower.column_stride == 1) {
            const T *const from = &lower.at<T>(first + matrix, line, 0);
            for (int c = lane; c <= line; c += Side)
                __pipeline_memcpy_async(triangle + row_start(line) + c, from + c, sizeof(T));
        } else {
            const T *const from = &lower.at<T>(first + matrix, 0, line);
            for (int r = line + lane; r < n; r += Side)
                __pipeline_memcpy_async(triangle + row_start(r) + line, from + r, sizeof(T));
        }
    }
    __pipeline_commit();
}

/* How many triangles of order n a block takes: at least one, and no more than wanted. */
template <typename T>
int triangles_that_fit(int64_t n, int64_t wanted)
{
    constexpr int64_t budget =
        36 * ND_KIB / sizeof(T); /* so that a processor runs several blocks */
    const int64_t fitting = budget / row_start(static_cast<int>(n));
    return static_cast<int>(std::max<int64_t>(std::min(fitting, wanted), 1));
}

/* The shared memory that they take, of which the last must be readable as if its order were Order.
 */
template <int Order>
int64_t staged_elements(int64_t n, int triangles)
{
    return int64_t{triangles - 1} * row_start(static_cast<int>(n)) + row_start(Order);
}

} // namespace nd::cholesky
