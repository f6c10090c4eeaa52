/* Streams each tensor straight into the memory that it will stay in, so restoring takes no more
 * room than the client had. No request sees any of it until the checksum has been seen to match. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/parse.h"
#include "proto_json/decoder.h"
#include "server/core/transfer.h"
#include "server/optim/state_file.h"
#include "server/prune/pruner.h"
#include "server/snapshots/disk.h"
#include "server/snapshots/format.h"

/* An optimizer's state file, with the prefix taken off its names. */
typedef struct {
    char name[ND_MAX_LABEL + 1];
    const char *prefix; /* the start of a key of the snapshot's */
    size_t prefix_length;
    cJSON *metadata;
    nd_operands tensors;
    bool paged;
} saved_optimizer;

typedef struct {
    nd_client *client;

    const cJSON **keys; /* the metadata, in order of key; the decoder owns them */
    size_t key_count;
    saved_optimizer *optimizers; /* in order of prefix */
    size_t optimizer_count;
    nd_slab_plan *slabs; /* in order of number */
    size_t slab_count;
    nd_operands buffers;
    size_t awaited; /* tensors that the pruners have, and that have yet to be placed */

    nd_block **blocks; /* borrowed from the lists above and the pruners, in the file's order */
    nd_writer writer;
} restoration;

/* ---- The metadata ---- */

static bool has_prefix(const char *key, const char *prefix)
{
    return !strncmp(key, prefix, strlen(prefix));
}

/* Splits a key or a tensor's name that has the prefix of that kind, "optimizer" or "pruner". */
static nd_status split_key(const char *key, const char *kind, char name[ND_MAX_LABEL + 1],
                           const char **rest)
{
    const char *start = strchr(key + 1, '/') + 1;
    const size_t length = strcspn(start, "/");
    if (!start[length] || length > ND_MAX_LABEL)
        return nd_fail(ND_BAD_REQUEST, "the key \"%.100s\" names no %s", key, kind);
    snprintf(name, ND_MAX_LABEL + 1, "%.*s", (int)length, start);
    *rest = start + length + 1;
    return nd_check_label(name, kind);
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp((*(const cJSON *const *)a)->string, (*(const cJSON *const *)b)->string);
}

static nd_status sort_keys(restoration *r, const cJSON *metadata)
{
    r->keys = calloc((size_t)cJSON_GetArraySize(metadata) + 1, sizeof(cJSON *));
    if (!r->keys) return nd_no_host_memory();
    for (const cJSON *key = metadata ? metadata->child : NULL; key; key = key->next)
        r->keys[r->key_count++] = key;
    qsort(r->keys, r->key_count, sizeof(cJSON *), compare_keys);
    return nd_ok();
}

/* NULL if there is none. */
static const char *value_of(const restoration *r, const char *prefix, const char *name)
{
    char key[sizeof ND_MAPPABLE_PREFIX + ND_MAX_BUFFER_NAME];
    snprintf(key, sizeof key, "%s%s", prefix, name);
    const cJSON *wanted = &(cJSON){.string = key};
    const cJSON **found = bsearch(&wanted, r->keys, r->key_count, sizeof(cJSON *), compare_keys);
    return found ? (*found)->valuestring : NULL;
}

static nd_status check_format(const restoration *r)
{
    const char *text = value_of(r, "", "format");
    int64_t format;
    if (!text || nd_parse_integer(text, &format).code || format < 1)
        return nd_fail(ND_BAD_REQUEST, "its metadata has no format number");
    if (format > ND_SNAPSHOT_FORMAT)
        return nd_fail(ND_UNAVAILABLE,
                       "it says that it has format %" PRId64 ", and this numd reads up to %d",
                       format, ND_SNAPSHOT_FORMAT);
    if (value_of(r, "", "checksum")) return nd_ok();
    return nd_fail(ND_BAD_REQUEST, "its metadata has no checksum");
}

static int compare_prefix(const void *name, const void *element)
{
    const saved_optimizer *optimizer = element;
    return strncmp(name, optimizer->prefix, optimizer->prefix_length);
}

/* The optimizer that a key or a tensor belongs to, or NULL. */
static saved_optimizer *owner_of(const restoration *r, const char *name)
{
    return bsearch(name, r->optimizers, r->optimizer_count, sizeof *r->optimizers, compare_prefix);
}

