#include "server/optim/optimizer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

nd_optimizer *nd_optimizer_peek(nd_client *client, const char *name)
{
    return (nd_optimizer *)nd_resources_peek(&client->resources, ND_OPTIMIZERS, name);
}

nd_status nd_optimizer_find(nd_client *client, const char *name, nd_optimizer **out)
{
    *out = nd_optimizer_peek(client, name);
    if (*out) return nd_ok();
    return nd_fail(ND_NOT_FOUND, "this client has no optimizer named \"%s\"", name);
}

nd_state *nd_optimizer_state_named(const nd_optimizer *optimizer, const char *name)
{
    const ptrdiff_t index = nd_definition_find(&optimizer->definition, name);
    if (index >= 0) return &optimizer->states[index];

    const size_t stem = strlen(ND_GROUP_PREFIX);
    if (!optimizer->groups || strncmp(name, ND_GROUP_PREFIX, stem)) return NULL;
    const size_t number = strtoul(name + stem, NULL, 10);
    if (number >= optimizer->definition.group_count) return NULL;
    return strcmp(name, optimizer->groups[number].name) ? NULL : &optimizer->groups[number];
}

static void abandon_round(nd_optimizer *optimizer, nd_code code, const char *what)
{
    if (!optimizer->round) return;
    const nd_status outcome =
        nd_fail(code, "the optimizer \"%s\" was %s while step %" PRId64 " waited for its workers",
                optimizer->resource.name, what, optimizer->round->step);
    nd_round_end(optimizer->round, &outcome);
}

static void destroy(nd_resource *resource)
{
    nd_optimizer *optimizer = (nd_optimizer *)resource;
    abandon_round(optimizer, ND_NOT_FOUND, "deleted");
    for (size_t i = 0; i < optimizer->state_count; i++) {
        nd_state *state = &optimizer->states[i];
        if (optimizer->binds && state->buffer) state->buffer->bound_to = NULL;
        nd_state_drop(state, ~0u);
    }
    free(optimizer->states);
    nd_definition_free(&optimizer->definition);
    free(optimizer);
}

static const nd_resource_kind kind = {ND_OPTIMIZERS, destroy, .saved = true};

static nd_state new_state(const nd_definition *definition, const nd_state_layout *layout,
                          const char *name, size_t group, const nd_spec *spec)
{
    const nd_scalar *settings = definition->settings;
    const int64_t count = nd_shape_count(&spec->shape);
    const bool small = count < settings[ND_SET_MIN_8BIT_SIZE].integer;
    return (nd_state){.layout = layout,
                      .algorithm = definition->algorithm,
                      .name = name,
                      .settings = settings,
                      .hyper = &definition->groups[group].settled,
                      .group = group,
                      .kind = small ? ND_STATE_FP32 : settings[ND_SET_STATE].choice,
                      .spec = *spec,
                      .count = count};
}

/* The groups have no elements until their parameters are claimed. */
static nd_status open_states(nd_optimizer *draft)
{
    const nd_definition *definition = &draft->definition;
    const nd_state_layout *layout = definition->algorithm->family->groups;
    const size_t groups = layout ? definition->group_count : 0;
    draft->states = calloc(definition->member_count + groups, sizeof *draft->states);
    if (!draft->states) return nd_no_host_memory();
    draft->state_count = definition->member_count + groups;
    draft->groups = layout ? draft->states + definition->member_count : NULL;
    for (size_t i = 0; i < groups; i++)
        draft->groups[i] = new_state(definition, layout, definition->groups[i].name, i,
                                     &(nd_spec){ND_F32, {1, {0}}});
    return nd_ok();
}

nd_status nd_optimizer_claim(nd_optimizer *draft, nd_client *client, size_t index,
                             const nd_spec *spec)
{
    const nd_definition *definition = &draft->definition;
    const nd_member *member = &definition->members[index];
    nd_buffer *buffer = nd_buffers_peek(&client->buffers, member->name);
    if (buffer && buffer->bound_to && strcmp(buffer->bound_to, draft->resource.name))
        return nd_fail(ND_IN_USE, "\"%s\" is already a parameter of the optimizer \"%s\"",
                       member->name, buffer->bound_to);
    if (spec->dtype != ND_F32 && spec->dtype != ND_F16 && spec->dtype != ND_BF16)
        return nd_fail(ND_BAD_ARGUMENT,
                       "the parameter \"%s\" is %s, not f32, f16 or bf16; store it with ?dtype=f32",
                       member->name, nd_dtype_name(spec->dtype));

    nd_state *state = &draft->states[index];
    *state = new_state(definition, definition->algorithm->family->parameters, member->name,
                       member->group, spec);
    state->buffer = buffer;
    if (draft->groups) {
        nd_state *group = &draft->groups[member->group];
        group->spec.shape.dims[0] = group->count += state->count;
        state->of_group = group;
    }
    return nd_ok();
}

