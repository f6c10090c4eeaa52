#include "tests/bench/cholesky/matrices.h"

#include "kernels/common/cuda/launch.cuh"

namespace
{

enum class part { whole, lower, upper };

/* In (0, 1), from a hash of the index. */
__device__ float uniform(uint64_t index)
{
    for (int round = 0; round < 3; round++)
        index = (index ^ index >> 29) * 0x9e3779b97f4a7c15 + 1;
    return (static_cast<float>(index >> 41) + 0.5f) * 0x1p-23f;
}

/* Sets x to normal numbers of variance 1 / n, and a to 0.01 I. */
template <typename T>
__global__ void draw_kernel(T *x, T *a, int64_t count, int64_t n, uint64_t seed)
{
    for (int64_t i = nd::grid_index(); i < count; i += nd::grid_stride()) {
        x[i] = normcdfinvf(uniform((seed << 40) + i)) * rsqrtf(static_cast<float>(n));
        a[i] = i / n % n == i % n ? 0.01 : 0;
    }
}

template <typename T>
__global__ void widen_kernel(const T *from, double *to, int64_t count, int64_t n, part kept)
{
    for (int64_t i = nd::grid_index(); i < count; i += nd::grid_stride()) {
        const int64_t row = i / n % n, column = i % n;
        const bool dropped =
            kept == part::lower ? column > row : kept == part::upper && column < row;
        to[i] = dropped ? 0 : from[i];
    }
}

int64_t elements(const nd_matrices *matrices)
{
    return matrices->batch * matrices->n * matrices->n;
}

/* c += sign x x^T for row-major x, or with upper sign x^T x. */
template <typename T>
nd_status add_gram(nd_stream *stream, const nd_matrices *matrices, T sign, const T *x, T *c)
{
    constexpr bool single = sizeof(T) == sizeof(float);
    constexpr cudaDataType type = single ? CUDA_R_32F : CUDA_R_64F;
    const int n = static_cast<int>(matrices->n);
    const int64_t stride = matrices->n * matrices->n;
    const T one = 1;
    cublasHandle_t blas;
    ND_TRY(nd_cuda_blas(stream, nullptr, 0, &blas));
    return nd_cublas_check(
        cublasGemmStridedBatchedEx(
            blas, matrices->upper ? CUBLAS_OP_N : CUBLAS_OP_T,
            matrices->upper ? CUBLAS_OP_T : CUBLAS_OP_N, n, n, n, &sign, x, type, n, stride, x,
            type, n, stride, &one, c, type, n, stride, static_cast<int>(matrices->batch),
            single ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_64F, CUBLAS_GEMM_DEFAULT),
        "forming a Gram matrix");
}

template <typename T>
nd_status make_typed(nd_stream *stream, const nd_matrices *matrices, uint64_t seed, T *a, T *x)
{
    const int64_t count = elements(matrices);
    ND_TRY(nd::launch<draw_kernel<T>>(stream, nd::strided(stream, count), x, a, count, matrices->n,
                                      seed));
    return add_gram<T>(stream, matrices, 1, x, a);
}

nd_status widen(nd_stream *stream, const nd_matrices *matrices, const void *from, double *to,
                part kept)
{
    const int64_t count = elements(matrices);
    const nd::launch_shape shape = nd::strided(stream, count);
    if (matrices->dtype == ND_F32)
        return nd::launch<widen_kernel<float>>(stream, shape, static_cast<const float *>(from), to,
                                               count, matrices->n, kept);
    return nd::launch<widen_kernel<double>>(stream, shape, static_cast<const double *>(from), to,
                                            count, matrices->n, kept);
}

nd_status norm(nd_stream *stream, const double *values, int64_t count, double *out)
{
    cublasHandle_t blas;
    ND_TRY(nd_cuda_blas(stream, nullptr, 0, &blas));
    /* cuBLAS's norm needs scratch memory, and setting the stream gives it back its own. */
    ND_TRY(nd_cublas_check(cublasSetStream(blas, nd_cuda_stream(stream)), "taking a norm"));
    return nd_cublas_check(cublasDnrm2(blas, static_cast<int>(count), values, 1, out),
                           "taking a norm");
}

} // namespace

nd_status make_dense(nd_stream *stream, const nd_matrices *matrices, uint64_t seed, void *a,
                     void *scratch)
{
    if (matrices->dtype == ND_F32)
        return make_typed(stream, matrices, seed, static_cast<float *>(a),
                          static_cast<float *>(scratch));
    return make_typed(stream, matrices, seed, static_cast<double *>(a),
                      static_cast<double *>(scratch));
}

nd_status find_residual(nd_stream *stream, const nd_matrices *matrices, const void *a,
                        const void *factor, double *scratch, double *out)
{
    const int64_t count = elements(matrices);
    double *difference = scratch, *triangle = scratch + count, size, error;
    ND_TRY(widen(stream, matrices, a, difference, part::whole));
    ND_TRY(widen(stream, matrices, factor, triangle, matrices->upper ? part::upper : part::lower));
    ND_TRY(norm(stream, difference, count, &size));
    ND_TRY(add_gram<double>(stream, matrices, -1, triangle, difference));
    ND_TRY(norm(stream, difference, count, &error));
    *out = error / size;
    return nd_ok();
}
