/* Chooses how a call travels. A small one is a single request. A large batch of matrices goes in
 * slices. Otherwise large inputs go ahead of the request as temporaries, and a large output stays
 * behind as one, so that they can be striped. With staging, far more fits in a single request.
 *
 * These routes need different amounts of the daemon's memory, and how much the parallel ones need
 * at once is a matter of chance. So a call that finds no room tries the leaner ones before it
 * fails. */
#include "clients/c/call_request.h"
#include "clients/c/op_table.h"
#include "clients/c/reply_sizes.h"
#include "clients/c/slices.h"
#include "clients/c/staging.h"
#include "clients/c/stripes.h"

/* From this size of an input, the first call's round trip for the table of ops is repaid. */
#define WORTH_PLANNING (256 * ND_KIB)

static uint64_t largest_tensor(const numd_call *call)
{
    uint64_t largest = 0;
    for (size_t i = 0; i < call->item_count; i++)
        if (call->items[i].kind == ND_ITEM_TENSOR)
            largest = ND_MAX(largest, numd_tensor_bytes(&call->items[i].tensor));
    return largest;
}

static uint64_t all_tensors(const numd_call *call)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < call->item_count; i++)
        if (call->items[i].kind == ND_ITEM_TENSOR)
            bytes += numd_tensor_bytes(&call->items[i].tensor);
    return bytes;
}

/* Buffers take a round trip each to size. */
static uint64_t largest_buffer(const numd_call *call)
{
    uint64_t largest = 0;
    for (size_t i = 0; i < call->item_count; i++) {
        numd_tensor input;
        if (call->items[i].kind != ND_ITEM_BUFFER) continue;
        if (numd_describe(call->client, call->items[i].value, &input))
            return 0; /* the call itself reports what is wrong */
        largest = ND_MAX(largest, numd_tensor_bytes(&input));
    }
    return largest;
}

/* The ttl of a temporary would also fall on the caller's stored outputs, and a program's inputs say
 * little about what it returns. */
static bool may_hold_output(const numd_call *call)
{
    return call->client->connections > 1 && !nd_call_count(call, ND_ITEM_STORE) &&
           !call->program.root;
}

/* A call that is new to the client goes by its largest input. One with tensors of its own ignores
 * its buffers: beside a resident factor, the output is as large as b. */
static uint64_t expected_output(const numd_call *call)
{
    uint64_t bytes;
    if (nd_recall_reply_size(call, &bytes)) return bytes;
    if (nd_call_count(call, ND_ITEM_TENSOR)) return largest_tensor(call);
    return may_hold_output(call) ? largest_buffer(call) : 0;
}

static numd_status plan_held_output(const numd_call *call, nd_held_output *held)
{
    const cJSON *row;
    ND_CLIENT_TRY(nd_op_row(call->client, call->op, &row));
    held->key = nd_op_first_output(row);
    return held->key ? nd_temporary_name(&held->buffer) : NUMD_OK;
}

static numd_status upload_inputs(numd_call *call)
{
    for (size_t i = 0; i < call->item_count; i++) {
        nd_call_item *item = &call->items[i];
        if (item->kind == ND_ITEM_TENSOR &&
            nd_worth_striping(call->client, numd_tensor_bytes(&item->tensor)))
            ND_CLIENT_TRY(
                nd_temporary_upload(call->client, &item->tensor, item->packing, &item->staged));
    }
    return NUMD_OK;
}

/* Returns whether there were any. */
static bool discard_uploads(numd_call *call)
{
    bool any = false;
    for (size_t i = 0; i < call->item_count; i++) {
        any |= call->items[i].staged.name[0] != 0;
        nd_temporary_discard(call->client, &call->items[i].staged);
    }
    return any;
}

/* Fetches it into the place that it would have had in the reply. */
static numd_status collect_held_output(numd_call *call, const nd_held_output *held)
{
    numd_tensor tensor;
    nd_tensor_list *outputs = &call->outputs;
    ND_CLIENT_TRY(nd_download(call->client, held->buffer.name, held->packing, &tensor));
    if (nd_tensor_list_add(outputs, held->key, tensor).code) return nd_error_no_memory();
    const nd_named_tensor added = outputs->items[outputs->count - 1];
    memmove(outputs->items + 1, outputs->items, (outputs->count - 1) * sizeof added);
    outputs->items[0] = added;
    return NUMD_OK;
}

static numd_status run_whole(numd_call *call, const cJSON *row, uint64_t output_bytes)
{
    const bool holds = nd_worth_striping(call->client, output_bytes) && may_hold_output(call);
    const nd_request request = {.reply_bytes = holds ? 0 : nd_room_beside(output_bytes)};
    nd_held_output held = {0};
    nd_call_choose_packing(call, row, call->client->connections);
    numd_status status = holds ? plan_held_output(call, &held) : NUMD_OK;
    if (!status) status = upload_inputs(call);
    if (!status) status = nd_call_send(call, request, held.key ? &held : NULL);
    if (held.key && nd_is_crowded(status)) {
        held = (nd_held_output){0};
        status = nd_call_send(call, request, NULL);
    }
    /* An op may overwrite an input that comes with its request, and so need less. */
    if (discard_uploads(call) && nd_is_crowded(status)) status = nd_call_send(call, request, NULL);
    if (!status && held.key) status = collect_held_output(call, &held);
    nd_temporary_discard(call->client, &held.buffer);
    return status;
}

static numd_status run(numd_call *call)
{
    numd_client *client = call->client;
    const uint64_t largest = largest_tensor(call), output_bytes = expected_output(call);
    const uint64_t bytes = ND_MAX(all_tensors(call), output_bytes);
    ND_CLIENT_TRY(nd_prepare_staging(client, bytes));
    if (nd_stages_whole(client, bytes)) {
        nd_call_choose_packing(call, NULL, 1);
        const numd_status status =
            nd_call_send(call, (nd_request){.reply_bytes = nd_room_beside(output_bytes)}, NULL);
        /* In pieces, the call may yet keep within the daemon's limits. */
        if (!nd_is_crowded(status) || largest < WORTH_PLANNING) return status;
    }

    const cJSON *row = NULL;
    if (!call->program.root && largest >= WORTH_PLANNING)
        ND_CLIENT_TRY(nd_op_row(client, call->op, &row));
    if (nd_can_slice(call, row)) {
        numd_status status = nd_run_in_slices(call, row, client->connections);
        if (nd_is_crowded(status)) status = nd_run_in_slices(call, row, 1);
        /* Only the whole call can say which matrix is the first at fault, and how many are. */
        if (status != NUMD_REFUSED) return status;
        nd_tensor_list_clear(&call->outputs);
    }
    return run_whole(call, row, output_bytes);
}

numd_status numd_call_run(numd_call *call)
{
    ND_REQUIRE(call);
    if (call->fault.status) return nd_error_restore(&call->fault);
    nd_tensor_list_clear(&call->outputs);
    const numd_status status = run(call);
    if (status)
        nd_tensor_list_clear(&call->outputs);
    else
        nd_remember_reply_size(call);
    return status;
}
