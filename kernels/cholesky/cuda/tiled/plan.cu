/* The tiled variant from end to end: its workspace, its attempts and their launches.
 *
 * f32 is attempted with tensor cores first. A matrix that fails, or nearly does, is attempted again
 * with the next more careful format, and only plain f32 can fail it for good. Every attempt is
 * queued whatever the verdicts, so the host never waits; one that has nothing to do ends at once.
 */
#include <math_constants.h>

#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/cholesky/cuda/tiled/attempt.cuh"

namespace nd::cholesky
{
namespace
{

constexpr int most_attempts = 3;

/* Work is counted in products of two tiles. Loading, finishing and storing a tile is worth the
 * first number of them, and a square of the wide update is worth the second for each tile of its
 * depth. */
constexpr int64_t tile_overhead = 6, square_work = 3;

/* A second block on a processor slows the chain by a fifth. It pays once each processor has this
 * much work for each column. */
constexpr int crowding_work = 8;

/* About a millisecond of work. A neighbour's call may wait that long for each of its launches. */
int64_t work_per_launch(const nd_device *device, nd_dtype dtype, int cost)
{
    return int64_t{4000} * device->processors / cost / (dtype == ND_F64 ? device->f64_slowness : 1);
}

/* The size of the fewest equal parts that have at most so many items, but at least one. */
int64_t even_share(int64_t items, int64_t most)
{
    return nd_ceil_div(items, nd_ceil_div(items, std::max<int64_t>(most, 1)));
}

int64_t column_work(int tiles, int panel_begin, int column)
{
    return (tiles - column) * (column - panel_begin + tile_overhead);
}

/* Where the panel ends that begins at this column. The wide update has quicker products than the
 * flow, but no chain runs beside it, so it pays only while much of the matrix is left. The batch
 * has no say here, since that would change the bits. */
int end_of_panel(int tiles, int begin)
{
    constexpr int widest_only = 116, widest_last = 72, usual = 32;
    return tiles - begin <= (begin == 0 ? widest_only : widest_last) ? tiles : begin + usual;
}

/* How many matrices make one short launch. Large ones still go a few together, in several launches,
 * so that their chains overlap. */
int64_t matrices_at_once(const nd_device *device, nd_dtype dtype, int tiles)
{
    const int64_t budget =
        work_per_launch(device, dtype, dtype == ND_F32 ? halves<2>::cost : doubles::cost);
    int64_t work = column_work(tiles, 0, 0);
    for (int column = 1; column < tiles; column++)
        work += column_work(tiles, 0, column);
    return std::max(budget / work, std::min<int64_t>(budget / column_work(tiles, 0, tiles / 2), 8));
}

/* How a batch is cut into slices, each of which has the workspace to itself in its turn. */
struct layout {
    int tiles;
    int64_t matrices; /* in a slice */
    int64_t counters; /* of one attempt: progress, tickets and verdicts */
    int64_t remainders_at, pivots_at, packed_at, bytes;

    layout(const nd_device *device, const nd_matrices &all)
        : tiles(static_cast<int>(nd_ceil_div(all.n, tile_order)))
    {
        const int64_t size = static_cast<int64_t>(nd_dtype_size(all.dtype));
        const int64_t strip =
            all.dtype == ND_F32 ? sizeof(pivot_strip<floats>) : sizeof(pivot_strip<doubles>);
        int64_t pivots = 0, packed = 0; /* of one matrix */
        for (int begin = 0, end; begin < tiles; begin = end) {
            end = end_of_panel(tiles, begin);
            pivots = std::max(pivots, (end - begin) * tile_strips * strip);
            packed = std::max(packed, tiles_before(tiles - begin, end - begin) * tile_order *
                                          tile_order * size);
        }
        const int64_t remainders = tiles * tile_order * size;

        /* Padded to whole tiles, the triangle of a small matrix can be larger than its square. */
        const int64_t allowance = all.batch * all.n * all.n * size + 32 * int64_t{ND_MIB};
        const int64_t each =
            remainders + pivots + packed + most_attempts * (tiles + 1) * counter_stride * 4;
        const int64_t most = std::min(allowance / each, matrices_at_once(device, all.dtype, tiles));
        matrices = even_share(all.batch, most);

        counters = nd_round_up(matrices * tiles * counter_stride + tiles + matrices + 1, 64);
        remainders_at = most_attempts * counters * int64_t{sizeof(int)};
        pivots_at = remainders_at + matrices * remainders;
        packed_at = pivots_at + matrices * pivots;
        bytes = packed_at + matrices * packed;
    }
};

struct slice {
    nd_stream *stream;
    const layout &plan;
    attempt task;
    int *counters; /* zeros, for the attempts to come */

