/* The factorization of one matrix in the registers of a square team of threads.
 *
 * Elements are dealt out like cards in both directions: the thread at (row, column) of the team
 * holds element (row + side i, column + side j) as cell[i][j], for j <= i. Every thread then has
 * the same work as the trailing matrix shrinks, and all register indices are constants. */
#pragma once

#include <math_constants.h>

#include "kernels/common/cuda/dtype.cuh"

namespace nd::cholesky
{

/* The narrowest team that holds a matrix in at most 9 by 9 cells a thread. */
constexpr int side_for(int order)
{
    return order <= 9 ? 1 : 2 * side_for((order + 1) / 2);
}

/* 1 / sqrt(pivot), or NaN unless the pivot is finite and positive. The Newton step sees to that as
 * well as to the last bit: it meets 0 times infinity at either end. Subnormals are not flushed. */
template <typename T>
__device__ inline T inverse_root(T pivot, T guess)
{
    return fma(fma(-pivot * guess, guess, T{1}), T{0.5} * guess, guess);
}

template <typename T>
__device__ inline T inverse_root(T pivot)
{
    return inverse_root(pivot, rsqrt(pivot));
}

/* sqrt(pivot) from its inverse, exact for a perfect square. */
template <typename T>
__device__ inline T root(T pivot, T inverse)
{
    const T guess = pivot * inverse;
    return fma(fma(-guess, guess, pivot), T{0.5} * inverse, guess);
}

template <typename T, int Order>
struct tile {
    /* log det is promised within 1e-6 n, which f32 arithmetic can miss when n is this small. */
    using real = std::conditional_t<Order <= 16, double, T>;
    static constexpr int side = side_for(Order), cells = Order / side;
    static_assert(cells * side == Order, "a padded size is a multiple of its team's side");

    /* A pivot column as one thread needs it: at the thread's own rows, and at its own columns. */
    struct pivot_column {
        real pivot, at_row[cells], at_column[cells];
    };

    int row, column;
    real cell[cells][cells];

    /* Reads the lower triangle, and pads it with zeros. Here and below, at(down, right) is the
     * element that far from the thread's first. */
    template <typename At>
    __device__ __forceinline__ void load(int n, At at)
    {
#pragma unroll
        for (int i = 0; i < cells; i++) {
#pragma unroll
            for (int j = 0; j <= i; j++) {
                const bool stored = side * i < n - row && (j < i || column <= row);
                cell[i][j] = stored ? at(side * i, side * j) : T{0};
            }
        }
    }

    /* Returns info, in every thread. share(*this, j, k, k % 2) hands round column side j + k. One
     * bad pivot makes all later ones NaN, and the padding's are 0, so counting the good ones finds
     * it. */
    template <typename Share>
    __device__ __forceinline__ int factor(int n, Share share)
    {
        constexpr int unrolled = side == 1 ? 1 : 2;
        int good = 0;
#pragma unroll
        for (int j = 0; j < cells; j++) {
            const int steps = min(side, n - side * j);
            real own_scale = 0;
#pragma unroll 1
            for (int first = 0; first < steps; first += unrolled) {
#pragma unroll
                for (int turn = 0; turn < unrolled; turn++) {
                    const int k = first + turn;
                    const pivot_column shared = share(*this, j, k, turn);
                    const real scale = inverse_root(shared.pivot);
                    good += !isnan(scale);
                    if (column == k) own_scale = scale;
                    eliminate(j, k, shared, scale);
                }
            }
            scale_column(j, own_scale);
        }
        return good == n ? 0 : good + 1;
    }

    /* Writes the elements that cells stand for: the factor, or NaN for a failed one. */
    template <typename At>
    __device__ __forceinline__ void store(int n, bool failed, At at) const
    {
#pragma unroll
        for (int i = 0; i < cells; i++) {
#pragma unroll
            for (int j = 0; j <= i; j++) {
                const T value = j < i || column <= row ? static_cast<T>(cell[i][j]) : T{0};
                if (side * i < n - (j < i ? row : max(row, column)))
                    at(side * i, side * j) = failed ? T{CUDART_NAN_F} : value;
            }
        }
    }

    /* Writes all the other elements, which load never reads: 0, or NaN for a failed factor. */
    template <typename At>
    __device__ __forceinline__ void store_rest(int n, bool failed, At at) const
    {
#pragma unroll
        for (int i = 0; i < cells; i++) {
#pragma unroll
            for (int j = i + 1; j < cells; j++)
                if (side * j < n - column) at(side * i, side * j) = failed ? T{CUDART_NAN_F} : T{0};
        }
    }

    /* Both operands are scaled, rather than one divided by the pivot, whose reciprocal can
     * overflow. Cells above the diagonal collect rubbish that reaches no other cell. */
    __device__ __forceinline__ void eliminate(int j, int k, const pivot_column &shared, real scale)
    {
#pragma unroll
        for (int c = j; c < cells; c++) {
#pragma unroll
            for (int i = c; i < cells; i++) {
                const real left = shared.at_row[i] * scale, right = shared.at_column[c] * scale;
                if (c > j || column > k) cell[i][c] = fma(-left, right, cell[i][c]);
            }
        }
    }

    __device__ __forceinline__ void scale_column(int j, real scale)
    {
        cell[j][j] = row == column ? root(cell[j][j], scale) : cell[j][j] * scale;
#pragma unroll
        for (int i = j + 1; i < cells; i++)
            cell[i][j] *= scale;
    }
};

/* For a team that is a whole thread block. Columns take turns in two buffers, so one barrier a
 * column is enough. */
struct share_by_memory {
    template <typename Tile>
    __device__ __forceinline__ auto operator()(const Tile &own, int j, int k, int turn) const
    {
        using T = typename Tile::real;
        constexpr int width = packet<T>::width, packets = (Tile::cells + width - 1) / width;
        __shared__ packet<T> buffers[2][packets][Tile::side];
        auto &buffer = buffers[turn];

        if (own.column == k) {
#pragma unroll
            for (int i = j; i < Tile::cells; i++)
                buffer[i / width][own.row].value[i % width] = own.cell[i][j];
        }
        __syncthreads();

        typename Tile::pivot_column shared;
        shared.pivot = buffer[j / width][k].value[j % width];
#pragma unroll
        for (int i = j; i < Tile::cells; i++) {
            shared.at_row[i] = buffer[i / width][own.row].value[i % width];
            shared.at_column[i] = buffer[i / width][own.column].value[i % width];
        }
        return shared;
    }
};

} // namespace nd::cholesky
