/* A piece of work is one tile of the result. Its operands are widened to 16 bits a slice at a time,
 * for which compilers have vector multiply-adds, and the tile is finished while it is in cache. */
#include "kernels/device/team.h"
#include "kernels/int8/cpu/stages.h"
#include "kernels/sparse/cpu/clones.h"

enum { SIDE = ND_INT8_SIDE, SLICE = 512, VECTOR = 32, GROUP = 4 };

/* Padded with zeros to whole groups of lines, and each line to whole vectors. */
typedef struct {
    _Alignas(64) int16_t lines[SIDE][SLICE];
} slice;

/* A tile's lines in one operand. */
typedef struct {
    const int8_t *data;
    int count;
    int64_t line_step, depth_step;
} strip;

static strip strip_of(const nd_int8_operand *operand, int64_t lines, int64_t depth, int64_t batch,
                      int64_t first, int count)
{
    const bool by_rows = operand->layout == ND_ROW;
    const int64_t line_step = by_rows ? depth : 1;
    const int64_t start = (operand->shared ? 0 : batch * lines * depth) + first * line_step;
    return (strip){operand->data + start, count, line_step, by_rows ? 1 : lines};
}

static void widen(strip from, int64_t start, int length, slice *restrict to)
{
    const int padded = (int)nd_round_up(length, VECTOR);
    for (int i = 0; i < from.count; i++) {
        const int8_t *line = from.data + i * from.line_step + start * from.depth_step;
        if (from.depth_step == 1)
            for (int k = 0; k < length; k++)
                to->lines[i][k] = (int16_t)line[k];
        else
            for (int k = 0; k < length; k++)
                to->lines[i][k] = (int16_t)line[k * from.depth_step];
        memset(to->lines[i] + length, 0, (padded - length) * sizeof(int16_t));
    }
    for (int i = from.count; i % GROUP; i++)
        memset(to->lines[i], 0, padded * sizeof(int16_t));
}

/* height is a constant up to GROUP, so that the sums stay in registers. */
static inline void add_block(const slice *a, const slice *b, int vectors, int row, int height,
                             int column, nd_int8_sums *sums)
{
    int32_t block[GROUP][GROUP] = {{0}};
    for (int k = 0; k < vectors * VECTOR; k++) {
#pragma GCC unroll 4
        for (int r = 0; r < height; r++)
#pragma GCC unroll 4
            for (int c = 0; c < GROUP; c++)
                block[r][c] += a->lines[row + r][k] * b->lines[column + c][k];
    }
#pragma GCC unroll 4
    for (int r = 0; r < height; r++)
#pragma GCC unroll 4
        for (int c = 0; c < GROUP; c++)
            sums->at[row + r][column + c] += block[r][c];
}

ND_PER_LEVEL static void add_product(strip left, strip right, int64_t depth, nd_int8_sums *sums)
{
    slice a, b;
    for (int64_t start = 0; start < depth; start += SLICE) {
        const int length = (int)ND_MIN(depth - start, SLICE);
        const int vectors = (int)nd_ceil_div(length, VECTOR);
        widen(left, start, length, &a);
        widen(right, start, length, &b);
        int row = 0;
        for (; row + GROUP <= left.count; row += GROUP)
            for (int column = 0; column < right.count; column += GROUP)
                add_block(&a, &b, vectors, row, GROUP, column, sums);
        for (; row < left.count; row++)
            for (int column = 0; column < right.count; column += GROUP)
                add_block(&a, &b, vectors, row, 1, column, sums);
    }
}

static void multiply_tile(const void *job, int64_t index)
{
    const nd_int8_product *task = job;
    const nd_int8_extent extent = task->result.extent;
    const nd_int8_tile tile = nd_int8_tile_at(extent, SIDE, SIDE, index);
    const int64_t depth = task->depth;
    nd_int8_sums sums;
    memset(sums.at, 0, tile.rows * sizeof sums.at[0]);
    if (depth)
        add_product(
            strip_of(&task->a, extent.rows, depth, tile.batch, tile.row, tile.rows),
            strip_of(&task->b, extent.columns, depth, tile.batch, tile.column, tile.columns), depth,
            &sums);
    nd_int8_cpu_finish(&task->result, &tile, &sums);
}

nd_status nd_int8_cpu_multiply(nd_stream *stream, const nd_int8_product *task, void *workspace)
{
    (void)workspace;
    const nd_int8_extent extent = task->result.extent;
    const int64_t area = ND_MIN(extent.rows + GROUP, SIDE) * ND_MIN(extent.columns, SIDE);
    nd_spread(stream->device, nd_int8_tile_count(extent, SIDE, SIDE),
              (double)area * (1 + (double)task->depth / 32), multiply_tile, task);
    return nd_ok();
}
