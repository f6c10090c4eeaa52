/* Finds a step's gradients, and averages those of several workers. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/common/workspace.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/optim/first_order/first_order.h"
#include "server/optim/step.h"

enum { NO_WORKER = -1 };

/* ---- Finding ---- */

typedef struct {
    nd_optimizer *optimizer;
    const nd_step_arguments *arguments;
    nd_scratch *scratch;
    nd_value *found;
} search;

/* Bare numbers take their parameter's dtype, though the kernels round f64 to f32 themselves. An
 * overflow is left to the check, like any other infinite gradient. */
static nd_status round_to(nd_dtype dtype, nd_value *gradient, nd_scratch *scratch)
{
    if (!gradient->untyped || dtype == ND_F32) return nd_ok();
    const nd_tensor given = gradient->tensor;
    ND_TRY(nd_scratch_tensor(scratch, &(nd_spec){dtype, given.spec.shape}, &gradient->tensor));
    const nd_cast_task task = {dtype, given.spec.dtype, nd_shape_count(&given.spec.shape),
                               nd_tensor_data(&gradient->tensor), nd_tensor_data(&given)};
    return nd_elementwise_for(scratch->device)->cast(scratch->stream, &task);
}

static nd_status check_gradient(search *s, size_t index, const nd_buffer *buffer,
                                const nd_value *value)
{
    const nd_spec *spec = &s->optimizer->states[index].spec;
    const nd_spec *given = &value->tensor.spec;
    if (buffer && buffer->bound_to)
        return nd_fail(ND_BAD_ARGUMENT, "\"%.200s\" is itself a parameter", buffer->name);
    if (!nd_dtype_is_float(given->dtype))
        return nd_fail(ND_BAD_ARGUMENT, "it is %s, not a float type", nd_dtype_name(given->dtype));
    if (!nd_shape_equal(&given->shape, &spec->shape))
        return nd_fail(ND_BAD_ARGUMENT, "its shape is %s, but the parameter's is %s",
                       nd_shape_show(&given->shape).text, nd_shape_show(&spec->shape).text);
    s->found[index] = *value;
    /* A worker's is rounded only for the mean, so that its arrival has no work to wait for. */
    if (s->arguments->options[ND_WORKER].given) return nd_ok();
    return round_to(spec->dtype, &s->found[index], s->scratch);
}

static nd_status blame_gradient(const search *s, size_t index, nd_status st)
{
    nd_status_locate(&st, "the gradient of \"%s\"", s->optimizer->states[index].name);
    return st;
}

static nd_status find_parameter(const search *s, const char *name, size_t *out)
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
        nd_nearest_offer(&nearest, definition->members[i].name);
    return nd_nearest_refuse(&nearest, ND_BAD_ARGUMENT, "parameter");
}

static nd_status take_listed_gradients(search *s)
{
    const nd_operands *grads = &s->arguments->grads;
    nd_buffers *buffers = &s->scratch->client->buffers;
    if (grads->count == 0) return nd_fail(ND_BAD_ARGUMENT, "the step has no gradient at all");
    for (size_t i = 0; i < grads->count; i++) {
        size_t index;
        ND_TRY(find_parameter(s, grads->items[i].name, &index));
        const nd_operand *operand = &grads->items[i].operand;
        nd_value value;
        nd_status st = nd_operand_resolve(operand, s->scratch, &value);
        const nd_buffer *buffer =
            operand->buffer ? nd_buffers_peek(buffers, operand->buffer) : NULL;
        if (!st.code) st = check_gradient(s, index, buffer, &value);
        if (st.code) return blame_gradient(s, index, st);
    }
    return nd_ok();
}

/* What follows a parameter's name in that of its gradient. */
typedef struct {
    char text[sizeof ND_GRAD_SUFFIX + 12];
} suffix;

static suffix suffix_of(int worker)
{
    suffix out = {ND_GRAD_SUFFIX};
    if (worker != NO_WORKER) snprintf(out.text, sizeof out.text, ND_GRAD_SUFFIX ".%d", worker);
    return out;
}

/* P.grad is remembered: finding hundreds of names would take a twentieth of a step on a GPU. */
static nd_buffer *resident_gradient(nd_state *parameter, int worker, nd_buffers *buffers)
{
    if (worker == NO_WORKER && parameter->grad && parameter->grad_as_of == buffers->removals)
        return parameter->grad;
    char name[ND_MAX_BUFFER_NAME + sizeof(suffix)];
    snprintf(name, sizeof name, "%s%s", parameter->name, suffix_of(worker).text);
    if (worker != NO_WORKER) return nd_buffers_peek(buffers, name);
    parameter->grad_as_of = buffers->removals;
    return parameter->grad = nd_buffers_peek(buffers, name);
}

