/* A round is one step of an optimizer that has several workers, from the first's arrival to the
 * last's. All of this runs in the client's turn, and between turns a round only holds things: each
 * worker's gradients as they were when it arrived, and its work, which is deferred.
 *
 * However a round ends, every worker in it gets the same outcome. */
#pragma once

#include "server/optim/step_arguments.h"

struct nd_optimizer;
typedef struct nd_round nd_round;

/* One worker's request. */
typedef struct nd_worker {
    nd_deferral deferral; /* first: the client's jobs hand back its address */
    /* Its maker sets these and the deferral's work. They are borrowed until that has finished. */
    nd_step_arguments *arguments; /* its gradients are taken out, and it is closed at the end */
    /* Called once the step is applied, in the same turn, for all but the last worker. */
    void (*collect)(nd_work *work, const struct nd_optimizer *optimizer);

    /* After workers_missing, a bit for each worker that did not come. */
    uint8_t missing[ND_MAX_WORKERS / 8];

    /* The round's own. */
    nd_round *round;
    nd_value *gradients; /* one for each parameter; held */
    nd_charge host;
} nd_worker;

struct nd_round {
    nd_client *client;
    nd_round **home; /* its optimizer's pointer to it, which it clears as it ends */
    int64_t step;
    size_t parameter_count;
    double timeout, deadline;
    int size, present;
    nd_worker *workers[]; /* by number; NULL for those yet to come */
};

static inline int nd_worker_number(const nd_worker *worker)
{
    return (int)worker->arguments->options[ND_WORKER].integer;
}

/* Defers the worker's work until the round ends or it is dismissed, after which it may be gone. */
nd_status nd_round_add(nd_round *round, nd_worker *worker);
void nd_round_dismiss(nd_round *round, nd_worker *worker, const nd_status *outcome);
/* Dismisses every worker, and frees the round. */
void nd_round_end(nd_round *round, const nd_status *outcome);
void nd_round_drop_gradients(const nd_round *round, nd_worker *worker);

/* Each adds its list of workers to an open JSON object. round may be NULL. */
void nd_round_print_waiting(const nd_round *round, nd_text *out);
void nd_worker_print_missing(const nd_worker *worker, nd_text *out);