/* For every array that a step could add, so that no step is refused for a record. */
static nd_status charge_records(nd_optimizer *draft)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < draft->state_count; i++) {
        const nd_state *state = &draft->states[i];
        bytes += __builtin_popcount(nd_state_uses(state, NULL)) * nd_record_bytes(state->name);
    }
    return nd_charge_add(&draft->definition.record, bytes);
}

nd_status nd_optimizer_complete(nd_optimizer *draft, nd_scratch *scratch)
{
    ND_TRY(charge_records(draft));
    /* All the room first, so that state which does not fit is refused before any is filled. */
    for (nd_state *state = draft->states; state < draft->states + draft->state_count; state++)
        ND_TRY(nd_state_reserve(state, nd_state_uses(state, state->hyper), scratch));
    for (size_t i = 0; i < draft->state_count; i++)
        ND_TRY(nd_state_start(&draft->states[i], scratch));
    return nd_ok();
}

void nd_optimizer_delete(nd_client *client, nd_optimizer *optimizer)
{
    nd_resources_remove(&client->resources, &optimizer->resource);
}

void nd_optimizer_delete_with_parameters(nd_client *client, nd_optimizer *optimizer)
{
    for (size_t i = 0; i < optimizer->definition.member_count; i++) {
        nd_state *state = &optimizer->states[i];
        char name[ND_MAX_BUFFER_NAME + sizeof ND_GRAD_SUFFIX];
        snprintf(name, sizeof name, "%s" ND_GRAD_SUFFIX, state->name);
        nd_buffer *grad = nd_buffers_peek(&client->buffers, name);
        if (grad && !grad->bound_to) nd_buffers_remove(&client->buffers, grad);
        nd_buffers_remove(&client->buffers, state->buffer);
        state->buffer = NULL;
    }
    nd_optimizer_delete(client, optimizer);
}

/* The state in old that the draft's state of that index carries on, or NULL. */
static const nd_state *predecessor(const nd_optimizer *draft, size_t index, const nd_optimizer *old)
{
    const nd_state *state = &draft->states[index];
    if (index < draft->definition.member_count) return nd_optimizer_state_named(old, state->name);
    const ptrdiff_t group =
        nd_definition_find_group(&draft->definition, state->group, &old->definition);
    return group < 0 ? NULL : &old->groups[group];
}

static nd_status inherit(nd_optimizer *draft, size_t index, const nd_optimizer *old,
                         nd_scratch *scratch)
{
    nd_state *state = &draft->states[index];
    const nd_state *kept = predecessor(draft, index, old);
    /* Where state spans groups nothing misses a step, so a newcomer counts those before it. */
    if (draft->groups) state->steps = old->last.number;
    if (!kept) return nd_ok();
    const bool starts_otherwise =
        nd_hypers_differ(&draft->definition.groups[state->group].hypers,
                         &old->definition.groups[kept->group].hypers, true);
    if (kept->steps == 0 && starts_otherwise) return nd_ok();

    state->steps = kept->steps;
    state->blank = kept->blank;
    for (int array = 0; array < ND_ARRAY_COUNT; array++)
        if (kept->arrays[array]) ND_TRY(nd_state_adopt(state, array, kept->arrays[array], scratch));
    return nd_ok();
}

static nd_status carry_on(nd_optimizer *draft, nd_scratch *scratch)
{
    nd_client *client = scratch->client;
    for (size_t i = 0; i < draft->definition.member_count; i++) {
        nd_buffer *buffer;
        ND_TRY(nd_buffers_use(&client->buffers, draft->definition.members[i].name, &buffer));
        ND_TRY(nd_optimizer_claim(draft, client, i, &buffer->tensor.spec));
    }
    const nd_optimizer *old = nd_optimizer_peek(client, draft->resource.name);
    if (old) draft->last = old->last;
    for (size_t i = 0; old && i < draft->state_count; i++)
        ND_TRY(inherit(draft, i, old, scratch));
    return nd_optimizer_complete(draft, scratch);
}

