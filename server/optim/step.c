#include "server/optim/step.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "server/optim/step_context.h"

typedef struct {
    nd_optimizer *optimizer;
    const nd_step_arguments *arguments;
    const nd_value *const *workers;
    nd_scratch scratch;
    nd_settled *groups;
    nd_value *gradients; /* for each state; a parameter without one is skipped */
    nd_step_tensor *tensors;
    nd_step_context context;
    nd_block *cell;        /* where the verdict comes back to, if there is one to read */
    nd_holdings *reserved; /* for a rehearsal */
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

/* Whether the arrays are there and unshared, as they nearly always are. A status for each of
 * hundreds of parameters would show in a step's time. */
static bool is_ready(const nd_state *state, unsigned used)
{
    for (unsigned left = used; left; left &= left - 1) {
        const nd_block *block = state->arrays[__builtin_ctz(left)];
        if (!block || nd_block_is_shared(block)) return false;
    }
    return !state->buffer || !nd_block_is_shared(state->buffer->tensor.block);
}

static nd_status make_ready(nd_state *state, unsigned used, nd_scratch *scratch)
{
    if (state->buffer) ND_TRY(nd_block_unshare(&state->buffer->tensor.block, scratch->stream));
    state->added = used & ~nd_state_has(state);
    for (int array = 0; array < ND_ARRAY_COUNT; array++)
        if ((used & ~state->added) >> array & 1)
            ND_TRY(nd_block_unshare(&state->arrays[array], scratch->stream));
    ND_TRY(nd_state_reserve(state, state->added, scratch));
    return nd_state_start(state, scratch);
}

static bool is_skipped(const step *s, size_t index)
{
    return s->optimizer->states[index].buffer && !s->gradients[index].tensor.block;
}

static nd_status list_tensors(step *s)
{
    for (size_t i = 0; i < s->optimizer->state_count; i++) {
        nd_state *state = &s->optimizer->states[i];
        const nd_tensor *gradient = &s->gradients[i].tensor;
        if (is_skipped(s, i) && state->of_group)
            return nd_fail(ND_BAD_ARGUMENT,
                           "%s needs every parameter's gradient at each step, and \"%s\" has none",
                           state->algorithm->name, state->name);
        if (is_skipped(s, i)) continue;
        const unsigned used = nd_state_uses(state, &s->groups[state->group]);
        if (!is_ready(state, used)) ND_TRY(make_ready(state, used, &s->scratch));
        if (!state->buffer) continue;

        s->context.states[s->context.task.count] = state;
        nd_step_tensor *tensor = &s->tensors[s->context.task.count++];
        *tensor = (nd_step_tensor){.count = state->count,
                                   .dtype = state->spec.dtype,
                                   .param = nd_tensor_data(&state->buffer->tensor),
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
    ND_TRY(list_tensors(s));
    /* Beforehand, because nothing may fail for want of memory once the kernels are queued. */
    if (has_norm(s) || family->finish)
        ND_TRY(nd_scratch_place(&s->scratch, sizeof(nd_step_verdict), ND_PINNED, &s->cell));
    ND_TRY(family->enqueue(&s->context));
    if (!s->cell || s->reserved) return nd_ok();
    return nd_stream_copy(s->scratch.stream, s->cell->data, s->context.task.verdict,
                          s->cell->bytes);
}

static void record(const step *s, double grad_norm)
{
    nd_optimizer *optimizer = s->optimizer;
    for (size_t i = 0; i < optimizer->state_count; i++) {
        nd_state *state = &optimizer->states[i];
        if (is_skipped(s, i)) continue;
        state->steps++;
        state->added = 0;
        if (state->blank) state->blank &= ~nd_state_uses(state, &s->groups[state->group]);
        if (state->buffer) nd_buffers_changed(&s->scratch.client->buffers, state->buffer);
    }
    memmove(optimizer->stepped_at + 1, optimizer->stepped_at, 2 * sizeof(double));
    optimizer->stepped_at[0] = nd_now();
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
    if (!st.code && !s->reserved) st = finish(s);
    if (s->reserved)
        *s->reserved = s->scratch.lent;
    else
        nd_scratch_release(&s->scratch);
    for (size_t i = 0; (st.code || s->reserved) && i < s->optimizer->state_count; i++)
        nd_state_drop(&s->optimizer->states[i], s->optimizer->states[i].added);
    return st;
}

nd_status nd_step_check_number(const nd_optimizer *optimizer, const nd_step_arguments *arguments,
                               bool *is_next)
{
    const nd_scalar *number = &arguments->options[ND_STEP_NUMBER];
    const int64_t taken = optimizer->last.number;
    *is_next = !number->given || number->integer == taken + 1;
    if (*is_next || (number->integer == taken && taken > 0)) return nd_ok();
    nd_status st = nd_fail(ND_STEP_MISMATCH,
                           "this is step %" PRId64 ", but the optimizer has taken %" PRId64
                           " and the next is %" PRId64,
                           number->integer, taken, taken + 1);
    nd_status_add_detail(&st, "step", taken);
    return st;
}

static nd_status run(nd_client *client, nd_optimizer *optimizer, const nd_step_arguments *arguments,
                     const nd_value *const *workers, nd_holdings *reserved)
{
    const size_t count = optimizer->state_count;
    step s = {.optimizer = optimizer,
              .arguments = arguments,
              .workers = workers,
              .scratch = nd_scratch_begin(client),
              .groups = calloc(optimizer->definition.group_count, sizeof *s.groups),
              .gradients = calloc(count, sizeof *s.gradients),
              .tensors = malloc(count * sizeof *s.tensors),
              .reserved = reserved};
    s.context = (nd_step_context){.scratch = &s.scratch,
                                  .hypers = s.groups,
                                  .task = {.tensors = s.tensors,
                                           .grad_scale = arguments->options[ND_GRAD_SCALE].real,
                                           .clip_norm = arguments->options[ND_CLIP_NORM].real,
                                           .check = arguments->options[ND_CHECK].flag},
                                  .states = malloc(count * sizeof(nd_state *)),
                                  .is_rehearsal = reserved != NULL};
    const bool allocated = s.groups && s.gradients && s.tensors && s.context.states;
    const nd_status st = allocated ? perform(&s) : nd_no_host_memory();
    free(s.groups);
    free(s.gradients);
    free(s.tensors);
    free(s.context.states);
    return st;
}

nd_status nd_step(nd_client *client, nd_optimizer *optimizer, const nd_step_arguments *arguments,
                  const nd_value *const *workers)
{
    return run(client, optimizer, arguments, workers, NULL);
}

nd_status nd_step_rehearse(nd_client *client, nd_optimizer *optimizer,
                           const nd_step_arguments *arguments, nd_holdings *reserved)
{
    return run(client, optimizer, arguments, NULL, reserved);
}
