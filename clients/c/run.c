/* Runs a call. A small one is a single request: arguments in the query, tensors as safetensors both
 * ways. Large inputs go ahead of it as temporaries, and a large output stays behind as one, so that
 * they can be striped. */
#include <stdlib.h>

#include "clients/c/call.h"
#include "clients/c/request.h"
#include "clients/c/stripes.h"

/* libcurl sends a body of up to this size in one write with the headers, if it has it whole. */
#define SHORT_BODY_BYTES (32 * ND_KIB)

/* The op's first output, while it is in a temporary. */
typedef struct {
    nd_text key;
    nd_temporary buffer;
} held_output;

static size_t count_entries(const numd_call *call, nd_entry_kind kind)
{
    size_t count = 0;
    for (size_t i = 0; i < call->entry_count; i++)
        count += call->entries[i].kind == kind;
    return count;
}

/* Only the daemon knows an output's size, so this goes by the largest input. Buffers take a round
 * trip to size, which a call with tensors of its own is spared: beside a resident factor, the
 * output is as large as b. */
static bool expects_large_output(const numd_call *call)
{
    /* The ttl of a temporary would also fall on the caller's stored outputs. */
    if (call->client->connections == 1 || count_entries(call, ND_ENTRY_STORE)) return false;
    const bool resident = count_entries(call, ND_ENTRY_TENSOR) == 0;
    for (size_t i = 0; i < call->entry_count; i++) {
        const nd_entry *entry = &call->entries[i];
        numd_tensor input = entry->tensor;
        if (resident && entry->kind == ND_ENTRY_BUFFER &&
            numd_describe(call->client, entry->value, &input))
            return false; /* the call itself reports what is wrong */
        if (nd_worth_striping(call->client, numd_tensor_bytes(&input))) return true;
    }
    return false;
}

/* NULL if the table has no such op. */
static const char *first_output(const cJSON *table, const char *op)
{
    const cJSON *rows = cJSON_GetObjectItemCaseSensitive(table, "ops");
    for (const cJSON *row = rows ? rows->child : NULL; row; row = row->next) {
        const char *name = nd_reply_string(row, "name");
        const cJSON *outputs = cJSON_GetObjectItemCaseSensitive(row, "outputs");
        if (name && outputs && !strcmp(name, op)) return nd_reply_string(outputs->child, "name");
    }
    return NULL;
}

static numd_status plan_held_output(const numd_call *call, held_output *held)
{
    nd_json json = {0};
    nd_request request = {.method = "GET", .accept = ND_FORMAT_JSON, .json = &json};
    nd_text_print(&request.target, "/v1/ops");
    numd_status status = nd_request_send(call->client, &request);
    const char *key = status ? NULL : first_output(json.root, call->op);
    if (key) {
        nd_text_print(&held->key, "%s", key);
        status = held->key.failed ? nd_error_no_memory() : nd_temporary_name(&held->buffer);
    }
    nd_json_free(&json);
    return status;
}

static numd_status stage_inputs(numd_call *call)
{
    for (size_t i = 0; i < call->entry_count; i++) {
        nd_entry *entry = &call->entries[i];
        if (entry->kind == ND_ENTRY_TENSOR &&
            nd_worth_striping(call->client, numd_tensor_bytes(&entry->tensor)))
            ND_CLIENT_TRY(nd_temporary_upload(call->client, &entry->tensor, &entry->staged));
    }
    return NUMD_OK;
}

static void add_to_query(nd_text *target, nd_entry_kind kind, const char *key, const char *value)
{
    const bool first = !target->data || !strchr(target->data, '?');
    nd_text_print(target, "%c%s", first ? '?' : '&', kind == ND_ENTRY_STORE ? "store." : "");
    nd_target_escape(target, key);
    nd_text_print(target, "=%s", kind == ND_ENTRY_BUFFER ? "@" : "");
    nd_target_escape(target, value);
}

static nd_text make_target(const numd_call *call, const held_output *held)
{
    nd_text target = {0};
    nd_text_print(&target, "/v1/ops/");
    nd_target_escape(&target, call->op);
    for (size_t i = 0; i < call->entry_count; i++) {
        const nd_entry *entry = &call->entries[i];
        if (entry->kind != ND_ENTRY_TENSOR)
            add_to_query(&target, entry->kind, entry->key, entry->value);
        else if (entry->staged.name[0])
            add_to_query(&target, ND_ENTRY_BUFFER, entry->key, entry->staged.name);
    }
    if (held->buffer.name[0]) {
        add_to_query(&target, ND_ENTRY_STORE, held->key.data, held->buffer.name);
        nd_text_print(&target, "&ttl=%d", ND_TEMPORARY_SECONDS);
    }
    return target;
}

