#include "server/optim/move.h"

#include <stdlib.h>

static nd_step_task task_of(const nd_move *move, const nd_step_tensor *tensors)
{
    return (nd_step_task){.algorithm = move->optimizer->definition.algorithm->id,
                          .tensors = tensors,
                          .count = move->count,
                          .grad_scale = move->grad_scale,
                          .clip_norm = move->clip_norm,
                          .check = move->check};
}

static nd_status run(nd_move *move, const nd_step_task *task, nd_optim_pass *pass)
{
    const nd_device *device = move->scratch->device;
    nd_block *workspace;
    nd_step_verdict verdict;
    ND_TRY(
        nd_scratch_block(move->scratch, nd_optim_for(device)->workspace(device, task), &workspace));
    ND_TRY(pass(move->scratch->stream, task, workspace->data, &verdict));
    move->grad_norm = verdict.grad_norm;
    if (verdict.non_finite < 0) return nd_ok();
    return nd_fail(ND_NON_FINITE_GRADIENT,
                   "the gradient of \"%s\" holds NaN or an infinity, so nothing was changed",
                   move->keepers[verdict.non_finite]->name);
}

nd_status nd_move_first_order(nd_move *move, const nd_step_tensor *tensors)
{
    const nd_step_task task = task_of(move, tensors);
    return run(move, &task, nd_optim_for(move->scratch->device)->step);
}

static nd_status measure(nd_move *move)
{
    nd_step_tensor *tensors = calloc(move->count, sizeof *tensors);
    if (!tensors) return nd_no_host_memory();
    for (size_t i = 0; i < move->count; i++)
        tensors[i] = nd_tensor_to_measure(&move->targets[i]);
    const nd_step_task task = task_of(move, tensors);
    const nd_status st = run(move, &task, nd_optim_for(move->scratch->device)->measure);
    free(tensors);
    return st;
}

nd_status nd_move_measure(nd_move *move, nd_grad_factors *out)
{
    if (move->check || move->clip_norm > 0) ND_TRY(measure(move));
    *out = nd_grad_factors_of(move->grad_scale, move->clip_norm, move->grad_norm);
    return nd_ok();
}
