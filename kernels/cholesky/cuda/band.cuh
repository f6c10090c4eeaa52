/* The 64 rows of a factor that one block of a sweep takes, tile by tile. */
#pragma once

#include "kernels/cholesky/cuda/probe.cuh"
#include "kernels/cholesky/cuda/stages.cuh"

namespace nd::cholesky::sweeping
{

constexpr int order = 64, side = 16, cells = order / side, threads = side * side;

/* Where the rows are, and this thread's 4 by 4 elements of one tile in them. */
template <typename T>
struct band {
    int64_t matrix;
    int top, rows;
    int row, column; /* of the first element in a tile; the others follow at steps of side */
    T tile[cells][cells];

    /* Offsets of 32 bits save the registers that a block of 8 columns needs for its sums. */
    template <bool Diagonal>
    __device__ void load(const view &lower, int left)
    {
        const int down = side * static_cast<int>(lower.row_stride);
        const int across = side * static_cast<int>(lower.column_stride);
        const T *const first = &lower.at<T>(matrix, top + row, left + column);
#pragma unroll
        for (int i = 0, r = row; i < cells; i++, r += side)
#pragma unroll
            for (int j = 0, c = column; j < cells; j++, c += side)
                tile[i][j] = r < rows && (!Diagonal || c <= r) ? first[i * down + j * across] : 0;
    }
};

/* The sums that nd_start_row takes, for a block's rows. They lie in shared memory because a
 * register that spills is fetched again on the chain, at a microsecond a block. */
template <typename T>
struct row_squares {
    T weights[order];
    T partial[side][order + 1]; /* each element is one thread's */

    /* For the whole block, which holds its diagonal tile. */
    __device__ void open(const band<T> &own)
    {
#pragma unroll
        for (int i = 0, r = own.row; i < cells; i++, r += side) {
            if (own.row == own.column) weights[r] = r < own.rows ? 1 / own.tile[i][i] : 0;
            partial[own.column][r] = 0;
        }
        __syncthreads();
        add(own);
    }

    __device__ void add(const band<T> &own)
    {
#pragma unroll
        for (int i = 0, r = own.row; i < cells; i++, r += side) {
            T sum = partial[own.column][r];
#pragma unroll
            for (const T element : own.tile[i])
                sum = fma(element * weights[r], element * weights[r], sum);
            partial[own.column][r] = sum;
        }
    }

    /* For the whole block, once every tile is added. The probe's warp gets its part of b. */
    template <typename Real>
    __device__ void close(const nd_probe_task &probe, const band<T> &own,
                          const Real (&triangle)[order][order + 1], bool probes, Real (&b)[2]) const
    {
        __syncthreads();
#pragma unroll
        for (int half = 0, r = threadIdx.x % warp_size; half < 2; half++, r += warp_size) {
            if (!probes || r >= own.rows) continue;
            T squares = 0;
#pragma unroll
            for (int i = 0; i < side; i++)
                squares += partial[i][r];
            const nd_probe_row start =
                start_row<T>(probe, own.matrix, own.top + r, triangle[r][r], squares);
            if (start.singular) probe.alarms->singular = 1;
            b[half] = start.b;
        }
    }
};

} // namespace nd::cholesky::sweeping
