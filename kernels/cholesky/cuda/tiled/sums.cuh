/* A warp's running sums for one band of a matrix, and the way of adding to them that every card has.
 *
 * A sum starts as the negative of A's element, scaled if the format is, and the products of the
 * columns to its left are added. So it shrinks towards its result, and rounds ever more finely. */
#pragma once

#include "kernels/cholesky/cuda/tiled/attempt.cuh"
#include "kernels/common/cuda/pipeline.cuh"

namespace nd::cholesky
{

/* A band's first element, counted in elements. */
struct corner {
    int matrix, top, left;
};

template <typename Format, int Strips = tile_strips>
struct sums {
    using T = typename Format::real;
    using pair = std::conditional_t<std::is_same_v<T, float>, float2, double2>;

    fragment<T> at[Strips];

    /* Takes up the sums where the last panel left them, or else from A. What lies past the edge or
     * above the diagonal starts as 0 and collects rubbish, which reaches no other element. */
    __device__ __forceinline__ void load(const attempt &task, corner where)
    {
        const bool first = task.panel_begin == 0;
        float row_diagonal = 0, column_diagonals[Strips / 2] = {};
        if (Format::scaled && first) {
            row_diagonal = task.diagonal_of<float>(where.matrix, where.top + lane() % band_rows);
#pragma unroll
            for (int i = 0; i < Strips / 2; i++)
                column_diagonals[i] =
                    task.diagonal_of<float>(where.matrix, where.left + warp_size * i + lane());
        }
        each_in_memory(
            first ? task.a : task.factor, task.n, where,
            [](const pair &from, T &x, T &y) {
                const pair both = from;
                x = both.x;
                y = both.y;
            },
            [](const T *from, bool held, T &x) { x = held ? *from : 0; });
        if (!first) return;
        each([&](int row, int column, int strip, T &sum) {
            sum = -sum;
            if constexpr (Format::scaled)
                sum = sum * warp_shuffle(row_scale(row_diagonal), row) *
                      warp_shuffle(row_scale(column_diagonals[strip / 2]), column);
        });
    }

    /* Leaves the sums for the next panel. */
    __device__ __forceinline__ void store(const attempt &task, corner where)
    {
        each_in_memory(
            task.factor, task.n, where, [](pair &to, T x, T y) { to = {x, y}; },
            [](T *to, bool held, T x) {
                if (held) *to = x;
            });
    }

    /* Lets a loop over the strips always find its own in front, without indexing registers. */
    __device__ __forceinline__ void drop_first_strip()
    {
#pragma unroll
        for (int i = 0; i < 8 * (Strips - 1); i++)
            at[i / 8][i / 4 % 2][i % 4] = at[i / 8 + 1][i / 4 % 2][i % 4];
    }

    /* Adds the products of one strip of packed rows: those of a left band, by those of Count bands
     * on the right. The bands from `live` on are not there, and their sums are not wanted. */
    template <int Count = Strips>
    __device__ __forceinline__ void add_strip(const uint4 *left, const uint4 *right, int pitch,
                                              int live = Count)
    {
#pragma unroll
        for (int step = 0; step < strip_pitch<Format>; step += strip_pitch<Format> / Format::steps) {
            const auto own = Format::load(left + step, pitch, false);
#pragma unroll
            for (int i = 0; i < Count; i++) {
                /* In fp16, a branch would cost more than the product that it saves. */
                if (!Format::scaled && i >= live) break;
                const uint4 *const band = right + band_offset(i < live ? i : 0, pitch);
                Format::multiply(at[i], own, Format::load(band + step, pitch, true));
            }
        }
    }

  private:
    /* Calls visit(row, column, strip, sum) for each of this lane's. */
    template <typename Visit>
    __device__ __forceinline__ void each(Visit visit)
    {
#pragma unroll
        for (int i = 0; i < 8 * Strips; i++)
            visit(lane() / 4 + group_rows * (i / 2 % 2), 8 * (i / 4) + lane() % 4 * 2 + i % 2,
                  i / 8, at[i / 8][i / 4 % 2][i % 4]);
    }

    /* Calls two(elements, sum, sum) where memory allows that, and otherwise one(element, whether
     * the lower triangle holds it, sum). */
    template <typename Two, typename One>
    __device__ __forceinline__ void each_in_memory(const view &matrices, int n, corner where,
                                                   Two two, One one)
    {
        T *const origin = &matrices.at<T>(where.matrix, where.top, where.left);
        const int down = static_cast<int>(matrices.row_stride);
        const int across = static_cast<int>(matrices.column_stride);
        const int rows = n - where.top, lead = where.top - where.left;
        if (across == 1 && n % 2 == 0 && rows >= band_rows && lead >= strip_width * Strips) {
            T *const own = origin + lane() / 4 * down + lane() % 4 * 2;
#pragma unroll
            for (int i = 0; i < 4 * Strips; i++) {
                T *const sum = &at[i / 4][i / 2 % 2][i % 2 * 2];
                two(*reinterpret_cast<pair *>(own + i % 2 * group_rows * down + i / 2 * 8), sum[0],
                    sum[1]);
            }
            return;
        }
        each([&](int row, int column, int, T &sum) {
            one(origin + (row * down + column * across), row < rows && column <= row + lead, sum);
        });
    }
};

/* A product says how chunks reach shared memory, and how they are multiplied there. accumulate is
 * for four warps, each of which takes its own band of the left chunk. On the right, there is a
 * chunk for each tile of the sums, one after another. */
template <typename Format>
struct portable_product {
    using format = Format;
    using copy = copy_by_lanes;
    static constexpr int capability = any_capability;
    static constexpr size_t shared_limit = 99 * ND_KIB; /* the least that a supported card has */

    template <int Strips>
    __device__ __forceinline__ static void accumulate(sums<Format, Strips> &sum, const uint4 *left,
                                                      const uint4 *right)
    {
        left += band_offset(threadIdx.x / warp_size % tile_strips, chunk_pitch);
#pragma unroll
        for (int at = 0; at < chunk_pitch; at += strip_pitch<Format>)
            sum.add_strip(left + at, right + at, chunk_pitch);
    }
};

} // namespace nd::cholesky
