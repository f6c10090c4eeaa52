/* Finding a step's gradients, and averaging those of several workers. In the client's turn. */
#pragma once

#include "server/optim/optimizer.h"
#include "server/optim/step_arguments.h"

/* It has its parameter's shape. {0} is one that was left out. */
typedef struct {
    nd_block *block;
    uint64_t offset;
    nd_dtype dtype;
} nd_gradient;

static inline void *nd_gradient_data(const nd_gradient *gradient)
{
    char *start = gradient->block ? gradient->block->data : NULL;
    return start ? start + gradient->offset : NULL;
}

/* Both fill in out, which has a {0} for each parameter, with blocks that are borrowed for the rest
 * of the task. */

/* Those that the arguments list, or else the buffers P.grad, or a worker's P.grad.W. */
nd_status nd_gradients_find(nd_optimizer *optimizer, const nd_step_arguments *arguments,
                            nd_scratch *scratch, nd_gradient *out);
/* each has a list of gradients for each worker. What they all leave out stays out. */
nd_status nd_gradients_average(const nd_optimizer *optimizer, const nd_gradient *const *each,
                               nd_scratch *scratch, nd_gradient *out);

/* Whether a step that lists no gradients could take one from the buffer of that name. */
bool nd_names_gradient(nd_client *client, const char *name);
