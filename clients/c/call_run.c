/* Runs a call. A small one is a single request: arguments in the query, tensors as safetensors both
 * ways. Large inputs go ahead of it as temporaries, and a large output stays behind as one, so that
 * they can be striped. */
#include "clients/c/call.h"
#include "clients/c/exchange.h"
#include "clients/c/program.h"
#include "clients/c/stripes.h"

/* The op's first output, while it is in a temporary. */
typedef struct {
    nd_text key;
    nd_temporary buffer;
} held_output;

/* Only the daemon knows an output's size, so this goes by the largest input. Buffers take a round
 * trip to size, which a call with tensors of its own is spared: beside a resident factor, the
 * output is as large as b. */
static bool expects_large_output(const numd_call *call)
{
    /* The ttl of a temporary would also fall on the caller's stored outputs. */
    if (call->client->connections == 1 || nd_call_count(call, ND_ITEM_STORE)) return false;
    if (call->program.root) return false; /* its inputs say little about what it returns */
    const bool resident = nd_call_count(call, ND_ITEM_TENSOR) == 0;
    for (size_t i = 0; i < call->item_count; i++) {
        const nd_call_item *item = &call->items[i];
        numd_tensor input = item->tensor;
        if (resident && item->kind == ND_ITEM_BUFFER &&
            numd_describe(call->client, item->value, &input))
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
    numd_status status = nd_request_json(call->client, "/v1/ops", &json);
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
    for (size_t i = 0; i < call->item_count; i++) {
        nd_call_item *item = &call->items[i];
        if (item->kind == ND_ITEM_TENSOR &&
            nd_worth_striping(call->client, numd_tensor_bytes(&item->tensor)))
            ND_CLIENT_TRY(nd_temporary_upload(call->client, &item->tensor, &item->staged));
    }
    return NUMD_OK;
}

static void add_to_query(nd_text *target, nd_call_item_kind kind, const char *key,
                         const char *value)
{
    nd_target_query(target, kind == ND_ITEM_STORE ? "store." : "", key,
                    kind == ND_ITEM_BUFFER ? "@" : "", value);
}

static nd_text make_target(const numd_call *call, const held_output *held)
{
    nd_text target = {0};
    nd_text_print(&target, call->program.root ? "/v1/programs" : "/v1/ops/");
    if (call->program.root) return target;
    nd_target_escape(&target, call->op);
    for (size_t i = 0; i < call->item_count; i++) {
        const nd_call_item *item = &call->items[i];
        if (item->kind != ND_ITEM_TENSOR)
            add_to_query(&target, item->kind, item->key, item->value);
        else if (item->staged.name[0])
            add_to_query(&target, ND_ITEM_BUFFER, item->key, item->staged.name);
    }
    if (held->buffer.name[0]) {
        add_to_query(&target, ND_ITEM_STORE, held->key.data, held->buffer.name);
        nd_text_print(&target, "&ttl=%d", ND_TEMPORARY_SECONDS);
    }
    return target;
}

static numd_status send_call(numd_call *call, const held_output *held)
{
    /* An output may be stored over an input, and a repeat would then compute from it. */
    nd_request request = {.method = "POST",
                          .content_type = ND_FORMAT_SAFETENSORS,
                          .once = nd_call_count(call, ND_ITEM_STORE) || nd_program_stores(call)};
    if (held->buffer.name[0]) request.headers[0] = "Prefer: cancel-on-disconnect";
    nd_encoder *body = NULL;
    numd_status status =
        nd_error_adopt(call->program.root ? nd_program_encode(call, &body, &request.content_type)
                                          : nd_call_encode_tensors(call, NULL, &body),
                       NUMD_INVALID);
    if (!status) {
        request.target = make_target(call, held);
        status = nd_exchange(call->client, request, body, &call->outputs);
    }
    if (!status && call->program.root) nd_program_sort_outputs(call);
    nd_encoder_close(body);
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
    if (held.buffer.name[0] && nd_is_crowded(status)) {
        held.buffer = (nd_temporary){0};
        status = send_call(call, &held);
    }
    for (size_t i = 0; i < call->item_count; i++)
        nd_temporary_discard(call->client, &call->items[i].staged);
    if (!status && held.buffer.name[0]) status = collect_held_output(call, &held);
    nd_temporary_discard(call->client, &held.buffer);
    nd_text_free(&held.key);
    if (status) nd_tensor_list_clear(&call->outputs);
    return status;
}
