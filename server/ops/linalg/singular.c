#include "server/ops/linalg/singular.h"

#include <float.h>

#include "kernels/device/workspace.h"

/* Rounding leaves the factor of a singular matrix with a least eigenvalue of up to 3 eps. An f32
 * kernel with 1e-5 on its diagonal has about 80, but rounding can take its factor's down to 12. */
enum { LIMIT_IN_EPS = 8 };

/* After three, an eigenvalue of 2 eps stands out 100,000 times from one of 100 eps. */
enum { ROUNDS = 3 };

double nd_singular_limit(nd_dtype dtype)
{
    return LIMIT_IN_EPS * (dtype == ND_F32 ? FLT_EPSILON : DBL_EPSILON);
}

static nd_solve_task solve_of(const nd_probe_task *task)
{
    return (nd_solve_task){task->matrices,         ND_SOLVE_CHOLESKY, .columns = 1,
                           .factor = task->factor, .b = task->b,      .x = task->x};
}

/* Returns the bytes that it takes. */
static size_t lay_out(nd_probe *probe, char *memory)
{
    nd_probe_task *task = &probe->task;
    const nd_device *device = probe->scratch->device;
    const int64_t rows = task->matrices.batch * task->matrices.n;
    const size_t size = nd_dtype_size(task->matrices.dtype);
    nd_workspace workspace = {memory};
    task->scales = nd_workspace_take(&workspace, rows, size);
    task->b = nd_workspace_take(&workspace, rows, size);
    task->x = nd_workspace_take(&workspace, rows, size);
    const nd_solve_task solve = solve_of(task);
    const size_t bytes = nd_cholesky_for(device)->solve_workspace(device, &solve);
    probe->solve_workspace = nd_workspace_take(&workspace, (int64_t)bytes, 1);
    return workspace.bytes;
}

static nd_status take_round(const nd_probe *probe)
{
    const nd_cholesky_kernels *kernels = nd_cholesky_for(probe->scratch->device);
    const nd_solve_task solve = solve_of(&probe->task);
    ND_TRY(kernels->solve(probe->scratch->stream, &solve, probe->solve_workspace));
    return kernels->judge_probe(probe->scratch->stream, &probe->task);
}

nd_status nd_probe_begin(nd_scratch *scratch, const nd_matrices *matrices, const void *factor,
                         double limit, int32_t *info, nd_probe *out)
{
    *out = (nd_probe){scratch, {*matrices, factor, limit, .info = info}};
    if (matrices->batch == 0 || matrices->n == 0) return nd_ok();
    nd_block *memory;
    ND_TRY(nd_scratch_block(scratch, lay_out(out, NULL), &memory));
    lay_out(out, memory->data);
    ND_TRY(nd_scratch_alarms(scratch, ROUNDS * sizeof(nd_probe_alarms), &out->alarms));
    out->task.alarms = out->alarms->data;
    ND_TRY(nd_cholesky_for(scratch->device)->start_probe(scratch->stream, &out->task));
    return take_round(out);
}

nd_status nd_probe_finish(nd_probe *probe, bool *any_singular)
{
    *any_singular = false;
    for (int round = 1; probe->alarms; round++) {
        nd_probe_alarms raised;
        ND_TRY(nd_block_fetch(probe->alarms, probe->scratch->stream, (round - 1) * sizeof raised,
                              &raised, sizeof raised));
        *any_singular |= raised.singular;
        if (!raised.doubtful || round == ROUNDS) break;
        probe->task.alarms++;
        ND_TRY(take_round(probe));
    }
    return nd_ok();
}
