/* The arithmetic of single elements, for both back ends. */
#pragma once

#include "common/element.h"
#include "kernels/int8/int8.h"

/* ---- Floats to codes ---- */

/* What is not finite counts as an outlier, so only outliers need a second look. */
ND_MATH bool nd_int8_is_outlier(float x, float limit)
{
    return !(fabsf(x) < limit);
}

ND_MATH float nd_int8_inlier(float x, float limit)
{
    return nd_int8_is_outlier(x, limit) ? 0 : x;
}

/* To nearest, ties to even, within least..127. */
ND_MATH int8_t nd_int8_round(float value, float least)
{
    const float raised = value > least ? value : least, clamped = raised < 127 ? raised : 127;
    /* Beside 1.5 * 2^23, f32's spacing is 1, so the addition does the rounding. */
    return (int8_t)nd_f32_bits(clamped + 0x1.8p23f);
}

/* 127 / absmax, as two factors: for a tiny absmax the quotient alone would overflow. */
typedef struct {
    float lift, factor;
} nd_int8_scale;

ND_MATH nd_int8_scale nd_int8_scale_for(float absmax)
{
    const float lift = absmax < 0x1p-64f ? 0x1p64f : 1;
    const nd_int8_scale scale = {lift, absmax > 0 ? 127 / (absmax * lift) : 0};
    return scale;
}

ND_MATH int8_t nd_int8_encode(float inlier, nd_int8_scale scale)
{
    return nd_int8_round(inlier * scale.lift * scale.factor, -127);
}

/* ---- Sums to results ---- */

ND_MATH float nd_int8_entry(const nd_int8_vector *vector, int64_t batch, int64_t i, float absent)
{
    if (!vector->data) return absent;
    return nd_load_f32(vector->dtype, vector->data, batch * vector->stride + i);
}

/* What a code of 1 stands for. */
ND_MATH float nd_int8_step(const nd_int8_vector *absmax, int64_t batch, int64_t i)
{
    return nd_int8_entry(absmax, batch, i, 127) * (1.0f / 127);
}

/* The steps meet first, so that a huge one and a tiny one cancel. Should they overflow, a sum of 0
 * still gives 0. */
ND_MATH float nd_int8_decode(int32_t sum, float row_step, float column_step, float bias)
{
    return sum ? (float)sum * (row_step * column_step) + bias : bias;
}

ND_MATH int8_t nd_int8_saturate(int32_t sum, float scale)
{
    return nd_int8_round((float)sum * scale, -128);
}

/* ---- Triples ---- */

ND_MATH int nd_int8_chunk_length(const nd_int8_floats *x, int64_t chunk)
{
    const int64_t left = nd_int8_elements(x->extent) - chunk * ND_INT8_CHUNK;
    return (int)ND_MIN(left, (int64_t)ND_INT8_CHUNK);
}

/* Element i of x goes to place at. */
ND_MATH void nd_int8_put_triple(const nd_int8_triples *task, int64_t at, int64_t i, float value)
{
    task->rows[at] = (int32_t)(i / task->x.extent.columns);
    task->columns[at] = (int32_t)(i % task->x.extent.columns);
    nd_store_f32(task->x.dtype, task->values, at, value);
}

/* ---- Moves ---- */

ND_MATH int64_t nd_int8_row_offset(nd_int8_storage storage, int64_t r)
{
    switch (storage.layout) {
    case ND_ROW: return r * storage.columns;
    case ND_COL: return r;
    case ND_COL32: return 32 * r;
    case ND_COL_TURING: return 256 * (r / 8) + 128 * (r % 2) + 4 * (r % 8 / 2);
    default: return 1024 * (r / 32) + 32 * (8 * (r % 8 / 2) + 2 * (r % 32 / 8) + r % 2);
    }
}

ND_MATH int64_t nd_int8_column_offset(nd_int8_storage storage, int64_t c)
{
    if (storage.layout == ND_ROW) return c;
    if (storage.layout == ND_COL) return c * storage.rows;
    const int64_t j = c % 32, panel = (c - j) * storage.rows;
    return panel + (storage.layout == ND_COL_TURING ? 16 * (j / 4) + j % 4 : j);
}

/* In place of an offset in the source. Both leave a zero in the copy. */
enum { ND_INT8_PADDING = -1, ND_INT8_BAD_PICK = -2 };

/* r and c are the copy's. */
ND_MATH int64_t nd_int8_source_of_row(const nd_int8_move *task, int64_t r)
{
    if (r >= task->extent.rows) return ND_INT8_PADDING;
    return task->transpose ? nd_int8_column_offset(task->from, r)
                           : nd_int8_row_offset(task->from, r);
}

ND_MATH int64_t nd_int8_source_of_column(const nd_int8_move *task, int64_t c)
{
    if (c >= task->extent.columns) return ND_INT8_PADDING;
    if (task->transpose) return nd_int8_row_offset(task->from, c);
    if (!task->picks) return nd_int8_column_offset(task->from, c);
    const int64_t pick = ((const volatile int64_t *)task->picks)[c]; /* read only once */
    if (pick < 0 || pick >= task->source_columns) return ND_INT8_BAD_PICK;
    return nd_int8_column_offset(task->from, pick);
}

ND_MATH nd_int8_extent nd_int8_padded_extent(const nd_int8_move *task)
{
    const nd_int8_extent extent = {task->extent.batches, task->to.rows, task->to.columns};
    return extent;
}
