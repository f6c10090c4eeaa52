/* The operations that touch only the diagonal. */
#include "kernels/cholesky/cuda/dispatch.cuh"
#include "kernels/cholesky/cuda/stages.cuh"

namespace nd::cholesky
{
namespace
{

constexpr unsigned threads = 256;
constexpr int sector = 8; /* a lone element costs as much as this many adjacent ones */

/* log det of each matrix from its factor.
 * Mapping: a warp a matrix, or part of one when n is small.
 * Traffic: one sector for each diagonal element.
 * Bound:   memory latency, or the f64 logarithm.
 * Order:   each lane sums its elements in turn and the lanes meet in a fixed tree. */
template <typename T>
__global__ void logdet_kernel(const T *factor, int64_t batch, int64_t n, T *out,
                              int64_t first_block)
{
    const int64_t matrix = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
    double sum = 0;
    for (int64_t i = threadIdx.x; matrix < batch && i < n; i += blockDim.x)
        sum += log(fabs(static_cast<double>(factor[(matrix * n + i) * n + i])));
    for (unsigned distance = blockDim.x / 2; distance > 0; distance /= 2)
        sum += warp_shuffle_xor(sum, distance);
    if (matrix < batch && threadIdx.x == 0) out[matrix] = static_cast<T>(2 * sum);
}

/* Scales and shifts the diagonals.
 * Mapping: a thread an element.
 * Traffic: one sector read and written for each.
 * Bound:   memory bandwidth. */
template <typename T>
__global__ void shift_kernel(T *a, int64_t rows, int64_t n, double scale, double shift,
                             int64_t first_block)
{
    const int64_t row = first_block * threads + grid_index();
    if (row >= rows) return;
    T &element = a[row * n + row % n];
    element = static_cast<T>(element * scale + shift);
}

} // namespace

nd_status logdet(nd_stream *stream, const nd_matrices *matrices, const void *factor, void *out)
{
    const int64_t batch = matrices->batch, n = matrices->n;
    const unsigned lanes = lanes_for(n), each = threads / lanes;
    const long_grid grid{
        nd_ceil_div(batch, each), per_launch(stream, each * (n + 1) * sector), {lanes, each}};
    return with_dtype<float, double>(matrices->dtype, [&](auto real) {
        using T = decltype(real);
        return launch_blocks<logdet_kernel<T>>(stream, grid, static_cast<const T *>(factor), batch,
                                               n, static_cast<T *>(out));
    });
}

nd_status shift_diagonal(nd_stream *stream, const nd_matrices *matrices, void *a, double scale,
                         double shift)
{
    const int64_t rows = matrices->batch * matrices->n;
    const long_grid grid{nd_ceil_div(rows, threads), per_launch(stream, threads * sector), threads};
    return with_dtype<float, double>(matrices->dtype, [&](auto real) {
        using T = decltype(real);
        return launch_blocks<shift_kernel<T>>(stream, grid, static_cast<T *>(a), rows, matrices->n,
                                              scale, shift);
    });
}

} // namespace nd::cholesky
