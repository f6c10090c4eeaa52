/* A round is one step of an optimizer that has several workers, from the first's arrival to the
 * last's. All of this runs in the client's turn, and between turns a round only holds things: each
 * worker's gradients as they were when it arrived, and its work, which is deferred.
 *
 * However a round ends, every worker in it gets the same outcome. */
#pragma once

#include "server/optim/gradients.h"

/* One worker's request. */
typedef struct nd_worker {
    nd_deferral deferral; /* first: the client's jobs hand back its address */
    /* Its maker sets these and the deferral's work. They are borrowed until that has finished. */
    nd_step_arguments *arguments; /* its gradients are taken out, and it is closed at the end */
    /* Called once the step is applied, in the same turn, for all but the last worker. */
    void (*collect)(nd_work *work, const nd_optimizer *optimizer);

    /* After workers_missing, a bit for each worker that did not come. */
    uint8_t missing[ND_MAX_WORKERS / 8];

    /* The round's own. */
    nd_round *round;
    nd_gradient *gradients; /* one for each parameter; held */
    nd_charge host;
} nd_worker;

/* bad_argument unless the arguments say which worker and which step, where those are called for. */
nd_status nd_round_check_worker(const nd_optimizer *optimizer, const nd_step_arguments *arguments);

/* For the next step. The last worker takes it, and any other is deferred. A failure ends the round.
 */
nd_status nd_round_join(nd_client *client, nd_optimizer *optimizer, nd_worker *worker);

/* Takes that worker out of the optimizer's round, if it is waiting there. */
nd_status nd_round_withdraw(nd_optimizer *optimizer, const nd_scalar *worker);

/* Moves old's round, if it has one, to the redefinition that is about to replace it. */
void nd_round_transfer(nd_optimizer *old, nd_optimizer *successor);
/* Ends the optimizer's round, if it has one. The failure says that the optimizer "was <what>". */
void nd_round_abandon(nd_optimizer *optimizer, nd_code code, const char *what);

/* Both append a JSON list of workers. round may be NULL. */
void nd_round_print_waiting(const nd_round *round, nd_text *out);
void nd_worker_print_missing(const nd_worker *worker, nd_text *out);
