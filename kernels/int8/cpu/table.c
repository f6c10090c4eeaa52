/* The CPU back end's table, and copies between layouts. Square tiles keep both sides of a
 * transposition in cache. */
#include "kernels/int8/cpu/stages.h"

enum { SIDE = ND_INT8_SIDE };

static void move_tile(const void *job, int64_t index)
{
    const nd_int8_move task = *(const nd_int8_move *)job;
    const nd_int8_tile tile = nd_int8_tile_at(nd_int8_padded_extent(&task), SIDE, SIDE, index);
    int64_t from[SIDE], to[SIDE];
    for (int c = 0; c < tile.columns; c++) {
        const int64_t column = tile.column + c;
        from[c] = nd_int8_source_of_column(&task, column);
        to[c] = nd_int8_column_offset(task.to, column);
        if (from[c] == ND_INT8_BAD_PICK) ND_LOWER_ATOMICALLY(task.first_bad, (uint64_t)column);
    }
    for (int r = 0; r < tile.rows; r++) {
        const int64_t offset = nd_int8_source_of_row(&task, tile.row + r);
        const int64_t source = tile.batch * task.from.rows * task.from.columns + offset;
        const int64_t target =
            tile.batch * task.to.rows * task.to.columns + nd_int8_row_offset(task.to, tile.row + r);
        for (int c = 0; c < tile.columns; c++) {
            const bool blank = offset < 0 || from[c] < 0;
            if (task.dtype == ND_I8)
                ((int8_t *)task.dst)[target + to[c]] =
                    blank ? 0 : ((const int8_t *)task.src)[source + from[c]];
            else
                ((int32_t *)task.dst)[target + to[c]] =
                    blank ? 0 : ((const int32_t *)task.src)[source + from[c]];
        }
    }
}

static nd_status move(nd_stream *stream, const nd_int8_move *task)
{
    const nd_int8_extent extent = nd_int8_padded_extent(task);
    const int64_t tiles = nd_int8_tile_count(extent, SIDE, SIDE);
    return nd_parallel_for(stream, tiles,
                           (double)nd_int8_elements(extent) / (double)ND_MAX(tiles, 1), move_tile,
                           task);
}

const nd_int8_kernels nd_int8_cpu = {
    .quantize = nd_int8_cpu_quantize,
    .take_out_columns = nd_int8_cpu_take_out_columns,
    .count_triples = nd_int8_cpu_count_triples,
    .fill_triples = nd_int8_cpu_fill_triples,
    .product_workspace = nd_int8_cpu_product_workspace,
    .multiply = nd_int8_cpu_multiply,
    .dequantize = nd_int8_cpu_dequantize,
    .move = move,
};
