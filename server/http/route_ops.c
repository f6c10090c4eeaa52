/* /v1/ops: from a request to a call, and from the call's results to a reply. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto_json/number.h"
#include "server/http/routes.h"
#include "server/ops/call.h"

typedef struct {
    nd_answerable base;
    nd_client *client; /* outlives this: a request holds it, or this is one of its jobs */
    nd_call call;
    nd_format format; /* of the reply */
    uint64_t max_json;
    bool is_job;
    bool produced[ND_MAX_OUTPUTS];
} op_work;

/* A one-tensor reply is the first output, stored or not. The others hold all that are not stored.
 */
static bool is_sent(const op_work *work, int output)
{
    if (work->format == ND_FORMAT_NPY || work->format == ND_FORMAT_RAW) return output == 0;
    return work->produced[output] && !work->call.store[output];
}

/* ---- In the client's turn ---- */

static nd_status compute_and_commit(op_work *work, nd_scratch *scratch)
{
    nd_call *call = &work->call;
    ND_TRY(nd_call_compute(call, scratch, !work->is_job));

    nd_spec sent[ND_MAX_OUTPUTS];
    size_t count = 0;
    for (int i = 0; call->op->outputs[i].name; i++) {
        work->produced[i] = call->outputs[i].block != NULL;
        if (is_sent(work, i)) sent[count++] = call->outputs[i].spec;
    }
    if (nd_call_stores(call)) ND_TRY(nd_reply_vet(work->format, sent, count, work->max_json));
    return nd_call_commit(call, scratch);
}

static nd_status perform(nd_work *base)
{
    op_work *work = (op_work *)base;
    nd_scratch scratch = nd_scratch_begin(work->client);
    const nd_status st = nd_scratch_end(&scratch, compute_and_commit(work, &scratch));
    nd_call_drop_inputs(&work->call);
    for (int i = 0; work->call.op->outputs[i].name; i++)
        if (st.code || !is_sent(work, i)) nd_call_drop_output(&work->call, i);
    return st;
}

static void destroy(nd_work *base)
{
    nd_call_close(&((op_work *)base)->call);
    free(base);
}

/* ---- The reply ---- */

/* Appends "output": {"buffer": ..., "dtype": ..., "shape": ...} */
static void print_stored(const nd_call *call, int output, nd_text *json)
{
    nd_text_print(json, "\"%s\": {\"buffer\": ", call->op->outputs[output].name);
    nd_text_quote(json, call->store[output]);
    nd_text_print(json, ", ");
    nd_print_spec(json, &call->outputs[output].spec);
    nd_text_print(json, "}");
}

static nd_status encode_json(const op_work *work, nd_reply *reply, nd_encoder *encoder)
{
    const nd_call *call = &work->call;
    for (int i = 0; call->op->outputs[i].name; i++) {
        if (!work->produced[i]) continue;
        nd_encoder_print(encoder, i ? ", " : "{");
        if (call->store[i]) {
            nd_text stored = {0};
            print_stored(call, i, &stored);
            const nd_status st = nd_text_status(&stored);
            if (!st.code) nd_encoder_print(encoder, "%s", stored.data);
            nd_text_free(&stored);
            ND_TRY(st);
        } else {
            nd_encoder_tensor held;
            ND_TRY(nd_reply_hold(reply, NULL, &call->outputs[i], &held));
            nd_encoder_print(encoder, "\"%s\": ", call->op->outputs[i].name);
            nd_encoder_add_tensor(encoder, ND_FORMAT_JSON, &held);
        }
    }
    nd_encoder_print(encoder, "}\n");
    return nd_ok();
}

static nd_status encode_safetensors(const op_work *work, nd_reply *reply, nd_encoder *encoder)
{
    const nd_call *call = &work->call;
    nd_encoder_tensor held[ND_MAX_OUTPUTS];
    size_t count = 0;
    for (int i = 0; call->op->outputs[i].name; i++)
        if (is_sent(work, i))
            ND_TRY(
                nd_reply_hold(reply, call->op->outputs[i].name, &call->outputs[i], &held[count++]));

    nd_text stored = {0};
    for (int i = 0; call->op->outputs[i].name; i++) {
        if (!call->store[i]) continue;
        nd_text_print(&stored, stored.length ? ", " : "{");
        print_stored(call, i, &stored);
    }
    if (stored.length) nd_text_print(&stored, "}");
    const nd_status st = nd_text_status(&stored);
    const char *const metadata[] = {"numd", stored.data, NULL};
    nd_encoder_add_safetensors(encoder, held, count, stored.data ? metadata : NULL);
    nd_text_free(&stored);
    return st;
}

