/* One step of an optimizer, in the client's turn. It takes effect whole or not at all, and waits
 * for the device once. */
#pragma once

#include "server/optim/optimizer.h"

/* step_mismatch unless the arguments are for the next step, or repeat the last. */
nd_status nd_step_check_number(const nd_optimizer *optimizer, const nd_step_arguments *arguments,
                               bool *is_next);
/* Refuses hyperparameters that the optimizer could not step with. out is NULL, or has room for each
 * group's. */
nd_status nd_step_settle(const nd_definition *definition, const nd_step_arguments *arguments,
                         nd_settled *out);
/* A group's hyperparameters with the step's laid over them. If the step gives groups, it must give
 * as many as there are. */
nd_status nd_step_hypers(const nd_definition *definition, const nd_step_arguments *arguments,
                         size_t group, nd_hypers *out);

/* Takes the next step; optimizer->last is then its outcome. workers is NULL, or has each worker's
 * gradients, whose mean takes the place of the arguments' own. */
nd_status nd_step(nd_client *client, nd_optimizer *optimizer, const nd_step_arguments *arguments,
                  const nd_value *const *workers);
/* Fails as that step would for anything but the values of its gradients, and changes nothing. Even
 * after a failure, *reserved holds the memory that the step needs, for the caller to drop. */
nd_status nd_step_rehearse(nd_client *client, nd_optimizer *optimizer,
                           const nd_step_arguments *arguments, nd_holdings *reserved);

/* ---- Its gradients ---- */

/* Both fill in out, which has a {0} for each parameter, with blocks that are borrowed for the rest
 * of the task. A gradient has its parameter's shape, and one that was left out has no block. */

/* Those that the arguments list, or else the buffers P.grad, or a worker's P.grad.W. */
nd_status nd_gradients_find(nd_optimizer *optimizer, const nd_step_arguments *arguments,
                            nd_scratch *scratch, nd_value *out);
/* each has a list of gradients for each worker. What they all leave out stays out. */
nd_status nd_gradients_average(const nd_optimizer *optimizer, const nd_value *const *each,
                               nd_scratch *scratch, nd_value *out);

/* Whether a step that lists no gradients could take one from the buffer of that name. */
bool nd_names_gradient(nd_client *client, const char *name);

/* ---- With several workers ---- */

/* bad_argument unless the arguments say which worker and which step, where those are called for. */
nd_status nd_worker_check(const nd_optimizer *optimizer, const nd_step_arguments *arguments);
/* For the next step, which the last worker takes. Others are deferred. A failure ends the round. */
nd_status nd_worker_join(nd_client *client, nd_optimizer *optimizer, nd_worker *worker);
/* Takes that worker out of the optimizer's round, if it is waiting there. */
nd_status nd_worker_withdraw(nd_optimizer *optimizer, const nd_scalar *worker);
