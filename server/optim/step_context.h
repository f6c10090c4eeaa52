/* A step as a family gets it: checked, and with all that it will write ready to be written. */
#pragma once

#include "kernels/optim/first_order/first_order.h"
#include "server/optim/state.h"

struct nd_step_context {
    nd_scratch *scratch;
    const nd_settled *hypers; /* for each group */
    /* Its tensors are the parameters with a gradient, in the definition's order however they were
     * sent: norms are summed in this order. The family's enqueue sets its verdict. */
    nd_step_task task;
    const nd_state **states; /* for each tensor; their counts of steps lack this one yet */
    bool is_rehearsal;       /* so the family borrows its workspace, and launches nothing */
};

/* Has the first-order kernels give only the verdict on the gradients, for any other family. */
nd_status nd_enqueue_verdict(nd_step_context *context);
