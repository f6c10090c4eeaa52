#include "server/optim/step_context.h"

#include <stdlib.h>

static nd_step_task task_of(const nd_step_context *context, const nd_step_tensor *tensors)
{
    return (nd_step_task){.algorithm = context->optimizer->definition.algorithm->id,
                          .tensors = tensors,
                          .count = context->count,
                          .grad_scale = context->grad_scale,
                          .clip_norm = context->clip_norm,
                          .check = context->check};
}

static nd_status run(nd_step_context *context, const nd_step_task *task, nd_first_order_pass *pass)
{
    const nd_device *device = context->scratch->device;
    nd_block *workspace;
    nd_step_verdict verdict;
    ND_TRY(nd_scratch_block(context->scratch, nd_first_order_for(device)->workspace(device, task),
                            &workspace));
    ND_TRY(pass(context->scratch->stream, task, workspace->data, &verdict));
    context->grad_norm = verdict.grad_norm;
    if (verdict.non_finite < 0) return nd_ok();
    return nd_fail(ND_NON_FINITE_GRADIENT,
                   "the gradient of \"%s\" holds NaN or an infinity, so nothing was changed",
                   context->states[verdict.non_finite]->name);
}

nd_status nd_run_first_order(nd_step_context *context, const nd_step_tensor *tensors)
{
    const nd_step_task task = task_of(context, tensors);
    return run(context, &task, nd_first_order_for(context->scratch->device)->step);
}

static nd_status measure(nd_step_context *context)
{
    nd_step_tensor *tensors = calloc(context->count, sizeof *tensors);
    if (!tensors) return nd_no_host_memory();
    for (size_t i = 0; i < context->count; i++)
        tensors[i] = nd_tensor_to_measure(&context->targets[i]);
    const nd_step_task task = task_of(context, tensors);
    const nd_status st = run(context, &task, nd_first_order_for(context->scratch->device)->measure);
    free(tensors);
    return st;
}

nd_status nd_measure_gradients(nd_step_context *context, nd_grad_factors *out)
{
    if (context->check || context->clip_norm > 0) ND_TRY(measure(context));
    *out = nd_grad_factors_of(context->grad_scale, context->clip_norm, context->grad_norm);
    return nd_ok();
}
