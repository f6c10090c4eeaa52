#include "server/ops/optim/step.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/layout/layout.h"
#include "server/ops/optim/family.h"

/* What a step knows about one of the optimizer's keepers. */
typedef struct {
    const nd_block *grad; /* a parameter without one is skipped */
    nd_dtype grad_dtype;
    bool enlisted;
    unsigned used;  /* arrays */
    unsigned added; /* those that this step brought, and takes back if it is refused */
} participant;

typedef struct {
    nd_optimizer *optimizer;
    const nd_step_arguments *arguments;
    nd_scratch scratch;
    nd_hyper *groups;
    participant *participants; /* one for each keeper */
    nd_move move;
} step;

static const char *name_of(const step *s, size_t index)
{
    return s->optimizer->definition.members[index].name;
}

/* ---- Hyperparameters ---- */

static nd_status settle_group(const step *s, size_t group)
{
    const nd_definition *definition = &s->optimizer->definition;
    nd_hypers values = definition->groups[group];
    ND_TRY(nd_hypers_override(&values, definition->algorithm, &s->arguments->all_groups));
    if (s->arguments->groups)
        ND_TRY(nd_hypers_override(&values, definition->algorithm, &s->arguments->groups[group]));
    if (values.at[ND_INITIAL_ACCUMULATOR].real !=
        definition->groups[group].at[ND_INITIAL_ACCUMULATOR].real)
        return nd_fail(ND_BAD_ARGUMENT, "a step cannot change initial_accumulator_value");
    return nd_hypers_settle(&values, definition->algorithm, &s->groups[group]);
}

static nd_status settle_groups(const step *s)
{
    const size_t count = s->optimizer->definition.group_count;
    if (s->arguments->groups && s->arguments->group_count != count)
        return nd_fail(ND_BAD_ARGUMENT, "the step gives %zu groups, but the optimizer has %zu",
                       s->arguments->group_count, count);
    for (size_t group = 0; group < count; group++) {
        nd_status st = settle_group(s, group);
        if (count > 1) nd_status_locate(&st, "group %zu", group);
        if (st.code) return st;
    }
    return nd_ok();
}

/* ---- Gradients ---- */

/* An overflow is left to the check, like any other infinite gradient. */
static nd_status round_to_parameter(step *s, participant *part, const nd_spec *spec)
{
    nd_tensor rounded;
    ND_TRY(nd_scratch_tensor(&s->scratch, spec, &rounded));
    const nd_cast_task task = {spec->dtype, part->grad_dtype, nd_shape_count(&spec->shape),
                               rounded.block->data, part->grad->data};
    *part = (participant){rounded.block, spec->dtype};
    return nd_layout_for(s->scratch.device)->cast(s->scratch.stream, &task);
}

static nd_status check_gradient(step *s, size_t index, const nd_buffer *buffer,
                                const nd_value *value)
{
    const nd_spec *spec = &s->optimizer->parameters[index].keeper.spec;
    const nd_spec *given = &value->tensor.spec;
    if (buffer && buffer->bound_to)
        return nd_fail(ND_BAD_ARGUMENT, "\"%.200s\" is itself a parameter", buffer->name);
    if (!nd_dtype_is_float(given->dtype))
        return nd_fail(ND_BAD_ARGUMENT, "it is %s, not a float type", nd_dtype_name(given->dtype));
    if (!nd_shape_equal(&given->shape, &spec->shape))
        return nd_fail(ND_BAD_ARGUMENT, "its shape is %s, but the parameter's is %s",
                       nd_shape_show(&given->shape).text, nd_shape_show(&spec->shape).text);
    participant *part = &s->participants[index];
    *part = (participant){value->tensor.block, given->dtype};
    /* The kernels round f64 to f32 themselves. */
    return value->untyped && spec->dtype != ND_F32 ? round_to_parameter(s, part, spec) : nd_ok();
}

static nd_status blame_gradient(const step *s, size_t index, nd_status st)
{
    nd_status_locate(&st, "the gradient of \"%s\"", name_of(s, index));
    return st;
}

static nd_status take_gradient(step *s, size_t index, const nd_operand *operand)
{
    nd_value value;
    ND_TRY(nd_operand_resolve(operand, &s->scratch, &value));
    nd_buffers *buffers = &s->scratch.client->buffers;
    return check_gradient(
        s, index, operand->buffer ? nd_buffers_peek(buffers, operand->buffer) : NULL, &value);
}

