/* The index arithmetic of to_row_major, for both back ends. */
#pragma once

#include "common/shape.h"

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
