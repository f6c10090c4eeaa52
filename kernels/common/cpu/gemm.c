/* nd_gemm by OpenBLAS, a tile of the result at a time. */
#include "kernels/common/cpu/blas.h"
#include "kernels/device/thread_pool.h"

enum { TILE = 256 };

static void subtract_tile(const void *job, int64_t index)
{
    const nd_gemm_task *task = job;
    const int64_t down = nd_ceil_div(task->rows, TILE), across = nd_ceil_div(task->columns, TILE);
    const int64_t matrix = index / across / down;
    const int64_t top = index / across % down * TILE, left = index % across * TILE;
    const bool lower = task->part != ND_WHOLE_PRODUCT;
    if (lower && left > top) return;

    const int rows = (int)ND_MIN(TILE, task->rows - top), depth = (int)task->depth;
    const int columns = (int)ND_MIN(TILE, task->columns - left);
    const nd_view a = nd_view_from(task->a, matrix, top, 0);
    const nd_view b = nd_view_from(task->b, matrix, 0, left);
    const nd_view c = nd_view_from(task->c, matrix, top, left);
    if (lower && left == top)
        nd_blas_subtract_square(rows, depth, a, c);
    else
        nd_blas_subtract_product(rows, columns, depth, a, nd_view_transposed(b), c);
}

nd_status nd_gemm_cpu(nd_stream *stream, const nd_gemm_task *task)
{
    if (task->kind != ND_GEMM_SUBTRACT)
        return nd_fail(ND_INTERNAL, "the CPU's BLAS only subtracts products");
    const int64_t tiles = nd_ceil_div(task->rows, TILE) * nd_ceil_div(task->columns, TILE);
    const double elements = (double)(ND_MIN(task->rows, TILE) * task->depth);
    const double cost = 100 + elements * (0.5 + (double)ND_MIN(task->columns, TILE) / 16);
    return nd_parallel_for(stream, task->batch * tiles, cost, subtract_tile, task);
}
