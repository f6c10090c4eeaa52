#include "server/ops/optim/optimizer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

nd_optimizer *nd_optimizer_peek(nd_client *client, const char *name)
{
    nd_attachment *attachment = client->optimizers;
    while (attachment && strcmp(attachment->name, name))
        attachment = attachment->next;
    return (nd_optimizer *)attachment;
}

nd_status nd_optimizer_find(nd_client *client, const char *name, nd_optimizer **out)
{
    *out = nd_optimizer_peek(client, name);
    if (*out) return nd_ok();
    return nd_fail(ND_NOT_FOUND, "this client has no optimizer named \"%s\"", name);
}

void nd_optimizer_free(nd_optimizer *optimizer)
{
    if (!optimizer) return;
    for (size_t i = 0; optimizer->parameters && i < optimizer->definition.member_count; i++)
        nd_parameter_drop(&optimizer->parameters[i], ~0u);
    free(optimizer->parameters);
    nd_definition_free(&optimizer->definition);
    free(optimizer);
}

static void destroy_attachment(nd_attachment *attachment)
{
    nd_optimizer_free((nd_optimizer *)attachment);
}

nd_status nd_optimizer_draft(nd_client *client, const char *name, nd_definition *definition,
                             nd_optimizer **out)
{
    nd_optimizer *draft = *out = calloc(1, sizeof *draft);
    if (!draft) return nd_no_host_memory();
    snprintf(draft->attachment.name, sizeof draft->attachment.name, "%s", name);
    draft->attachment.destroy = destroy_attachment;
    draft->definition = *definition;
    *definition = (nd_definition){0};
    draft->parameters = calloc(draft->definition.member_count, sizeof *draft->parameters);
    if (!draft->parameters) return nd_no_host_memory();

    const nd_optimizer *old = nd_optimizer_peek(client, name);
    draft->id = old ? old->id : nd_id_new();
    return old ? nd_definition_check_fit(&old->definition, &draft->definition) : nd_ok();
}

nd_status nd_optimizer_claim(nd_optimizer *draft, nd_client *client, size_t index,
                             const nd_spec *spec)
{
    const char *name = draft->definition.members[index].name;
    const nd_buffer *buffer = nd_buffers_peek(&client->buffers, name);
    if (buffer && buffer->bound_to && strcmp(buffer->bound_to, draft->attachment.name))
        return nd_fail(ND_IN_USE, "\"%s\" is already a parameter of the optimizer \"%s\"", name,
                       buffer->bound_to);
    return nd_parameter_open(&draft->parameters[index], &draft->definition, name, spec);
}

static const nd_hypers *group_of(const nd_optimizer *optimizer, size_t index)
{
    return &optimizer->definition.groups[optimizer->definition.members[index].group];
}

static double initial_sum(const nd_optimizer *optimizer, size_t index)
{
    return group_of(optimizer, index)->at[ND_INITIAL_ACCUMULATOR].real;
}

unsigned nd_optimizer_needs(const nd_optimizer *optimizer, size_t index)
{
    /* It cannot fail: the definition was settled when it was read. */
    nd_hyper hyper = {0};
    nd_hypers_settle(group_of(optimizer, index), optimizer->definition.algorithm, &hyper);
    return nd_parameter_needs(&optimizer->parameters[index], &hyper);
}

nd_status nd_optimizer_complete(nd_optimizer *draft, size_t index, const nd_block *weights,
                                nd_scratch *scratch)
{
    return nd_parameter_add(&draft->parameters[index], nd_optimizer_needs(draft, index),
                            initial_sum(draft, index), weights, scratch);
}

void nd_optimizer_delete(nd_client *client, nd_optimizer *optimizer)
{
    for (size_t i = 0; i < optimizer->definition.member_count; i++)
        optimizer->parameters[i].buffer->bound_to = NULL;
    nd_attachment **link = &client->optimizers;
    while (*link != &optimizer->attachment)
        link = &(*link)->next;
    *link = optimizer->attachment.next;
    nd_optimizer_free(optimizer);
}

