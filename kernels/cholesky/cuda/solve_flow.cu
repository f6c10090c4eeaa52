/* Substitution with a large triangle and few right-hand sides, in one launch a sweep. */
#include <math_constants.h>

#include "kernels/cholesky/cuda/dispatch.cuh"
#include "kernels/cholesky/cuda/stages.cuh"

namespace nd::cholesky
{
namespace
{

constexpr int order = 64, side = 16, cells = order / side, threads = side * side;
constexpr size_t ticket_bytes = 256;

/* One forward sweep. A backward one is the same, on views whose indices run the other way. */
struct sweep {
    view lower, b, x;
    int n, batch, columns;
    int *tickets; /* starts at -1, like everything else that is filled with ones */
};

/* x starts with all its bits set, and is its own signal: any other value is an answer. */
template <typename T>
__device__ bool is_pending(T value)
{
    std::conditional_t<sizeof(T) == 4, int32_t, int64_t> bits;
    memcpy(&bits, &value, sizeof bits);
    return bits == -1;
}

template <typename T>
__device__ T await(const T &unknown, bool urgent)
{
    T value;
    while (is_pending(value = static_cast<const volatile T &>(unknown)))
        if (!urgent) __nanosleep(500);
    return value;
}

template <typename T, int Width>
struct desk {
    T triangle[order][order + 1];
    T partial[Width][side][order + 1];
    T solved[2][order][Width]; /* two, so that one barrier a tile is enough */
    int ticket;
};

/* A warp solves one column: its lanes hold rows lane and lane + 32, and pass unknowns by shuffle.
 */
template <typename T>
__device__ void substitute_column(T (&rest)[2], const T (&triangle)[order][order + 1])
{
    const int lane = threadIdx.x % warp_lanes;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int own = warp_lanes * half + lane;
        const T scale = T{1} / triangle[own][own];
#pragma unroll 8
        for (int k = 0; k < warp_lanes; k++) {
            const T unknown = __shfl_sync(whole_warp, rest[half] * scale, k);
            if (lane > k)
                rest[half] = fma(-triangle[own][warp_lanes * half + k], unknown, rest[half]);
            if (half == 0) rest[1] = fma(-triangle[own + warp_lanes][k], unknown, rest[1]);
        }
        rest[half] *= scale;
    }
}

/* Mapping: a block solves 64 rows of Width columns. Blocks draw their rows from the top down, so
 *          whoever waits, waits for one that is running. Each thread holds 4 by 4 elements of the
 *          next tile to the left while it waits for the unknowns that go with them.
 * Traffic: the triangle is read once for each Width columns.
 * Bound:   for one matrix, the chain of blocks: a trip through L2 and 64 dependent steps each.
 *          For many, memory bandwidth. */
template <typename T, int Width>
__global__ void __launch_bounds__(threads) sweep_kernel(const __grid_constant__ sweep task)
{
    extern __shared__ int4 shared_memory[];
    auto &shared = *reinterpret_cast<desk<T, Width> *>(shared_memory);
    if (threadIdx.x == 0) shared.ticket = atomicAdd(task.tickets, 1) + 1;
    __syncthreads();
    const int groups = (task.columns + Width - 1) / Width, first = shared.ticket % groups * Width;
    const int matrix = shared.ticket / groups % task.batch;
    const int top = shared.ticket / groups / task.batch * order, rows = min(order, task.n - top);
    const int width = min(Width, task.columns - first);

    const bool by_rows = abs(task.lower.column_stride) == 1;
    const int row = by_rows ? threadIdx.x / side : threadIdx.x % side;
    const int column = by_rows ? threadIdx.x % side : threadIdx.x / side;
    T tile[cells][cells];
    const auto load_tile = [&](int left) {
#pragma unroll
        for (int i = 0, r = row; i < cells; i++, r += side)
#pragma unroll
            for (int j = 0, c = left + column; j < cells; j++, c += side)
                tile[i][j] = r < rows && c <= top + r ? task.lower.at<T>(matrix, top + r, c) : 0;
    };
    load_tile(top);
#pragma unroll
    for (int i = 0; i < cells * cells; i++)
        shared.triangle[row + side * (i / cells)][column + side * (i % cells)] =
            tile[i / cells][i % cells];

    const int warp = threadIdx.x / warp_lanes, lane = threadIdx.x % warp_lanes;
    T rest[2];
#pragma unroll
    for (int half = 0, r = lane; half < 2; half++, r += warp_lanes)
        rest[half] = warp < width && r < rows ? task.b.at<T>(matrix, top + r, first + warp) : 0;

    T sum[cells][Width] = {};
    for (int left = 0; left < top; left += order) {
        load_tile(left);
        auto &solved = shared.solved[left / order % 2];
        for (int item = threadIdx.x; item < order * Width; item += threads) {
            const int r = item / Width, w = item % Width;
            const bool urgent = left + order == top;
            solved[r][w] = w < width ? await(task.x.at<T>(matrix, left + r, first + w), urgent) : 0;
        }
        __syncthreads();
#pragma unroll
        for (int j = 0; j < cells; j++)
#pragma unroll
            for (int i = 0; i < cells * Width; i++)
                sum[i / Width][i % Width] =
                    fma(tile[i / Width][j], solved[column + side * j][i % Width],
                        sum[i / Width][i % Width]);
    }
#pragma unroll
    for (int i = 0; i < cells * Width; i++)
        shared.partial[i % Width][column][row + side * (i / Width)] = sum[i / Width][i % Width];
    __syncthreads();
    if (warp >= width) return;

#pragma unroll
    for (int i = 0; i < 2 * side; i++)
        rest[i % 2] -= shared.partial[warp][i / 2][warp_lanes * (i % 2) + lane];
    substitute_column(rest, shared.triangle);
#pragma unroll
    for (int half = 0, r = lane; half < 2; half++, r += warp_lanes) {
        volatile T &answer = task.x.at<T>(matrix, top + r, first + warp);
        if (r < rows) answer = is_pending(rest[half]) ? T{CUDART_NAN_F} : rest[half];
    }
}

view rows_reversed(const view &v, int64_t n)
{
    view reversed = v.from(0, n - 1, 0);
    reversed.row_stride = -v.row_stride;
    return reversed;
}

template <typename T, int Width>
nd_status run_sweep(nd_stream *stream, const systems &task, bool forward, int *tickets)
{
    static_assert(sizeof(desk<T, Width>) <= 99 * ND_KIB && Width <= threads / warp_lanes);
    sweep all{
        task.lower, task.b, task.x, static_cast<int>(task.n), 0, static_cast<int>(task.columns),
        tickets};
    if (!forward) {
        all.lower = rows_reversed(rows_reversed(task.lower, task.n).transposed(), task.n);
        all.b = rows_reversed(task.b, task.n);
        all.x = rows_reversed(task.x, task.n);
    }
    const int64_t blocks = nd_ceil_div(task.n, order) * nd_ceil_div(task.columns, Width);
    return in_slices(stream, task.batch, task.n * task.n / 4, [&](int64_t first, unsigned count) {
        sweep part = all;
        part.batch = static_cast<int>(count);
        for (view *v : {&part.lower, &part.b, &part.x})
            *v = v->from(first, 0, 0);
        if (first > 0) ND_TRY(nd_stream_fill(stream, tickets, 0xff, sizeof *tickets));
        const launch_shape shape{static_cast<unsigned>(count * blocks), threads,
                                 sizeof(desk<T, Width>)};
        return launch<sweep_kernel<T, Width>>(stream, shape, part);
    });
}

nd_status run_sweep(nd_stream *stream, const systems &task, bool forward, int *tickets)
{
    return with_real(task.x.dtype, [&](auto real) {
        using T = decltype(real);
        return task.columns == 1 ? run_sweep<T, 1>(stream, task, forward, tickets)
                                 : run_sweep<T, 32 / sizeof(T)>(stream, task, forward, tickets);
    });
}

size_t solution_bytes(const systems &task)
{
    return task.batch * task.n * task.columns * nd_dtype_size(task.x.dtype);
}

} // namespace

size_t flow_solve_workspace(const systems &task)
{
    return ticket_bytes + (task.forward && task.backward ? solution_bytes(task) : 0);
}

nd_status solve_by_flow(nd_stream *stream, const systems &task, void *workspace)
{
    int *const tickets = static_cast<int *>(workspace);
    ND_TRY(nd_stream_fill(stream, workspace, 0xff, flow_solve_workspace(task)));
    ND_TRY(nd_stream_fill(stream, task.x.data, 0xff, solution_bytes(task)));
    if (!task.forward || !task.backward) return run_sweep(stream, task, task.forward, tickets);

    systems there = task, back = task;
    there.x.data = back.b.data = static_cast<char *>(workspace) + ticket_bytes;
    ND_TRY(run_sweep(stream, there, true, tickets));
    return run_sweep(stream, back, false, tickets + 1);
}

} // namespace nd::cholesky
