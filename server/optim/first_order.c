/* SGD, Adam and their kin: up to three slots of state, each with an element for each of the
 * parameter's, in f32 or in 8 bits. */
#include <stdio.h>
#include <stdlib.h>

#include "common/element.h"
#include "kernels/elementwise/elementwise.h"
#include "server/optim/family.h"

/* A slot's number is its array's. The scales of 8-bit slots follow them. */
enum { SCALES = ND_MAX_SLOTS, HISTORY = 2 * ND_MAX_SLOTS };
_Static_assert((int)HISTORY < ND_MASTER_ARRAY, "the master's number is taken");

static const nd_slot *slots_of(const nd_keeper *keeper)
{
    return nd_slots_of(keeper->definition->algorithm->id);
}

static nd_state_kind kind_of(const nd_keeper *keeper)
{
    const nd_scalar *settings = keeper->definition->settings;
    const bool small = keeper->count < settings[ND_SET_MIN_8BIT_SIZE].integer;
    return small ? ND_STATE_FP32 : (nd_state_kind)settings[ND_SET_STATE].choice;
}

static unsigned with_scales(const nd_keeper *keeper, unsigned slots)
{
    return kind_of(keeper) == ND_STATE_FP32 ? slots : slots | slots << SCALES;
}

static unsigned every_slot(const nd_keeper *keeper)
{
    unsigned slots = 0;
    for (int slot = 0; slot < ND_MAX_SLOTS; slot++)
        if (slots_of(keeper)[slot].name) slots |= 1u << slot;
    return slots;
}

static unsigned uses(const nd_keeper *keeper, const nd_hyper *hyper)
{
    const unsigned slots =
        hyper ? nd_slots_in_use(keeper->definition->algorithm->id, hyper) : every_slot(keeper);
    const bool history = !hyper || hyper->percentile_clipping < 100;
    return with_scales(keeper, slots) | (unsigned)history << HISTORY;
}

static nd_array_form form_of(const nd_keeper *keeper, int array)
{
    if (array == HISTORY)
        return (nd_array_form){"grad_norm_history", {ND_F32, {1, {ND_HISTORY_LENGTH}}}};

    const nd_state_kind kind = kind_of(keeper);
    const bool scales = array >= SCALES;
    const int64_t blocks = nd_ceil_div(keeper->count, ND_STATE_BLOCK);
    nd_array_form form = {.spec = {kind == ND_STATE_FP32 ? ND_F32 : ND_U8, keeper->spec.shape}};
    if (scales) form.spec = (nd_spec){ND_F32, {1, {kind == ND_STATE_STATIC8 ? 1 : blocks}}};
    snprintf(form.name, sizeof form.name, "%s%s", slots_of(keeper)[array % ND_MAX_SLOTS].name,
             scales ? ".absmax" : "");
    return form;
}

/* Codes and their scales come together or not at all. */
static nd_status validate(const nd_keeper *keeper, int64_t steps, nd_scratch *scratch)
{
    (void)steps, (void)scratch;
    const unsigned has = nd_keeper_has(keeper);
    const unsigned slots = (has | has >> SCALES) & ((1u << ND_MAX_SLOTS) - 1);
    return nd_keeper_require(keeper, with_scales(keeper, slots));
}

static unsigned starts_blank(const nd_keeper *keeper)
{
    unsigned slots = 0;
    for (int slot = 0; slot < ND_MAX_SLOTS; slot++)
        if (slots_of(keeper)[slot].from_gradient) slots |= 1u << slot;
    return with_scales(keeper, slots) | 1u << HISTORY;
}

/* In 8 bits, a value everywhere is the code of one under that scale. */
static nd_status start(const nd_keeper *keeper, int array, nd_scratch *scratch)
{
    const nd_block *block = keeper->arrays[array];
    const nd_hypers *hypers = &keeper->definition->groups[keeper->group];
    const float value = array == HISTORY ? 0 : (float)hypers->at[ND_INITIAL_ACCUMULATOR].real;
    if (array < SCALES && kind_of(keeper) != ND_STATE_FP32) {
        const uint8_t zero =
            slots_of(keeper)[array].is_unsigned ? ND_UNSIGNED_CODE_OF_ZERO : ND_SIGNED_CODE_OF_ZERO;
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

static void describe(const nd_move *move, size_t index, nd_step_tensor *out)
{
    const nd_keeper *keeper = move->keepers[index];
    const nd_target *target = &move->targets[index];
    *out = (nd_step_tensor){.count = target->count,
                            .step = keeper->steps + 1,
                            .hyper = &move->hypers[keeper->group],
                            .dtype = target->dtype,
                            .param = target->param,
                            .master = target->master,
                            .grad_dtype = target->grad_dtype,
                            .grad = target->grad,
                            .kind = kind_of(keeper),
                            .first_momentum = keeper->blank & 1,
                            .history = nd_keeper_data(keeper, HISTORY),
                            .first_history = keeper->blank >> HISTORY & 1};
    for (int slot = 0; slot < ND_MAX_SLOTS; slot++) {
        out->slots[slot] = nd_keeper_data(keeper, slot);
        out->absmax[slot] = nd_keeper_data(keeper, SCALES + slot);
    }
}

static nd_status step(nd_move *move)
{
    nd_step_tensor *tensors = malloc(move->count * sizeof *tensors);
    if (!tensors) return nd_no_host_memory();
    for (size_t i = 0; i < move->count; i++)
        describe(move, i, &tensors[i]);
    const nd_status st = nd_move_first_order(move, tensors);
    free(tensors);
    return st;
}

const nd_family nd_first_order_family = {
    .parameters = &(const nd_keeping){uses, form_of, validate, starts_blank, start},
    .contradiction = contradiction,
    .step = step,
};
