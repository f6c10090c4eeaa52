#include <stdatomic.h>

#include "kernels/common/cpu/packed.h"
#include "kernels/common/cpu/vectors.h"
#include "kernels/device/thread_pool.h"
#include "kernels/matmul/matmul.h"
#include "kernels/quant/cpu/unpack.h"

/* ---- Linear layers ----
 *
 * Many rows make a packed product. With few, x is widened to f32 once. A piece is a tile of y: it
 * widens its weights a stretch at a time, and runs its rows of x past each stretch while that is in
 * the first-level cache. */

enum { TILE_ROWS = 132, TILE_OUTPUTS = 8, STRETCH = 512, WIDENING_CHUNK = 4096 };
/* So many sums, with their operands, fill the sixteen vector registers of AVX2. */
enum { GROUP_ROWS = 3, GROUP_OUTPUTS = 4, LANES = 8 };

typedef struct {
    nd_nibble_table table;
    const nd_stream *stream;
    nd_linear_task task;
    const nd_microkernel *kernel; /* of a packed product */
    float *widened;               /* otherwise x, unless it is f32 already */
    atomic_bool *met_tiny;        /* raised if a microkernel for bf16 may have lost something */
} linear_job;

static inline void widen_weights(const linear_job *job, int64_t start, int count, float *to)
{
    const nd_linear_task *task = &job->task;
    if (task->dense)
        nd_copy_widened(task->dtype, task->dense, start, count, to);
    else
        nd_unpack(&task->packed, &job->table, start, count, to);
}

ND_PER_LEVEL static void widen_chunk(const void *context, int64_t begin, int64_t end)
{
    const linear_job *job = context;
    nd_copy_widened(job->task.dtype, job->task.x, begin, (int)(end - begin), job->widened + begin);
}

/* Adds the dot products of a group's rows and outputs. rows is a constant, so that the loops
 * unroll and the sums stay in registers. */
__attribute__((always_inline)) static inline void
add_dots(int rows, const float *x, int64_t pitch, const float *weights, int count, float *sums)
{
    nd_eight_floats lanes[GROUP_ROWS][GROUP_OUTPUTS] = {0}, left, right;
    const int whole = count - count % LANES;
    for (int k = 0; k < whole; k += LANES)
        for (int n = 0; n < GROUP_OUTPUTS; n++)
            for (int m = 0; m < rows; m++) {
                memcpy(&left, x + m * pitch + k, sizeof left);
                memcpy(&right, weights + n * STRETCH + k, sizeof right);
                lanes[m][n] += left * right;
            }
#pragma GCC unroll 12
    for (int i = 0; i < rows * GROUP_OUTPUTS; i++) {
        const int m = i / GROUP_OUTPUTS, n = i % GROUP_OUTPUTS;
        const nd_eight_floats v = lanes[m][n];
        sums[m * TILE_OUTPUTS + n] +=
            ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
    }
    for (int k = whole; k < count; k++)
        for (int m = 0; m < rows; m++)
            for (int n = 0; n < GROUP_OUTPUTS; n++)
                sums[m * TILE_OUTPUTS + n] += x[m * pitch + k] * weights[n * STRETCH + k];
}

static void add_stretch(int rows, int outputs, const float *x, int64_t pitch, const float *weights,
                        int count, float sums[][TILE_OUTPUTS])
{
    int m = 0;
    for (; m + GROUP_ROWS <= rows; m += GROUP_ROWS)
        for (int n = 0; n < outputs; n += GROUP_OUTPUTS)
            add_dots(GROUP_ROWS, x + m * pitch, pitch, weights + n * STRETCH, count, &sums[m][n]);
    for (; m < rows; m++)
        for (int n = 0; n < outputs; n += GROUP_OUTPUTS)
            add_dots(1, x + m * pitch, pitch, weights + n * STRETCH, count, &sums[m][n]);
}

ND_PER_LEVEL static void linear_piece(const void *context, int64_t index)
{
    const linear_job *job = context;
    const nd_linear_task *task = &job->task;
    const int64_t across = nd_ceil_div(task->outputs, TILE_OUTPUTS);
    const int64_t row = index / across * TILE_ROWS, output = index % across * TILE_OUTPUTS;
    const int rows = ND_MIN(task->rows - row, TILE_ROWS);
    const int outputs = ND_MIN(task->outputs - output, TILE_OUTPUTS);
    const float *x = task->dtype == ND_F32 ? task->x : job->widened;
    _Alignas(64) float weights[TILE_OUTPUTS * STRETCH];
    float sums[TILE_ROWS][TILE_OUTPUTS];
    memset(sums, 0, rows * sizeof sums[0]);

    for (int64_t k = 0; k < task->depth && !nd_stream_is_cancelled(job->stream); k += STRETCH) {
        const int count = ND_MIN(task->depth - k, STRETCH);
        for (int n = 0; n < TILE_OUTPUTS; n++) {
            const int64_t start = (output + n) * task->depth + k;
            float *line = weights + n * STRETCH;
            if (n >= outputs)
                memset(line, 0, count * sizeof *line);
            else
                widen_weights(job, start, count, line);
        }
        add_stretch(rows, outputs, x + row * task->depth + k, task->depth, weights, count, sums);
    }
    for (int m = 0; m < rows; m++)
        for (int n = 0; n < outputs; n++)
            nd_linear_finish(task, row + m, output + n, sums[m][n]);
}

