/* Cuts a batch of matrices into tiles, numbered as their first elements are ordered. */
#pragma once

#include "kernels/int8/int8.h"

typedef struct {
    int64_t batch, row, column;
    int rows, columns; /* fewer at the edges */
} nd_int8_tile;

ND_MATH int64_t nd_int8_tile_count(nd_int8_extent extent, int height, int width)
{
    return extent.batches * nd_ceil_div(extent.rows, height) * nd_ceil_div(extent.columns, width);
}

ND_MATH nd_int8_tile nd_int8_tile_at(nd_int8_extent extent, int height, int width, int64_t index)
{
    const int64_t across = nd_ceil_div(extent.columns, width), band = index / across;
    const int64_t down = nd_ceil_div(extent.rows, height);
    const int64_t row = band % down * height, column = index % across * width;
    const nd_int8_tile tile = {band / down, row, column, (int)ND_MIN(extent.rows - row, height),
                               (int)ND_MIN(extent.columns - column, width)};
    return tile;
}

/* The tile's row r, counted through the batch. */
ND_MATH int64_t nd_int8_tile_row(nd_int8_extent extent, const nd_int8_tile *tile, int r)
{
    return tile->batch * extent.rows + tile->row + r;
}

/* The flat index of the first element of the tile's row r. */
ND_MATH int64_t nd_int8_tile_start(nd_int8_extent extent, const nd_int8_tile *tile, int r)
{
    return nd_int8_tile_row(extent, tile, r) * extent.columns + tile->column;
}

/* Tiles raise maxima and counts together, so those start at zero. */
static inline nd_status nd_int8_clear_statistics(nd_stream *stream,
                                                 const nd_int8_quantization *task)
{
    const nd_int8_extent extent = task->x.extent;
    const size_t rows = extent.batches * extent.rows, columns = extent.batches * extent.columns;
    if (task->col_absmax)
        ND_TRY(nd_stream_fill(stream, task->col_absmax, 0, columns * sizeof(float)));
    if (task->row_outliers)
        ND_TRY(nd_stream_fill(stream, task->row_outliers, 0, rows * sizeof(int64_t)));
    return nd_stream_fill(stream, task->row_absmax, 0, rows * sizeof(float));
}