/* The workers' gradients and groups go by position, so they go on waiting only if none moves. */
static void pass_round_on(nd_optimizer *old, nd_optimizer *draft, bool same_state)
{
    if (!same_state) abandon_round(old, ND_CONFLICT, "given other state");
    if (old->definition.group_count != draft->definition.group_count ||
        nd_definition_first_moved(&draft->definition, &old->definition))
        abandon_round(old, ND_CONFLICT, "given other groups or another order");
    draft->round = old->round;
    if (draft->round) draft->round->home = &draft->round;
    old->round = NULL;
}

nd_status nd_optimizer_replace(nd_client *client, const char *name, nd_definition *definition,
                               nd_builder *build, void *context)
{
    nd_optimizer *old = nd_optimizer_peek(client, name), *draft = malloc(sizeof *draft);
    if (!draft) return nd_no_host_memory();
    *draft = (nd_optimizer){{.kind = &kind}, old ? old->id : nd_id_new(), *definition};
    *definition = (nd_definition){0};
    snprintf(draft->resource.name, sizeof draft->resource.name, "%s", name);

    nd_scratch scratch = nd_scratch_begin(client);
    nd_status st = open_states(draft);
    if (!st.code) st = build ? build(draft, &scratch, context) : carry_on(draft, &scratch);
    st = nd_scratch_end(&scratch, st);
    if (st.code) {
        destroy(&draft->resource);
        return st;
    }
    if (old) {
        pass_round_on(old, draft, !build);
        nd_optimizer_delete(client, old);
    }
    for (size_t i = 0; i < draft->definition.member_count; i++) {
        nd_buffer *buffer = nd_buffers_peek(&client->buffers, draft->states[i].name);
        buffer->bound_to = draft->resource.name;
        buffer->ttl = 0;
        draft->states[i].buffer = buffer;
    }
    draft->binds = true;
    nd_resources_add(&client->resources, &draft->resource);
    return st;
}

nd_status nd_optimizer_define(nd_client *client, const char *name, nd_definition *definition)
{
    const nd_optimizer *old = nd_optimizer_peek(client, name);
    if (old) ND_TRY(nd_definition_check_fit(&old->definition, definition));
    return nd_optimizer_replace(client, name, definition, NULL, NULL);
}

nd_status nd_optimizer_set_groups(nd_client *client, const char *name, const cJSON *json)
{
    nd_optimizer *old;
    ND_TRY(nd_optimizer_find(client, name, &old));
    const bool has_windows = old->groups && old->last.number > 0;
    nd_definition grown;
    nd_status st = nd_definition_regroup(&old->definition, json, &grown);
    if (!st.code) st = nd_definition_check_growth(&old->definition, &grown, has_windows);
    if (!st.code) st = nd_optimizer_replace(client, name, &grown, NULL, NULL);
    nd_definition_free(&grown);
    return st;
}

double nd_optimizer_pace(const nd_optimizer *optimizer)
{
    const double *at = optimizer->stepped_at;
    return at[2] > 0 ? ND_MIN(at[0] - at[1], at[1] - at[2]) : 0;
}

uint64_t nd_optimizer_state_bytes(const nd_optimizer *optimizer)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < optimizer->state_count; i++) {
        const nd_state *state = &optimizer->states[i];
        for (int array = 0; array < ND_ARRAY_COUNT; array++)
            if (state->arrays[array]) bytes += state->arrays[array]->bytes;
    }
    return bytes;
}

void nd_optimizer_print(const nd_optimizer *optimizer, nd_text *out)
{
    const nd_definition *definition = &optimizer->definition;
    nd_text_item(out, "{\"name\": \"%s\"", optimizer->resource.name);
    nd_text_member(out, "id", optimizer->id.text);
    nd_definition_print(definition, out);
    if (definition->has_groups)
        nd_definition_print_params(definition, 0, definition->member_count, out);
    if (nd_definition_workers(definition) > 1) nd_round_print_waiting(optimizer->round, out);
    nd_text_item(out, "\"step\": %" PRId64 ", \"state_bytes\": %" PRIu64 "}",
                 optimizer->last.number, nd_optimizer_state_bytes(optimizer));
}
