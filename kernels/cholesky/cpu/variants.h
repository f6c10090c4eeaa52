/* What the parts of the CPU back end share.
 *
 * Small matrices go several at a time, one in each lane of a vector. Larger ones go to OpenBLAS,
 * in pieces whose bounds follow from the sizes alone: the cores and the load decide who computes a
 * piece, never its bits. An upper factor is a lower one stored by columns, so all the arithmetic
 * is written for the lower one. */
#pragma once

#include "common/element.h"
#include "kernels/cholesky/cholesky.h"
#include "kernels/common/cpu/blas.h"
#include "kernels/device/thread_pool.h"

enum { ND_LANES = 4, ND_LANES_MAX_N = 48 };

/* The task of an inverse or of a log determinant. */
typedef struct {
    nd_matrices matrices;
    const void *factor;
    void *result;
} nd_factors_task;

/* Each piece takes its operation's task, and does one group of ND_LANES matrices. */
nd_piece nd_factor_in_lanes, nd_solve_in_lanes, nd_invert_in_lanes;

/* Matrix index of a batch, such that the triangle in use is the view's lower one. n fits an int
 * wherever a whole matrix fits in memory. */
static inline nd_view nd_lower_view(const nd_matrices *matrices, const void *batch, int64_t index)
{
    const size_t bytes = matrices->n * matrices->n * nd_dtype_size(matrices->dtype);
    return (nd_view){matrices->dtype, matrices->upper, (int)matrices->n,
                     (char *)batch + index * bytes};
}

/* Rough nanoseconds to apply a triangle of order n to that many columns, for nd_parallel_for. */
static inline double nd_triangle_cost(int64_t n, int64_t columns)
{
    return 20 + (double)n * (double)n * (0.5 + (double)columns / 32);
}

nd_status nd_cpu_factor(nd_stream *stream, const nd_factor_task *task, void *workspace);
nd_status nd_cpu_solve(nd_stream *stream, const nd_solve_task *task, void *workspace);
nd_status nd_cpu_invert(nd_stream *stream, const nd_matrices *matrices, const void *factor,
                        void *inverse, void *workspace);
nd_status nd_cpu_inspect(nd_stream *stream, const nd_inspect_task *task);
nd_status nd_cpu_probe(nd_stream *stream, const nd_probe_task *task, void *workspace);

/* nd_blas_solve, in calls on squares of the triangle with a side of block. It stops between two
 * calls if the stream is cancelled. l may be f32 beside an x of f64. */
void nd_cpu_sweep(const nd_stream *stream, int block, int n, int columns, nd_view l,
                  bool transposed, nd_view x);

/* Whether the pivot under this diagonal element of a factor was finite and positive. */
static inline bool nd_is_good_root(double root)
{
    return root > 0 && isfinite(root);
}

static inline void nd_record_info(const nd_factor_task *task, int64_t index, int32_t info)
{
    task->info[index] = info;
    if (info && task->failed) __atomic_store_n(task->failed, 1, __ATOMIC_RELAXED);
}

/* For the elements of a factor that has failed. */
static inline void nd_fill_with_nan(const nd_factor_task *task, int64_t start, int64_t count)
{
    for (int64_t i = start; i < start + count; i++)
        nd_store_real(task->matrices.dtype, task->factor, i, NAN);
}
