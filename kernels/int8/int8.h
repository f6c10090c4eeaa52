/* Int8 quantization, products and layouts. Floats are f32, f16 or bf16. Pointers are the stream's
 * device's, any size may be 0, and work is queued and not waited for.
 *
 * Another process may be writing an input. That can spoil results, but no position or count that
 * comes from an input is used unchecked. */
#pragma once

#include "common/dtype.h"
#include "kernels/device/device.h"

ND_BEGIN_C

enum {
    ND_INT8_MAX_DEPTH = 131071, /* the most products of int8 whose sum always fits an int32 */
    ND_INT8_CHUNK = 2048,       /* elements whose outliers are counted together */
};

/* A batch of matrices. */
typedef struct {
    int64_t batches, rows, columns;
} nd_int8_extent;

/* Where a matrix keeps its elements. In every layout, an element's position is the sum of an offset
 * for its row and an offset for its column. */
typedef enum { ND_ROW, ND_COL, ND_COL32, ND_COL_TURING, ND_COL_AMPERE } nd_int8_layout;

typedef struct {
    nd_int8_layout layout;
    int64_t rows, columns; /* with the padding */
} nd_int8_storage;

ND_MATH nd_int8_storage nd_int8_storage_for(nd_int8_layout layout, int64_t rows, int64_t columns)
{
    const int band = layout == ND_COL_AMPERE ? 32 : layout == ND_COL_TURING ? 8 : 1;
    const int panel = layout == ND_ROW || layout == ND_COL ? 1 : 32;
    const nd_int8_storage storage = {layout, nd_round_up(rows, band), nd_round_up(columns, panel)};
    return storage;
}

/* ---- Quantization ---- */

typedef struct {
    nd_int8_extent extent;
    nd_dtype dtype;
    const void *data;
    float limit; /* the least magnitude of an outlier; infinity for none */
} nd_int8_floats;

typedef struct {
    nd_int8_floats x;
    uint64_t *first_bad; /* lowered to the first element that is not finite */
    float *row_absmax;
    /* The rest are optional. q_col needs q_row and col_absmax. */
    float *col_absmax; /* of each matrix */
    int64_t *row_outliers;
    uint32_t *marks; /* zeroed by the caller; a bit is set for each column with an outlier */
    int8_t *q_row, *q_col;
} nd_int8_quantization;

/* Counts the marked columns; given a list, also fills it and zeroes those columns of q. */
typedef struct {
    int64_t rows, columns;
    const uint32_t *marks;
    int64_t *count;
    int64_t *list;
    int64_t capacity; /* of the list, and at least the count */
    int8_t *q;
} nd_int8_marked;

/* Outliers as triples, in the order of x. Rows count through the batch. */
typedef struct {
    nd_int8_floats x;
    int64_t *starts; /* of each chunk's triples, and then their total */
    int32_t *rows, *columns;
    void *values; /* of the dtype of x */
} nd_int8_triples;

/* ---- Products ---- */

/* A float for each row or each column of a batch, or none if data is NULL. */
typedef struct {
    nd_dtype dtype;
    const void *data;
    int64_t stride; /* between batches; 0 to serve them all */
} nd_int8_vector;

/* Adds the sum over the listed k of x[m, k] * w[n, k] * col_scale[n] / 127, in a batch of one. */
typedef struct {
    const int64_t *list, *count; /* NULL for none */
    int64_t depth;
    const void *x; /* of the result's dtype */
    const int8_t *w;
} nd_int8_outliers;

/* What becomes of a batch of integer sums, by dtype:
 *   i32     the sum
 *   i8      sum * row_scale, rounded and saturated
 *   floats  sum * (row_scale / 127) * (col_scale / 127) + bias + the outliers' part */
typedef struct {
    nd_int8_extent extent;
    nd_dtype dtype;
    void *data;
    nd_int8_vector row_scale, col_scale, bias;
    nd_int8_outliers outliers;
} nd_int8_result;

/* Matrices with a line of depth elements for each row of the result, or for each column. */
typedef struct {
    const int8_t *data;
    nd_int8_layout layout; /* ND_ROW if the lines are contiguous, and otherwise ND_COL */
    bool shared;           /* one matrix serves every batch */
} nd_int8_operand;

typedef struct {
    nd_int8_result result; /* not empty */
    int64_t depth;         /* at most ND_INT8_MAX_DEPTH */
    nd_int8_operand a, b;
} nd_int8_product;

/* ---- Layouts ---- */

/* Copies matrices into another layout, and zeroes its padding. */
typedef struct {
    nd_int8_extent extent; /* of the copies, without padding */
    nd_dtype dtype;        /* i8 or i32 */
    const void *src;
    void *dst;
    nd_int8_storage from, to;
    bool transpose;
    /* Optional, and not with transpose: the source's column for each of the copy's. */
    const int64_t *picks;
    int64_t source_columns;
    uint64_t *first_bad; /* lowered to the first pick that is out of range */
} nd_int8_move;

typedef struct {
    nd_status (*quantize)(nd_stream *stream, const nd_int8_quantization *task);
    /* There is at least one column. */
    nd_status (*take_out_columns)(nd_stream *stream, const nd_int8_marked *task);
    /* The first fills starts. The second fills exactly the triples that starts allots, with zeros
     * where x no longer has an outlier. x is not empty. */
    nd_status (*count_triples)(nd_stream *stream, const nd_int8_triples *task);
    nd_status (*fill_triples)(nd_stream *stream, const nd_int8_triples *task);
    /* The workspace is aligned to 256 bytes. */
    size_t (*product_workspace)(const nd_int8_product *task);
    nd_status (*multiply)(nd_stream *stream, const nd_int8_product *task, void *workspace);
    /* From sums of i8 or i32 to a result of floats, which is not empty. */
    nd_status (*dequantize)(nd_stream *stream, const nd_int8_result *result, nd_dtype dtype,
                            const void *sums);
    nd_status (*move)(nd_stream *stream, const nd_int8_move *task);
} nd_int8_kernels;

extern const nd_int8_kernels nd_int8_cpu, nd_int8_cuda;

static inline const nd_int8_kernels *nd_int8_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_int8_cpu, &nd_int8_cuda);
}

ND_MATH int64_t nd_int8_elements(nd_int8_extent extent)
{
    return extent.batches * extent.rows * extent.columns;
}

ND_MATH int64_t nd_int8_chunks(nd_int8_extent extent)
{
    return nd_ceil_div(nd_int8_elements(extent), ND_INT8_CHUNK);
}

ND_END_C