/* The tensors that are not staged, as safetensors; *out stays NULL if there are none. */
static nd_status plan_body(const numd_call *call, nd_encoder **out)
{
    nd_encoder_tensor *tensors = calloc(call->entry_count + 1, sizeof *tensors);
    if (!tensors) return nd_no_host_memory();
    size_t count = 0;
    for (size_t i = 0; i < call->entry_count; i++) {
        const nd_entry *entry = &call->entries[i];
        if (entry->kind == ND_ENTRY_TENSOR && !entry->staged.name[0])
            tensors[count++] = nd_memory_tensor(entry->key, &entry->tensor);
    }
    nd_status st = count ? nd_encoder_open(nd_memory_source(), out) : nd_ok();
    if (*out) {
        nd_encoder_add_safetensors(*out, tensors, count, NULL);
        st = nd_encoder_status(*out);
    }
    free(tensors);
    return st;
}

static nd_status attach_body(nd_request *request, nd_encoder *encoder, nd_text *whole)
{
    if (!encoder) {
        request->content_type = ND_FORMAT_JSON;
        request->body = "{}";
        request->length = 2;
        return nd_ok();
    }
    request->content_type = ND_FORMAT_SAFETENSORS;
    request->length = nd_encoder_bounds(encoder).most;
    if (request->length > SHORT_BODY_BYTES) {
        request->encoder = encoder;
        return nd_ok();
    }
    if (!nd_text_reserve(whole, request->length)) return nd_no_host_memory();
    request->body = whole->data;
    return nd_encoder_read(encoder, whole->data, request->length, &whole->length);
}

static numd_status feed_reply(void *decoder, const void *bytes, size_t length)
{
    return nd_error_adopt(nd_decoder_feed(decoder, bytes, length), NUMD_BAD_REPLY);
}

/* Sends request, and decodes its reply into the call's outputs. */
static numd_status exchange(numd_call *call, nd_request request, const held_output *held)
{
    nd_list_filler filler = {.list = &call->outputs};
    const nd_decoder_options options = {.format = ND_FORMAT_SAFETENSORS,
                                        .length = ND_UNKNOWN_LENGTH,
                                        .limits = ND_DEFAULT_WIRE_LIMITS,
                                        .sink = nd_list_filler_sink(&filler)};
    nd_decoder *decoder;
    ND_CLIENT_TRY(nd_error_adopt(nd_decoder_open(&options, &decoder), NUMD_INVALID));

    nd_meter meter = {.total = request.length};
    request.target = make_target(call, held);
    request.accept = ND_FORMAT_SAFETENSORS;
    request.meter = &meter;
    request.receiver = (nd_receiver){.context = decoder, .write = feed_reply};
    numd_status status = nd_request_send(call->client, &request);
    if (!status) status = nd_error_adopt(nd_decoder_finish(decoder), NUMD_BAD_REPLY);
    nd_decoder_close(decoder);
    return status;
}

static numd_status send_call(numd_call *call, const held_output *held)
{
    nd_encoder *encoder = NULL;
    nd_text whole = {0};
    /* An output may be stored over an input, and a repeat would then compute from it. */
    nd_request request = {.method = "POST", .once = count_entries(call, ND_ENTRY_STORE) > 0};
    nd_status st = plan_body(call, &encoder);
    if (!st.code) st = attach_body(&request, encoder, &whole);
    numd_status status = nd_error_adopt(st, NUMD_INVALID);
    if (!status) status = exchange(call, request, held);
    nd_text_free(&whole);
    nd_encoder_close(encoder);
    return status;
}

/* Fetches it into the place that it would have had in the reply. */
static numd_status collect_held_output(numd_call *call, const held_output *held)
{
    numd_tensor tensor;
    nd_tensor_list *outputs = &call->outputs;
    ND_CLIENT_TRY(numd_get(call->client, held->buffer.name, &tensor));
    if (nd_tensor_list_add(outputs, held->key.data, tensor).code) return nd_error_no_memory();
    const nd_named_tensor added = outputs->items[outputs->count - 1];
    memmove(outputs->items + 1, outputs->items, (outputs->count - 1) * sizeof added);
    outputs->items[0] = added;
    return NUMD_OK;
}

numd_status numd_call_run(numd_call *call)
{
    ND_REQUIRE(call);
    if (call->fault.status) return nd_error_restore(&call->fault);
    nd_tensor_list_clear(&call->outputs);

    held_output held = {0};
    numd_status status = expects_large_output(call) ? plan_held_output(call, &held) : NUMD_OK;
    if (!status) status = stage_inputs(call);
    if (!status) status = send_call(call, &held);
    for (size_t i = 0; i < call->entry_count; i++)
        nd_temporary_discard(call->client, &call->entries[i].staged);
    if (!status && held.buffer.name[0]) status = collect_held_output(call, &held);
    nd_temporary_discard(call->client, &held.buffer);
    nd_text_free(&held.key);
    if (status) nd_tensor_list_clear(&call->outputs);
    return status;
}
