/* Finds the matrices that are singular to working precision, from their factors. */
#pragma once

#include "kernels/cholesky/cholesky.h"
#include "server/engine/scratch.h"

/* The eigenvalue under which a matrix that came in this dtype, scaled to a unit diagonal, is
 * singular. */
double nd_singular_limit(nd_dtype dtype);

/* A search under way. */
typedef struct {
    nd_scratch *scratch;
    nd_probe_task task;
    void *workspace;
} nd_probe;

/* Queues the first round and does not wait. task has its matrices, factor, limit and alarms, and
 * may have info, solve and above. */
nd_status nd_probe_begin(nd_scratch *scratch, nd_probe_task task, nd_probe *out);
/* *raised has the first round's alarms. If they leave a doubt, this takes further rounds, waits,
 * and adds to them. The task's info is then complete. */
nd_status nd_probe_finish(nd_probe *probe, nd_probe_alarms *raised);
/* Both of those, for a task that has info and no alarms. */
nd_status nd_probe_now(nd_scratch *scratch, nd_probe_task task);