static nd_status find_parameter(const step *s, const char *name, size_t *out)
{
    const nd_definition *definition = &s->optimizer->definition;
    if (!name && definition->member_count > 1)
        return nd_fail(ND_BAD_ARGUMENT,
                       "one tensor cannot be the gradient of %zu parameters; name each, in "
                       "safetensors or under grads in JSON",
                       definition->member_count);
    const ptrdiff_t index = name ? nd_definition_find(definition, name) : 0;
    *out = (size_t)ND_MAX(index, 0);
    if (index >= 0) return nd_ok();

    nd_nearest nearest = {.wanted = name};
    for (size_t i = 0; i < definition->member_count; i++)
        nd_nearest_offer(&nearest, name_of(s, i));
    return nd_nearest_refuse(&nearest, ND_BAD_ARGUMENT, "parameter");
}

static nd_status take_listed_gradients(step *s)
{
    const nd_operands *grads = &s->arguments->grads;
    if (grads->count == 0) return nd_fail(ND_BAD_ARGUMENT, "the step has no gradient at all");
    for (size_t i = 0; i < grads->count; i++) {
        size_t index;
        ND_TRY(find_parameter(s, grads->items[i].name, &index));
        const nd_status st = take_gradient(s, index, &grads->items[i].operand);
        if (st.code) return blame_gradient(s, index, st);
    }
    return nd_ok();
}

/* Remembered, since finding hundreds of names would take a twentieth of a step on a GPU. */
static nd_buffer *resident_gradient(nd_parameter *parameter, nd_buffers *buffers)
{
    if (!parameter->grad || parameter->grad_as_of != buffers->removals) {
        char name[ND_MAX_BUFFER_NAME + sizeof ND_GRAD_SUFFIX];
        snprintf(name, sizeof name, "%s" ND_GRAD_SUFFIX, parameter->buffer->name);
        parameter->grad = nd_buffers_peek(buffers, name);
        parameter->grad_as_of = buffers->removals;
    }
    return parameter->grad;
}

static nd_status take_resident_gradients(step *s)
{
    bool any = false;
    for (size_t i = 0; i < s->optimizer->definition.member_count; i++) {
        nd_buffer *buffer =
            resident_gradient(&s->optimizer->parameters[i], &s->scratch.client->buffers);
        if (!buffer) continue;
        nd_buffer_touch(buffer);
        const nd_status st = check_gradient(s, i, buffer, &(nd_value){buffer->tensor});
        if (st.code) return blame_gradient(s, i, st);
        any = true;
    }
    if (any) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "the step has no gradient at all: it sends none, and there is no buffer such as "
                   "\"%s" ND_GRAD_SUFFIX "\"",
                   name_of(s, 0));
}

static nd_status require_every_gradient(const step *s)
{
    const nd_definition *definition = &s->optimizer->definition;
    for (size_t i = 0; i < definition->member_count; i++)
        if (!s->participants[i].grad)
            return nd_fail(ND_BAD_ARGUMENT,
                           "%s needs every parameter's gradient at each step, and \"%s\" has none",
                           definition->algorithm->name, name_of(s, i));
    return nd_ok();
}

/* ---- The step itself ---- */

/* Returns whether the arrays that the step uses are there and unshared, as they nearly always are.
 * A status for each of hundreds of parameters would show in a step's time. */
static bool enlist(step *s, size_t index)
{
    const nd_keeper *keeper = nd_optimizer_keeper(s->optimizer, index);
    participant *part = &s->participants[index];
    part->enlisted = true;
    part->used = nd_keeper_uses(keeper, &s->groups[keeper->group]);
    for (unsigned left = part->used; left; left &= left - 1) {
        const nd_block *block = keeper->arrays[__builtin_ctz(left)];
        if (!block || nd_block_is_shared(block)) return false;
    }
    return true;
}

/* Makes them so. weights is NULL for a group. */
static nd_status make_ready(step *s, size_t index, const nd_block *weights)
{
    nd_keeper *keeper = nd_optimizer_keeper(s->optimizer, index);
    participant *part = &s->participants[index];
    part->added = part->used & ~nd_keeper_has(keeper);
    for (int array = 0; array < ND_ARRAY_COUNT; array++)
        if ((part->used & ~part->added) >> array & 1)
            ND_TRY(nd_block_unshare(&keeper->arrays[array], s->scratch.stream));
    ND_TRY(nd_keeper_reserve(keeper, part->added, &s->scratch));
    return nd_keeper_start(keeper, weights, &s->scratch);
}

