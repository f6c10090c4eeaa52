/* The CUDA back end's table: which stages serve a task. Sizes alone decide. */
#include "kernels/cholesky/cuda/dispatch.cuh"
#include "kernels/cholesky/cuda/stages.cuh"

namespace nd::cholesky
{
namespace
{

size_t workspace_for(const nd_device *, const nd_matrices *matrices)
{
    return matrices->batch > 0 && matrices->n > block_order ? blocked_workspace : 0;
}

template <typename Task>
size_t task_workspace(const nd_device *device, const Task *task)
{
    return workspace_for(device, &task->matrices);
}

nd_status factor(nd_stream *stream, const nd_factor_task *task, void *workspace)
{
    const nd_matrices &matrices = task->matrices;
    if (matrices.batch == 0 || matrices.n == 0)
        return nd_stream_fill(stream, task->info, 0, matrices.batch * sizeof *task->info);
    if (matrices.n <= small_order) return factor_small(stream, *task);
    if (matrices.n <= block_order)
        return factor_block(stream, {as_lower(matrices, task->a), as_lower(matrices, task->factor),
                                     matrices.batch, static_cast<int>(matrices.n), 0, task->info});

    if (task->factor != task->a) ND_TRY(copy_triangle(stream, *task));
    ND_TRY(factor_blocked(stream, *task, workspace));
    return finish_factor(stream, *task);
}

systems systems_of(const nd_solve_task &task)
{
    const nd_matrices &matrices = task.matrices;
    const bool both = task.kind == ND_SOLVE_CHOLESKY;
    const bool with_lower = (task.kind == ND_SOLVE_FACTOR) != matrices.upper;
    systems all{as_lower(matrices, task.factor),
                packed(task.b, matrices.dtype, matrices.n, task.columns),
                packed(task.x, matrices.dtype, matrices.n, task.columns),
                matrices.batch,
                matrices.n,
                task.columns,
                both || with_lower,
                both || !with_lower};
    if (task.shared_factor) all.lower.matrix_stride = 0;
    if (task.columns == 1) {
        /* The vectors are the columns of one column-major matrix, and with one factor, one system.
         */
        all.b.column_stride = all.x.column_stride = matrices.n;
        if (task.shared_factor) std::swap(all.batch, all.columns);
    }
    return all;
}

nd_status solve(nd_stream *stream, const nd_solve_task *task, void *workspace)
{
    const systems all = systems_of(*task);
    const int64_t elements = all.batch * all.n * all.columns;
    if (elements == 0) return nd_ok();
    if (all.n <= block_order) return substitute(stream, all);

    const size_t size = nd_dtype_size(all.x.dtype);
    ND_TRY(in_slices(stream, elements, 1, [&](int64_t first, unsigned count) {
        return nd_stream_copy(stream, all.x.data + first * size, all.b.data + first * size,
                              count * size);
    }));
    return solve_blocked(stream, all, false, workspace);
}

/* Solves A X = I, and mirrors one triangle of X to make it exactly symmetric. */
nd_status invert(nd_stream *stream, const nd_matrices *matrices, const void *factor, void *inverse,
                 void *workspace)
{
    const int64_t n = matrices->n;
    if (matrices->batch == 0 || n == 0) return nd_ok();
    /* X is symmetric, so it can be taken as column-major, which suits substitute. */
    const view x = packed(inverse, matrices->dtype, n, n).transposed();
    const systems all{as_lower(*matrices, factor), x, x, matrices->batch, n, n, true, true};
    ND_TRY(set_identity(stream, *matrices, inverse));
    ND_TRY(n <= block_order ? substitute(stream, all)
                            : solve_blocked(stream, all, true, workspace));
    return mirror_upper(stream, *matrices, inverse);
}

} // namespace
} // namespace nd::cholesky

const nd_cholesky_kernels nd_cholesky_cuda = {
    nd::cholesky::warm_up,        nd::cholesky::task_workspace<nd_factor_task>,
    nd::cholesky::factor,         nd::cholesky::task_workspace<nd_solve_task>,
    nd::cholesky::solve,          nd::cholesky::workspace_for,
    nd::cholesky::invert,         nd::cholesky::logdet,
    nd::cholesky::shift_diagonal,
};
