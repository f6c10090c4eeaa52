/* What the stages of the tiled variant share: one attempt at a batch, and its tiles in memory. */
#pragma once

#include "kernels/cholesky/cuda/tiled/formats.cuh"

namespace nd::cholesky
{

/* Counters lie a memory sector apart, so that polling one does not delay another. */
constexpr int counter_stride = 8;

/* The first element of a band of one matrix. Unlike all else here, it counts elements. */
struct corner {
    int matrix, top, left;

    /* Unsigned numbers need no registers for their upper halves. */
    template <typename T>
    __device__ T *in(const view &matrices) const
    {
        return &matrices.at<T>(static_cast<unsigned>(matrix), static_cast<unsigned>(top),
                               static_cast<unsigned>(left));
    }
};

/* A factor's fragment on the diagonal, transposed, with the reciprocals of its own diagonal. */
template <typename T>
struct alignas(16) triangle {
    T at[strip_width][strip_width];
};

/* A strip of a finished diagonal tile, as the tiles below it need it. Only the bands below the
 * diagonal are filled in, so what is wanted is always a tail of this. */
template <typename Format>
struct pivot_strip {
    uint4 rows[tile_order * Format::row_packets];
    triangle<typename Format::real> on_diagonal;
};

/* How many tiles lie left of the diagonal in the first rows of a panel of this width. */
__host__ __device__ inline int64_t tiles_before(int rows, int width)
{
    const int ragged = ND_MIN(rows, width);
    return ragged * (ragged - 1) / 2 + int64_t{rows - ragged} * width;
}

/* The factorization of a batch in one format. Rows and columns here count tiles.
 *
 * It goes a panel of columns at a time: the flow finishes the panel, and the wide update applies it
 * to everything on its right. Between the two, the factor's place holds the sums so far. */
struct attempt {
    view a, factor;
    int batch, n, tiles; /* tiles a side */
    int panel_begin, panel_end;

    /* Verdicts are like info, and have one more at the end that says whether any is set. With
     * earlier ones, only the matrices that failed then are attempted. */
    const int32_t *earlier;
    int32_t *verdicts;
    int *progress; /* for each row of each matrix, how many of its strips are finished */
    int *tickets;  /* a counter for each column that a launch may start at */

    /* Each diagonal element, less the squares of its row so far, summed without tensor cores. */
    void *remainders;
    /* The panel's finished tiles: those on the diagonal, and those below it, row by row. */
    void *pivots;
    uint4 *packed;

    /* Where the panel finds its tiles. */
    __device__ const view &source() const
    {
        return panel_begin == 0 ? a : factor;
    }

    __device__ bool is_wanted(int matrix) const
    {
        return !earlier || earlier[matrix];
    }

    __device__ int *progress_of(int matrix, int row) const
    {
        return progress + (int64_t{row} * batch + matrix) * counter_stride;
    }

    /* Of the first element of a row of tiles. */
    template <typename T>
    __device__ T *remainders_of(int matrix, int row) const
    {
        return static_cast<T *>(remainders) + (int64_t{matrix} * tiles + row) * tile_order;
    }

    template <typename Format>
    __device__ pivot_strip<Format> *pivot_strips(int matrix, int column) const
    {
        const int64_t before = int64_t{matrix} * (panel_end - panel_begin) + column - panel_begin;
        return static_cast<pivot_strip<Format> *>(pivots) + before * tile_strips;
    }

    /* The row's first chunk in the panel. */
    template <typename Format>
    __device__ uint4 *packed_row(int matrix, int row) const
    {
        const int width = panel_end - panel_begin;
        const int64_t before = matrix * tiles_before(tiles - panel_begin, width) +
                               tiles_before(row - panel_begin, width);
        return packed + before * tile_chunks<Format> * chunk_packets;
    }

    /* Of A, for an element's row; the padding gets the last row's. */
    template <typename T>
    __device__ T diagonal_of(int matrix, int row) const
    {
        const int within = min(row, n - 1);
        return *corner{matrix, within, within}.in<T>(a);
    }
};

/* One launch of the flow, for the panel's columns from begin up to end. */
struct piece {
    int begin, end;
    int cohort;   /* how many matrices advance together */
    bool crowded; /* whether each processor gets two blocks, or one */
};

/* The two stages, as one kind of card runs them in one format. */
struct tiled_stages {
    /* Finishes the piece's columns. Those before them are finished. */
    nd_status (*flow)(nd_stream *stream, const attempt &task, piece columns);
    /* Applies the finished panel to so many squares of 2 by 2 tiles, from the first. */
    nd_status (*update_wide)(nd_stream *stream, const attempt &task, int64_t first, int64_t count);
    int cost; /* the format's */
};

struct tiled_route {
    tiled_stages half, split, f64;
};

/* route_portable.cu: for any card. Plain f32 has no other route. */
extern const tiled_route portable_route;
extern const tiled_stages plain_stages;
/* route_sm90a.cu: for compute capability 9.0 alone. */
constexpr int hopper_capability = 90;
extern const tiled_route hopper_route;

} // namespace nd::cholesky