    nd_status run_attempts(bool fast)
    {
        const tiled_route &route =
            stream->device->capability == hopper_capability ? hopper_route : portable_route;
        if (task.a.dtype == ND_F64) return run_attempt(route.f64);
        if (fast) ND_TRY(run_attempt(route.half));
        ND_TRY(run_attempt(route.split));
        return run_attempt(plain_stages);
    }

    nd_status run_attempt(const tiled_stages &stages)
    {
        task.earlier = task.verdicts;
        task.progress = counters;
        task.tickets = task.progress + plan.matrices * plan.tiles * counter_stride;
        task.verdicts = task.tickets + plan.tiles;
        counters += plan.counters;

        const int64_t budget = work_per_launch(stream->device, task.a.dtype, stages.cost);
        for (task.panel_end = 0; task.panel_end < task.tiles;) {
            task.panel_begin = task.panel_end;
            task.panel_end = end_of_panel(task.tiles, task.panel_begin);
            ND_TRY(finish_panel(stages, budget));
            ND_TRY(apply_panel(stages, budget));
        }
        return nd_ok();
    }

    /* Launches as many columns at a time as the budget allows. */
    nd_status finish_panel(const tiled_stages &stages, int64_t budget) const
    {
        const int64_t processors = stream->device->processors;
        /* A cohort is just large enough to keep all blocks busy, so its tiles tend to stay in L2.
         */
        const auto cohort =
            static_cast<int>(even_share(task.batch, 4 * processors / task.tiles + 1));
        for (piece next{task.panel_begin, task.panel_begin, cohort}; next.begin < task.panel_end;
             next.begin = next.end) {
            int64_t work = 0;
            for (; next.end < task.panel_end && work <= budget; next.end++)
                work += task.batch * column_work(task.tiles, task.panel_begin, next.end);
            next.crowded = work > crowding_work * processors * (next.end - next.begin);
            ND_TRY(stages.flow(stream, task, next));
        }
        return nd_ok();
    }

    /* Each launch but the last gives all the processors the same number of squares. */
    nd_status apply_panel(const tiled_stages &stages, int64_t budget) const
    {
        const int64_t side = nd_ceil_div(task.tiles - task.panel_end, 2);
        const int64_t wave = stream->device->processors;
        const int64_t wave_work = wave * square_work * (task.panel_end - task.panel_begin);
        return for_chunks(task.batch * side * (side + 1) / 2,
                          wave * std::max<int64_t>(budget / wave_work, 1),
                          [&](int64_t first, int64_t count) {
                              return stages.update_wide(stream, task, first, count);
                          });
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
        part.task.remainders = memory + plan.remainders_at;
        part.task.pivots = memory + plan.pivots_at;
        part.task.packed = reinterpret_cast<uint4 *>(memory + plan.packed_at);

        ND_TRY(nd_stream_fill(stream, memory, 0, plan.remainders_at));
        ND_TRY(part.run_attempts(task.fast));
        return report(stream, part.task, task.info + first, task.failed);
    });
}

} // namespace nd::cholesky
