/* Finds the matrices that are singular to working precision, from their factors. */
#pragma once

#include "kernels/cholesky/cholesky.h"
#include "server/engine/scratch.h"

/* The eigenvalue under which a matrix that came in this dtype, scaled to a unit diagonal, is
 * singular. */
double nd_singular_limit(nd_dtype dtype);

/* A search under way. At {0} there is none, and finishing it finds nothing. */
typedef struct {
    nd_scratch *scratch;
    nd_probe_task task;
    nd_block *alarms;
    void *workspace;
} nd_probe;

/* Queues the first round and does not wait. task has its matrices, factor and limit, and may have
 * info, solve and above. Its info is complete once the probe is finished. */
nd_status nd_probe_begin(nd_scratch *scratch, nd_probe_task task, nd_probe *out);
/* Waits for the stream, and takes further rounds if the first left a doubt. */
nd_status nd_probe_finish(nd_probe *probe, bool *any_singular);
