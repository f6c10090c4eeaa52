/* The CUDA back end's table: which stages serve a task. The task and the card decide, never the
 * load. */
#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/cholesky/probe.h"

namespace nd::cholesky
{
namespace
{

/* Unknowns a processor. With more, a solve is bound by arithmetic, and that is cuBLAS's. */
constexpr int64_t most_flowing_unknowns = 12800;

bool fits_a_block(const nd_matrices &matrices)
{
    return matrices.n <= (matrices.dtype == ND_F32 ? block_order32 : block_order);
}

/* Their products start in fp16, and a later attempt reads the input again. */
bool takes_f32_tiles(const nd_matrices *matrices)
{
    return matrices->dtype == ND_F32 && !fits_a_block(*matrices);
}

size_t factor_workspace(const nd_device *device, const nd_factor_task *task)
{
    const nd_matrices &matrices = task->matrices;
    if (matrices.batch == 0 || fits_a_block(matrices)) return 0;
    return tiled_workspace(device, matrices);
}

nd_status factor(nd_stream *stream, const nd_factor_task *task, void *workspace)
{
    const nd_matrices &matrices = task->matrices;
    if (matrices.batch == 0 || matrices.n == 0)
        return nd_stream_fill(stream, task->info, 0, matrices.batch * sizeof *task->info);
    if (matrices.n <= small_order) return factor_small(stream, *task);
    if (fits_a_block(matrices)) return factor_block(stream, *task);
    if (task->factor == task->a && takes_f32_tiles(&matrices))
        return nd_fail(ND_INTERNAL, "these matrices cannot be factored in place");
    return factor_tiled(stream, *task, workspace);
}

systems systems_of(const nd_solve_task &task)
{
    const nd_matrices &matrices = task.matrices;
    systems all{as_lower(matrices, task.factor),
                packed(task.b, nd_solve_dtype(&task), matrices.n, task.columns),
                packed(task.x, nd_solve_dtype(&task), matrices.n, task.columns),
                matrices.batch,
                matrices.n,
                task.columns,
                nd_solves_forward(&task),
                nd_solves_backward(&task)};
    if (task.shared_factor) all.lower.matrix_stride = 0;
    if (task.columns == 1) {
        /* The vectors are the columns of one column-major matrix, and with one factor, one system.
         */
        all.b.column_stride = all.x.column_stride = matrices.n;
        if (task.shared_factor) std::swap(all.batch, all.columns);
    }
    return all;
}

bool flows(const nd_device *device, const systems &all)
{
    const int64_t unknowns = all.batch * all.n * all.columns;
    return (all.columns == 1 && all.lower.matrix_stride != 0) ||
           unknowns <= most_flowing_unknowns * device->processors;
}

nd_matrices factors_of(const nd_solve_task &task)
{
    nd_matrices factors = task.matrices;
    if (task.shared_factor) factors.batch = 1;
    return factors;
}

/* cuBLAS takes one dtype, so its part of the workspace is followed by a mixed solve's factors. */
size_t solve_workspace(const nd_device *device, const nd_solve_task *task)
{
    const systems all = systems_of(*task);
    if (all.batch == 0 || all.columns == 0 || all.n <= block_order) return 0;
    if (flows(device, all)) return flow_solve_workspace(all, nullptr);
    const int64_t widened = task->mixed ? factors_of(*task).batch * all.n * all.n : 0;
    return nd_cublas_workspace(ND_GEMM_SUBTRACT) + widened * sizeof(double);
}

nd_status solve(nd_stream *stream, const nd_solve_task *task, void *workspace)
{
    systems all = systems_of(*task);
    const int64_t elements = all.batch * all.n * all.columns;
    if (elements == 0) return nd_ok();
    if (all.n <= block_order) return substitute(stream, all);
    if (flows(stream->device, all)) return solve_by_flow(stream, all, nullptr, workspace);

    const size_t size = nd_dtype_size(all.x.dtype);
    ND_TRY(for_chunks(elements, per_launch(stream, 1), [&](int64_t first, int64_t count) {
        return nd_stream_copy(stream, all.x.data + first * size, all.b.data + first * size,
                              count * size);
    }));
    if (task->mixed) {
        all.lower.data = static_cast<char *>(workspace) + nd_cublas_workspace(ND_GEMM_SUBTRACT);
        all.lower.dtype = ND_F64;
        ND_TRY(widen_triangle(stream, factors_of(*task), task->factor, all.lower.data));
    }
    return solve_blocked(stream, all, false, workspace);
}

/* Whether the caller's solve and the probe's can share their launches. */
bool solves_together(const nd_device *device, const nd_probe_task &task)
{
    const nd_solve_task *own = task.solve;
    if (!own || own->kind != ND_SOLVE_CHOLESKY || own->shared_factor || own->mixed) return false;
    return task.matrices.n <= block_order ? own->columns == 1 : flows(device, systems_of(*own));
}

/* The columns that round 0 solves for beside the probe's. */
systems beside_probe(const nd_device *device, const nd_probe_task &task)
{
    nd_solve_task none = nd_probe_solve(&task);
    none.columns = 0;
    return systems_of(solves_together(device, task) ? *task.solve : none);
}

size_t probe_workspace(const nd_device *device, const nd_probe_task *task)
{
    if (task->matrices.n <= block_order) return 0;
    return std::max(flow_solve_workspace(beside_probe(device, *task), task),
                    task->solve ? solve_workspace(device, task->solve) : 0);
}

nd_status start_probe(nd_stream *stream, const nd_probe_task &task, void *workspace)
{
    const systems own = beside_probe(stream->device, task);
    ND_TRY(own.n <= block_order ? start_small_probe(stream, task, own)
                                : solve_by_flow(stream, own, &task, workspace));
    const bool left = task.solve && !solves_together(stream->device, task);
    return left ? solve(stream, task.solve, workspace) : nd_ok();
}

nd_status probe(nd_stream *stream, const nd_probe_task *task, void *workspace)
{
    const nd_solve_task again = nd_probe_solve(task);
    ND_TRY(task->round == 0 ? start_probe(stream, *task, workspace)
                            : solve(stream, &again, workspace));
    return judge_probe(stream, *task);
}

size_t invert_workspace(const nd_device *, const nd_matrices *matrices)
{
    return matrices->batch > 0 && matrices->n > block_order ? nd_cublas_workspace(ND_GEMM_SUBTRACT)
                                                            : 0;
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

using namespace nd::cholesky;
const nd_cholesky_kernels nd_cholesky_cuda = {
    takes_f32_tiles, takes_f32_tiles, factor_workspace, factor,
    solve_workspace, solve,           invert_workspace, invert,
    logdet,          shift_diagonal,  inspect,          probe_workspace,
    probe,
};
