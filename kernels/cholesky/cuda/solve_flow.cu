/* Substitution with a large triangle and few right-hand sides, in one launch a sweep. */
#include <math_constants.h>

#include "kernels/cholesky/cuda/band.cuh"
#include "kernels/cholesky/cuda/stages.cuh"

namespace nd::cholesky
{
namespace
{

using namespace sweeping;

constexpr size_t ticket_bytes = 256;

/* One forward sweep. A backward one is the same, on views whose indices run the other way. */
struct sweep {
    view lower, b;
    view unknowns;   /* in the workspace, where blocks wait for them */
    view x, probe_x; /* where the last sweep copies them; the one before has no data here */
    int n, columns;  /* a probe has the last column */
    int *tickets;    /* starts at -1, like everything else that is filled with ones */
    int64_t first_matrix;
    int batch;
};

/* An unknown starts with all its bits set, and is its own signal: any other value is an answer. */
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

/* What a sweep does for the probe. */
enum class role {
    none,
    start, /* measures the rows for its column of b, and looks above the diagonal */
    finish,
};

template <typename T, int Width>
struct shared_tile {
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
    const int lane = threadIdx.x % warp_size;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int own = warp_size * half + lane;
        const T scale = T{1} / triangle[own][own];
#pragma unroll 8
        for (int k = 0; k < warp_size; k++) {
            const T unknown = warp_shuffle(rest[half] * scale, k);
            if (lane > k)
                rest[half] = fma(-triangle[own][warp_size * half + k], unknown, rest[half]);
            if (half == 0) rest[1] = fma(-triangle[own + warp_size][k], unknown, rest[1]);
        }
        rest[half] *= scale;
    }
}

/* The tiles next to the diagonal that a block measures at once, though it needs them last. So it
 * can start its rows while the chain is still that many blocks away. */
constexpr int measured_ahead = 2;

/* Without this, starting a probe in f32 takes so many registers that a processor loses a block. */
template <typename T, int Width, role Role>
constexpr int least_blocks = Role == role::start && sizeof(T) == 4 ? 4 - (Width > 2) : 0;

/* Mapping: a block solves 64 rows of Width columns. Blocks draw their rows from the top down, so
 *          whoever waits, waits for one that is running. Each thread holds 4 by 4 elements of the
 *          next tile to the left while it waits for the unknowns that go with them. The probe's
 *          work is off the chain: a block measures its rows before the last unknowns come, and
 *          looks to the right of them once its own have gone.
 * Traffic: the triangle is read once for each Width columns.
 * Bound:   for one matrix, the chain of blocks: a trip through L2 and 64 dependent steps each.
 *          For many, memory bandwidth. */
template <typename Stored, typename T, int Width, role Role>
__global__ void __launch_bounds__(threads, least_blocks<T, Width, Role>)
    sweep_kernel(const __grid_constant__ sweep task, const __grid_constant__ nd_probe_task probe)
{
    auto &shared = *dynamic_shared<shared_tile<T, Width>>();
    if (threadIdx.x == 0) shared.ticket = atomicAdd(task.tickets, 1) + 1;
    __syncthreads();
    const int groups = (task.columns + Width - 1) / Width, first = shared.ticket % groups * Width;
    const int64_t matrix = task.first_matrix + shared.ticket / groups % task.batch;
    const int top = shared.ticket / groups / task.batch * order, rows = min(order, task.n - top);
    const int width = min(Width, task.columns - first);
    const int warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
    const bool measures = Role == role::start && first + width == task.columns;
    const bool probes = Role != role::none && first + warp == task.columns - 1;

    const bool by_rows = abs(task.lower.column_stride) == 1;
    const int row = by_rows ? threadIdx.x / side : threadIdx.x % side;
    const int column = by_rows ? threadIdx.x % side : threadIdx.x / side;
    band<Stored> own{matrix, top, rows, row, column};
    own.template load<true>(task.lower, top);
#pragma unroll
    for (int i = 0; i < cells * cells; i++)
        shared.triangle[row + side * (i / cells)][column + side * (i % cells)] =
            own.tile[i / cells][i % cells];

    T rest[2];
    const bool has_b = warp < width && !(measures && probes);
#pragma unroll
    for (int half = 0, r = lane; half < 2; half++, r += warp_size)
        rest[half] = has_b && r < rows ? task.b.at<T>(matrix, top + r, first + warp) : 0;
    __shared__ row_squares<Stored> squares;
    const int unmeasured = max(top - measured_ahead * order, 0);
    if (measures) {
        squares.open(own);
        for (int left = unmeasured; left < top; left += order) {
            own.template load<false>(task.lower, left);
            squares.add(own);
        }
    }

    T sum[cells][Width] = {};
    for (int left = 0;; left += order) {
        if (measures && left == unmeasured)
            squares.close(probe, own, shared.triangle, probes, rest);
        if (left == top) break;
        const bool last = left + order == top;
        own.template load<false>(task.lower, left);
        auto &solved = shared.solved[left / order % 2];
        for (int item = threadIdx.x; item < order * Width; item += threads) {
            const int r = item / Width, w = item % Width;
            solved[r][w] =
                w < width ? await(task.unknowns.at<T>(matrix, left + r, first + w), last) : 0;
        }
        __syncthreads();
#pragma unroll
        for (int j = 0; j < cells; j++)
#pragma unroll
            for (int i = 0; i < cells * Width; i++)
                sum[i / Width][i % Width] =
                    fma(T{own.tile[i / Width][j]}, solved[column + side * j][i % Width],
                        sum[i / Width][i % Width]);
        if (measures && left < unmeasured) squares.add(own);
    }
#pragma unroll
    for (int i = 0; i < cells * Width; i++)
        shared.partial[i % Width][column][row + side * (i / Width)] = sum[i / Width][i % Width];
    __syncthreads();

    if (warp < width) {
#pragma unroll
        for (int i = 0; i < 2 * side; i++)
            rest[i % 2] -= shared.partial[warp][i / 2][warp_size * (i % 2) + lane];
        substitute_column(rest, shared.triangle);
        const view &x = probes ? task.probe_x : task.x;
#pragma unroll
        for (int half = 0, r = lane; half < 2; half++, r += warp_size) {
            if (r >= rows) continue;
            const T answer = is_pending(rest[half]) ? T{CUDART_NAN_F} : rest[half];
            static_cast<volatile T &>(task.unknowns.at<T>(matrix, top + r, first + warp)) = answer;
            if (x.data) x.at<T>(matrix, top + r, probes ? 0 : first + warp) = answer;
        }
    }

    if (!measures || !probe.above) return;
    __syncthreads(); /* Or the loads of idle warps would hold up those on the chain. */
    bool filled = false;
    for (int left = top; left < task.n; left += order)
        filled |= is_filled_above<Stored, order, threads>(task.lower, matrix, task.n, top, left);
    if (filled) *probe.above = 1;
}

view rows_reversed(const view &v, int64_t n)
{
    if (!v.data) return v;
    view reversed = v.from(0, n - 1, 0);
    reversed.row_stride = -v.row_stride;
    return reversed;
}

sweep backward(sweep all)
{
    all.lower = rows_reversed(rows_reversed(all.lower, all.n).transposed(), all.n);
    for (view *vectors : {&all.b, &all.unknowns, &all.x, &all.probe_x})
        *vectors = rows_reversed(*vectors, all.n);
    return all;
}

template <typename Stored, typename T, int Width, role Role>
nd_status launch_sweep(nd_stream *stream, sweep all, int64_t batch, const nd_probe_task &probe)
{
    static_assert(sizeof(shared_tile<T, Width>) <= 90 * ND_KIB && Width <= threads / warp_size);
    const int64_t n = all.n, blocks = nd_ceil_div(n, order) * nd_ceil_div(all.columns, Width);
    return for_chunks(batch, per_launch(stream, n * n / 4), [&](int64_t first, unsigned count) {
        all.first_matrix = first;
        all.batch = static_cast<int>(count);
        if (first > 0) ND_TRY(nd_stream_fill(stream, all.tickets, 0xff, sizeof *all.tickets));
        const launch_shape shape{static_cast<unsigned>(count * blocks), threads,
                                 sizeof(shared_tile<T, Width>)};
        return launch<sweep_kernel<Stored, T, Width, Role>>(stream, shape, all, probe);
    });
}

template <role Role>
nd_status run_sweep(nd_stream *stream, const sweep &all, int64_t batch,
                    const nd_probe_task &probe = {})
{
    constexpr int narrow = Role == role::none ? 1 : 2;
    return with_solve_dtypes(all.lower.dtype, all.unknowns.dtype, [&](auto stored, auto real) {
        using T = decltype(real);
        /* No mixed solve has a probe, so no kernel is made for that. */
        using Stored = std::conditional_t<Role == role::none, decltype(stored), T>;
        return all.columns <= narrow
                   ? launch_sweep<Stored, T, narrow, Role>(stream, all, batch, probe)
                   : launch_sweep<Stored, T, 32 / sizeof(T), Role>(stream, all, batch, probe);
    });
}

int64_t columns_of(const systems &task, const nd_probe_task *probe)
{
    return task.columns + (probe != nullptr);
}

} // namespace

