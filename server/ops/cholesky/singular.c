#include "server/ops/cholesky/singular.h"

#include <float.h>

#include "kernels/common/workspace.h"

/* Rounding leaves the factor of a singular matrix with a least eigenvalue of up to 3 eps. An f32
 * kernel with 1e-5 on its diagonal has about 80, but rounding can take its factor's down to 12. */
enum { LIMIT_IN_EPS = 8 };

/* After three, an eigenvalue of 2 eps stands out 100,000 times from one of 100 eps. */
enum { ROUNDS = 3 };

double nd_singular_limit(nd_dtype dtype)
{
    return LIMIT_IN_EPS * (dtype == ND_F32 ? FLT_EPSILON : DBL_EPSILON);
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
    const size_t bytes = nd_cholesky_for(device)->probe_workspace(device, task);
    probe->workspace = nd_workspace_take(&workspace, (int64_t)bytes, 1);
    return workspace.bytes;
}

static nd_status take_round(const nd_probe *probe)
{
    const nd_scratch *scratch = probe->scratch;
    return nd_cholesky_for(scratch->device)->probe(scratch->stream, &probe->task, probe->workspace);
}

nd_status nd_probe_begin(nd_scratch *scratch, nd_probe_task task, nd_probe *out)
{
    *out = (nd_probe){scratch, task};
    if (task.matrices.batch == 0 || task.matrices.n == 0) return nd_ok();
    nd_block *memory;
    ND_TRY(nd_scratch_block(scratch, lay_out(out, NULL), &memory));
    lay_out(out, memory->data);
    return take_round(out);
}

nd_status nd_probe_finish(nd_probe *probe, nd_probe_alarms *raised)
{
    while (raised->doubtful && ++probe->task.round < ROUNDS) {
        const bool singular = raised->singular;
        nd_block *alarms;
        ND_TRY(nd_scratch_alarms(probe->scratch, sizeof *raised, &alarms));
        probe->task.alarms = alarms->data;
        ND_TRY(take_round(probe));
        ND_TRY(nd_block_fetch(alarms, probe->scratch->stream, 0, raised, sizeof *raised));
        raised->singular |= singular;
    }
    return nd_ok();
}

nd_status nd_probe_now(nd_scratch *scratch, nd_probe_task task)
{
    nd_block *alarms;
    nd_probe probe;
    nd_probe_alarms raised;
    ND_TRY(nd_scratch_alarms(scratch, sizeof raised, &alarms));
    task.alarms = alarms->data;
    ND_TRY(nd_probe_begin(scratch, task, &probe));
    ND_TRY(nd_block_fetch(alarms, scratch->stream, 0, &raised, sizeof raised));
    return nd_probe_finish(&probe, &raised);
}
