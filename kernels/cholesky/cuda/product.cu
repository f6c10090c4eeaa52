/* The blocked routes' matrix products, by cuBLAS in the matrices' own precision. */
#include <algorithm>

#include "kernels/cholesky/cuda/stages.cuh"

namespace nd::cholesky
{
namespace
{

constexpr int64_t most_matrices = 32768; /* cuBLAS lays the batch along a grid's short side */
constexpr int64_t most_depth = 2048;     /* rounding error grows with the length of one sum */
constexpr double most_work = 4e8;        /* multiply-adds a processor: about two milliseconds */

constexpr float minus_one32 = -1, one32 = 1;
constexpr double minus_one64 = -1, one64 = 1;

/* cuBLAS is column-major, so to it a row-major view is a transposed one. */
cublasOperation_t operation(const view &v)
{
    return v.row_stride == 1 ? CUBLAS_OP_N : CUBLAS_OP_T;
}

int pitch(const view &v)
{
    return static_cast<int>(std::max(v.row_stride, v.column_stride));
}

cublasStatus_t call_general(cublasHandle_t blas, const product &task)
{
    if (task.c.row_stride != 1)
        return call_general(blas, {task.c.transposed(), task.b.transposed(), task.a.transposed(),
                                   task.batch, task.columns, task.rows, task.depth});
    const bool single = task.c.dtype == ND_F32;
    const void *const minus_one = single ? static_cast<const void *>(&minus_one32) : &minus_one64;
    const void *const one = single ? static_cast<const void *>(&one32) : &one64;
    const cudaDataType type = single ? CUDA_R_32F : CUDA_R_64F;
    return cublasGemmStridedBatchedEx(
        blas, operation(task.a), operation(task.b), static_cast<int>(task.rows),
        static_cast<int>(task.columns), static_cast<int>(task.depth), minus_one, task.a.data, type,
        pitch(task.a), task.a.matrix_stride, task.b.data, type, pitch(task.b), task.b.matrix_stride,
        one, task.c.data, type, pitch(task.c), task.c.matrix_stride, static_cast<int>(task.batch),
        single ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_64F, CUBLAS_GEMM_DEFAULT);
}

cublasStatus_t call_symmetric(cublasHandle_t blas, const product &task)
{
    const view &a = task.a, &c = task.c;
    const auto fill = c.row_stride == 1 ? CUBLAS_FILL_MODE_LOWER : CUBLAS_FILL_MODE_UPPER;
    const int n = static_cast<int>(task.rows), depth = static_cast<int>(task.depth);
    if (c.dtype == ND_F32)
        return cublasSsyrk(blas, fill, operation(a), n, depth, &minus_one32,
                           reinterpret_cast<float *>(a.data), pitch(a), &one32,
                           reinterpret_cast<float *>(c.data), pitch(c));
    return cublasDsyrk(blas, fill, operation(a), n, depth, &minus_one64,
                       reinterpret_cast<double *>(a.data), pitch(a), &one64,
                       reinterpret_cast<double *>(c.data), pitch(c));
}

/* Pedantic for f32, so that no environment variable can turn it into TF32. The handle has other
 * users. */
nd_status call_blas(cublasHandle_t blas, const product &task)
{
    if (task.c.dtype == ND_F32) cublasSetMathMode(blas, CUBLAS_PEDANTIC_MATH);
    const cublasStatus_t result =
        task.symmetric ? call_symmetric(blas, task) : call_general(blas, task);
    cublasSetMathMode(blas, CUBLAS_DEFAULT_MATH);
    return nd_cublas_check(result, "multiplying matrices");
}

using dimension = int64_t product::*;

/* The size to halve before the product is one short launch, or null. */
dimension oversized(const nd_device *device, const product &task)
{
    /* A thin product is bound by memory, and takes as long as one this wide. */
    const auto cost = [](int64_t size) { return static_cast<double>(std::max<int64_t>(size, 32)); };
    const double work =
        static_cast<double>(task.batch * task.depth) * cost(task.rows) * cost(task.columns);
    const int slowness = task.c.dtype == ND_F64 ? device->f64_slowness : 1;
    if (task.depth > most_depth) return &product::depth;
    if (task.symmetric) return nullptr;
    if (task.batch <= most_matrices && work * slowness <= most_work * device->processors)
        return nullptr;
    if (task.batch > 1) return &product::batch;
    return task.rows > task.columns ? &product::rows : &product::columns;
}

} // namespace

nd_status subtract_product(const nd_device *device, cublasHandle_t blas, const product &task)
{
    const dimension size = oversized(device, task);
    if (!size) return call_blas(blas, task);

    const int64_t half = task.*size / 2, step = half > block_order ? block_order : 1;
    product head = task, tail = task, skip{};
    head.*size = skip.*size = nd_round_up(half, step);
    tail.*size -= skip.*size;
    tail.c = task.c.from(skip.batch, skip.rows, skip.columns);
    tail.a = task.a.from(skip.batch, skip.rows, skip.depth);
    tail.b = task.b.from(skip.batch, skip.depth, skip.columns);
    ND_TRY(subtract_product(device, blas, head));
    return subtract_product(device, blas, tail);
}

} // namespace nd::cholesky
