#include "clients/c/call_request.h"

#include "clients/c/exchange.h"
#include "clients/c/matrices.h"
#include "clients/c/op_table.h"
#include "clients/c/program.h"
#include "clients/c/staging.h"
#include "common/parse.h"

/* Returns false if the argument is not given, or if the daemon is going to refuse it. */
static bool read_flag(const numd_call *call, const char *key, bool *out)
{
    const nd_call_item *item = nd_call_find(call, ND_ITEM_ARGUMENT, key);
    return item && !nd_parse_bool(item->value, out).code;
}

/* A matrix that may be at fault goes whole, so that the daemon judges it and words the refusal. */
static nd_matrix_packing packing_of(const numd_call *call, const numd_tensor *input,
                                    const char *matrices, int threads)
{
    const nd_spec spec = nd_spec_of(input);
    bool upper, check;
    /* Copying a triangle to a staging area takes less time than looking at it. */
    if (nd_is_near(call->client) || !matrices || !nd_worth_packing(&spec)) return ND_UNPACKED;
    if (read_flag(call, "upper", &upper)) return upper ? ND_PACKED_UPPER : ND_PACKED_LOWER;
    if (read_flag(call, "check", &check) && !check) return ND_PACKED_LOWER;
    const bool lower_is_enough =
        nd_is_zero_above(input, threads) ||
        (!strcmp(matrices, "symmetric") && nd_is_symmetric(input, threads));
    return lower_is_enough ? ND_PACKED_LOWER : ND_UNPACKED;
}

void nd_call_choose_packing(numd_call *call, const cJSON *row, int threads)
{
    for (nd_call_item *item = call->items; item < call->items + call->item_count; item++)
        if (item->kind == ND_ITEM_TENSOR)
            item->packing =
                packing_of(call, &item->tensor, nd_op_input_matrices(row, item->key), threads);
}

static void add_to_query(nd_text *target, nd_call_item_kind kind, const char *key,
                         const char *value)
{
    nd_target_query(target, kind == ND_ITEM_STORE ? "store." : "", key,
                    kind == ND_ITEM_BUFFER ? "@" : "", value);
}

static nd_text make_target(const numd_call *call, const nd_held_output *held)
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
        /* This spares the daemon its slow look at a matrix whose triangles differ. */
        if (item->packing && !nd_call_find(call, ND_ITEM_ARGUMENT, "upper"))
            add_to_query(&target, ND_ITEM_ARGUMENT, "upper", "false");
    }
    if (held) {
        add_to_query(&target, ND_ITEM_STORE, held->key, held->buffer.name);
        nd_text_print(&target, "&ttl=%d", ND_TEMPORARY_SECONDS);
    }
    return target;
}

static void finish_outputs(numd_call *call, const cJSON *stored, nd_held_output *held)
{
    const nd_tensor_list *outputs = &call->outputs;
    const int threads = outputs->lend ? 1 : call->client->connections;
    for (size_t i = 0; i < outputs->count; i++)
        if (outputs->items[i].packing == ND_PACKED_SYMMETRIC)
            nd_mirror_lower(&outputs->items[i].tensor, threads);
    if (call->program.root) nd_program_sort_outputs(call);
    if (held)
        held->packing = nd_packing_named(
            nd_reply_string(cJSON_GetObjectItemCaseSensitive(stored, held->key), "triangle"));
}

static const char *preferences(bool packs, bool holds)
{
    if (holds)
        return packs ? "Prefer: triangles, cancel-on-disconnect" : "Prefer: cancel-on-disconnect";
    return packs ? "Prefer: triangles" : NULL;
}

numd_status nd_call_send(numd_call *call, nd_request request, nd_held_output *held)
{
    nd_json stored = {0};
    request.method = "POST";
    request.content_type = ND_FORMAT_SAFETENSORS;
    /* An output may be stored over an input, and a repeat would then compute from it. */
    request.once = nd_call_count(call, ND_ITEM_STORE) || nd_program_stores(call);
    request.headers[0] = preferences(!nd_is_near(call->client), held);
    request.json = held ? &stored : NULL;
    nd_encoder *body = NULL;
    numd_status status =
        nd_error_adopt(call->program.root ? nd_program_encode(call, &body, &request.content_type)
                                          : nd_call_encode_tensors(call, NULL, &body),
                       NUMD_INVALID);
    if (!status) {
        request.target = make_target(call, held);
        status = nd_exchange(call->client, request, body, &call->outputs);
    }
    if (!status) finish_outputs(call, stored.root, held);
    nd_json_free(&stored);
    nd_encoder_close(body);
    return status;
}
