/* SGD, Adam and their kin: up to three arrays of state, each with an element for each of the
 * parameter's, in f32 or in 8 bits. */
#include <stdio.h>
#include <stdlib.h>

#include "common/element.h"
#include "kernels/elementwise/elementwise.h"
#include "server/optim/family.h"

/* A state array's number is its array's. The scales of 8-bit arrays follow them. */
enum { SCALES = ND_MAX_STATE_ARRAYS, HISTORY = 2 * ND_MAX_STATE_ARRAYS };
_Static_assert((int)HISTORY < ND_MASTER_ARRAY, "the master's number is taken");

static const nd_state_array *arrays_of(const nd_state *state)
{
    return nd_state_arrays_of(state->definition->algorithm->id);
}

static nd_state_kind kind_of(const nd_state *state)
{
    const nd_scalar *settings = state->definition->settings;
    const bool small = state->count < settings[ND_SET_MIN_8BIT_SIZE].integer;
    return small ? ND_STATE_FP32 : (nd_state_kind)settings[ND_SET_STATE].choice;
}

static unsigned with_scales(const nd_state *state, unsigned arrays)
{
    return kind_of(state) == ND_STATE_FP32 ? arrays : arrays | arrays << SCALES;
}

static unsigned every_array(const nd_state *state)
{
    unsigned arrays = 0;
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++)
        if (arrays_of(state)[i].name) arrays |= 1u << i;
    return arrays;
}

static unsigned uses(const nd_state *state, const nd_hyper *hyper)
{
    const unsigned arrays = hyper ? nd_state_arrays_in_use(state->definition->algorithm->id, hyper)
                                  : every_array(state);
    const bool history = !hyper || hyper->percentile_clipping < 100;
    return with_scales(state, arrays) | (unsigned)history << HISTORY;
}

static nd_array_form form_of(const nd_state *state, int array)
{
    if (array == HISTORY)
        return (nd_array_form){"grad_norm_history", {ND_F32, {1, {ND_HISTORY_LENGTH}}}};

    const nd_state_kind kind = kind_of(state);
    const bool scales = array >= SCALES;
    const int64_t blocks = nd_ceil_div(state->count, ND_STATE_BLOCK);
    nd_array_form form = {.spec = {kind == ND_STATE_FP32 ? ND_F32 : ND_U8, state->spec.shape}};
    if (scales) form.spec = (nd_spec){ND_F32, {1, {kind == ND_STATE_STATIC8 ? 1 : blocks}}};
    snprintf(form.name, sizeof form.name, "%s%s",
             arrays_of(state)[array % ND_MAX_STATE_ARRAYS].name, scales ? ".absmax" : "");
    return form;
}

/* Codes and their scales come together or not at all. */
static nd_status validate(const nd_state *state, int64_t steps, nd_scratch *scratch)
{
    (void)steps, (void)scratch;
    const unsigned has = nd_state_has(state);
    const unsigned arrays = (has | has >> SCALES) & ((1u << ND_MAX_STATE_ARRAYS) - 1);
    return nd_state_require(state, with_scales(state, arrays));
}

static unsigned starts_blank(const nd_state *state)
{
    unsigned arrays = 0;
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++)
        if (arrays_of(state)[i].from_gradient) arrays |= 1u << i;
    return with_scales(state, arrays) | 1u << HISTORY;
}

/* In 8 bits, a value everywhere is the code of one under that scale. */
static nd_status start(const nd_state *state, int array, nd_scratch *scratch)
{
    const nd_block *block = state->arrays[array];
    const nd_hypers *hypers = &state->definition->groups[state->group].hypers;
    const float value = array == HISTORY ? 0 : (float)hypers->at[ND_INITIAL_ACCUMULATOR].real;
    if (array < SCALES && kind_of(state) != ND_STATE_FP32) {
        const uint8_t zero =
            arrays_of(state)[array].is_unsigned ? ND_UNSIGNED_CODE_OF_ZERO : ND_SIGNED_CODE_OF_ZERO;
        return nd_stream_fill(scratch->stream, block->data, value > 0 ? ND_CODE_OF_ONE : zero,
                              block->bytes);
    }
    return nd_elementwise_for(scratch->device)
        ->fill_words(scratch->stream, block->data, nd_f32_bits(value), (int64_t)block->bytes / 4);
}

static const char *contradiction(const nd_algorithm_row *algorithm, const nd_hyper *h)
{
    if (h->nesterov && (h->momentum == 0 || h->dampening != 0))
        return "nesterov needs momentum above 0 and no dampening";
    if (algorithm->id == ND_LARS && h->momentum == 0) return "lars needs momentum above 0";
    if (algorithm->id == ND_RMSPROP && h->alpha > 1) return "rmsprop's alpha must be at most 1";
    if (h->t_beta3 > 0 && (h->betas[0] == 0 || h->betas[0] > h->betas[2]))
        return "t_beta3 needs a first beta above 0 and no larger than the third";
    return NULL;
}

static void describe(const nd_step_context *context, size_t index, nd_step_tensor *out)
{
    const nd_state *state = context->states[index];
    const nd_target *target = &context->targets[index];
    *out = (nd_step_tensor){.count = target->count,
                            .step = state->steps + 1,
                            .hyper = &context->hypers[state->group],
                            .dtype = target->dtype,
                            .param = target->param,
                            .master = target->master,
                            .grad_dtype = target->grad_dtype,
                            .grad = target->grad,
                            .kind = kind_of(state),
                            .first_momentum = state->blank & 1,
                            .history = nd_state_data(state, HISTORY),
                            .first_history = state->blank >> HISTORY & 1};
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++) {
        out->arrays[i] = nd_state_data(state, i);
        out->absmax[i] = nd_state_data(state, SCALES + i);
    }
}

static nd_status step(nd_step_context *context)
{
    nd_step_tensor *tensors = malloc(context->count * sizeof *tensors);
    if (!tensors) return nd_no_host_memory();
    for (size_t i = 0; i < context->count; i++)
        describe(context, i, &tensors[i]);
    const nd_status st = nd_run_first_order(context, tensors);
    free(tensors);
    return st;
}

const nd_family nd_first_order_family = {
    .parameters = &(const nd_state_layout){uses, form_of, validate, starts_blank, start},
    .contradiction = contradiction,
    .step = step,
};
