/* Reads the matrices of a tensor on the host. */
#pragma once

#include "clients/c/spec.h"
#include "common/element.h"

/* A tensor as square matrices; there are none if it is not square. */
typedef struct {
    nd_dtype dtype;
    const void *data;
    int64_t count, n;
} nd_batch;

static inline nd_batch nd_batch_of(const numd_tensor *tensor)
{
    const nd_spec spec = nd_spec_of(tensor);
    const int rank = tensor->rank;
    if (rank < 2 || tensor->shape[rank - 1] != tensor->shape[rank - 2]) return (nd_batch){0};
    const nd_shape leading = nd_shape_prefix(&spec.shape, rank - 2);
    return (nd_batch){spec.dtype, tensor->data, nd_shape_count(&leading), tensor->shape[rank - 1]};
}

static inline double nd_batch_entry(const nd_batch *b, int64_t matrix, int64_t row, int64_t column)
{
    return nd_load_real(b->dtype, b->data, (matrix * b->n + row) * b->n + column);
}
