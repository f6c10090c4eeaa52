/* A step as a family gets it: checked, and with all that it will write ready to be written. */
#pragma once

#include "kernels/optim/first_order/first_order.h"
#include "server/optim/state.h"

struct nd_step_context {
    nd_scratch *scratch;
    const nd_settled *hypers; /* for each group */
    /* Its tensors are the parameters with a gradient, in the definition's order however they were
     * sent: norms are summed in this order. Either function below sets its verdict. */
    nd_step_task task;
    const nd_state **states; /* for each tensor; their counts of steps lack this one yet */
};

/* Queues the task for the first-order kernels. */
nd_status nd_enqueue_first_order(nd_step_context *context);
/* Queues only the verdict on the gradients, for a family with kernels of its own. */
nd_status nd_enqueue_verdict(nd_step_context *context);
