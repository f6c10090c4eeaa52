/* The probe for singular matrices: its start on small factors, and its verdict after each round. */
#include "kernels/cholesky/cuda/probe.cuh"
#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/cholesky/cuda/strip.cuh"

namespace nd::cholesky
{
namespace
{

constexpr unsigned judge_threads = 1024;
constexpr int judge_depth = 4; /* rows whose loads a thread has in flight */

/* For the whole block, so that few stores cross the bus. It is a barrier too. */
__device__ void raise_alarm(uint8_t *alarm, bool wanted)
{
    if (__syncthreads_or(wanted) && threadIdx.x == 0) *alarm = 1;
}

/* Starts the rows of count packed triangles, a thread to a row. True if this thread's show that
 * a matrix is singular. */
template <typename T>
__device__ bool start_rows(const nd_probe_task &task, const T *triangles, int64_t first, int count)
{
    const int n = static_cast<int>(task.matrices.n);
    bool singular = false;
    for (int item = threadIdx.x; item < count * n; item += strip_threads) {
        const int held = item / n, row = item % n;
        const T *const elements = triangles + held * row_start(n) + row_start(row);
        const T weight = 1 / elements[row];
        T squares = 0;
#pragma unroll 8
        for (int column = 0; column <= row; column++)
            squares = fma(elements[column] * weight, elements[column] * weight, squares);
        singular |= start_row(task, first + held, row, elements[row], squares).singular;
    }
    return singular;
}

/* Round 0 up to its verdict, for n <= Order, and with it the one column that `own` may have.
 * Mapping: as in substitute.cu, with one team for the probe's vector and one for the caller's.
 * Traffic: each triangle is read once, and so is what lies above it.
 * Bound:   reading the matrices, and then the chain of substitution. */
template <typename T, int Order>
__global__ void __launch_bounds__(strip_threads, 2)
    start_kernel(const __grid_constant__ nd_probe_task task, systems own, int per_block,
                 int64_t first_block)
{
    using vector = strip<T, Order, 1>;
    T *const triangles = dynamic_shared<T>();
    const int64_t first = (first_block + blockIdx.x) * per_block;
    const int count = static_cast<int>(ND_MIN(own.batch - first, per_block));
    const int n = static_cast<int>(own.n);
    fetch_triangles<T, vector::side>(triangles, own.lower, first, count, n);

    constexpr int sharers = ND_MIN(ND_MAX(Order * Order / 16, warp_size), strip_threads);
    bool filled = false;
    for (int held = threadIdx.x / sharers; task.above && held < count;
         held += strip_threads / sharers)
        filled |= is_filled_above<T, Order, sharers>(own.lower, first + held, n, 0, 0);
    __pipeline_wait_prior(0);
    raise_alarm(task.above, filled);
    raise_alarm(&task.alarms->singular, start_rows(task, triangles, first, count));

    const int team = threadIdx.x / vector::side, held = team >> own.columns;
    const bool callers = team & own.columns, real = held < count;
    if (!warp_any(real)) return;
    const T *const b = static_cast<T *>(callers ? own.b.data : task.b) + (first + held) * n;
    T *const x = static_cast<T *>(callers ? own.x.data : task.x) + (first + held) * n;
    vector part{static_cast<int>(threadIdx.x % vector::side), n,
                triangles + min(held, count - 1) * row_start(n)};
#pragma unroll
    for (int i = 0, row = part.lane; i < vector::cells; i++, row += vector::side)
        part.cell[i][0] = real && row < n ? b[row] : 0;
    part.template sweep<true>();
    part.template sweep<false>();
#pragma unroll
    for (int i = 0, row = part.lane; i < vector::cells; i++, row += vector::side)
        if (real && row < n) x[row] = part.cell[i][0];
}

/* For the whole block, whose threads share sums in groups of `parts` adjacent ones. The first of a
 * group gets its sums, added in a fixed tree. */
__device__ nd_probe_sums sum_over_parts(nd_probe_sums sums, unsigned parts)
{
    __shared__ nd_probe_sums partial[judge_threads];
    const unsigned part = threadIdx.x % parts;
    for (unsigned distance = parts / 2; distance > 0; distance /= 2) {
        if (part >= distance && part < 2 * distance) partial[threadIdx.x] = sums;
        __syncthreads();
        if (part >= distance) continue;
        const nd_probe_sums other = partial[threadIdx.x + distance];
        sums = {sums.rr + other.rr, sums.rz + other.rz, sums.zz + other.zz};
    }
    return sums;
}

/* Judges each matrix by its solution, and writes the next right-hand side.
 * Mapping: up to a block shares a matrix.
 * Traffic: three vectors are read and one is written.
 * Bound:   the launch, and memory latency. */
template <typename T>
__global__ void __launch_bounds__(judge_threads)
    judge_kernel(const __grid_constant__ nd_probe_task task, unsigned parts, int64_t first_block)
{
    const unsigned part = threadIdx.x % parts;
    const int64_t matrix = ((first_block + blockIdx.x) * judge_threads + threadIdx.x) / parts;
    const bool real = matrix < task.matrices.batch;
    const int64_t end = real ? (matrix + 1) * task.matrices.n : 0;
    nd_probe_sums sums{};
    for (int64_t first = matrix * task.matrices.n + part; first < end;
         first += judge_depth * parts) {
        T scales[judge_depth], b[judge_depth], x[judge_depth];
#pragma unroll
        for (int i = 0; i < judge_depth; i++) {
            const int64_t at = first + i * parts;
            scales[i] = at < end ? static_cast<const T *>(task.scales)[at] : 0;
            b[i] = at < end ? static_cast<const T *>(task.b)[at] : 0;
            x[i] = at < end ? static_cast<const T *>(task.x)[at] : 0;
        }
#pragma unroll
        for (int i = 0; i < judge_depth; i++)
            if (const int64_t at = first + i * parts; at < end)
                static_cast<T *>(task.b)[at] = nd_sum_row(&task, scales[i], b[i], x[i], &sums);
    }
    sums = sum_over_parts(sums, parts);
    const nd_probe_alarms verdict =
        real && part == 0 ? nd_judge_matrix(&task, matrix, sums) : nd_probe_alarms{};
    raise_alarm(&task.alarms->singular, verdict.singular);
    raise_alarm(&task.alarms->doubtful, verdict.doubtful);
}

} // namespace

nd_status start_small_probe(nd_stream *stream, const nd_probe_task &task, const systems &own)
{
    return with_order<8, 16, 32, 64, block_order>(
        task.matrices.dtype, own.n, [&](auto real, auto order) {
            using T = decltype(real);
            constexpr int Order = decltype(order)::value;
            const int64_t teams = strip<T, Order, 1>::teams / (own.columns + 1);
            const int per_block = triangles_that_fit<T>(own.n, std::min(teams, own.batch));
            const int64_t staged = staged_elements<Order>(own.n, per_block);
            const long_grid grid{nd_ceil_div(own.batch, per_block),
                                 per_launch(stream, 2 * staged + teams * Order), strip_threads,
                                 staged * sizeof(T)};
            return launch_blocks<start_kernel<T, Order>>(stream, grid, task, own, per_block);
        });
}

nd_status judge_probe(nd_stream *stream, const nd_probe_task &task)
{
    const int64_t n = task.matrices.n;
    unsigned parts = 1;
    while (parts < judge_threads && int64_t{parts} * judge_depth < n)
        parts *= 2;
    const unsigned each = judge_threads / parts;
    const long_grid grid{nd_ceil_div(task.matrices.batch, each), per_launch(stream, 4 * each * n),
                         judge_threads};
    return with_dtype<float, double>(task.matrices.dtype, [&](auto real) {
        return launch_blocks<judge_kernel<decltype(real)>>(stream, grid, task, parts);
    });
}

} // namespace nd::cholesky