static nd_status take_resident_gradients(search *s)
{
    const nd_scalar *given = &s->arguments->options[ND_WORKER];
    const int worker = given->given ? (int)given->integer : NO_WORKER;
    bool any = false;
    for (size_t i = 0; i < s->optimizer->definition.member_count; i++) {
        nd_buffer *buffer =
            resident_gradient(&s->optimizer->states[i], worker, &s->scratch->client->buffers);
        if (!buffer) continue;
        nd_buffer_touch(buffer);
        const nd_status st = check_gradient(s, i, buffer, &(nd_value){buffer->tensor});
        if (st.code) return blame_gradient(s, i, st);
        any = true;
    }
    if (any) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "the step has no gradient at all: it sends none, and there is no buffer such as "
                   "\"%s%s\"",
                   s->optimizer->states[0].name, suffix_of(worker).text);
}

nd_status nd_gradients_find(nd_optimizer *optimizer, const nd_step_arguments *arguments,
                            nd_scratch *scratch, nd_value *out)
{
    search s = {optimizer, arguments, scratch, out};
    return arguments->grads_listed ? take_listed_gradients(&s) : take_resident_gradients(&s);
}

static bool is_gradient_for(nd_client *client, const char *name, int worker)
{
    const suffix ending = suffix_of(worker);
    const int length = (int)strlen(name) - (int)strlen(ending.text);
    if (length <= 0 || strcmp(name + length, ending.text)) return false;
    char owner[ND_MAX_BUFFER_NAME + 1];
    snprintf(owner, sizeof owner, "%.*s", length, name);
    const nd_buffer *parameter = nd_buffers_peek(&client->buffers, owner);
    if (!parameter || !parameter->bound_to) return false;
    return worker <
           nd_definition_workers(&nd_optimizer_peek(client, parameter->bound_to)->definition);
}

bool nd_names_gradient(nd_client *client, const char *name)
{
    const char *dot = strrchr(name, '.');
    const unsigned long worker = dot ? strtoul(dot + 1, NULL, 10) : ND_MAX_WORKERS;
    return is_gradient_for(client, name, NO_WORKER) ||
           (worker < ND_MAX_WORKERS && is_gradient_for(client, name, (int)worker));
}

/* ---- Averaging ---- */

/* The means lie end to end in one block. Gives its size, and where in it each will be. */
static uint64_t lay_out_means(const nd_optimizer *optimizer, const nd_value *const *each,
                              nd_value *out)
{
    const int workers = nd_definition_workers(&optimizer->definition);
    nd_workspace room = {0};
    for (size_t i = 0; i < optimizer->definition.member_count; i++) {
        const nd_state *state = &optimizer->states[i];
        nd_tensor *mean = &out[i].tensor;
        for (int worker = 0; worker < workers && !mean->block; worker++)
            *mean =
                (nd_tensor){{ND_F32, state->spec.shape}, each[worker][i].tensor.block, room.bytes};
        if (mean->block) ND_TAKE(&room, float, state->count);
    }
    return room.bytes;
}

/* Fills the task's two tables on the host, for those parameters that have a mean. */
static nd_status list_terms(const nd_optimizer *optimizer, const nd_value *const *each,
                            const nd_value *found, nd_mean *means, nd_scratch *scratch,
                            nd_average_task *task)
{
    nd_term *terms = (nd_term *)(means + optimizer->definition.member_count);
    for (size_t i = 0; i < optimizer->definition.member_count; i++) {
        if (!found[i].tensor.block) continue;
        const nd_state *state = &optimizer->states[i];
        means[task->count++] =
            (nd_mean){task->chunks, state->count, nd_tensor_data(&found[i].tensor)};
        task->chunks += nd_ceil_div(state->count, ND_AVERAGE_CHUNK);
        for (int worker = 0; worker < task->workers; worker++) {
            nd_value term = each[worker][i];
            if (term.untyped) ND_TRY(round_to(state->spec.dtype, &term, scratch));
            *terms++ = (nd_term){nd_tensor_data(&term.tensor), term.tensor.spec.dtype};
        }
    }
    return nd_ok();
}

nd_status nd_gradients_average(const nd_optimizer *optimizer, const nd_value *const *each,
                               nd_scratch *scratch, nd_value *out)
{
    const size_t count = optimizer->definition.member_count;
    nd_average_task task = {.workers = nd_definition_workers(&optimizer->definition)};
    const size_t table_bytes = count * (sizeof(nd_mean) + task.workers * sizeof(nd_term));
    nd_block *all_means, *tables;
    ND_TRY(nd_scratch_block(scratch, lay_out_means(optimizer, each, out), &all_means));
    ND_TRY(nd_scratch_block(scratch, table_bytes, &tables));
    for (size_t i = 0; i < count; i++)
        if (out[i].tensor.block) out[i].tensor.block = all_means;

    nd_mean *on_host = calloc(1, table_bytes + 1);
    if (!on_host) return nd_no_host_memory();
    nd_status st = list_terms(optimizer, each, out, on_host, scratch, &task);
    /* A copy from pageable memory has read its source by the time it returns. */
    if (!st.code) st = nd_stream_copy(scratch->stream, tables->data, on_host, table_bytes);
    free(on_host);
    ND_TRY(st);
    task.means = tables->data;
    task.terms = (const nd_term *)(task.means + count);
    return nd_first_order_for(scratch->device)->average(scratch->stream, &task);
}