static nd_status add_optimizer(restoration *r, const char *key)
{
    const char *rest;
    saved_optimizer *optimizer = &r->optimizers[r->optimizer_count];
    ND_TRY(split_key(key, "optimizer", optimizer->name, &rest));
    optimizer->prefix = key;
    optimizer->prefix_length = (size_t)(rest - key);
    optimizer->metadata = cJSON_CreateObject();
    r->optimizer_count++;
    return optimizer->metadata ? nd_ok() : nd_no_host_memory();
}

static nd_status find_optimizers(restoration *r)
{
    r->optimizers = calloc(r->key_count + 1, sizeof *r->optimizers);
    if (!r->optimizers) return nd_no_host_memory();
    for (size_t i = 0; i < r->key_count; i++) {
        const char *key = r->keys[i]->string;
        if (!has_prefix(key, ND_OPTIMIZER_PREFIX)) continue;
        if (!owner_of(r, key)) ND_TRY(add_optimizer(r, key));
        const saved_optimizer *owner = &r->optimizers[r->optimizer_count - 1];
        if (!cJSON_AddStringToObject(owner->metadata, key + owner->prefix_length,
                                     r->keys[i]->valuestring))
            return nd_no_host_memory();
    }
    for (size_t i = 0; i < r->optimizer_count; i++)
        ND_TRY(
            nd_state_file_is_paged(r->client, r->optimizers[i].metadata, &r->optimizers[i].paged));
    return nd_ok();
}

/* ---- Pruners ---- */

/* A pruner is made at once, since its own memory is what its tensors are read into. */
static nd_status define_pruner(restoration *r, const cJSON *key)
{
    char name[ND_MAX_LABEL + 1];
    const char *rest;
    ND_TRY(split_key(key->string, "pruner", name, &rest));
    if (strcmp(rest, ND_PRUNER_KEY)) return nd_ok();

    nd_pruner *pruner;
    nd_operands tensors = {0};
    nd_status st = nd_pruner_restore(r->client, name, key->valuestring);
    if (!st.code) st = nd_pruner_find(r->client, name, &pruner);
    if (!st.code) st = nd_pruner_list_tensors(pruner, &tensors);
    r->awaited += tensors.count;
    nd_operands_free(&tensors);
    nd_status_locate(&st, "the pruner \"%s\"", name);
    return st;
}

static nd_status place_in_pruner(restoration *r, const nd_wire_tensor *tensor, nd_block **out)
{
    char name[ND_MAX_LABEL + 1];
    const char *rest;
    ND_TRY(split_key(tensor->name, "pruner", name, &rest));
    const nd_pruner *pruner =
        (nd_pruner *)nd_resources_peek(&r->client->resources, ND_PRUNERS, name);
    nd_operands own = {0};
    const nd_status st = pruner ? nd_pruner_list_tensors(pruner, &own) : nd_ok();
    *out = NULL;
    for (size_t i = 0; i < own.count; i++) {
        const nd_tensor *wanted = &own.items[i].operand.tensor;
        if (!strcmp(own.items[i].name, rest) && nd_spec_equal(&wanted->spec, &tensor->spec))
            *out = wanted->block;
    }
    nd_operands_free(&own);
    r->awaited--;
    if (st.code || *out) return st;
    return nd_fail(ND_BAD_REQUEST, "the tensor \"%.200s\" fits no pruner", tensor->name);
}

/* Once the tensors are filled, this refuses pruners that are incomplete or unsafe. */
static nd_status validate_pruners(const restoration *r)
{
    if (r->awaited) return nd_fail(ND_BAD_REQUEST, "it lacks a tensor of one of its pruners");
    ND_EACH_RESOURCE (item, &r->client->resources, ND_PRUNERS) {
        nd_status st = nd_pruner_validate(r->client, (nd_pruner *)item);
        nd_status_locate(&st, "the pruner \"%s\"", item->name);
        if (st.code) return st;
        nd_pruner_touch((nd_pruner *)item); /* its ttl counts from the end of the restore */
    }
    return nd_ok();
}

/* ---- Slabs ---- */

/* On a device that cannot map, every buffer is an ordinary one. */
static bool is_mappable(const restoration *r, const char *name)
{
    return r->client->stream->device->shared_granule && value_of(r, ND_MAPPABLE_PREFIX, name);
}

/* Buffers that are given no number share one slab. */
static uint64_t slab_number(const restoration *r, const char *name)
{
    const char *text = value_of(r, ND_SLAB_PREFIX, name);
    int64_t number;
    return text && !nd_parse_integer(text, &number).code && number > 0 ? (uint64_t)number : 0;
}

static int compare_slabs(const void *a, const void *b)
{
    const uint64_t x = ((const nd_slab_plan *)a)->number, y = ((const nd_slab_plan *)b)->number;
    return (x > y) - (x < y);
}