static nd_status enlist_parameters(step *s)
{
    for (size_t i = 0; i < s->optimizer->definition.member_count; i++) {
        const participant *part = &s->participants[i];
        if (!part->grad) continue;
        const nd_keeper *keeper = &s->optimizer->parameters[i].keeper;
        nd_block **weights = &s->optimizer->parameters[i].buffer->tensor.block;
        if (nd_block_is_shared(*weights)) ND_TRY(nd_block_unshare(weights, s->scratch.stream));
        if (!enlist(s, i)) ND_TRY(make_ready(s, i, *weights));

        s->move.keepers[s->move.count] = keeper;
        s->move.targets[s->move.count++] =
            (nd_target){.count = keeper->count,
                        .dtype = keeper->spec.dtype,
                        .param = (*weights)->data,
                        .master = nd_keeper_data(keeper, ND_MASTER_ARRAY),
                        .grad_dtype = part->grad_dtype,
                        .grad = part->grad->data};
    }
    return nd_ok();
}

static void record(const step *s)
{
    nd_optimizer *optimizer = s->optimizer;
    for (size_t i = 0; i < optimizer->keeper_count; i++) {
        const participant *part = &s->participants[i];
        if (!part->enlisted) continue;
        nd_keeper *keeper = nd_optimizer_keeper(optimizer, i);
        keeper->steps++;
        keeper->blank &= ~part->used;
        if (part->grad)
            nd_buffers_changed(&s->scratch.client->buffers, optimizer->parameters[i].buffer);
    }
    optimizer->last = (nd_step_record){optimizer->last.number + 1,
                                       s->move.check || s->move.clip_norm > 0, s->move.grad_norm};
}

static nd_status perform(step *s)
{
    const nd_optimizer *optimizer = s->optimizer;
    ND_TRY(settle_groups(s));
    ND_TRY(s->arguments->grads_listed ? take_listed_gradients(s) : take_resident_gradients(s));
    if (optimizer->groups) ND_TRY(require_every_gradient(s));
    ND_TRY(enlist_parameters(s));
    for (size_t i = optimizer->definition.member_count; i < optimizer->keeper_count; i++)
        if (!enlist(s, i)) ND_TRY(make_ready(s, i, NULL));
    ND_TRY(optimizer->definition.algorithm->family->step(&s->move));
    record(s);
    return nd_ok();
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

nd_status nd_step(nd_client *client, nd_optimizer *optimizer, const nd_step_arguments *arguments,
                  bool *applied)
{
    const nd_scalar *number = &arguments->options[ND_STEP_NUMBER];
    *applied = !number->given || number->integer == optimizer->last.number + 1;
    if (!*applied) {
        const bool repeat = number->integer == optimizer->last.number && number->integer > 0;
        return repeat ? nd_ok() : refuse_number(optimizer, number->integer);
    }

    const size_t count = optimizer->definition.member_count;
    step s = {.optimizer = optimizer,
              .arguments = arguments,
              .scratch = nd_scratch_begin(client),
              .groups = calloc(optimizer->definition.group_count, sizeof *s.groups),
              .participants = calloc(optimizer->keeper_count, sizeof *s.participants)};
    s.move = (nd_move){.optimizer = optimizer,
                       .scratch = &s.scratch,
                       .hypers = s.groups,
                       .keepers = malloc(count * sizeof(nd_keeper *)),
                       .targets = malloc(count * sizeof(nd_target)),
                       .grad_scale = arguments->options[ND_GRAD_SCALE].real,
                       .clip_norm = arguments->options[ND_CLIP_NORM].real,
                       .check = arguments->options[ND_CHECK].flag};
    const bool allocated = s.groups && s.participants && s.move.keepers && s.move.targets;
    /* A trainer stands still until its step is over, and waking a blocked thread can add a tenth to
     * a step of a few milliseconds. */
    client->stream->urgent = true;
    const nd_status st = nd_scratch_end(&s.scratch, allocated ? perform(&s) : nd_no_host_memory());
    client->stream->urgent = false;
    for (size_t i = 0; i < optimizer->keeper_count && st.code && allocated; i++)
        nd_keeper_drop(nd_optimizer_keeper(optimizer, i), s.participants[i].added);
    free(s.groups);
    free(s.participants);
    free(s.move.keepers);
    free(s.move.targets);
    return st;
}
