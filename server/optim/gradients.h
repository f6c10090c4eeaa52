/* Finding a step's gradients, and averaging those of several workers. In the client's turn. */
#pragma once

#include "server/optim/optimizer.h"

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