static nd_status plan_slabs(restoration *r, const nd_wire_tensor *tensors, size_t count)
{
    nd_slab_plan *slabs = r->slabs = calloc(count + 1, sizeof *slabs);
    if (!slabs) return nd_no_host_memory();
    size_t parts = 0;
    for (size_t i = 0; i < count; i++)
        if (is_mappable(r, tensors[i].name))
            slabs[parts++] = (nd_slab_plan){slab_number(r, tensors[i].name),
                                            nd_part_footprint(nd_spec_bytes(&tensors[i].spec))};
    qsort(slabs, parts, sizeof *slabs, compare_slabs);
    for (size_t i = 0; i < parts; i++) {
        if (i > 0 && slabs[r->slab_count - 1].number == slabs[i].number)
            slabs[r->slab_count - 1].bytes += slabs[i].bytes;
        else
            slabs[r->slab_count++] = slabs[i];
    }
    return nd_ok();
}

/* ---- The tensors ---- */

static nd_status place_buffer(restoration *r, const nd_wire_tensor *tensor, nd_operand **out)
{
    nd_client *client = r->client;
    const uint64_t bytes = nd_spec_bytes(&tensor->spec);
    ND_TRY(nd_check_buffer_name(tensor->name));
    ND_TRY(nd_operands_add(&r->buffers, tensor->name, out));
    nd_block **block = &(*out)->tensor.block;
    if (!is_mappable(r, tensor->name))
        return nd_block_new(&client->heap, bytes, ND_RESIDENT, block);
    const nd_slab_plan *plan = bsearch(&(nd_slab_plan){slab_number(r, tensor->name)}, r->slabs,
                                       r->slab_count, sizeof *plan, compare_slabs);
    return nd_block_new_mappable(&client->heap, client->stream, bytes, plan, block);
}

static nd_status place_state(restoration *r, saved_optimizer *owner, const nd_wire_tensor *tensor,
                             nd_operand **out)
{
    ND_TRY(nd_operands_add(&owner->tensors, tensor->name + owner->prefix_length, out));
    return nd_state_file_place(&r->client->heap, &tensor->spec,
                               owner->paged ? ND_PAGED : ND_RESIDENT, &(*out)->tensor.block);
}

static nd_status place(restoration *r, const nd_wire_tensor *tensor, nd_block **out)
{
    if (has_prefix(tensor->name, ND_PRUNER_PREFIX)) return place_in_pruner(r, tensor, out);
    saved_optimizer *owner = owner_of(r, tensor->name);
    nd_operand *operand;
    ND_TRY(owner ? place_state(r, owner, tensor, &operand) : place_buffer(r, tensor, &operand));
    operand->tensor.spec = tensor->spec;
    *out = operand->tensor.block;
    return nd_ok();
}

static nd_status declare(void *context, const nd_wire_tensor *tensors, size_t count,
                         const cJSON *metadata)
{
    restoration *r = context;
    ND_TRY(sort_keys(r, metadata));
    ND_TRY(check_format(r));
    ND_TRY(find_optimizers(r));
    r->blocks = calloc(count + 1, sizeof(nd_block *));
    if (!r->blocks) return nd_no_host_memory();

    ND_TRY(plan_slabs(r, tensors, count));
    for (size_t i = 0; i < r->key_count; i++)
        if (has_prefix(r->keys[i]->string, ND_PRUNER_PREFIX)) ND_TRY(define_pruner(r, r->keys[i]));
    for (size_t i = 0; i < count; i++)
        ND_TRY(place(r, &tensors[i], &r->blocks[i]));
    return nd_ok();
}

static nd_status fill(void *context, size_t index, const void *bytes, size_t length)
{
    restoration *r = context;
    return nd_writer_append(&r->writer, r->blocks[index], bytes, length);
}

static nd_status decode(restoration *r, int file, nd_decoder *decoder, nd_contents *contents)
{
    nd_checksum checksum;
    char *piece = malloc(ND_SNAPSHOT_PIECE);
    nd_status st = nd_checksum_open(&checksum);
    if (!piece) st = nd_no_host_memory();
    for (size_t length = 1; length > 0 && !st.code;) {
        st = nd_file_read(file, piece, ND_SNAPSHOT_PIECE, &length);
        if (st.code) break;
        nd_checksum_add(&checksum, piece, length);
        st = length ? nd_decoder_feed(decoder, piece, length) : nd_decoder_finish(decoder);
    }
    if (!st.code) {
        contents->checksum = nd_checksum_digits(&checksum);
        st = nd_writer_finish(&r->writer);
    }
    nd_checksum_close(&checksum);
    free(piece);
    return st;
}

