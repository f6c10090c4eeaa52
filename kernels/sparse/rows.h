/* A task's blocks, numbered through all its rows, and what is done to one entry of a block. */
#pragma once

#include "common/element.h"
#include "kernels/sparse/sparse.h"

ND_MATH int64_t nd_blocks_in_rows(const nd_sparse_task *task)
{
    return task->rows * nd_pattern_blocks(&task->pattern);
}

/* start and first_entry count through all rows too. */
ND_MATH nd_span nd_span_in_rows(const nd_sparse_task *task, int64_t block)
{
    const int64_t blocks = nd_pattern_blocks(&task->pattern), row = block / blocks;
    nd_span span = nd_pattern_span(&task->pattern, block - row * blocks);
    span.start += row * task->pattern.count;
    span.first_entry += row * nd_pattern_entries(&task->pattern);
    return span;
}

ND_MATH void nd_gather_entry(const nd_sparse_task *task, const nd_span *span, int entry)
{
    const int index = task->indices[span->first_entry + entry];
    const float value =
        index < span->length ? nd_load_f32(task->dense_dtype, task->dense, span->start + index) : 0;
    nd_store_f32(task->value_dtype, task->values, span->first_entry + entry, value);
}

ND_MATH void nd_scatter_entry(const nd_sparse_task *task, const nd_span *span, int entry)
{
    const int index = task->indices[span->first_entry + entry];
    const float value = nd_load_f32(task->value_dtype, task->values, span->first_entry + entry);
    if (index < span->length)
        nd_store_f32(task->dense_dtype, task->dense, span->start + index, value);
}

ND_MATH void nd_zero_entry(const nd_sparse_task *task, const nd_span *span, int entry)
{
    const int index = task->indices[span->first_entry + entry];
    if (index < span->length) nd_store_f32(task->dense_dtype, task->dense, span->start + index, 0);
}
