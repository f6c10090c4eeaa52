#include "server/ops/optim/step.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/layout/layout.h"
#include "kernels/optim/optim.h"

/* What a step knows about one of the optimizer's parameters. */
typedef struct {
    nd_tensor grad; /* without a block, the parameter is skipped */
    unsigned added; /* arrays that this step brought, and takes back if it is refused */
} participant;

typedef struct {
    nd_optimizer *optimizer;
    const nd_step_arguments *arguments;
    nd_scratch scratch;
    nd_hyper *groups;
    participant *participants; /* one for each parameter */
    /* Those with a gradient, in the definition's order however they were sent: norms are summed
     * in this order. */
    nd_step_tensor *tensors;
    size_t *indices;
    size_t count;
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
static nd_status round_to_parameter(step *s, nd_tensor *grad, const nd_spec *spec)
{
    const nd_tensor given = *grad;
    ND_TRY(nd_scratch_tensor(&s->scratch, spec, grad));
    const nd_cast_task task = {spec->dtype, given.spec.dtype, nd_shape_count(&spec->shape),
                               grad->block->data, given.block->data};
    return nd_layout_for(s->scratch.device)->cast(s->scratch.stream, &task);
}

static nd_status check_gradient(step *s, size_t index, const nd_buffer *buffer,
                                const nd_value *value)
{
    const nd_spec *spec = &s->optimizer->parameters[index].spec, *given = &value->tensor.spec;
    if (buffer && buffer->bound_to)
        return nd_fail(ND_BAD_ARGUMENT, "\"%.200s\" is itself a parameter", buffer->name);
    if (!nd_dtype_is_float(given->dtype))
        return nd_fail(ND_BAD_ARGUMENT, "it is %s, not a float type", nd_dtype_name(given->dtype));
    if (!nd_shape_equal(&given->shape, &spec->shape))
        return nd_fail(ND_BAD_ARGUMENT, "its shape is %s, but the parameter's is %s",
                       nd_shape_show(&given->shape).text, nd_shape_show(&spec->shape).text);
    nd_tensor *grad = &s->participants[index].grad;
    *grad = value->tensor;
    /* The kernels round f64 to f32 themselves. */
    return value->untyped && spec->dtype != ND_F32 ? round_to_parameter(s, grad, spec) : nd_ok();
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

/* ---- The step itself ---- */

static void *data_of(const nd_parameter *parameter, int array)
{
    return parameter->arrays[array] ? parameter->arrays[array]->data : NULL;
}

/* Gets the parameter's memory ready to be written, and describes it for the kernels. */
static nd_status enlist(step *s, size_t index)
{
    nd_parameter *parameter = &s->optimizer->parameters[index];
    participant *part = &s->participants[index];
    const nd_hyper *hyper = &s->groups[s->optimizer->definition.members[index].group];
    nd_block **weights = &parameter->buffer->tensor.block;
    const unsigned needed = nd_parameter_needs(parameter, hyper), had = nd_parameter_has(parameter);

    if (nd_block_is_shared(*weights)) ND_TRY(nd_block_unshare(weights, s->scratch.stream));
    for (int array = 0; array < ND_ARRAY_COUNT; array++)
        if ((needed & had) >> array & 1 && nd_block_is_shared(parameter->arrays[array]))
            ND_TRY(nd_block_unshare(&parameter->arrays[array], s->scratch.stream));
    part->added = needed & ~had;
    if (part->added) ND_TRY(nd_parameter_add(parameter, part->added, 0, *weights, &s->scratch));

    s->indices[s->count] = index;
    nd_step_tensor *tensor = &s->tensors[s->count++];
    *tensor = (nd_step_tensor){.count = nd_shape_count(&parameter->spec.shape),
                               .step = parameter->steps + 1,
                               .hyper = hyper,
                               .dtype = parameter->spec.dtype,
                               .param = (*weights)->data,
                               .master = data_of(parameter, ND_MASTER_ARRAY),
                               .grad_dtype = part->grad.spec.dtype,
                               .grad = part->grad.block->data,
                               .kind = parameter->kind,
                               .first_momentum = parameter->blank >> ND_SLOT_ARRAYS & 1,
                               .history = data_of(parameter, ND_HISTORY_ARRAY),
                               .first_history = parameter->blank >> ND_HISTORY_ARRAY & 1};
    for (int slot = 0; slot < ND_MAX_SLOTS; slot++) {
        tensor->slots[slot] = data_of(parameter, ND_SLOT_ARRAYS + slot);
        tensor->absmax[slot] = data_of(parameter, ND_ABSMAX_ARRAYS + slot);
    }
    return nd_ok();
}

static void record(const step *s, const nd_step_task *task, double grad_norm)
{
    nd_optimizer *optimizer = s->optimizer;
    for (size_t i = 0; i < s->count; i++) {
        nd_parameter *parameter = &optimizer->parameters[s->indices[i]];
        parameter->steps++;
        parameter->blank &= ~nd_parameter_needs(parameter, s->tensors[i].hyper);
        nd_buffers_changed(&s->scratch.client->buffers, parameter->buffer);
    }
    optimizer->last =
        (nd_step_record){optimizer->last.number + 1, task->check || task->clip_norm > 0, grad_norm};
}

static nd_status perform(step *s)
{
    ND_TRY(settle_groups(s));
    ND_TRY(s->arguments->grads_listed ? take_listed_gradients(s) : take_resident_gradients(s));
    for (size_t i = 0; i < s->optimizer->definition.member_count; i++)
        if (s->participants[i].grad.block) ND_TRY(enlist(s, i));

    const nd_scalar *options = s->arguments->options;
    const nd_step_task task = {.algorithm = s->optimizer->definition.algorithm->id,
                               .tensors = s->tensors,
                               .count = s->count,
                               .grad_scale = options[ND_GRAD_SCALE].real,
                               .clip_norm = options[ND_CLIP_NORM].real,
                               .check = options[ND_CHECK].flag};
    const nd_optim_kernels *kernels = nd_optim_for(s->scratch.device);
    nd_block *workspace;
    nd_step_verdict verdict;
    ND_TRY(nd_scratch_block(&s->scratch, kernels->workspace(s->scratch.device, &task), &workspace));
    ND_TRY(kernels->step(s->scratch.stream, &task, workspace->data, &verdict));
    if (verdict.non_finite >= 0)
        return nd_fail(ND_NON_FINITE_GRADIENT,
                       "the gradient of \"%s\" holds NaN or an infinity, so nothing was changed",
                       name_of(s, s->indices[verdict.non_finite]));
    record(s, &task, verdict.grad_norm);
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
              .participants = calloc(count, sizeof *s.participants),
              .tensors = calloc(count, sizeof *s.tensors),
              .indices = calloc(count, sizeof *s.indices)};
    const bool allocated = s.groups && s.participants && s.tensors && s.indices;
    const nd_status st = nd_scratch_end(&s.scratch, allocated ? perform(&s) : nd_no_host_memory());
    for (size_t i = 0; i < count && st.code && allocated; i++)
        nd_parameter_drop(&optimizer->parameters[i], s.participants[i].added);
    free(s.groups);
    free(s.participants);
    free(s.tensors);
    free(s.indices);
    return st;
}