size_t flow_solve_workspace(const systems &task, const nd_probe_task *probe)
{
    const int64_t unknowns = task.batch * task.n * columns_of(task, probe);
    return ticket_bytes + (task.forward + task.backward) * unknowns * nd_dtype_size(task.x.dtype);
}

nd_status solve_by_flow(nd_stream *stream, const systems &task, const nd_probe_task *probe,
                        void *workspace)
{
    ND_TRY(nd_stream_fill(stream, workspace, 0xff, flow_solve_workspace(task, probe)));
    const nd_dtype dtype = task.x.dtype;
    const int64_t columns = columns_of(task, probe);
    sweep last{task.lower,
               task.b,
               packed(static_cast<char *>(workspace) + ticket_bytes, dtype, task.n, columns),
               task.x,
               packed(probe ? probe->x : nullptr, dtype, task.n, 1),
               static_cast<int>(task.n),
               static_cast<int>(columns),
               static_cast<int *>(workspace)};
    if (!task.forward || !task.backward)
        return run_sweep<role::none>(stream, task.forward ? last : backward(last), task.batch);

    sweep first = last;
    first.x.data = first.probe_x.data = nullptr;
    first.tickets++;
    first.unknowns = last.b = last.unknowns.from(task.batch, 0, 0);
    if (!probe) {
        ND_TRY(run_sweep<role::none>(stream, first, task.batch));
        return run_sweep<role::none>(stream, backward(last), task.batch);
    }
    ND_TRY(run_sweep<role::start>(stream, first, task.batch, *probe));
    return run_sweep<role::finish>(stream, backward(last), task.batch, *probe);
}

} // namespace nd::cholesky
