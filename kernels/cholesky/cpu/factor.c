/* Factorization: lanes for small matrices, and a right-looking sweep over tiles for the rest. */
#include <string.h>

#include "kernels/cholesky/cpu/variants.h"

/* The width of a panel, and the height of the bands below it that threads take. */
enum { PANEL = 128, BAND = 256 };

/* One matrix on its way from a to the factor. */
typedef struct {
    int n;
    nd_view a, factor;
} copy_job;

/* One step of the sweep: a factored diagonal tile, and the rows that remain below it. */
typedef struct {
    int rows;
    nd_view diagonal, panel, trailing;
} step_job;

/* Row i as it is stored: the part in the triangle is kept, and the rest cleared. */
static void copy_row(const void *job, int64_t i)
{
    const copy_job *copy = job;
    const size_t size = nd_dtype_size(copy->a.dtype), length = copy->n * size;
    const char *from = (const char *)copy->a.data + i * length;
    char *to = (char *)copy->factor.data + i * length;
    const size_t start = copy->a.by_columns ? i * size : 0;
    const size_t end = copy->a.by_columns ? length : (i + 1) * size;
    memset(to, 0, start);
    if (to != from) memcpy(to + start, from + start, end - start);
    memset(to + end, 0, length - end);
}

/* The tile's info. Bad pivots that LAPACK lets through leave their roots on the diagonal. */
static int factor_tile(int n, nd_view tile)
{
    const int refused = nd_blas_factor(n, tile);
    for (int i = 0; i < (refused ? refused - 1 : n); i++) {
        const double root = nd_load_real(tile.dtype, nd_view_at(tile, i, i).data, 0);
        if (!nd_is_good_root(root)) return i + 1;
    }
    return refused;
}

static void solve_band(const void *job, int64_t index)
{
    const step_job *step = job;
    const int top = (int)index * BAND;
    nd_blas_solve(PANEL, ND_MIN(BAND, step->rows - top), step->diagonal, false,
                  nd_view_transposed(nd_view_at(step->panel, top, 0)));
}

/* A band of the trailing matrix's columns, so that the longest pieces come first. */
static void update_band(const void *job, int64_t index)
{
    const step_job *step = job;
    const int left = (int)index * BAND, width = ND_MIN(BAND, step->rows - left);
    const int below = left + width;
    const nd_view band = nd_view_at(step->panel, left, 0);
    nd_blas_subtract_square(width, PANEL, band, nd_view_at(step->trailing, left, left));
    if (below == step->rows) return;
    nd_blas_subtract_product(step->rows - below, width, PANEL, nd_view_at(step->panel, below, 0),
                             band, nd_view_at(step->trailing, below, left));
}

/* Factors a's lower triangle in place, and returns its info, which means nothing if the stream has
 * been cancelled. */
static int sweep(const nd_stream *stream, int n, nd_view a)
{
    for (int at = 0;; at += PANEL) {
        const int next = ND_MIN(at + PANEL, n);
        const int info = factor_tile(next - at, nd_view_at(a, at, at));
        if (info) return at + info;
        if (next == n) return 0;

        const step_job step = {n - next, nd_view_at(a, at, at), nd_view_at(a, next, at),
                               nd_view_at(a, next, next)};
        const int64_t bands = nd_ceil_div(step.rows, BAND);
        const double solve_cost = nd_triangle_cost(PANEL, BAND);
        const double update_cost = nd_triangle_cost(BAND, step.rows / 2);
        if (nd_parallel_for(stream, bands, solve_cost, solve_band, &step).code ||
            nd_parallel_for(stream, bands, update_cost, update_band, &step).code)
            return 0;
    }
}

static void factor_matrix(const void *job, int64_t index)
{
    const nd_stream_job *batch = job;
    const nd_stream *stream = batch->stream;
    const nd_factor_task *task = batch->task;
    const int64_t n = task->matrices.n;
    const copy_job copy = {(int)n, nd_lower_view(&task->matrices, task->a, index),
                           nd_lower_view(&task->matrices, task->factor, index)};
    if (nd_parallel_for(stream, n, (double)n / 4, copy_row, &copy).code) return;
    const int info = sweep(stream, copy.n, copy.factor);
    nd_record_info(task, index, info);
    for (int64_t row = 0; info && row < n && !nd_stream_is_cancelled(stream); row++)
        nd_fill_with_nan(task, (index * n + row) * n, n);
}

nd_status nd_cpu_factor(nd_stream *stream, const nd_factor_task *task, void *workspace)
{
    (void)workspace;
    const int64_t batch = task->matrices.batch, n = task->matrices.n;
    if (n == 0) return nd_stream_fill(stream, task->info, 0, batch * sizeof *task->info);

    const double cost = nd_triangle_cost(n, n / 3);
    if (n <= ND_LANES_MAX_N)
        return nd_parallel_for(stream, nd_ceil_div(batch, ND_LANES), cost * ND_LANES,
                               nd_factor_in_lanes, task);
    /* The bands of a few large matrices keep more cores busy than the batch would. A loop that
     * costs nothing leaves the pool to them. */
    const bool by_bands = batch < ND_MIN(stream->device->processors, n / (2 * BAND));
    return nd_parallel_for(stream, batch, by_bands ? 0 : cost, factor_matrix,
                           &(nd_stream_job){stream, task});
}
