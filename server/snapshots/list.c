/* Lists what a client holds, under the names that a snapshot gives it. */
#include <inttypes.h>
#include <stdio.h>

#include "proto_json/number.h"
#include "server/optim/state_file.h"
#include "server/prune/pruner.h"
#include "server/snapshots/capture.h"

#define PREFIX_CAPACITY (sizeof ND_OPTIMIZER_PREFIX + ND_MAX_LABEL + 1)

typedef struct {
    nd_client *client;
    bool handover;
    nd_capture *capture;
    nd_contents *contents;
} inventory;

static nd_status list_buffer(inventory *list, const nd_buffer *buffer)
{
    nd_owners *owners = &list->client->owners;
    if (nd_claims_cover(owners, buffer, ND_RUN_KEY) ||
        (!list->handover && nd_claims_cover(owners, buffer, ND_OPTIMIZER_KEY)))
        return nd_ok();
    list->contents->buffers++;
    if (buffer->ttl > 0) {
        char seconds[ND_NUMBER_CAPACITY];
        nd_number_print(ND_F64, &buffer->ttl, 0, seconds);
        nd_capture_note(list->capture, ND_TTL_PREFIX, buffer->name, seconds);
    }
    if (buffer->tensor.block->part) {
        char number[24];
        snprintf(number, sizeof number, "%" PRIu64,
                 nd_part_slab_number(buffer->tensor.block->part));
        nd_capture_note(list->capture, ND_MAPPABLE_PREFIX, buffer->name, "true");
        nd_capture_note(list->capture, ND_SLAB_PREFIX, buffer->name, number);
        list->contents->mappable = true;
    }
    return nd_capture_add(list->capture, "", buffer->name, &buffer->tensor);
}

static nd_status list_tensors(inventory *list, const char *prefix, const nd_operands *tensors)
{
    for (size_t i = 0; i < tensors->count; i++) {
        const nd_named_operand *item = &tensors->items[i];
        ND_TRY(nd_capture_add(list->capture, prefix, item->name, &item->operand.tensor));
    }
    return nd_ok();
}

static nd_status list_optimizer(inventory *list, const char *prefix, const nd_resource *resource)
{
    const nd_optimizer *optimizer = (const nd_optimizer *)resource;
    const nd_key key = nd_optimizer_key(resource->name, ND_ALONE);
    nd_claim claim;
    if (!list->handover && nd_claims_find(&list->client->owners, &key, &claim) && claim.temporary)
        return nd_ok();
    list->contents->optimizers++;

    nd_state_file file = {0};
    nd_capture_note(list->capture, prefix, "id", optimizer->id.text);
    nd_status st = nd_state_file_export(list->client, optimizer, false, &file);
    for (const char *const *pair = file.metadata; *pair && !st.code; pair += 2)
        nd_capture_note(list->capture, prefix, pair[0], pair[1]);
    if (!st.code) st = list_tensors(list, prefix, &file.tensors);
    nd_status_locate(&st, "the optimizer \"%s\"", resource->name);
    nd_state_file_free(&file);
    return st;
}

static nd_status list_pruner(inventory *list, const char *prefix, const nd_resource *resource)
{
    const nd_pruner *pruner = (const nd_pruner *)resource;
    nd_text definition = {0};
    nd_operands tensors = {0};
    nd_pruner_print(pruner, &definition);
    nd_status st = nd_text_status(&definition);
    if (!st.code) nd_capture_note(list->capture, prefix, ND_PRUNER_KEY, definition.data);
    if (!st.code) st = nd_pruner_list_tensors(pruner, &tensors);
    if (!st.code) st = list_tensors(list, prefix, &tensors);
    nd_operands_free(&tensors);
    nd_text_free(&definition);
    return st;
}

/* Each kind of resource that is saved has a row. */
static const struct {
    const char *prefix;
    nd_status (*list)(inventory *list, const char *prefix, const nd_resource *resource);
} sections[ND_NAMESPACE_COUNT] = {[ND_OPTIMIZERS] = {ND_OPTIMIZER_PREFIX, list_optimizer},
                                  [ND_PRUNERS] = {ND_PRUNER_PREFIX, list_pruner}};

static nd_status list_claims(inventory *list)
{
    nd_text claims = {0};
    nd_snapshot_print_claims(list->client, &claims);
    const nd_status st = nd_text_status(&claims);
    if (!st.code) nd_capture_note(list->capture, "", ND_CLAIMS_KEY, claims.data);
    nd_text_free(&claims);
    return st;
}

nd_status nd_snapshot_list(nd_client *client, bool handover, nd_capture *capture,
                           nd_contents *contents)
{
    inventory list = {client, handover, capture, contents};
    *contents = (nd_contents){.pruners = client->resources.counts[ND_PRUNERS], .claims = handover};
    nd_capture_note(capture, "", "format", contents->pruners ? "2" : "1");
    if (handover) ND_TRY(list_claims(&list));
    for (const nd_buffer *buffer = NULL; (buffer = nd_buffers_next(&client->buffers, "", buffer));)
        ND_TRY(list_buffer(&list, buffer));
    for (nd_namespace space = 0; space < ND_NAMESPACE_COUNT; space++) {
        ND_EACH_RESOURCE (item, &client->resources, space) {
            if (!item->kind->saved) continue;
            char prefix[PREFIX_CAPACITY];
            snprintf(prefix, sizeof prefix, "%s%s/", sections[space].prefix, item->name);
            ND_TRY(sections[space].list(&list, prefix, item));
        }
    }
    return nd_text_status(&capture->metadata);
}