void nd_optimizer_attach(nd_optimizer *draft, nd_client *client)
{
    nd_attachment *attachment = &draft->attachment;
    nd_optimizer *old = nd_optimizer_peek(client, attachment->name);
    if (old) nd_optimizer_delete(client, old);
    for (size_t i = 0; i < draft->definition.member_count; i++) {
        nd_buffer *buffer = nd_buffers_peek(&client->buffers, draft->definition.members[i].name);
        buffer->bound_to = attachment->name;
        buffer->ttl = 0;
        draft->parameters[i].buffer = buffer;
    }
    nd_attachment **link = &client->optimizers;
    while (*link && strcmp((*link)->name, attachment->name) < 0)
        link = &(*link)->next;
    attachment->next = *link;
    *link = attachment;
}

static nd_status inherit(nd_optimizer *draft, size_t index, const nd_optimizer *predecessor,
                         nd_scratch *scratch)
{
    const size_t was =
        nd_definition_find(&predecessor->definition, draft->definition.members[index].name);
    const nd_parameter *old = &predecessor->parameters[was];
    nd_parameter *heir = &draft->parameters[index];
    const bool starts_otherwise = initial_sum(draft, index) != initial_sum(predecessor, was);
    if (old->steps == 0 && starts_otherwise) return nd_ok();

    heir->steps = old->steps;
    heir->blank = old->blank;
    for (int array = 0; array < ND_ARRAY_COUNT; array++)
        if (old->arrays[array])
            ND_TRY(nd_parameter_adopt(heir, array, old->arrays[array], scratch));
    return nd_ok();
}

static nd_status build(nd_optimizer *draft, nd_scratch *scratch)
{
    nd_client *client = scratch->client;
    const nd_optimizer *old = nd_optimizer_peek(client, draft->attachment.name);
    if (old) draft->last = old->last;
    for (size_t i = 0; i < draft->definition.member_count; i++) {
        const char *name = draft->definition.members[i].name;
        nd_buffer *buffer;
        ND_TRY(nd_buffers_use(&client->buffers, name, &buffer));
        ND_TRY(nd_optimizer_claim(draft, client, i, &buffer->tensor.spec));
        if (old) ND_TRY(inherit(draft, i, old, scratch));
        ND_TRY(nd_optimizer_complete(draft, i, buffer->tensor.block, scratch));
    }
    return nd_ok();
}

nd_status nd_optimizer_define(nd_client *client, const char *name, nd_definition *definition)
{
    nd_optimizer *draft;
    nd_scratch scratch = nd_scratch_begin(client);
    nd_status st = nd_optimizer_draft(client, name, definition, &draft);
    if (!st.code) st = build(draft, &scratch);
    st = nd_scratch_end(&scratch, st);
    if (st.code)
        nd_optimizer_free(draft);
    else
        nd_optimizer_attach(draft, client);
    return st;
}

void nd_optimizer_print(const nd_optimizer *optimizer, nd_text *out)
{
    const nd_definition *definition = &optimizer->definition;
    uint64_t bytes = 0;
    for (size_t i = 0; i < definition->member_count; i++)
        for (int array = 0; array < ND_ARRAY_COUNT; array++)
            if (optimizer->parameters[i].arrays[array])
                bytes += optimizer->parameters[i].arrays[array]->bytes;

    nd_text_print(out, "{\"name\": \"%s\", \"id\": \"%s\", ", optimizer->attachment.name,
                  optimizer->id.text);
    nd_definition_print(definition, out);
    if (definition->has_groups) {
        nd_text_print(out, ", \"params\": ");
        nd_definition_print_names(definition, 0, definition->member_count, out);
    }
    nd_text_print(out, ", \"step\": %" PRId64 ", \"state_bytes\": %" PRIu64 "}",
                  optimizer->last.number, bytes);
}