static nd_status answer(const nd_answerable *base, nd_reply *reply)
{
    const op_work *work = (const op_work *)base;
    const nd_call *call = &work->call;
    for (size_t i = 0; i < ND_MAX_NOTES && call->notes[i].name; i++) {
        char name[32], value[ND_NUMBER_CAPACITY];
        snprintf(name, sizeof name, "X-Numd-%s", call->notes[i].name);
        nd_number_print(ND_F64, &call->notes[i].value, 0, value);
        nd_reply_header(reply, name, "%s", value);
    }
    if (work->format == ND_FORMAT_NPY || work->format == ND_FORMAT_RAW)
        return nd_reply_tensor(reply, work->client, work->format, NULL, &call->outputs[0]);

    nd_encoder *encoder;
    ND_TRY(nd_reply_content(reply, work->client, work->format, &encoder));
    return work->format == ND_FORMAT_JSON ? encode_json(work, reply, encoder)
                                          : encode_safetensors(work, reply, encoder);
}

/* ---- The request ---- */

static nd_status begin_call(nd_request *request)
{
    const nd_op *op;
    ND_TRY(nd_op_find(request->name, &op));
    op_work *work = calloc(1, sizeof *work);
    if (!work) return nd_no_host_memory();
    work->base.work.perform = perform;
    work->base.work.destroy = destroy;
    work->base.answer = answer;
    work->client = request->client;
    work->max_json = nd_request_limits(request)->max_json;
    work->is_job = nd_request_prefers_job(request);
    nd_call_open(&work->call, op);
    request->work = &work->base;

    for (size_t i = 0; i < request->uri.query_count; i++) {
        const nd_query_item *item = &request->uri.query[i];
        const bool describes_body = !strcmp(item->key, "dtype") || !strcmp(item->key, "shape");
        if (!describes_body) ND_TRY(nd_call_set_text(&work->call, item->key, item->value));
    }
    /* Only to refuse an impossible Accept early: the body has a say in the format too. */
    ND_TRY(nd_request_accept(request, ND_FORMAT_NONE, &work->format));
    return nd_request_expect_tensors(request, work->is_job ? ND_RESIDENT : ND_PASSING);
}

static nd_status take_json_call(nd_body *body, nd_call *call)
{
    /* Arguments first, so that a slip in one is reported before any tensor is converted. */
    for (const cJSON *member = body->json.root->child; member; member = member->next)
        if (nd_call_find_input(call, member->string) < 0) ND_TRY(nd_call_set_json(call, member));

    for (const cJSON *member = body->json.root->child; member; member = member->next) {
        int index = nd_call_find_input(call, member->string);
        if (index < 0) continue;
        ND_TRY(nd_call_vacant_input(call, member->string, &index));
        nd_status st =
            nd_body_take_json(body, member, call->op->inputs[index].adapts, &call->inputs[index]);
        nd_status_locate(&st, "%s", member->string);
        if (st.code) return st;
    }
    return nd_ok();
}

static nd_status take_inputs(nd_body *body, nd_call *call)
{
    int index;
    if (nd_body_is_one_tensor(body)) {
        ND_TRY(nd_call_vacant_input(call, NULL, &index));
        return nd_body_take_only(body, call->op->inputs[index].adapts, &call->inputs[index]);
    }
    if (body->format == ND_FORMAT_JSON) return take_json_call(body, call);
    for (size_t i = 0; i < body->tensor_count; i++) {
        ND_TRY(nd_call_vacant_input(call, body->tensors[i].name, &index));
        nd_body_take_binary(body, i, &call->inputs[index]);
    }
    return nd_ok();
}

static nd_status call_op(nd_request *request)
{
    op_work *work = (op_work *)request->work;
    ND_TRY(take_inputs(&request->body, &work->call));
    ND_TRY(nd_call_check(&work->call));
    const nd_format natural = work->call.store[0] ? ND_FORMAT_JSON : request->body.format;
    ND_TRY(nd_request_accept(request, natural, &work->format));
    return nd_dispatch(request);
}

static nd_status list_ops(nd_request *request)
{
    nd_text_print(&request->reply.json, "{\"ops\": ");
    nd_ops_describe(&request->reply.json);
    nd_text_print(&request->reply.json, "}");
    return nd_ok();
}

const nd_route nd_op_routes[] = {
    {"POST", "/v1/ops/*", call_op, begin_call, .ordering = ND_QUEUED},
    {"GET", "/v1/ops", list_ops, ND_NO_KEYS, ND_UNQUEUED},
    {0},
};
