/* nd_gemm by OpenBLAS, a tile of the result at a time. */
#include "kernels/common/cpu/blas.h"
#include "kernels/device/thread_pool.h"

/* OpenBLAS sums a product in runs of 128 to 768 along its depth, by processor and dtype. DEPTH_STEP
 * is a multiple of those lengths, so a product that is cut there keeps its bits. */
enum { TILE = 256, DEPTH_STEP = 53760 };

typedef struct {
    const nd_stream *stream;
    const nd_gemm_task *task;
    int64_t step;
} gemm_job;

static void subtract_tile(const void *context, int64_t index)
{
    const gemm_job *job = context;
    const nd_gemm_task *task = job->task;
    const int64_t down = nd_ceil_div(task->rows, TILE), across = nd_ceil_div(task->columns, TILE);
    const int64_t matrix = index / across / down;
    const int64_t top = index / across % down * TILE, left = index % across * TILE;
    const bool lower = task->lower;
    if (lower && left > top) return;

    const int rows = (int)ND_MIN(TILE, task->rows - top);
    const int columns = (int)ND_MIN(TILE, task->columns - left);
    const nd_view c = nd_view_from(task->c, matrix, top, left);
    for (int64_t at = 0, depth; at < task->depth; at += depth) {
        if (nd_stream_is_cancelled(job->stream)) return;
        /* OpenBLAS evens out its last two runs, so the last call takes all that is left. */
        depth = task->depth - at < 2 * job->step ? task->depth - at : job->step;
        const nd_view a = nd_view_from(task->a, matrix, top, at);
        const nd_view b = nd_view_from(task->b, matrix, at, left);
        if (lower && left == top)
            nd_blas_subtract_square(rows, (int)depth, a, c);
        else
            nd_blas_subtract_product(rows, columns, (int)depth, a, nd_view_transposed(b), c);
    }
}

nd_status nd_gemm_in_steps(nd_stream *stream, const nd_gemm_task *task, int64_t step)
{
    const int64_t tiles = nd_ceil_div(task->rows, TILE) * nd_ceil_div(task->columns, TILE);
    const double elements = (double)(ND_MIN(task->rows, TILE) * task->depth);
    const double cost = 100 + elements * (0.5 + (double)ND_MIN(task->columns, TILE) / 16);
    return nd_parallel_for(stream, task->batch * tiles, cost, subtract_tile,
                           &(gemm_job){stream, task, step});
}

nd_status nd_gemm_cpu(nd_stream *stream, const nd_gemm_task *task)
{
    if (task->kind != ND_GEMM_SUBTRACT)
        return nd_fail(ND_INTERNAL, "the CPU's BLAS only subtracts products");
    const bool is_long = nd_blas_is_long(task->c.dtype, ND_MIN(task->rows, TILE),
                                         ND_MIN(task->columns, TILE), task->depth);
    return nd_gemm_in_steps(stream, task, is_long ? DEPTH_STEP : task->depth);
}
