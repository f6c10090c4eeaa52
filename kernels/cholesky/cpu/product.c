/* Batched products, a tile of the result at a time. */
#include "kernels/cholesky/cpu/variants.h"

enum { TILE = 256 };

static nd_view matrix_view(const nd_product_task *task, const void *batch, int64_t index,
                           int64_t rows, int64_t columns, bool transposed)
{
    const size_t bytes = rows * columns * nd_dtype_size(task->dtype);
    return (nd_view){task->dtype, transposed, (int)(transposed ? rows : columns),
                     (char *)batch + index * bytes};
}

static void subtract_tile(const void *job, int64_t index)
{
    const nd_product_task *task = job;
    const int64_t down = nd_ceil_div(task->rows, TILE), across = nd_ceil_div(task->columns, TILE);
    const int64_t matrix = index / across / down;
    const int64_t top = index / across % down * TILE, left = index % across * TILE;
    if (task->symmetric && left > top) return;

    const int rows = (int)ND_MIN(TILE, task->rows - top), depth = (int)task->depth;
    const int columns = (int)ND_MIN(TILE, task->columns - left);
    const nd_view a = matrix_view(task, task->a, matrix, task->rows, depth, task->transpose_a);
    const nd_view b = matrix_view(task, task->b, matrix, depth, task->columns, task->transpose_b);
    const nd_view c = matrix_view(task, task->c, matrix, task->rows, task->columns, false);
    if (task->symmetric && left == top)
        nd_blas_subtract_square(rows, depth, nd_view_at(a, top, 0), nd_view_at(c, top, left));
    else
        nd_blas_subtract_product(rows, columns, depth, nd_view_at(a, top, 0),
                                 nd_view_transposed(nd_view_at(b, 0, left)),
                                 nd_view_at(c, top, left));
}

nd_status nd_cpu_subtract_product(nd_stream *stream, const nd_product_task *task, void *workspace)
{
    (void)workspace;
    if (task->depth == 0) return nd_ok();
    const int64_t tiles = nd_ceil_div(task->rows, TILE) * nd_ceil_div(task->columns, TILE);
    const double elements = (double)(ND_MIN(task->rows, TILE) * task->depth);
    const double cost = 100 + elements * (0.5 + (double)ND_MIN(task->columns, TILE) / 16);
    return nd_parallel_for(stream, task->batch * tiles, cost, subtract_tile, task);
}
