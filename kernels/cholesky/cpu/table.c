/* The CPU back end's table, and the operations that touch only diagonals. */
#include "kernels/cholesky/cpu/variants.h"

static bool never(const nd_matrices *matrices)
{
    (void)matrices;
    return false;
}

static size_t factor_workspace(const nd_device *device, const nd_factor_task *task)
{
    (void)device, (void)task;
    return 0;
}

static size_t solve_workspace(const nd_device *device, const nd_solve_task *task)
{
    (void)device, (void)task;
    return 0;
}

static size_t invert_workspace(const nd_device *device, const nd_matrices *matrices)
{
    (void)device, (void)matrices;
    return 0;
}

static size_t probe_workspace(const nd_device *device, const nd_probe_task *task)
{
    (void)device, (void)task;
    return 0;
}

static void sum_logs(const void *job, int64_t index)
{
    const nd_factors_task *task = job;
    const nd_dtype dtype = task->matrices.dtype;
    const int64_t n = task->matrices.n;
    double sum = 0;
    for (int64_t i = 0; i < n; i++)
        sum += log(fabs(nd_load_real(dtype, task->factor, (index * n + i) * n + i)));
    nd_store_real(dtype, task->result, index, 2 * sum);
}

static nd_status log_determinants(nd_stream *stream, const nd_matrices *matrices,
                                  const void *factor, void *logdet)
{
    const nd_factors_task job = {*matrices, factor, logdet};
    return nd_parallel_for(stream, matrices->batch, 5 * (double)matrices->n, sum_logs, &job);
}

static nd_status shift_diagonal(nd_stream *stream, const nd_matrices *matrices, void *a,
                                double scale, double shift)
{
    const int64_t n = matrices->n;
    for (int64_t row = 0; row < matrices->batch * n; row++) {
        ND_POLL_CANCELLED(stream, row);
        const int64_t at = row * n + row % n;
        nd_store_real(matrices->dtype, a, at, nd_load_real(matrices->dtype, a, at) * scale + shift);
    }
    return nd_ok();
}

const nd_cholesky_kernels nd_cholesky_cpu = {
    .has_fast_variant = never,
    .needs_apart = never,
    .factor_workspace = factor_workspace,
    .factor = nd_cpu_factor,
    .solve_workspace = solve_workspace,
    .solve = nd_cpu_solve,
    .invert_workspace = invert_workspace,
    .invert = nd_cpu_invert,
    .logdet = log_determinants,
    .shift_diagonal = shift_diagonal,
    .inspect = nd_cpu_inspect,
    .probe_workspace = probe_workspace,
    .probe = nd_cpu_probe,
};
