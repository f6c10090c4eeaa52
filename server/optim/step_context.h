/* A step as a family gets it: checked, and with all that it will write ready to be written. */
#pragma once

#include "kernels/optim/first_order/first_order.h"
#include "server/optim/optimizer.h"

typedef struct {
    const nd_optimizer *optimizer;
    nd_scratch *scratch;
    const nd_hyper *hypers; /* for each group */
    /* The parameters with a gradient, in the definition's order however they were sent: norms are
     * summed in this order. Their counts of steps do not have this one yet. */
    const nd_state **states;
    nd_target *targets;
    size_t count; /* above 0 */
    double grad_scale, clip_norm;
    bool check;

    double grad_norm; /* set by either function below, with check or clip_norm */
} nd_step_context;

/* Runs the first-order kernels on tensors, one for each target, and refuses gradients that they
 * find are not finite. */
nd_status nd_run_first_order(nd_step_context *context, const nd_step_tensor *tensors);
/* The same verdict for other kernels, which are to multiply the gradients by *out. */
nd_status nd_measure_gradients(nd_step_context *context, nd_grad_factors *out);
