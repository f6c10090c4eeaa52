/* Lists what a client holds, and streams it out through the encoder that replies use. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto_json/encoder.h"
#include "proto_json/number.h"
#include "server/core/transfer.h"
#include "server/optim/state_file.h"
#include "server/prune/pruner.h"
#include "server/snapshots/disk.h"
#include "server/snapshots/format.h"

#define PREFIX_CAPACITY (sizeof ND_OPTIMIZER_PREFIX + ND_MAX_LABEL + 1)

typedef struct {
    nd_client *client;
    nd_operands tensors;
    nd_text metadata; /* key, NUL, value, NUL, ... */
    size_t strings;   /* in that */
    nd_contents contents;
} inventory;

static void note(inventory *list, const char *prefix, const char *key, const char *value)
{
    nd_text_append(&list->metadata, prefix, strlen(prefix));
    nd_text_append(&list->metadata, key, strlen(key) + 1);
    nd_text_append(&list->metadata, value, strlen(value) + 1);
    list->strings += 2;
}

static nd_status list_buffer(inventory *list, const nd_buffer *buffer)
{
    if (buffer->ttl > 0) {
        char seconds[ND_NUMBER_CAPACITY];
        nd_number_print(ND_F64, &buffer->ttl, 0, seconds);
        note(list, ND_TTL_PREFIX, buffer->name, seconds);
    }
    if (buffer->tensor.block->part) {
        char number[24];
        snprintf(number, sizeof number, "%" PRIu64,
                 nd_part_slab_number(buffer->tensor.block->part));
        note(list, ND_MAPPABLE_PREFIX, buffer->name, "true");
        note(list, ND_SLAB_PREFIX, buffer->name, number);
        list->contents.mappable = true;
    }
    return nd_operands_hold(&list->tensors, buffer->name, &buffer->tensor);
}

static nd_status list_tensors(inventory *list, const char *prefix, const nd_operands *tensors)
{
    for (size_t i = 0; i < tensors->count; i++) {
        char name[PREFIX_CAPACITY + ND_STATE_NAME_CAPACITY];
        snprintf(name, sizeof name, "%s%s", prefix, tensors->items[i].name);
        ND_TRY(nd_operands_hold(&list->tensors, name, &tensors->items[i].operand.tensor));
    }
    return nd_ok();
}

static nd_status list_optimizer(inventory *list, const char *prefix, const nd_resource *resource)
{
    const nd_optimizer *optimizer = (const nd_optimizer *)resource;
    nd_state_file file = {0};
    note(list, prefix, "id", optimizer->id.text);
    nd_status st = nd_state_file_export(list->client, optimizer, false, &file);
    for (const char *const *pair = file.metadata; *pair && !st.code; pair += 2)
        note(list, prefix, pair[0], pair[1]);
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
    if (!st.code) note(list, prefix, ND_PRUNER_KEY, definition.data);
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

static nd_status take_inventory(inventory *list)
{
    nd_client *client = list->client;
    list->contents = (nd_contents){.buffers = client->buffers.count,
                                   .optimizers = client->resources.counts[ND_OPTIMIZERS],
                                   .pruners = client->resources.counts[ND_PRUNERS]};
    note(list, "", "checksum", ND_BLANK_CHECKSUM); /* first, which gives it its offset */
    note(list, "", "format", list->contents.pruners ? "2" : "1");
    for (const nd_buffer *buffer = NULL; (buffer = nd_buffers_next(&client->buffers, "", buffer));)
        ND_TRY(list_buffer(list, buffer));
    for (nd_namespace space = 0; space < ND_NAMESPACE_COUNT; space++) {
        ND_EACH_RESOURCE (item, &client->resources, space) {
            if (!item->kind->saved) continue;
            char prefix[PREFIX_CAPACITY];
            snprintf(prefix, sizeof prefix, "%s%s/", sections[space].prefix, item->name);
            ND_TRY(sections[space].list(list, prefix, item));
        }
    }
    return nd_text_status(&list->metadata);
}

static nd_status plan(const inventory *list, nd_encoder *encoder)
{
    nd_encoder_tensor *tensors = calloc(list->tensors.count + 1, sizeof *tensors);
    const char **metadata = calloc(list->strings + 1, sizeof(char *));
    const bool has_memory = tensors && metadata;
    if (has_memory) {
        for (size_t i = 0; i < list->tensors.count; i++) {
            const nd_named_operand *item = &list->tensors.items[i];
            const nd_tensor *tensor = &item->operand.tensor;
            tensors[i] = (nd_encoder_tensor){item->name, tensor->spec, tensor->block};
        }
        const char *string = list->metadata.data;
        for (size_t i = 0; i < list->strings; i++, string += strlen(string) + 1)
            metadata[i] = string;
        nd_encoder_add_safetensors(encoder, tensors, list->tensors.count, metadata);
    }
    free(tensors);
    free(metadata);
    return has_memory ? nd_encoder_status(encoder) : nd_no_host_memory();
}

/* What is hashed is the copy that is written, so mapped memory that changes cannot spoil it. */
static nd_status stream(nd_encoder *encoder, int file, nd_contents *contents)
{
    nd_checksum checksum;
    char *piece = malloc(ND_SNAPSHOT_PIECE);
    nd_status st = nd_checksum_open(&checksum);
    if (!piece) st = nd_no_host_memory();
    for (size_t length = ND_SNAPSHOT_PIECE; length == ND_SNAPSHOT_PIECE && !st.code;) {
        st = nd_encoder_read(encoder, piece, ND_SNAPSHOT_PIECE, &length);
        if (st.code) break;
        nd_checksum_add(&checksum, piece, length);
        if (file != ND_NO_FILE) st = nd_file_append(file, piece, length);
    }
    if (!st.code) {
        contents->bytes = checksum.length;
        contents->checksum = nd_checksum_digits(&checksum);
    }
    nd_checksum_close(&checksum);
    free(piece);
    if (st.code || file == ND_NO_FILE) return st;
    const char *digits = contents->checksum.text;
    return nd_file_overwrite(file, ND_CHECKSUM_OFFSET, digits, strlen(digits));
}

nd_status nd_snapshot_write(nd_client *client, int file, nd_contents *out)
{
    inventory list = {client};
    nd_reader reader = {0};
    nd_encoder *encoder = NULL;
    nd_status st = take_inventory(&list);
    if (!st.code) st = nd_encoder_open((nd_tensor_source){&reader, nd_reader_read}, &encoder);
    if (!st.code) st = plan(&list, encoder);
    if (!st.code) st = stream(encoder, file, &list.contents);
    *out = list.contents;
    nd_encoder_close(encoder);
    nd_reader_close(&reader);
    nd_operands_free(&list.tensors);
    nd_text_free(&list.metadata);
    return st;
}
