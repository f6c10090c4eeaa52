/* A task's blocks, numbered through all its rows, and what is done to one slot of a block. */
#pragma once

#include "common/element.h"
#include "kernels/sparse/sparse.h"

ND_MATH int64_t nd_blocks_in_rows(const nd_sparse_task *task)
{
    return task->rows * nd_pattern_blocks(&task->pattern);
}

/* start and first_slot count through all rows too. */
ND_MATH nd_span nd_span_in_rows(const nd_sparse_task *task, int64_t block)
{
    const int64_t blocks = nd_pattern_blocks(&task->pattern), row = block / blocks;
    nd_span span = nd_pattern_span(&task->pattern, block - row * blocks);
    span.start += row * task->pattern.count;
    span.first_slot += row * nd_pattern_slots(&task->pattern);
    return span;
}

ND_MATH void nd_gather_slot(const nd_sparse_task *task, const nd_span *span, int slot)
{
    const int index = task->indices[span->first_slot + slot];
    const float value =
        index < span->length ? nd_load_f32(task->dense_dtype, task->dense, span->start + index) : 0;
    nd_store_f32(task->value_dtype, task->values, span->first_slot + slot, value);
}

ND_MATH void nd_scatter_slot(const nd_sparse_task *task, const nd_span *span, int slot)
{
    const int index = task->indices[span->first_slot + slot];
    const float value = nd_load_f32(task->value_dtype, task->values, span->first_slot + slot);
    if (index < span->length)
        nd_store_f32(task->dense_dtype, task->dense, span->start + index, value);
}

ND_MATH void nd_zero_slot(const nd_sparse_task *task, const nd_span *span, int slot)
{
    const int index = task->indices[span->first_slot + slot];
    if (index < span->length) nd_store_f32(task->dense_dtype, task->dense, span->start + index, 0);
}