static const nd_microkernel *microkernel_for(const nd_linear_task *task, nd_dtype dtype)
{
    return nd_packed_kernel(dtype, task->rows, task->outputs, task->depth);
}

/* A four-bit weight keeps its f32 values, so only a dense one is multiplied as bf16. */
static const nd_microkernel *bf16_microkernel(const nd_linear_task *task)
{
    return task->dense && task->dtype == ND_BF16 ? microkernel_for(task, ND_BF16) : NULL;
}

/* The instructions for bf16 take subnormal values as zero. Operands of 2^-56 or more have products
 * that are multiples of the least normal value, so only smaller ones can lead to any. */
static inline void copy_bf16(const linear_job *job, const uint16_t *from, int count, uint16_t *to)
{
    enum { MAGNITUDE = 0x7fff, LEAST_SAFE = (127 - 56) << 7 };
    uint16_t below_least = UINT16_MAX; /* Zero wraps round to this. */
    for (int i = 0; i < count; i++) {
        const uint16_t below = (uint16_t)((from[i] & MAGNITUDE) - 1);
        below_least = ND_MIN(below_least, below);
        to[i] = from[i];
    }
    if (below_least < LEAST_SAFE - 1) *job->met_tiny = true;
}

static inline void read_dense(const linear_job *job, const void *array, nd_rectangle part,
                              nd_stretch *to)
{
    for (int i = 0; i < part.rows; i++) {
        const int64_t start = (part.row + i) * job->task.depth + part.column;
        if (job->kernel->dtype == ND_F32)
            nd_copy_widened(job->task.dtype, array, start, part.columns, (float *)to[i].bytes);
        else
            copy_bf16(job, (const uint16_t *)array + start, part.columns, (uint16_t *)to[i].bytes);
    }
}

ND_PER_LEVEL static void read_x(const void *context, nd_rectangle part, nd_stretch *to)
{
    const linear_job *job = context;
    read_dense(job, job->task.x, part, to);
}

ND_PER_LEVEL static void read_weight(const void *context, nd_rectangle part, nd_stretch *to)
{
    const linear_job *job = context;
    if (job->task.dense)
        read_dense(job, job->task.dense, part, to);
    else
        for (int i = 0; i < part.rows; i++)
            widen_weights(job, (part.row + i) * job->task.depth + part.column, part.columns,
                          (float *)to[i].bytes);
}

ND_PER_LEVEL static void finish_square(const void *context, nd_rectangle part, void *square)
{
    const nd_linear_task *task = &((const linear_job *)context)->task;
    float bias[ND_PACKED_SIDE] = {0}, (*sums)[ND_PACKED_SIDE] = square;
    if (task->bias) nd_copy_widened(task->dtype, task->bias, part.column, part.columns, bias);
    for (int m = 0; m < part.rows; m++) {
        for (int n = 0; n < part.columns; n++)
            sums[m][n] += bias[n];
        nd_narrow(task->dtype, task->y, (part.row + m) * task->outputs + part.column, part.columns,
                  sums[m]);
    }
}

static size_t linear_workspace(const nd_device *device, const nd_linear_task *task)
{
    (void)device;
    const nd_microkernel *wide = microkernel_for(task, ND_F32), *narrow = bf16_microkernel(task);
    if (wide) return nd_packed_workspace(wide, task->rows, task->depth);
    const size_t widened = task->dtype == ND_F32 ? 0 : task->rows * task->depth * sizeof(float);
    return ND_MAX(widened, narrow ? nd_packed_workspace(narrow, task->rows, task->depth) : 0);
}

static nd_status multiply_packed(const linear_job *job, void *workspace)
{
    const nd_linear_task *task = &job->task;
    const nd_packed_product product = {job->kernel, task->rows,  task->outputs, task->depth,
                                       read_x,      read_weight, finish_square, job};
    return nd_packed_multiply(job->stream, &product, workspace);
}

