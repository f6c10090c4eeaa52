/* A piece of work is one tile of the result, which is finished while it is in cache. */
#include "kernels/int8/cpu/stages.h"

enum { SIDE = ND_INT8_SIDE, SLICE = 2048 };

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

/* Part of each line: where it lies if that is contiguous, and otherwise in room. */
static nd_int8_lines slice_of(strip from, int64_t start, int length, int8_t room[SIDE][SLICE])
{
    const int8_t *first = from.data + start * from.depth_step;
    if (from.depth_step == 1) return (nd_int8_lines){first, from.count, from.line_step};
    enum { RUN = 16 }; /* few enough that their cache lines last until the last of the lines */
    for (int run = 0; run < length; run += RUN)
        for (int i = 0; i < from.count; i++)
            for (int k = run; k < ND_MIN(run + RUN, length); k++)
                room[i][k] = first[i + k * from.depth_step];
    return (nd_int8_lines){room[0], from.count, SLICE};
}

static void add_product(strip left, strip right, int64_t depth, nd_int8_sums *sums)
{
    nd_int8_dots *dots = nd_int8_best_dots();
    _Alignas(64) int8_t a[SIDE][SLICE], b[SIDE][SLICE];
    const int64_t most = left.depth_step == 1 && right.depth_step == 1 ? depth : SLICE;
    for (int64_t start = 0; start < depth; start += most) {
        const int length = (int)ND_MIN(depth - start, most);
        dots(slice_of(left, start, length, a), slice_of(right, start, length, b), length, sums);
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
    const int64_t area = ND_MIN(extent.rows + 4, SIDE) * ND_MIN(extent.columns, SIDE);
    return nd_parallel_for(stream, nd_int8_tile_count(extent, SIDE, SIDE),
                           (double)area * (1 + (double)task->depth / 64), multiply_tile, task);
}
