/* What the stages of the tiled variant share: one attempt at a batch, and its tiles in memory. */
#pragma once

#include "kernels/cholesky/cuda/products.cuh"
#include "kernels/cholesky/cuda/view.cuh"

namespace nd::cholesky
{

/* Counters lie a memory sector apart, so that polling one does not delay another. */
constexpr int counter_stride = 8;

/* The factorization of a batch with one kind of product. Rows and columns here count tiles. */
struct attempt {
    view a, factor;
    int batch, n, tiles; /* tiles a side */

    /* Verdicts are like info, and have one more at the end that says whether any is set. With
     * earlier ones, only the matrices that failed then are attempted. */
    const int32_t *earlier;
    int32_t *verdicts;
    int *progress; /* for each row of each matrix, how many of its tiles are finished */
    int *tickets;  /* a counter for each column that a launch may start at */

    /* Finished tiles: those on the diagonal transposed, and those below it packed, row by row. */
    void *diagonal;
    uint4 *packed;

    __device__ bool is_wanted(int matrix) const
    {
        return !earlier || earlier[matrix];
    }

    __device__ int *progress_of(int matrix, int row) const
    {
        return progress + (int64_t{row} * batch + matrix) * counter_stride;
    }

    template <typename Product>
    __device__ uint4 *packed_row(int matrix, int row) const
    {
        const int64_t before = int64_t{matrix} * tiles * (tiles - 1) / 2 + row * (row - 1) / 2;
        return packed + before * Product::tile_packets;
    }

    /* Of an element's row; the padding gets the last row's. */
    __device__ float scale_of(int matrix, int row) const
    {
        const int within = min(row, n - 1);
        return row_scale(a.at<float>(matrix, within, within));
    }
};

/* The columns from begin up to end, to which those before `applied` have been applied already. */
struct column_range {
    int applied, begin, end;
};

/* tile_flow.cu: finishes the columns. */
template <typename Product>
nd_status flow_tiles(nd_stream *stream, const attempt &task, column_range columns);

/* wide_update.cu: applies all the columns before begin, which is even, to those from begin up to
 * end, and leaves the result in the factor's place. */
template <typename Product>
nd_status update_wide(nd_stream *stream, const attempt &task, int begin, int end);

} // namespace nd::cholesky
