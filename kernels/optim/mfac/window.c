/* What the step and the inverse-Fisher product both do with a window. */
#include "kernels/cholesky/cholesky.h"
#include "kernels/optim/mfac/passes.h"

nd_window nd_window_rows(const nd_window *window, int64_t first, int64_t rows)
{
    const int64_t skipped = first * nd_mfac_row_entries(window);
    nd_window part = *window;
    part.m = part.live = rows;
    if (skipped == 0) return part; /* empty arrays may be NULL */
    part.values = (char *)part.values + skipped * nd_dtype_size(part.dtype);
    if (part.sparse) part.indices += skipped;
    return part;
}

nd_sparse_task nd_window_beside(const nd_window *window, nd_dtype dtype, void *dense)
{
    return (nd_sparse_task){.pattern = window->pattern,
                            .rows = window->live,
                            .dense_dtype = dtype,
                            .value_dtype = window->dtype,
                            .dense = dense,
                            .indices = window->indices,
                            .values = window->values};
}

nd_status nd_window_expand(nd_stream *stream, const nd_window *window, float *dense)
{
    const nd_sparse_task task = nd_window_beside(window, ND_F32, dense);
    ND_TRY(nd_stream_fill(stream, dense, 0, window->live * window->pattern.count * sizeof *dense));
    return nd_sparse_for(stream->device)->scatter(stream, &task);
}

static nd_solve_task solve_task(const nd_window *window, const double *factor, int64_t vectors,
                                const double *b, double *c)
{
    const nd_matrices systems = {ND_F64, vectors, window->live};
    return (nd_solve_task){systems, ND_SOLVE_CHOLESKY, 1, .shared_factor = vectors > 1, factor, b,
                           c};
}

size_t nd_window_scratch(const nd_device *device, const nd_window *window, int64_t vectors)
{
    const nd_cholesky_kernels *cholesky = nd_cholesky_for(device);
    const nd_factor_task factor = {{ND_F64, 1, window->live}};
    const nd_solve_task solve = solve_task(window, NULL, vectors, NULL, NULL);
    const size_t to_factor = cholesky->factor_workspace(device, &factor);
    const size_t to_solve = cholesky->solve_workspace(device, &solve);
    const size_t to_pass = nd_mfac_passes_for(device)->scratch(device, window, vectors);
    const size_t for_a = ND_MAX(to_factor, to_solve);
    return ND_MAX(for_a, to_pass);
}

nd_status nd_window_factor(nd_stream *stream, const nd_window *window, double *a, int32_t *minor,
                           void *scratch)
{
    const nd_factor_task task = {{ND_F64, 1, window->live}, .a = a, .factor = a, .info = minor};
    return nd_cholesky_for(stream->device)->factor(stream, &task, scratch);
}

nd_status nd_window_solve(nd_stream *stream, const nd_window *window, const double *factor,
                          int64_t vectors, const double *b, double *c, void *scratch)
{
    const nd_solve_task task = solve_task(window, factor, vectors, b, c);
    return nd_cholesky_for(stream->device)->solve(stream, &task, scratch);
}
