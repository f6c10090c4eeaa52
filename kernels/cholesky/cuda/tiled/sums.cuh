/* A warp's running sums for one band of a matrix, and the way of adding to them that every card
 * has.
 *
 * A sum starts as the negative of A's element, scaled if the format is, and the products of the
 * columns to its left are added. So it shrinks towards its result, and rounds ever more finely. */
#pragma once

#include "kernels/cholesky/cuda/tiled/attempt.cuh"
#include "kernels/common/cuda/pipeline.cuh"

namespace nd::cholesky
{

template <typename T>
using pair = std::conditional_t<std::is_same_v<T, float>, float2, double2>;

/* A band's elements, in global or shared memory. */
template <typename T>
struct band_view {
    T *origin;
    int down, across;

    __device__ static band_view of(const view &matrices, corner where)
    {
        return {where.in<T>(matrices), static_cast<int>(matrices.row_stride),
                static_cast<int>(matrices.column_stride)};
    }

    __device__ T *at(int row, int column) const
    {
        return origin + (row * down + column * across);
    }
};

/* Sums past the edge or above the diagonal are rubbish, which reaches no other element. */
template <typename Format, int Strips = tile_strips>
struct sums {
    using T = typename Format::real;

    fragment<T> at[Strips];

    /* The index must be known when compiling, or the sums would leave their registers. */
    __device__ __forceinline__ T &operator[](int i)
    {
        return at[i / 8][i / 4 % 2][i % 4];
    }

    /* What the lanes fetch between them to scale a band by: A's diagonal at its rows and columns.
     */
    struct scales {
        float of_row = 0, of_columns[Strips / 2] = {};

        /* Lane i passes the diagonal element of row i % 16. */
        __device__ __forceinline__ void fetch(const attempt &task, corner where, float diagonal)
        {
            if (!Format::scaled || task.panel_begin > 0) return;
            of_row = diagonal;
#pragma unroll
            for (int i = 0; i < Strips / 2; i++)
                of_columns[i] =
                    task.diagonal_of<float>(where.matrix, where.left + warp_size * i + lane());
        }
    };

    /* For a whole warp, which has filled the sums with A's elements. */
    __device__ __forceinline__ void start_from_elements(const scales &by)
    {
#pragma unroll
        for (int i = 0; i < 8 * Strips; i++) {
            T &sum = (*this)[i];
            sum = -sum;
            if constexpr (Format::scaled)
                sum = sum * warp_shuffle(row_scale(by.of_row), row_of(i)) *
                      warp_shuffle(row_scale(by.of_columns[i / 16]), column_of(i));
        }
    }

    /* Calls visit(row, column, sum, next sum in that row) for this lane's in the first strips. */
    template <int Count = Strips, typename Visit>
    __device__ __forceinline__ void each_pair(Visit visit)
    {
#pragma unroll
        for (int i = 0; i < 8 * Count; i += 2)
            visit(row_of(i), column_of(i), (*this)[i], (*this)[i + 1]);
    }

    /* Calls visit(element, sum) for this lane's sums, as far as the lower triangle's tiles go.
     *
     * Between two panels, the sums wait in the factor's place, and not each in its own element.
     * Within a whole band of a tile, they are dealt out so that adjacent lanes are adjacent in the
     * factor's memory. */
    template <bool Waiting, typename Visit>
    __device__ __forceinline__ void each_in(band_view<T> band, const attempt &task, corner where,
                                            Visit visit)
    {
#pragma unroll
        for (int first = 0; first < 8 * Strips; first += tile_sums) {
            if (where.left > where.top) break;
            const int rows = task.n - where.top, columns = task.n - where.left;
            if (Waiting && rows >= band_rows && columns >= tile_order)
                each_dealt_out(first, band, task.factor.column_stride == 1, visit);
            else
                each_in_its_place(first, band, rows, columns, visit);
            where.left += tile_order;
            band.origin += tile_order * band.across;
        }
    }

    /* Lets a loop over the strips always find its own in front, without indexing registers. */
    __device__ __forceinline__ void drop_first_strip()
    {
#pragma unroll
        for (int i = 0; i < 8 * Strips; i++)
            (*this)[i] = i + 8 < 8 * Strips ? (*this)[i + 8] : 0;
    }

    /* Adds the products of one strip of packed rows: those of a left band, by those of Count bands
     * on the right. The bands from `live` on are not there, and their sums are not wanted. */
    template <int Count = Strips>
    __device__ __forceinline__ void add_strip(const uint4 *left, const uint4 *right, int pitch,
                                              int live = Count)
    {
#pragma unroll
        for (int step = 0; step < strip_pitch<Format>;
             step += strip_pitch<Format> / Format::steps) {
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
    static constexpr int tile_sums = 8 * tile_strips; /* of one lane */

    template <typename Visit>
    __device__ __forceinline__ void each_dealt_out(int first, band_view<T> band, bool by_rows,
                                                   Visit visit)
    {
        T *element = by_rows ? band.at(0, lane()) : band.at(lane() % band_rows, lane() / band_rows);
        const int beside = (by_rows ? warp_size : 2) * band.across;
        const int step = by_rows ? band.down : 2 * beside;
#pragma unroll
        for (int i = first; i < first + tile_sums; i += 2, element += step) {
            visit(element[0], (*this)[i]);
            visit(element[beside], (*this)[i + 1]);
        }
    }

    template <typename Visit>
    __device__ __forceinline__ void each_in_its_place(int first, band_view<T> band, int rows,
                                                      int columns, Visit visit)
    {
        T *element = band.at(row_of(0), column_of(0));
#pragma unroll
        for (int i = 0; i < tile_sums; i++) {
            if (row_of(i) < rows && column_of(i) < columns)
                visit(element[i / 2 % 2 * group_rows * band.down + i % 2 * band.across],
                      (*this)[first + i]);
            if (i % 4 == 3) element += 8 * band.across;
        }
    }

    __device__ static int row_of(int i)
    {
        return lane() / 4 + group_rows * (i / 2 % 2);
    }

    __device__ static int column_of(int i)
    {
        return lane() % 4 * 2 + 8 * (i / 4) + i % 2;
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
    static constexpr bool reads_like_copies = false; /* as pipeline::drain means it */
    /* Shared memory for a block of each stage. No supported card allows less than 99 KiB. */
    static constexpr size_t flow_bytes = 98 * ND_KIB, wide_bytes = flow_bytes;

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
