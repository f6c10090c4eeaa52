/* MicroAdam: each parameter keeps a window of sparse gradients, and what they left out as four-bit
 * codes. */
#include "kernels/optim/microadam/microadam.h"

#include <stdlib.h>

#include "server/optim/family.h"
#include "server/optim/window.h"

/* The ends of the range of each block of codes. */
enum { LO = ND_WINDOW_ARRAYS, HI, ARRAY_COUNT };

static int64_t quant_block(const nd_state *state)
{
    return state->definition->settings[ND_SET_QUANT_BLOCK].integer;
}

static unsigned uses(const nd_state *state, const nd_hyper *hyper)
{
    (void)state, (void)hyper;
    return (1u << ARRAY_COUNT) - 1;
}

static nd_array_form form_of(const nd_state *state, int array)
{
    const nd_spec codes = {ND_U8, {1, {nd_ceil_div(state->count, 2)}}};
    const nd_spec ends = {ND_BF16, {1, {nd_ceil_div(state->count, quant_block(state))}}};
    switch (array) {
    case ND_WINDOW_ERROR: return (nd_array_form){"error", codes};
    case LO: return (nd_array_form){"error.lo", ends};
    case HI: return (nd_array_form){"error.hi", ends};
    default: return nd_window_form(state, array, ND_BF16);
    }
}

static nd_status validate(const nd_state *state, int64_t steps, nd_scratch *scratch)
{
    if (state->steps > steps) return nd_window_refuse_count(state, steps);
    return nd_window_validate(state, scratch);
}

static const char *contradiction(const nd_algorithm_row *algorithm, const nd_hyper *hyper)
{
    (void)algorithm;
    return hyper->alpha >= 1 ? "microadam's alpha must be below 1" : NULL;
}

static nd_microadam_tensor describe(const nd_step_context *context, size_t index)
{
    const nd_state *state = context->states[index];
    const nd_hyper *hyper = &context->hypers[state->group];
    return (nd_microadam_tensor){.target = context->targets[index],
                                 .step = state->steps + 1,
                                 .lr = hyper->lr,
                                 .betas = {hyper->betas[0], hyper->betas[1]},
                                 .eps = hyper->eps,
                                 .weight_decay = hyper->weight_decay,
                                 .alpha = hyper->alpha,
                                 .error = {state->count, quant_block(state),
                                           nd_state_data(state, ND_WINDOW_ERROR),
                                           nd_state_data(state, LO), nd_state_data(state, HI)},
                                 .indices = nd_state_data(state, ND_WINDOW_INDICES),
                                 .values = nd_state_data(state, ND_WINDOW_VALUES)};
}

/* The error adds gradients up, and a range of it that overflowed f32 would stay NaN for good. Below
 * this, millions of the largest gradients fit. */
#define LARGEST_NORM 0x1p100

static nd_status check_norm(const nd_step_context *context, nd_grad_factors factors)
{
    const double norm = context->grad_norm * factors.clip;
    if (!context->check || norm <= LARGEST_NORM) return nd_ok();
    return nd_fail(ND_NON_FINITE_GRADIENT,
                   "the gradients' norm is %.3g, and above %.3g microadam's error could overflow, "
                   "so nothing was changed",
                   norm, LARGEST_NORM);
}

static nd_status run(nd_step_context *context, nd_microadam_tensor *tensors)
{
    const nd_definition *definition = &context->optimizer->definition;
    nd_microadam_task task = {.tensors = tensors,
                              .window = nd_window_length(definition),
                              .topk_block = (int)definition->settings[ND_SET_TOPK_BLOCK].integer,
                              .density = definition->settings[ND_SET_DENSITY].real};
    ND_TRY(nd_measure_gradients(context, &task.factors));
    ND_TRY(check_norm(context, task.factors));
    /* No quota bounds the window of an empty tensor, so nothing may walk through it. */
    for (size_t i = 0; i < context->count; i++)
        if (context->targets[i].count) tensors[task.count++] = describe(context, i);
    if (!task.count) return nd_ok();

    nd_scratch *scratch = context->scratch;
    const nd_microadam_kernels *kernels = nd_microadam_for(scratch->device);
    nd_block *workspace;
    ND_TRY(nd_scratch_block(scratch, kernels->workspace(scratch->device, &task), &workspace));
    return kernels->step(scratch->stream, &task, workspace->data);
}

static nd_status step(nd_step_context *context)
{
    nd_microadam_tensor *tensors = calloc(context->count, sizeof *tensors);
    const nd_status st = tensors ? run(context, tensors) : nd_no_host_memory();
    free(tensors);
    return st;
}

const nd_family nd_microadam_family = {
    .parameters = &(const nd_state_layout){uses, form_of, validate},
    .why_not_8bit = "its error has four bits already, and its window is sparse",
    .contradiction = contradiction,
    .step = step,
};
