/* Passes over whole matrices, before and after the stages that do arithmetic, and over their
 * diagonals. */
#include "kernels/cholesky/cuda/stages.cuh"

namespace nd::cholesky
{
namespace
{

constexpr unsigned threads = 256;
constexpr int sector = 8; /* a lone element costs as much as this many adjacent ones */

/* One lane's share of a row, in memory's own orientation. */
struct row_share {
    int64_t matrix, offset; /* offset is that of the row's first element */
    int row, n;

    /* Sets the columns from begin up to end to value(column), with several loads in flight. */
    template <typename T, typename Value>
    __device__ void set(T *matrices, int begin, int end, Value value) const
    {
        constexpr int depth = 8;
        const int lanes = blockDim.x;
        for (int first = begin / lanes * lanes + threadIdx.x; first < end; first += depth * lanes) {
            T values[depth];
#pragma unroll
            for (int i = 0, c = first; i < depth; i++, c += lanes)
                if (c >= begin && c < end) values[i] = value(c);
#pragma unroll
            for (int i = 0, c = first; i < depth; i++, c += lanes)
                if (c >= begin && c < end) matrices[offset + c] = values[i];
        }
    }
};

template <typename>
struct widen_pass {
    __device__ static void run(const nd_factor_task &task, const row_share &own)
    {
        const float *const from = static_cast<const float *>(task.a) + own.offset;
        const bool upper = task.matrices.upper;
        own.set(static_cast<double *>(task.factor), upper ? own.row : 0,
                upper ? own.n : own.row + 1, [&](int c) { return from[c]; });
    }
};

template <typename T>
struct identity_pass {
    __device__ static void run(void *a, const row_share &own)
    {
        own.set(static_cast<T *>(a), 0, own.n, [&](int c) { return c == own.row; });
    }
};

template <typename T>
struct mirror_pass {
    __device__ static void run(void *a, const row_share &own)
    {
        const int64_t n = own.n;
        const T *const column = static_cast<T *>(a) + own.matrix * n * n + own.row;
        own.set(static_cast<T *>(a), 0, own.row, [&](int c) { return column[c * n]; });
    }
};

/* Runs a pass over the rows of a batch of matrices.
 * Mapping: a warp a row, or part of one when rows are short. A block takes adjacent rows, so the
 *          mirror's reads down a column share their sectors.
 * Traffic: at most one read and one write an element.
 * Bound:   memory bandwidth. */
template <typename Pass, typename Argument>
__global__ void pass_kernel(Argument argument, int64_t batch, int n, int64_t first_block)
{
    const int64_t line = (first_block + blockIdx.x) * blockDim.y + threadIdx.y;
    if (line < batch * n) Pass::run(argument, {line / n, line * n, static_cast<int>(line % n), n});
}

template <template <typename> class Pass, typename Argument>
nd_status run_pass(nd_stream *stream, const nd_matrices &matrices, Argument argument)
{
    const unsigned lanes = lanes_for(matrices.n), rows = threads / lanes;
    const int64_t blocks = nd_ceil_div(matrices.batch * matrices.n, rows);
    const long_grid grid{blocks, per_launch(stream, rows * matrices.n), {lanes, rows}};
    return with_dtype<float, double>(matrices.dtype, [&](auto real) {
        return launch_blocks<pass_kernel<Pass<decltype(real)>, Argument>>(
            stream, grid, argument, matrices.batch, static_cast<int>(matrices.n));
    });
}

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
__device__ void shift_element(const nd_matrices *matrices, T *a, double scale, double shift,
                              int64_t row)
{
    T &element = a[row * matrices->n + row % matrices->n];
    element = static_cast<T>(element * scale + shift);
}

} // namespace

/* Copies the triangles of f32 matrices into f64 ones. */
nd_status widen_triangle(nd_stream *stream, const nd_matrices &matrices, const void *from, void *to)
{
    return run_pass<widen_pass>(stream, matrices, nd_factor_task{matrices, false, from, to});
}

nd_status set_identity(nd_stream *stream, const nd_matrices &matrices, void *a)
{
    return run_pass<identity_pass>(stream, matrices, a);
}

/* Overwrites the lower triangle with the upper, whatever matrices.upper says. */
nd_status mirror_upper(nd_stream *stream, const nd_matrices &matrices, void *a)
{
    return run_pass<mirror_pass>(stream, matrices, a);
}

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
    return with_dtype<float, double>(matrices->dtype, [&](auto real) {
        using T = decltype(real);
        return launch_items<shift_element<T>>(stream, matrices->batch * matrices->n,
                                              per_launch(stream, sector), *matrices,
                                              static_cast<T *>(a), scale, shift);
    });
}

} // namespace nd::cholesky
