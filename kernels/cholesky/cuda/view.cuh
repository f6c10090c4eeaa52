/* Strided views of a batch of matrices.
 *
 * An upper factor U is the lower factor U^T with its strides exchanged, so every stage is written
 * for lower triangles alone. */
#pragma once

#include "kernels/cholesky/cholesky.h"

namespace nd::cholesky
{

/* Strides count elements, and exactly one of row_stride and column_stride is 1 unless the matrices
 * are 1 by 1. A matrix_stride of 0 repeats one matrix. Sizes travel beside a view. */
struct view {
    char *data;
    nd_dtype dtype;
    int64_t matrix_stride, row_stride, column_stride;

    template <typename T>
    __device__ T &at(int64_t matrix, int64_t row, int64_t column) const
    {
        return reinterpret_cast<T *>(data)[offset(matrix, row, column)];
    }

    __host__ __device__ int64_t offset(int64_t matrix, int64_t row, int64_t column) const
    {
        return matrix * matrix_stride + row * row_stride + column * column_stride;
    }

    /* The part whose first element is the given one. */
    view from(int64_t matrix, int64_t row, int64_t column) const
    {
        view part = *this;
        part.data += offset(matrix, row, column) * static_cast<int64_t>(nd_dtype_size(dtype));
        return part;
    }

    __host__ __device__ view transposed() const
    {
        return {data, dtype, matrix_stride, column_stride, row_stride};
    }
};

/* Row-major matrices, one after another. Stages never write through a view of an input. */
inline view packed(const void *data, nd_dtype dtype, int64_t rows, int64_t columns)
{
    return {static_cast<char *>(const_cast<void *>(data)), dtype, rows * columns, columns, 1};
}

/* The view whose lower triangle is the one that holds data. */
inline view as_lower(const nd_matrices &matrices, const void *data)
{
    const view stored = packed(data, matrices.dtype, matrices.n, matrices.n);
    return matrices.upper ? stored.transposed() : stored;
}

} // namespace nd::cholesky
