/* Solves and inverses: lanes for small matrices, and strips of columns for the rest. */
#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include "kernels/cholesky/cpu/variants.h"
#include "kernels/common/cpu/vectors.h"

enum {
    STRIP = 128,           /* columns in one piece */
    LANES_MAX_COLUMNS = 8, /* beyond this, a BLAS call is worth its fixed cost */
    LANES_MAX_INVERSE = 32,
    SWEEP_BLOCK = 3840, /* under 0.1 s a call, and a whole number of OpenBLAS's own blocks */
    WIDENED_BLOCK = 128,
};

/* Part of a triangle in the dtype of x: where it lies, or else widened into room. */
ND_PER_LEVEL static nd_view as_dtype(nd_dtype dtype, nd_view part, int rows, int columns,
                                     double *room)
{
    if (part.dtype == dtype) return part;
    const int lines = part.by_columns ? columns : rows, length = part.by_columns ? rows : columns;
    for (int64_t line = 0; line < lines; line++)
        for (int i = 0; i < length; i++)
            room[line * length + i] = ((const float *)part.data)[line * part.pitch + i];
    return (nd_view){ND_F64, part.by_columns, length, room};
}

void nd_cpu_sweep(const nd_stream *stream, int block, int n, int columns, nd_view l,
                  bool transposed, nd_view x)
{
    const nd_view triangle = transposed ? nd_view_transposed(l) : l;
    _Alignas(64) double room[WIDENED_BLOCK * WIDENED_BLOCK];
    if (l.dtype != x.dtype) block = ND_MIN(block, WIDENED_BLOCK);
    for (int done = 0; done < n; done += block) {
        const int depth = ND_MIN(block, n - done), first = transposed ? n - done - depth : done;
        const nd_view solved = nd_view_at(x, first, 0);
        if (nd_stream_is_cancelled(stream)) return;
        const nd_view corner = as_dtype(x.dtype, nd_view_at(l, first, first), depth, depth, room);
        nd_blas_solve(depth, columns, corner, transposed, solved);
        const int end = transposed ? first : n;
        for (int row = transposed ? 0 : first + depth; row < end; row += block) {
            if (nd_stream_is_cancelled(stream)) return;
            const int rows = ND_MIN(block, end - row);
            const nd_view link =
                as_dtype(x.dtype, nd_view_at(triangle, row, first), rows, depth, room);
            nd_blas_subtract_product(rows, columns, depth, link, nd_view_transposed(solved),
                                     nd_view_at(x, row, 0));
        }
    }
}

/* The sweep of one f64 vector with an f32 triangle, which BLAS lacks. It goes through the lines of
 * the triangle as they lie in memory, and each is either an equation or an unknown's weights. */
ND_PER_LEVEL static void sweep_mixed_vector(const nd_stream *stream, int n, nd_view l,
                                            bool transposed, double *x)
{
    for (int step = 0; step < n && !nd_stream_is_cancelled(stream); step++) {
        const int i = transposed ? n - 1 - step : step;
        const int begin = l.by_columns ? i + 1 : 0, end = l.by_columns ? n : i;
        const float *line = (const float *)l.data + (int64_t)i * l.pitch;
        if (l.by_columns == transposed) {
            double known = 0;
#pragma omp simd reduction(+ : known)
            for (int k = begin; k < end; k++)
                known += line[k] * x[k];
            x[i] = (x[i] - known) / line[i];
        } else {
            const double solved = x[i] /= line[i];
            for (int k = begin; k < end; k++)
                x[k] -= line[k] * solved;
        }
    }
}

/* Cutting changes the order of some sums, so only a sweep that needs it is cut. */
static void sweep(const nd_stream_job *job, int n, int columns, nd_view l, bool transposed,
                  nd_view x)
{
    const bool mixed = l.dtype != x.dtype;
    if (mixed && columns == 1 && (x.by_columns || x.pitch == 1))
        sweep_mixed_vector(job->stream, n, l, transposed, x.data);
    else if (mixed || nd_blas_is_long(x.dtype, n, columns, n / 2))
        nd_cpu_sweep(job->stream, SWEEP_BLOCK, n, columns, l, transposed, x);
    else if (!nd_stream_is_cancelled(job->stream))
        nd_blas_solve(n, columns, l, transposed, x);
}

static void substitute(const nd_stream_job *job, int64_t matrix, int columns, nd_view x)
{
    const nd_solve_task *task = job->task;
    const nd_view l = nd_lower_view(&task->matrices, task->factor, matrix);
    if (nd_solves_forward(task)) sweep(job, l.pitch, columns, l, false, x);
    if (nd_solves_backward(task)) sweep(job, l.pitch, columns, l, true, x);
}

