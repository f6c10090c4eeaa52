#include "server/optim/step.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "server/optim/step_context.h"

/* What a step knows about one of the optimizer's states. */
typedef struct {
    bool enlisted;
    unsigned used;  /* arrays */
    unsigned added; /* those that this step brought, and takes back if it is refused */
} participant;

typedef struct {
    nd_optimizer *optimizer;
    const nd_step_arguments *arguments;
    const nd_value *const *workers;
    nd_scratch scratch;
    nd_settled *groups;
    nd_value *gradients;       /* a parameter without one is skipped */
    participant *participants; /* one for each state */
    nd_step_tensor *tensors;
    nd_step_context context;
    nd_block *cell; /* where the verdict comes back to, if there is one to read */
} step;

/* ---- Hyperparameters ---- */

nd_status nd_step_hypers(const nd_definition *definition, const nd_step_arguments *arguments,
                         size_t group, nd_hypers *out)
{
    *out = definition->groups[group].hypers;
    ND_TRY(nd_hypers_override(out, definition->algorithm, &arguments->all_groups));
    if (!arguments->groups) return nd_ok();
    return nd_hypers_override(out, definition->algorithm, &arguments->groups[group]);
}

static nd_status settle_group(const nd_definition *definition, const nd_step_arguments *arguments,
                              size_t group, nd_settled *out)
{
    nd_hypers values;
    ND_TRY(nd_step_hypers(definition, arguments, group, &values));
    const char *fixed = nd_hypers_differ(&values, &definition->groups[group].hypers, true);
    if (fixed) return nd_fail(ND_BAD_ARGUMENT, "a step cannot change %s", fixed);
    return nd_hypers_settle(&values, definition->algorithm, out);
}

nd_status nd_step_settle(const nd_definition *definition, const nd_step_arguments *arguments,
                         nd_settled *out)
{
    const size_t count = definition->group_count;
    if (arguments->groups && arguments->group_count != count)
        return nd_fail(ND_BAD_ARGUMENT, "the step gives %zu groups, but the optimizer has %zu",
                       arguments->group_count, count);
    for (size_t group = 0; group < count; group++) {
        nd_settled unwanted;
        nd_status st = settle_group(definition, arguments, group, out ? &out[group] : &unwanted);
        if (count > 1) nd_status_locate(&st, "group %zu", group);
        if (st.code) return st;
    }
    return nd_ok();
}

/* ---- The step itself ---- */

static nd_status require_every_gradient(const step *s)
{
    const nd_definition *definition = &s->optimizer->definition;
    for (size_t i = 0; i < definition->member_count; i++)
        if (!s->gradients[i].tensor.block)
            return nd_fail(ND_BAD_ARGUMENT,
                           "%s needs every parameter's gradient at each step, and \"%s\" has none",
                           definition->algorithm->name, definition->members[i].name);
    return nd_ok();
}

/* Returns whether the arrays that the step uses are there and unshared, as they nearly always are.
 * A status for each of hundreds of parameters would show in a step's time. */
static bool enlist(step *s, size_t index)
{
    const nd_state *state = nd_optimizer_state(s->optimizer, index);
    participant *part = &s->participants[index];
    part->enlisted = true;
    part->used = nd_state_uses(state, &s->groups[state->group]);
    for (unsigned left = part->used; left; left &= left - 1) {
        const nd_block *block = state->arrays[__builtin_ctz(left)];
        if (!block || nd_block_is_shared(block)) return false;
    }
    return true;
}

/* Makes them so. weights is NULL for a group. */
static nd_status make_ready(step *s, size_t index, const nd_block *weights)
{
    nd_state *state = nd_optimizer_state(s->optimizer, index);
    participant *part = &s->participants[index];
    part->added = part->used & ~nd_state_has(state);
    for (int array = 0; array < ND_ARRAY_COUNT; array++)
        if ((part->used & ~part->added) >> array & 1)
            ND_TRY(nd_block_unshare(&state->arrays[array], s->scratch.stream));
    ND_TRY(nd_state_reserve(state, part->added, &s->scratch));
    return nd_state_start(state, weights, &s->scratch);
}

static nd_status enlist_parameters(step *s)
{
    for (size_t i = 0; i < s->optimizer->definition.member_count; i++) {
        const nd_tensor *gradient = &s->gradients[i].tensor;
        if (!gradient->block) continue;
        const nd_state *state = &s->optimizer->parameters[i].state;
        nd_block **weights = &s->optimizer->parameters[i].buffer->tensor.block;
        if (nd_block_is_shared(*weights)) ND_TRY(nd_block_unshare(weights, s->scratch.stream));
        if (!enlist(s, i)) ND_TRY(make_ready(s, i, *weights));

        s->context.states[s->context.task.count] = state;
        nd_step_tensor *tensor = &s->tensors[s->context.task.count++];
        *tensor = (nd_step_tensor){.count = state->count,
                                   .dtype = state->spec.dtype,
                                   .param = (*weights)->data,
                                   .master = nd_state_data(state, ND_MASTER_ARRAY),
                                   .grad_dtype = gradient->spec.dtype,
                                   .grad = nd_tensor_data(gradient),
                                   .step = state->steps + 1,
                                   .hyper = &s->groups[state->group],
                                   .kind = state->kind,
                                   .blank = state->blank,
                                   .quant_block = state->settings[ND_SET_QUANT_BLOCK].integer};
        for (int array = 0; array < ND_FAMILY_ARRAYS; array++)
            tensor->arrays[array] = nd_state_data(state, array);
    }
    return nd_ok();
}

static bool has_norm(const step *s)
{
    return s->context.task.check || s->context.task.clip_norm > 0;
}

