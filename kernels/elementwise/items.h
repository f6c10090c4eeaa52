/* What the elementwise kernels do to one element, for both back ends. */
#pragma once

#include "kernels/elementwise/elementwise.h"

/* False if the element loses more than rounding. */
ND_MATH bool nd_cast_at(const nd_cast_task *task, int64_t i)
{
    return nd_cast_element(task->to, task->dst, task->from, task->src, i);
}

/* False if element i is bad. It is read once, so what is written is what was judged. */
ND_MATH bool nd_validate_element(const nd_validation_task *task, int64_t i)
{
    if (task->kind == ND_FIND_NAN) return !isnan(nd_load_f32(task->dtype, task->src, i));
    if (task->kind == ND_WIDEN_INDICES) {
        ((int32_t *)task->dst)[i] = ((const uint16_t *)task->src)[i];
        return true;
    }
    const uint16_t largest = (uint16_t)(nd_span_of_entry(&task->pattern, i).length - 1);
    const uint64_t index = (uint64_t)nd_load_index(task->dtype, task->src, i);
    ((uint16_t *)task->dst)[i] = (uint16_t)ND_MIN(index, largest);
    return index <= largest;
}

ND_MATH void nd_multiply_element(nd_dtype dtype, const void *a, const void *b, void *product,
                                 int64_t i)
{
    nd_store_f32(dtype, product, i, nd_load_f32(dtype, a, i) * nd_load_f32(dtype, b, i));
}

/* Where the element with this row-major index lies in column-major order. */
ND_MATH int64_t nd_column_major_index(const nd_shape *shape, int64_t index)
{
    int64_t position = 0;
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        position = position * shape->dims[axis] + index % shape->dims[axis];
        index /= shape->dims[axis];
    }
    return position;
}

ND_MATH void nd_move_element(size_t size, void *dst, int64_t to, const void *src, int64_t from)
{
    switch (size) {
    case 8: ((uint64_t *)dst)[to] = ((const uint64_t *)src)[from]; break;
    case 4: ((uint32_t *)dst)[to] = ((const uint32_t *)src)[from]; break;
    case 2: ((uint16_t *)dst)[to] = ((const uint16_t *)src)[from]; break;
    default: ((uint8_t *)dst)[to] = ((const uint8_t *)src)[from]; break;
    }
}
