/* Products of low-precision matrices: a linear layer with a dense or a four-bit weight, and a
 * sparse matrix times a dense one. Sums are f32, in an order that the sizes and the card fix.
 *
 * Pointers are the stream's device's and aligned to 16 bytes, workspaces to 256. Floats are f32,
 * f16 or bf16. Work is queued and not waited for. */
#pragma once

#include "common/element.h"
#include "kernels/quant/quant.h"

ND_BEGIN_C

/* y = x * weight^T + bias. Only depth may be 0. */
typedef struct {
    int64_t rows, outputs, depth;
    nd_dtype dtype;      /* of everything but a packed weight */
    const void *x;       /* [rows, depth] */
    const void *dense;   /* the weight, [outputs, depth]; or NULL */
    nd_quantized packed; /* the weight otherwise: four-bit, with an absmax */
    const void *bias;    /* [outputs], or NULL */
    void *y;             /* [rows, outputs] */
} nd_linear_task;

ND_MATH void nd_linear_finish(const nd_linear_task *task, int64_t row, int64_t output, float sum)
{
    if (task->bias) sum += nd_load_f32(task->dtype, task->bias, output);
    nd_store_f32(task->dtype, task->y, row * task->outputs + output, sum);
}

/* An element of a sparse matrix. */
typedef struct {
    int64_t row, column;
    float value;
} nd_triple;

/* The words that taking triples lowers, each to the first triple of its kind. */
enum { ND_BAD_ROW, ND_BAD_COLUMN, ND_OUT_OF_ORDER, ND_TRIPLE_FINDINGS };

/* Copies a caller's three lists, which may be changing, into triples that can be trusted. */
typedef struct {
    int64_t count, height, width;
    nd_dtype row_dtype, column_dtype, value_dtype;
    const void *rows, *columns, *values;
    nd_triple *triples;
    uint64_t *findings[ND_TRIPLE_FINDINGS];
} nd_triples_task;

/* Returns a bit for each bad index. The triple is read once, so what is kept is what was judged. */
ND_MATH int nd_take_triple(const nd_triples_task *task, int64_t i)
{
    const nd_triple triple = {nd_load_integer(task->row_dtype, task->rows, i),
                              nd_load_integer(task->column_dtype, task->columns, i),
                              nd_load_f32(task->value_dtype, task->values, i)};
    task->triples[i] = triple;
    return (triple.row < 0 || triple.row >= task->height) << ND_BAD_ROW |
           (triple.column < 0 || triple.column >= task->width) << ND_BAD_COLUMN;
}

ND_MATH bool nd_triple_is_out_of_order(const nd_triple *triples, int64_t i)
{
    return i > 0 && triples[i - 1].row > triples[i].row;
}

/* y = a * b, or y += a * b. Only count and depth may be 0. */
typedef struct {
    int64_t rows, columns, depth, count;
    nd_triple *triples; /* a, [rows, depth]: all in range. They may be overwritten. */
    bool ordered;       /* by row */
    nd_dtype b_dtype;   /* a float, or i8 */
    const void *b;      /* [depth, columns], or with transposed [columns, depth] */
    bool transposed;
    const float *b_absmax; /* [columns], or NULL */
    bool adds;
    nd_dtype y_dtype;
    void *y; /* [rows, columns] */
} nd_spmm_task;

/* b_dtype is the task's, apart so that it can be a constant. */
ND_MATH float nd_spmm_factor(const nd_spmm_task *task, nd_dtype b_dtype, int64_t k, int64_t column)
{
    const int64_t i = task->transposed ? column * task->depth + k : k * task->columns + column;
    return b_dtype == ND_I8 ? ((const int8_t *)task->b)[i] : nd_load_f32(b_dtype, task->b, i);
}

ND_MATH void nd_spmm_finish(const nd_spmm_task *task, int64_t row, int64_t column, float sum)
{
    const int64_t i = row * task->columns + column;
    if (task->b_absmax) sum *= task->b_absmax[column] / 127;
    if (task->adds) sum += nd_load_f32(task->y_dtype, task->y, i);
    nd_store_f32(task->y_dtype, task->y, i, sum);
}

typedef struct {
    size_t (*linear_workspace)(const nd_device *device, const nd_linear_task *task);
    nd_status (*linear)(nd_stream *stream, const nd_linear_task *task, void *workspace);

    nd_status (*take_triples)(nd_stream *stream, const nd_triples_task *task);
    size_t (*spmm_workspace)(const nd_spmm_task *task);
    nd_status (*spmm)(nd_stream *stream, const nd_spmm_task *task, void *workspace);
} nd_matmul_kernels;

extern const nd_matmul_kernels nd_matmul_cpu, nd_matmul_cuda;

static inline const nd_matmul_kernels *nd_matmul_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_matmul_cpu, &nd_matmul_cuda);
}

ND_END_C
