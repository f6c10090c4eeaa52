/* Large matrices make packed products, where the processor has a microkernel for integers.
 * Otherwise a piece of work is one tile of the result, which is finished while it is in cache. */
#include "kernels/common/cpu/packed.h"
#include "kernels/common/cpu/vectors.h"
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

enum { BLOCK = 16 };

/* Interleaving the halves of a block rotates each byte's index by one bit, so four rounds transpose
 * it. Compilers make vector instructions of that. */
static inline void transpose_block(const int8_t *from, int64_t from_pitch, int8_t *to,
                                   int64_t to_pitch)
{
    enum { ROUNDS = 4, HALF = BLOCK * BLOCK / 2 };
    int8_t blocks[ROUNDS + 1][BLOCK * BLOCK];
    for (int i = 0; i < BLOCK; i++)
        memcpy(blocks[0] + i * BLOCK, from + i * from_pitch, BLOCK);
#pragma GCC unroll 4
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < HALF; i++) {
            blocks[round + 1][2 * i] = blocks[round][i];
            blocks[round + 1][2 * i + 1] = blocks[round][HALF + i];
        }
    }
    for (int i = 0; i < BLOCK; i++)
        memcpy(to + i * to_pitch, blocks[ROUNDS] + i * BLOCK, BLOCK);
}

/* Copies part of each line to memory in which lines are contiguous, and pitch apart. */
static void copy_lines(strip from, int64_t start, int length, int8_t *to, int64_t pitch)
{
    const int8_t *first = from.data + start * from.depth_step;
    if (from.depth_step == 1) {
        for (int i = 0; i < from.count; i++)
            memcpy(to + i * pitch, first + i * from.line_step, length);
        return;
    }
    for (int run = 0; run < length; run += BLOCK) {
        int i = 0;
        for (; run + BLOCK <= length && i + BLOCK <= from.count; i += BLOCK)
            transpose_block(first + i + run * from.depth_step, from.depth_step,
                            to + i * pitch + run, pitch);
        for (; i < from.count; i++)
            for (int k = run; k < ND_MIN(run + BLOCK, length); k++)
                to[i * pitch + k] = first[i + k * from.depth_step];
    }
}

/* ---- By dot products ---- */

/* Part of each line: where it lies if that is contiguous, and otherwise in room. */
static nd_int8_lines slice_of(strip from, int64_t start, int length, int8_t *room)
{
    if (from.depth_step == 1) return (nd_int8_lines){from.data + start, from.count, from.line_step};
    copy_lines(from, start, length, room, SLICE);
    return (nd_int8_lines){room, from.count, SLICE};
}

static void add_product(strip left, strip right, int64_t depth, nd_int8_sums *sums)
{
    nd_int8_dots *dots = nd_int8_best_dots();
    _Alignas(64) int8_t a[SIDE * SLICE], b[SIDE * SLICE];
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

/* ---- By packed products ---- */

typedef struct {
    const nd_int8_product *task;
    const nd_microkernel *kernel;
    int64_t batch;
} matrix_job;

/* A microkernel for i16 gets the codes widened. */
ND_PER_LEVEL static void read_operand(const matrix_job *job, const nd_int8_operand *operand,
                                      int64_t lines, nd_rectangle part, nd_stretch *to)
{
    copy_lines(strip_of(operand, lines, job->task->depth, job->batch, part.row, part.rows),
               part.column, part.columns, (int8_t *)to, sizeof *to);
    if (job->kernel->dtype != ND_I16) return;
    for (int i = 0; i < part.rows; i++) {
        int8_t codes[2 * ND_STRETCH_WORDS];
        memcpy(codes, to[i].bytes, part.columns);
        for (int k = 0; k < part.columns; k++)
            memcpy(to[i].bytes + k * sizeof(int16_t), &(int16_t){codes[k]}, sizeof(int16_t));
    }
}

static void read_a(const void *context, nd_rectangle part, nd_stretch *to)
{
    const matrix_job *job = context;
    read_operand(job, &job->task->a, job->task->result.extent.rows, part, to);
}

static void read_b(const void *context, nd_rectangle part, nd_stretch *to)
{
    const matrix_job *job = context;
    read_operand(job, &job->task->b, job->task->result.extent.columns, part, to);
}

static void finish_square(const void *context, nd_rectangle part, void *sums)
{
    _Static_assert((int)ND_PACKED_SIDE == (int)SIDE, "a square of sums is an nd_int8_sums");
    const matrix_job *job = context;
    const nd_int8_tile tile = {job->batch, part.row, part.column, part.rows, part.columns};
    nd_int8_cpu_finish(&job->task->result, &tile, sums);
}

/* The matrices of a batch are packed one after another, so each must have work for every core. */
static const nd_microkernel *choose_microkernel(const nd_int8_product *task)
{
    enum { FEWEST_SUMS_IN_A_BATCH = 512 * 512 };
    const nd_int8_extent extent = task->result.extent;
    if (extent.batches > 1 && extent.rows * extent.columns < FEWEST_SUMS_IN_A_BATCH) return NULL;
    return nd_packed_kernel(nd_best_microkernel(ND_I8) ? ND_I8 : ND_I16, extent.rows,
                            extent.columns, task->depth);
}

/* ---- The table's entries ---- */

size_t nd_int8_cpu_product_workspace(const nd_int8_product *task)
{
    const nd_microkernel *kernel = choose_microkernel(task);
    return kernel ? nd_packed_workspace(kernel, task->result.extent.rows, task->depth) : 0;
}

nd_status nd_int8_cpu_multiply(nd_stream *stream, const nd_int8_product *task, void *workspace)
{
    const nd_int8_extent extent = task->result.extent;
    const nd_microkernel *kernel = choose_microkernel(task);
    if (kernel) {
        matrix_job job = {task, kernel};
        const nd_packed_product product = {kernel, extent.rows, extent.columns, task->depth,
                                           read_a, read_b,      finish_square,  &job};
        for (; job.batch < extent.batches; job.batch++)
            ND_TRY(nd_packed_multiply(stream, &product, workspace));
        return nd_ok();
    }
    const int64_t area = ND_MIN(extent.rows + 4, SIDE) * ND_MIN(extent.columns, SIDE);
    return nd_parallel_for(stream, nd_int8_tile_count(extent, SIDE, SIDE),
                           (double)area * (1 + (double)task->depth / 64), multiply_tile, task);
}
