/* The tiled variant from end to end: its workspace, its attempts and their launches.
 *
 * f32 is attempted with tensor cores first. A matrix that fails, or nearly does, is attempted again
 * with the next more careful product, and only plain f32 can fail it for good. Every attempt is
 * queued whatever the verdicts, so the host never waits; one that has nothing to do ends at once.
 */
#include <math_constants.h>

#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/cholesky/cuda/tiled.cuh"

namespace nd::cholesky
{
namespace
{

constexpr int most_attempts = 3;
constexpr int64_t tile_elements = tile_order * tile_order;

/* Work is counted in products of two tiles. Loading, finishing and storing a tile is worth this
 * many, and a processor does the second number in three to four milliseconds. */
constexpr int64_t tile_overhead = 6, launch_work = 4000;

/* From this many tiles a side, all but the nearest panel of columns is applied by update_wide. */
constexpr int wide_tiles = 144, panel_tiles = 48;

int64_t work_per_launch(const nd_device *device, nd_dtype dtype)
{
    return launch_work * device->processors / (dtype == ND_F64 ? device->f64_slowness : 1);
}

int64_t column_work(int tiles, int applied, int column)
{
    return (tiles - column) * (column - applied + tile_overhead);
}

/* How a batch is cut into slices, each of which has the workspace to itself in its turn. */
struct layout {
    int tiles;
    int64_t matrices; /* in a slice */
    int64_t counters; /* of one attempt: progress, tickets and verdicts */
    int64_t diagonal_at, packed_at, bytes;

    layout(const nd_device *device, const nd_matrices &all)
        : tiles(static_cast<int>(nd_ceil_div(all.n, tile_order)))
    {
        const int64_t size = static_cast<int64_t>(nd_dtype_size(all.dtype));
        const int64_t tile_bytes = tile_elements * size, triangle = tiles * (tiles + 1) / 2;
        int64_t work = column_work(tiles, 0, 0);
        for (int column = 1; column < tiles; column++)
            work += column_work(tiles, 0, column);
        /* Padded to whole tiles, the triangle of a small matrix can be larger than its square. */
        const int64_t allowance = all.batch * all.n * all.n * size + 32 * int64_t{ND_MIB};
        const int64_t each =
            triangle * tile_bytes + most_attempts * (tiles + 1) * counter_stride * 4;
        const int64_t most = std::min(allowance / each, work_per_launch(device, all.dtype) / work);
        matrices = nd_ceil_div(all.batch, nd_ceil_div(all.batch, std::max<int64_t>(most, 1)));

        counters = nd_round_up(matrices * tiles * counter_stride + tiles + matrices + 1, 64);
        diagonal_at = most_attempts * counters * int64_t{sizeof(int)};
        packed_at = diagonal_at + matrices * tiles * tile_bytes;
        bytes = diagonal_at + matrices * triangle * tile_bytes;
    }
};

/* Launches as many columns at a time as make a short launch. */
template <typename Product>
nd_status flow_in_pieces(nd_stream *stream, const attempt &task, int applied, int end)
{
    constexpr int64_t slowness = std::is_same_v<Product, plain_product> ? 2 : 1;
    const int64_t budget =
        std::max<int64_t>(work_per_launch(stream->device, task.a.dtype) / slowness / task.batch, 1);
    for (column_range piece{applied, applied, applied}; piece.begin < end;
         piece.begin = piece.end) {
        int64_t work = 0;
        while (piece.end < end && work < budget)
            work += column_work(task.tiles, applied, piece.end++);
        ND_TRY(flow_tiles<Product>(stream, task, piece));
    }
    return nd_ok();
}

struct slice {
    nd_stream *stream;
    const layout &plan;
    attempt task;
    int *counters; /* zeros, for the attempts to come */

    template <typename Product>
    nd_status run_attempt()
    {
        task.earlier = task.verdicts;
        task.progress = counters;
        task.tickets = task.progress + plan.matrices * plan.tiles * counter_stride;
        task.verdicts = task.tickets + plan.tiles;
        counters += plan.counters;

        const bool wide = Product::scaled && task.tiles >= wide_tiles;
        const int panel = wide ? panel_tiles : task.tiles;
        for (int begin = 0; begin < task.tiles; begin += panel) {
            const int end = std::min(begin + panel, task.tiles);
            if constexpr (Product::scaled) {
                if (begin > 0) ND_TRY(update_wide<Product>(stream, task, begin, end));
            }
            ND_TRY(flow_in_pieces<Product>(stream, task, begin, end));
        }
        return nd_ok();
    }

    nd_status run_attempts(bool fast)
    {
        if (task.a.dtype == ND_F64) return run_attempt<double_product>();
        if (fast) ND_TRY(run_attempt<half_product>());
        ND_TRY(run_attempt<split_product>());
        return run_attempt<plain_product>();
    }
};

/* Reports the last attempt's verdicts, and fills the failed factors with NaN.
 * Mapping: blockIdx.x is the matrix, and the blocks along y share its elements.
 * Bound:   the launch, unless a matrix has failed. */
template <typename T>
__global__ void report_kernel(const __grid_constant__ attempt task, int32_t *info, uint8_t *failed)
{
    const int32_t verdict = task.verdicts[blockIdx.x];
    if (blockIdx.y == 0 && threadIdx.x == 0) info[blockIdx.x] = verdict;
    if (!verdict) return;
    if (blockIdx.y == 0 && threadIdx.x == 0 && failed) *failed = 1;
    T *const factor = &task.factor.at<T>(blockIdx.x, 0, 0);
    for (int64_t i = blockIdx.y * blockDim.x + threadIdx.x; i < int64_t{task.n} * task.n;
         i += gridDim.y * blockDim.x)
        factor[i] = CUDART_NAN_F;
}

nd_status report(nd_stream *stream, const attempt &task, int32_t *info, uint8_t *failed)
{
    const auto sharers =
        static_cast<unsigned>(nd_ceil_div(2 * stream->device->processors, task.batch));
    return with_dtype<float, double>(task.a.dtype, [&](auto real) {
        return launch<report_kernel<decltype(real)>>(
            stream, {{static_cast<unsigned>(task.batch), sharers}, 256}, task, info, failed);
    });
}

} // namespace

size_t tiled_workspace(const nd_device *device, const nd_matrices &matrices)
{
    return layout(device, matrices).bytes;
}

nd_status factor_tiled(nd_stream *stream, const nd_factor_task &task, void *workspace)
{
    const nd_matrices &all = task.matrices;
    const layout plan(stream->device, all);
    char *const memory = static_cast<char *>(workspace);
    return for_chunks(all.batch, plan.matrices, [&](int64_t first, int batch) {
        slice part{stream, plan, {}, static_cast<int *>(workspace)};
        part.task.a = as_lower(all, task.a).from(first, 0, 0);
        part.task.factor = as_lower(all, task.factor).from(first, 0, 0);
        part.task.batch = batch;
        part.task.n = static_cast<int>(all.n);
        part.task.tiles = plan.tiles;
        part.task.diagonal = memory + plan.diagonal_at;
        part.task.packed = reinterpret_cast<uint4 *>(memory + plan.packed_at);

        ND_TRY(nd_stream_fill(stream, memory, 0, plan.diagonal_at));
        ND_TRY(part.run_attempts(task.fast));
        return report(stream, part.task, task.info + first, task.failed);
    });
}

} // namespace nd::cholesky