static void solve_strip(const void *context, int64_t index)
{
    const nd_stream_job *job = context;
    const nd_solve_task *task = job->task;
    const int64_t n = task->matrices.n, columns = task->columns;
    const int64_t strips = nd_ceil_div(columns, STRIP);
    const int64_t matrix = index / strips, left = index % strips * STRIP;
    const int width = (int)ND_MIN(STRIP, columns - left);
    const size_t size = nd_dtype_size(nd_solve_dtype(task));
    const size_t start = (matrix * n * columns + left) * size;
    const nd_view x = {nd_solve_dtype(task), false, (int)columns, (char *)task->x + start};
    for (int64_t i = 0; i < n; i++)
        memcpy(nd_view_at(x, i, 0).data, (const char *)task->b + start + i * columns * size,
               width * size);
    substitute(job, task->shared_factor ? 0 : matrix, width, x);
}

/* A batch of vectors that share a factor is one right-hand side, stored by columns. */
static void solve_vectors(const void *context, int64_t index)
{
    const nd_stream_job *job = context;
    const nd_solve_task *task = job->task;
    const size_t length = task->matrices.n * nd_dtype_size(nd_solve_dtype(task));
    const size_t start = index * STRIP * length;
    const int count = (int)ND_MIN(STRIP, task->matrices.batch - index * STRIP);
    const nd_view x = {nd_solve_dtype(task), true, (int)task->matrices.n, (char *)task->x + start};
    memcpy(x.data, (const char *)task->b + start, count * length);
    substitute(job, 0, count, x);
}

nd_status nd_cpu_solve(nd_stream *stream, const nd_solve_task *task, void *workspace)
{
    (void)workspace;
    const int64_t batch = task->matrices.batch, n = task->matrices.n, columns = task->columns;
    if (batch == 0 || n == 0 || columns == 0) return nd_ok();
    if (columns > INT_MAX)
        return nd_fail(ND_TOO_LARGE, "b has %" PRId64 " columns; the CPU solves at most %d at once",
                       columns, INT_MAX);

    const double cost = nd_triangle_cost(n, 2 * ND_MIN(columns, STRIP));
    const nd_stream_job job = {stream, task};
    if (task->shared_factor && columns == 1)
        return nd_parallel_for(stream, nd_ceil_div(batch, STRIP), nd_triangle_cost(n, 2 * STRIP),
                               solve_vectors, &job);
    if (n <= ND_LANES_MAX_N && columns <= LANES_MAX_COLUMNS)
        return nd_parallel_for(stream, nd_ceil_div(batch, ND_LANES), cost * ND_LANES,
                               nd_solve_in_lanes, task);
    return nd_parallel_for(stream, batch * nd_ceil_div(columns, STRIP), cost, solve_strip, &job);
}

/* The first width columns of the identity of order n. */
static void set_identity(int n, int width, nd_view x)
{
    for (int i = 0; i < n; i++) {
        void *row = nd_view_at(x, i, 0).data;
        memset(row, 0, width * nd_dtype_size(x.dtype));
        if (i < width) nd_store_real(x.dtype, row, i, 1);
    }
}

/* Copies what is below the diagonal in the first width columns to its place above. */
static void mirror(int n, int width, nd_view x)
{
    for (int64_t i = 1; i < n; i++)
        for (int64_t j = 0; j < ND_MIN(i, width); j++)
            nd_store_real(x.dtype, x.data, j * x.pitch + i,
                          nd_load_real(x.dtype, x.data, i * x.pitch + j));
}

/* From its diagonal down, a strip of the inverse depends only on the factor from there on. So the
 * strips are independent, and together cost no more than LAPACK's potri. */
static void invert_strip(const void *context, int64_t index)
{
    const nd_stream_job *job = context;
    const nd_factors_task *task = job->task;
    const int64_t strips = nd_ceil_div(task->matrices.n, STRIP);
    const int64_t matrix = index / strips, left = index % strips * STRIP;
    const int n = (int)(task->matrices.n - left), width = ND_MIN(STRIP, n);
    const nd_view l = nd_view_at(nd_lower_view(&task->matrices, task->factor, matrix), left, left);
    nd_view x = nd_view_at(nd_lower_view(&task->matrices, task->result, matrix), left, left);
    x.by_columns = false;
    set_identity(n, width, x);
    sweep(job, n, width, l, false, x);
    sweep(job, n, width, l, true, x);
    mirror(n, width, x);
}

nd_status nd_cpu_invert(nd_stream *stream, const nd_matrices *matrices, const void *factor,
                        void *inverse, void *workspace)
{
    (void)workspace;
    const int64_t batch = matrices->batch, n = matrices->n;
    if (n == 0) return nd_ok();

    const nd_factors_task task = {*matrices, factor, inverse};
    const double cost = nd_triangle_cost(n, 2 * ND_MIN(n, STRIP));
    if (n <= LANES_MAX_INVERSE)
        return nd_parallel_for(stream, nd_ceil_div(batch, ND_LANES), cost * ND_LANES,
                               nd_invert_in_lanes, &task);
    return nd_parallel_for(stream, batch * nd_ceil_div(n, STRIP), cost, invert_strip,
                           &(nd_stream_job){stream, &task});
}