static nd_status enqueue(step *s)
{
    nd_optimizer *optimizer = s->optimizer;
    const nd_family *family = optimizer->definition.algorithm->family;
    ND_TRY(nd_step_settle(&optimizer->definition, s->arguments, s->groups));
    ND_TRY(s->workers ? nd_gradients_average(optimizer, s->workers, &s->scratch, s->gradients)
                      : nd_gradients_find(optimizer, s->arguments, &s->scratch, s->gradients));
    if (optimizer->groups) ND_TRY(require_every_gradient(s));
    ND_TRY(enlist_parameters(s));
    for (size_t i = optimizer->definition.member_count; i < optimizer->state_count; i++)
        if (!enlist(s, i)) ND_TRY(make_ready(s, i, NULL));
    /* Beforehand, because nothing may fail for want of memory once the kernels are queued. */
    if (has_norm(s) || family->finish)
        ND_TRY(nd_scratch_place(&s->scratch, sizeof(nd_step_verdict), ND_PINNED, &s->cell));
    ND_TRY(family->enqueue(&s->context));
    if (!s->cell) return nd_ok();
    return nd_stream_copy(s->scratch.stream, s->cell->data, s->context.task.verdict,
                          s->cell->bytes);
}

static void record(const step *s, double grad_norm)
{
    nd_optimizer *optimizer = s->optimizer;
    for (size_t i = 0; i < optimizer->state_count; i++) {
        const participant *part = &s->participants[i];
        if (!part->enlisted) continue;
        nd_state *state = nd_optimizer_state(optimizer, i);
        state->steps++;
        state->blank &= ~part->used;
        if (i < optimizer->definition.member_count)
            nd_buffers_changed(&s->scratch.client->buffers, optimizer->parameters[i].buffer);
    }
    optimizer->last = (nd_step_record){optimizer->last.number + 1, has_norm(s), grad_norm};
}

/* The stream is idle. This waits again only if the daemon had no pinned cell to spare. */
static nd_status finish(const step *s)
{
    nd_step_verdict verdict = {0};
    if (s->cell && s->cell->on_host)
        memcpy(&verdict, s->cell->data, sizeof verdict);
    else if (s->cell)
        ND_TRY(nd_block_fetch(s->cell, s->scratch.stream, 0, &verdict, sizeof verdict));
    if (!verdict.refused) {
        record(s, verdict.grad_norm);
        return nd_ok();
    }
    if (verdict.non_finite < 0)
        return s->optimizer->definition.algorithm->family->finish(&s->context, &verdict);
    return nd_fail(ND_NON_FINITE_GRADIENT,
                   "the gradient of \"%s\" holds NaN or an infinity, so nothing was changed",
                   s->context.states[verdict.non_finite]->name);
}

static nd_status perform(step *s)
{
    const nd_status queued = enqueue(s);
    /* A trainer stands still until its step is over, and waking a blocked thread can add a tenth to
     * a step of a few milliseconds. */
    s->scratch.stream->urgent = true;
    nd_status st = nd_stream_wait(s->scratch.stream);
    s->scratch.stream->urgent = false;
    if (queued.code) st = queued;
    if (!st.code) st = finish(s);
    nd_scratch_release(&s->scratch);
    for (size_t i = 0; st.code && i < s->optimizer->state_count; i++)
        nd_state_drop(nd_optimizer_state(s->optimizer, i), s->participants[i].added);
    return st;
}

static nd_status refuse_number(const nd_optimizer *optimizer, int64_t number)
{
    nd_status st = nd_fail(ND_STEP_MISMATCH,
                           "this is step %" PRId64 ", but the optimizer has taken %" PRId64
                           " and the next is %" PRId64,
                           number, optimizer->last.number, optimizer->last.number + 1);
    nd_status_add_detail(&st, "step", optimizer->last.number);
    return st;
}

nd_status nd_step_check_number(const nd_optimizer *optimizer, const nd_step_arguments *arguments,
                               bool *is_next)
{
    const nd_scalar *number = &arguments->options[ND_STEP_NUMBER];
    *is_next = !number->given || number->integer == optimizer->last.number + 1;
    const bool repeat = number->integer == optimizer->last.number && number->integer > 0;
    return *is_next || repeat ? nd_ok() : refuse_number(optimizer, number->integer);
}

nd_status nd_step(nd_client *client, nd_optimizer *optimizer, const nd_step_arguments *arguments,
                  const nd_value *const *workers)
{
    const size_t count = optimizer->definition.member_count;
    step s = {.optimizer = optimizer,
              .arguments = arguments,
              .workers = workers,
              .scratch = nd_scratch_begin(client),
              .groups = calloc(optimizer->definition.group_count, sizeof *s.groups),
              .gradients = calloc(count, sizeof *s.gradients),
              .participants = calloc(optimizer->state_count, sizeof *s.participants),
              .tensors = malloc(count * sizeof *s.tensors)};
    s.context = (nd_step_context){.scratch = &s.scratch,
                                  .hypers = s.groups,
                                  .task = {.tensors = s.tensors,
                                           .grad_scale = arguments->options[ND_GRAD_SCALE].real,
                                           .clip_norm = arguments->options[ND_CLIP_NORM].real,
                                           .check = arguments->options[ND_CHECK].flag},
                                  .states = malloc(count * sizeof(nd_state *))};
    const bool allocated =
        s.groups && s.gradients && s.participants && s.tensors && s.context.states;
    const nd_status st = allocated ? perform(&s) : nd_no_host_memory();
    free(s.groups);
    free(s.gradients);
    free(s.participants);
    free(s.tensors);
    free(s.context.states);
    return st;
}
