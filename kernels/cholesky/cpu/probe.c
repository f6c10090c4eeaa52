/* The probe for singular matrices: a solve, with a pass before and after it. */
#include "kernels/cholesky/probe.h"

#include "kernels/cholesky/cpu/variants.h"
#include "kernels/common/cpu/vectors.h"

enum { BAND = 64 }; /* rows in a piece */

static void raise_alarm(uint8_t *alarm)
{
    /* Looking first keeps the cores from passing the line back and forth. */
    if (!__atomic_load_n(alarm, __ATOMIC_RELAXED)) __atomic_store_n(alarm, 1, __ATOMIC_RELAXED);
}

/* Adds to squares the elements of count rows from top on, each times its row's weight and squared.
 * The inner loop runs along whichever way is adjacent in memory. */
static inline void sum_squares_in(nd_dtype dtype, nd_view l, int64_t top, int64_t count,
                                  const double *weights, double *squares)
{
    for (int64_t column = 0; l.by_columns && column < top + count; column++) {
        for (int64_t i = ND_MAX(column - top, 0); i < count; i++) {
            const double share =
                nd_load_real(dtype, l.data, column * l.pitch + top + i) * weights[i];
            squares[i] += share * share;
        }
    }
    for (int64_t i = 0; !l.by_columns && i < count; i++) {
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t column = 0; column <= top + i; column++) {
            const double share =
                nd_load_real(dtype, l.data, (top + i) * l.pitch + column) * weights[i];
            sum += share * share;
        }
        squares[i] += sum;
    }
}

ND_PER_LEVEL static void sum_squares(nd_view l, int64_t top, int64_t count, const double *weights,
                                     double *squares)
{
    if (l.dtype == ND_F32)
        sum_squares_in(ND_F32, l, top, count, weights, squares);
    else
        sum_squares_in(ND_F64, l, top, count, weights, squares);
}

static void start_band(const void *job, int64_t index)
{
    const nd_probe_task *task = job;
    const int64_t n = task->matrices.n, bands = nd_ceil_div(n, BAND);
    const int64_t matrix = index / bands, top = index % bands * BAND, count = ND_MIN(BAND, n - top);
    const nd_view l = nd_lower_view(&task->matrices, task->factor, matrix);
    double pivots[BAND], weights[BAND] = {0}, squares[BAND] = {0};
    for (int64_t i = 0; i < count; i++) {
        pivots[i] = nd_load_real(l.dtype, l.data, (top + i) * (n + 1));
        weights[i] = 1 / pivots[i];
    }
    sum_squares(l, top, count, weights, squares);
    for (int64_t i = 0; i < count; i++) {
        const nd_probe_row row = nd_start_row(task, matrix, top + i, pivots[i], squares[i]);
        nd_store_real(l.dtype, task->scales, matrix * n + top + i, row.scale);
        nd_store_real(l.dtype, task->b, matrix * n + top + i, row.b);
        if (row.singular) raise_alarm(&task->alarms->singular);
    }
}

static nd_status start(nd_stream *stream, const nd_probe_task *task)
{
    const int64_t n = task->matrices.n;
    ND_TRY(nd_parallel_for(stream, task->matrices.batch * nd_ceil_div(n, BAND),
                           (double)ND_MIN(n, BAND) * (10 + (double)n / 8), start_band, task));
    if (task->above)
        ND_TRY(nd_cpu_inspect(stream, &(nd_inspect_task){task->matrices, ND_ZERO_ABOVE,
                                                         task->factor, .alarm = task->above}));
    return task->solve ? nd_cpu_solve(stream, task->solve, NULL) : nd_ok();
}

static void judge_matrix(const void *job, int64_t matrix)
{
    const nd_probe_task *task = job;
    const nd_dtype dtype = task->matrices.dtype;
    const int64_t n = task->matrices.n;
    nd_probe_sums sums = {0};
    for (int64_t at = matrix * n; at < (matrix + 1) * n; at++)
        nd_store_real(dtype, task->b, at,
                      nd_sum_row(task, nd_load_real(dtype, task->scales, at),
                                 nd_load_real(dtype, task->b, at), nd_load_real(dtype, task->x, at),
                                 &sums));
    const nd_probe_alarms verdict = nd_judge_matrix(task, matrix, sums);
    if (verdict.singular) raise_alarm(&task->alarms->singular);
    if (verdict.doubtful) raise_alarm(&task->alarms->doubtful);
}

nd_status nd_cpu_probe(nd_stream *stream, const nd_probe_task *task, void *workspace)
{
    if (task->round == 0) ND_TRY(start(stream, task));
    const nd_solve_task solve = nd_probe_solve(task);
    ND_TRY(nd_cpu_solve(stream, &solve, workspace));
    return nd_parallel_for(stream, task->matrices.batch, 10 + 4 * (double)task->matrices.n,
                           judge_matrix, task);
}