static nd_status linear(nd_stream *stream, const nd_linear_task *task, void *workspace)
{
    atomic_bool met_tiny = false;
    linear_job job = {.stream = stream, *task, bf16_microkernel(task), workspace, &met_tiny};
    if (job.kernel) {
        ND_TRY(multiply_packed(&job, workspace));
        if (!met_tiny) return nd_ok();
    }
    if (!task->dense) nd_fill_nibble_table(&task->packed, &job.table);
    job.kernel = microkernel_for(task, ND_F32);
    if (job.kernel) return multiply_packed(&job, workspace);
    if (task->dtype != ND_F32)
        ND_TRY(nd_parallel_chunks(stream, task->rows * task->depth, WIDENING_CHUNK, 0.25,
                                  widen_chunk, &job));
    const int64_t tiles =
        nd_ceil_div(task->rows, TILE_ROWS) * nd_ceil_div(task->outputs, TILE_OUTPUTS);
    const double per_weight = 0.1 + 0.02 * ND_MIN(task->rows, TILE_ROWS);
    return nd_parallel_for(stream, tiles, per_weight * TILE_OUTPUTS * (task->depth + 8),
                           linear_piece, &job);
}

/* ---- Sparse times dense ----
 *
 * The triples are sorted by counting. A piece is a stretch of one row of y. */

typedef struct {
    const nd_stream *stream;
    nd_spmm_task task;
    int64_t *starts; /* of each row's part of order, and then its end */
    int64_t *order;
} spmm_job;

static nd_status take_triples(nd_stream *stream, const nd_triples_task *task)
{
    for (int64_t i = 0; i < task->count; i++) {
        ND_POLL_CANCELLED(stream, i);
        int found = nd_take_triple(task, i);
        found |= nd_triple_is_out_of_order(task->triples, i) << ND_OUT_OF_ORDER;
        for (int kind = 0; found >> kind; kind++)
            if (found >> kind & 1)
                *task->findings[kind] = ND_MIN(*task->findings[kind], (uint64_t)i);
    }
    return nd_ok();
}

static nd_status sort_by_row(nd_stream *stream, const spmm_job *job)
{
    const nd_spmm_task *task = &job->task;
    ND_TRY(nd_stream_fill(stream, job->starts, 0, (task->rows + 1) * sizeof *job->starts));
    for (int64_t i = 0; i < task->count; i++) {
        ND_POLL_CANCELLED(stream, i);
        job->starts[task->triples[i].row]++;
    }
    for (int64_t row = 0; row < task->rows; row++) {
        ND_POLL_CANCELLED(stream, row);
        job->starts[row + 1] += job->starts[row];
    }
    for (int64_t i = task->count - 1; i >= 0; i--) {
        ND_POLL_CANCELLED(stream, i);
        job->order[--job->starts[task->triples[i].row]] = i;
    }
    return nd_ok();
}

/* Part of a row of b: where it lies if that will do, and otherwise in room. */
static const float *factors_of(const nd_spmm_task *task, int64_t k, int64_t column, int count,
                               float *restrict room)
{
    if (!task->transposed && task->b_dtype != ND_I8)
        return nd_widen(task->b_dtype, task->b, k * task->columns + column, count, room);
    for (int n = 0; n < count; n++)
        room[n] = nd_spmm_factor(task, task->b_dtype, k, column + n);
    return room;
}

ND_PER_LEVEL static void spmm_piece(const void *context, int64_t index)
{
    const spmm_job *job = context;
    const nd_spmm_task *task = &job->task;
    const int64_t across = nd_ceil_div(task->columns, STRETCH);
    const int64_t row = index / across, column = index % across * STRETCH;
    const int count = ND_MIN(task->columns - column, STRETCH);
    _Alignas(64) float sums[STRETCH], room[STRETCH];
    memset(sums, 0, count * sizeof *sums);
    for (int64_t i = job->starts[row]; i < job->starts[row + 1]; i++) {
        if (i % 1024 == 0 && nd_stream_is_cancelled(job->stream)) return;
        const nd_triple triple = task->triples[job->order[i]];
        const float *factors = factors_of(task, triple.column, column, count, room);
        for (int n = 0; n < count; n++)
            sums[n] += triple.value * factors[n];
    }
    if (!task->b_absmax && !task->adds)
        nd_narrow(task->y_dtype, task->y, row * task->columns + column, count, sums);
    else
        for (int n = 0; n < count; n++)
            nd_spmm_finish(task, row, column + n, sums[n]);
}

static size_t spmm_workspace(const nd_spmm_task *task)
{
    return (task->rows + 1 + task->count) * sizeof(int64_t);
}

static nd_status spmm(nd_stream *stream, const nd_spmm_task *task, void *workspace)
{
    const spmm_job job = {stream, *task, workspace, (int64_t *)workspace + task->rows + 1};
    ND_TRY(sort_by_row(stream, &job));
    const double per_column = 2 + 0.3 * task->count / task->rows;
    return nd_parallel_for(stream, task->rows * nd_ceil_div(task->columns, STRETCH),
                           per_column * ND_MIN(task->columns, STRETCH), spmm_piece, &job);
}

const nd_matmul_kernels nd_matmul_cpu = {linear_workspace, linear, take_triples, spmm_workspace,
                                         spmm};
