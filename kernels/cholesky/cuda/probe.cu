/* The passes before and after each solve that probes for singular matrices. */
#include "kernels/cholesky/cuda/dispatch.cuh"
#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/cholesky/probe.h"

namespace nd::cholesky
{
namespace
{

constexpr unsigned threads = 256;
constexpr int depth = 8; /* loads that a thread has in flight */

/* The power of two, at most `most`, of threads that each take about `each` of n items. */
unsigned sharers_for(int64_t n, int each, unsigned most)
{
    unsigned sharers = 1;
    while (sharers < most && int64_t{sharers} * each < n)
        sharers *= 2;
    return sharers;
}

/* For the whole block, whose threads share sums in groups: a thread is number `part` of `parts`,
 * and the next one is `stride` threads on. Part 0 gets the group's sum, added in a fixed tree. */
__device__ double sum_over_parts(double value, unsigned part, unsigned parts, unsigned stride)
{
    __shared__ double partial[threads];
    for (unsigned distance = parts / 2; distance > 0; distance /= 2) {
        if (part >= distance && part < 2 * distance) partial[threadIdx.x] = value;
        __syncthreads();
        if (part < distance) value += partial[threadIdx.x + distance * stride];
    }
    __syncthreads();
    return value;
}

/* For the whole block, so that few stores cross the bus. */
__device__ void raise_alarm(uint8_t *alarm, bool wanted)
{
    if (__syncthreads_or(wanted) && threadIdx.x == 0) *alarm = 1;
}

/* Measures each row of the factors, and writes the first right-hand sides.
 * Mapping: up to 32 threads share a row. Adjacent lanes go along the row or across the rows,
 *          whichever is adjacent in memory. The longest rows start first.
 * Traffic: the triangle is read once.
 * Bound:   memory bandwidth. */
template <typename T>
__global__ void __launch_bounds__(threads)
    start_kernel(const __grid_constant__ nd_probe_task task, view lower, unsigned parts,
                 int64_t first_block)
{
    const int64_t n = task.matrices.n;
    const unsigned rows = threads / parts, stride = task.matrices.upper ? rows : 1;
    const unsigned part = threadIdx.x / stride % parts;
    const unsigned place = task.matrices.upper ? threadIdx.x % rows : threadIdx.x / parts;
    const int64_t line = (first_block + gridDim.x - 1 - blockIdx.x) * rows + place;
    const int64_t matrix = line / n, row = line - matrix * n;
    const bool real = matrix < task.matrices.batch;

    const T pivot = real ? lower.at<T>(matrix, row, row) : 1;
    T squares = 0;
    for (int64_t first = part; real && first <= row; first += depth * parts) {
        T elements[depth];
#pragma unroll
        for (int i = 0; i < depth; i++) {
            const int64_t column = first + i * parts;
            elements[i] = column <= row ? lower.at<T>(matrix, row, column) : 0;
        }
        const T weight = 1 / pivot;
#pragma unroll
        for (const T element : elements)
            squares = fma(element * weight, element * weight, squares);
    }
    const double sum = sum_over_parts(squares, part, parts, stride);
    raise_alarm(&task.alarms->singular,
                real && part == 0 && nd_start_row(&task, matrix, row, pivot, sum));
}

/* Judges each matrix by its solution, and writes the next right-hand side.
 * Mapping: up to a block shares a matrix.
 * Traffic: three vectors are read and one is written.
 * Bound:   the launch, and memory latency. */
__global__ void __launch_bounds__(threads)
    judge_kernel(const __grid_constant__ nd_probe_task task, unsigned parts, int64_t first_block)
{
    const unsigned part = threadIdx.x % parts;
    const int64_t matrix = ((first_block + blockIdx.x) * threads + threadIdx.x) / parts;
    const bool real = matrix < task.matrices.batch;
    nd_probe_sums sums{};
    for (int64_t row = part; real && row < task.matrices.n; row += parts)
        nd_sum_row(&task, matrix, row, &sums);
    sums = {sum_over_parts(sums.rr, part, parts, 1), sum_over_parts(sums.rz, part, parts, 1),
            sum_over_parts(sums.zz, part, parts, 1)};
    const nd_probe_alarms verdict =
        real && part == 0 ? nd_judge_matrix(&task, matrix, sums) : nd_probe_alarms{};
    raise_alarm(&task.alarms->singular, verdict.singular);
    raise_alarm(&task.alarms->doubtful, verdict.doubtful);
}

} // namespace

nd_status start_probe(nd_stream *stream, const nd_probe_task *task)
{
    const nd_matrices &matrices = task->matrices;
    const unsigned parts = sharers_for(matrices.n, depth, warp_lanes), rows = threads / parts;
    const int64_t blocks = nd_ceil_div(matrices.batch * matrices.n, rows);
    return in_slices(stream, blocks, rows * matrices.n, [&](int64_t first, unsigned count) {
        return with_real(matrices.dtype, [&](auto real) {
            return launch<start_kernel<decltype(real)>>(
                stream, {count, threads}, *task, as_lower(matrices, task->factor), parts, first);
        });
    });
}

nd_status judge_probe(nd_stream *stream, const nd_probe_task *task)
{
    const unsigned parts = sharers_for(task->matrices.n, 2, threads), each = threads / parts;
    return in_slices(stream, nd_ceil_div(task->matrices.batch, each), 4 * each * task->matrices.n,
                     [&](int64_t first, unsigned count) {
                         return launch<judge_kernel>(stream, {count, threads}, *task, parts, first);
                     });
}

} // namespace nd::cholesky