/* Tells a file that is at fault from a daemon that has no room for it. */
static nd_status load(restoration *r, int file, nd_decoder *decoder, nd_contents *contents)
{
    nd_status st = decode(r, file, decoder, contents);
    if (!st.code && strcmp(contents->checksum.text, value_of(r, "", "checksum")))
        st = nd_fail(ND_BAD_REQUEST, "its checksum does not match its contents");
    if (st.code == ND_BAD_REQUEST || st.code == ND_BAD_ARGUMENT || st.code == ND_TOO_LARGE)
        nd_status_locate(&st, "it is damaged");
    if (st.code == ND_OUT_OF_MEMORY || st.code == ND_BUSY) {
        char *advice = strstr(st.message, "; try again"); /* which is meant for a request */
        if (advice) *advice = '\0';
    }
    return st;
}

/* ---- Giving them their names ---- */

static nd_status restore_buffer(restoration *r, const nd_named_operand *item)
{
    const char *seconds = value_of(r, ND_TTL_PREFIX, item->name);
    double ttl = 0;
    if (seconds && (nd_parse_real(seconds, &ttl).code || ttl <= 0))
        return nd_fail(ND_BAD_ARGUMENT, "\"%.200s\" has the ttl \"%.40s\"", item->name, seconds);
    const nd_named_tensor entry = {item->name, item->operand.tensor};
    return nd_buffers_store(&r->client->buffers, &entry, 1, entry.tensor.block->part ? 0 : ttl);
}

static nd_status restore_optimizer(nd_client *client, const saved_optimizer *saved)
{
    const char *text = cJSON_GetStringValue(nd_json_member(saved->metadata, "id"));
    nd_id id;
    if (!text || strspn(text, "0123456789abcdef") != sizeof id.text - 1 || text[sizeof id.text - 1])
        return nd_fail(ND_BAD_ARGUMENT, "it has no id");
    memcpy(id.text, text, sizeof id.text);
    ND_TRY(nd_state_file_import(client, saved->name, saved->metadata, &saved->tensors,
                                (nd_scalar){0}));
    nd_optimizer_peek(client, saved->name)->id = id;
    return nd_ok();
}

static nd_status commit(restoration *r, nd_contents *contents)
{
    for (size_t i = 0; i < r->buffers.count; i++) {
        ND_TRY(restore_buffer(r, &r->buffers.items[i]));
        contents->mappable |= r->buffers.items[i].operand.tensor.block->part != NULL;
    }
    for (size_t i = 0; i < r->optimizer_count; i++) {
        nd_status st = restore_optimizer(r->client, &r->optimizers[i]);
        nd_status_locate(&st, "the optimizer \"%s\"", r->optimizers[i].name);
        if (st.code) return st;
    }
    ND_TRY(validate_pruners(r));
    const char *claims = value_of(r, "", ND_CLAIMS_KEY);
    if (claims) ND_TRY(nd_snapshot_read_claims(r->client, claims));
    contents->claims = claims != NULL;
    contents->pruners = r->client->resources.counts[ND_PRUNERS];
    contents->buffers = r->buffers.count;
    contents->optimizers = r->optimizer_count;
    return nd_ok();
}

static void restoration_free(restoration *r)
{
    nd_writer_close(&r->writer);
    for (size_t i = 0; i < r->optimizer_count; i++) {
        cJSON_Delete(r->optimizers[i].metadata);
        nd_operands_free(&r->optimizers[i].tensors);
    }
    nd_operands_free(&r->buffers);
    free(r->optimizers);
    free(r->slabs);
    free(r->keys);
    free(r->blocks);
}

nd_status nd_snapshot_read(nd_client *client, int file, nd_contents *out)
{
    *out = (nd_contents){0};
    ND_TRY(nd_file_size(file, &out->bytes));
    restoration r = {client};
    /* The bound on the header only keeps a damaged length from filling the host. */
    const nd_decoder_options options = {.format = ND_FORMAT_SAFETENSORS,
                                        .length = out->bytes,
                                        .limits = {.structure = nd_host_memory() / 2, .nesting = 4},
                                        .sink = {&r, declare, fill}};
    nd_decoder *decoder;
    ND_TRY(nd_decoder_open(&options, &decoder));
    nd_status st = load(&r, file, decoder, out);
    if (!st.code) st = commit(&r, out);
    if (st.code) nd_client_empty_in_turn(client);
    restoration_free(&r);
    nd_decoder_close(decoder);
    return st;
}
