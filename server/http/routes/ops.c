/* /v1/ops: from a request to a call, and from the call's results to a reply. */
#include "server/http/routes/ops.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto_json/number.h"
#include "server/ops/table.h"

/* ---- In the client's turn ---- */

/* A one-tensor reply is the first output, stored or not. The others hold all that are not stored.
 */
static nd_status choose_outputs(nd_call_work *work)
{
    const nd_call *call = &work->call;
    const nd_format format = work->base.format;
    for (int i = 0; call->op->outputs[i].name; i++)
        if (nd_format_holds_one(format) ? i == 0 : call->outputs[i].block && !call->store[i])
            work->sent_as[i] = format;
    return nd_ok();
}

static nd_status perform(nd_work *base)
{
    nd_call_work *work = (nd_call_work *)base;
    const nd_call *call = &work->call;
    ND_TRY(nd_submit_conditionally(&work->base, &work->program));
    ND_TRY(work->choose_outputs(work));
    uint64_t planned = 0;
    for (int i = 0; call->op->outputs[i].name && base->store_count; i++)
        ND_TRY(nd_reply_validate(work->sent_as[i], &call->outputs[i].spec, work->base.max_json,
                                 &planned));
    return nd_ok();
}

static nd_status retire(nd_work *base, nd_status outcome)
{
    nd_call_work *work = (nd_call_work *)base;
    outcome = nd_retire(&work->program, outcome);
    for (int i = 0; work->call.op->outputs[i].name; i++)
        if (outcome.code || !work->sent_as[i]) nd_call_drop_output(&work->call, i);
    return outcome;
}

static void destroy(nd_work *base)
{
    nd_call_work *work = (nd_call_work *)base;
    nd_program_close(&work->program);
    nd_preconditions_free(&work->base.preconditions);
    free(work);
}

/* ---- The reply ---- */

/* Appends "output": {"buffer": ..., "dtype": ..., "shape": ...} */
static void print_stored(const nd_call_work *work, int output, nd_text *json)
{
    const nd_call *call = &work->call;
    const nd_matrix_packing packing = nd_work_packing(&work->base, call, output);
    nd_text_print(json, "\"%s\": {\"buffer\": ", call->op->outputs[output].name);
    nd_text_quote(json, call->store[output]);
    nd_text_print(json, ", ");
    nd_print_spec(json, &call->outputs[output].spec);
    if (packing) nd_text_member(json, "triangle", nd_packing_name(packing));
    nd_text_print(json, "}");
}

static nd_status encode_json(const nd_call_work *work, nd_reply *reply)
{
    const nd_call *call = &work->call;
    nd_encoder *encoder;
    ND_TRY(nd_reply_content(reply, work->base.client, ND_FORMAT_JSON, &encoder));
    for (int i = 0; call->op->outputs[i].name; i++) {
        if (!work->sent_as[i] && !call->store[i]) continue;
        nd_encoder_print(encoder, i ? ", " : "{");
        if (call->store[i]) {
            nd_text stored = {0};
            print_stored(work, i, &stored);
            const nd_status st = nd_text_status(&stored);
            if (!st.code) nd_encoder_print(encoder, "%s", stored.data);
            nd_text_free(&stored);
            ND_TRY(st);
        } else {
            ND_TRY(nd_reply_member(reply, call->op->outputs[i].name, &call->outputs[i]));
        }
    }
    nd_encoder_print(encoder, "}\n");
    return nd_ok();
}

static nd_status encode_safetensors(const nd_call_work *work, nd_reply *reply)
{
    const nd_call *call = &work->call;
    nd_operands sent = {0};
    nd_text stored = {0};
    nd_status st = nd_ok();
    for (int i = 0; call->op->outputs[i].name && !st.code; i++) {
        if (work->sent_as[i])
            st = nd_operands_hold_packed(&sent, call->op->outputs[i].name, &call->outputs[i],
                                         nd_work_packing(&work->base, call, i));
        if (!call->store[i]) continue;
        nd_text_print(&stored, stored.length ? ", " : "{");
        print_stored(work, i, &stored);
    }
    if (stored.length) nd_text_print(&stored, "}");
    const char *const metadata[] = {"numd", stored.data, NULL};
    if (!st.code) st = nd_text_status(&stored);
    if (!st.code)
        st = nd_reply_safetensors(reply, work->base.client, &sent, stored.data ? metadata : NULL);
    nd_operands_free(&sent);
    nd_text_free(&stored);
    return st;
}

static nd_status answer_report(const nd_report *report, nd_reply *reply)
{
    ND_TRY(nd_text_status(&report->json));
    if (report->created) reply->status = MHD_HTTP_CREATED;
    nd_text_append(&reply->json, report->json.data, report->json.length);
    return nd_ok();
}

static nd_status answer(const nd_http_work *base, nd_reply *reply)
{
    const nd_call_work *work = (const nd_call_work *)base;
    const nd_call *call = &work->call;
    reply->took_effect = base->work.store_count || !call->op->outputs[0].name;
    if (!call->op->outputs[0].name) return answer_report(&call->report, reply);
    for (size_t i = 0; i < ND_MAX_NOTES && call->notes[i].name; i++) {
        char name[32], value[ND_NUMBER_CAPACITY];
        snprintf(name, sizeof name, "X-Numd-%s", call->notes[i].name);
        nd_number_print(ND_F64, &call->notes[i].value, 0, value);
        nd_reply_header(reply, name, "%s", value);
    }
    if (nd_format_holds_one(work->base.format))
        return nd_reply_tensor(reply, work->base.client, work->base.format, NULL,
                               &call->outputs[0]);
    return base->format == ND_FORMAT_JSON ? encode_json(work, reply)
                                          : encode_safetensors(work, reply);
}

/* ---- The request ---- */

nd_status nd_begin_call_work(nd_request *request, nd_call_work *work, const nd_op *op)
{
    work->base.work = (nd_work){perform, destroy, retire};
    work->program =
        (nd_program){request->client, &work->base.work, &work->call, 1, .is_plain = true};
    nd_call_open(&work->call, op);
    return nd_begin_work(request, &work->base);
}

nd_status nd_begin_call(nd_request *request, const nd_op *op, const char *subject)
{
    nd_call_work *work = calloc(1, sizeof *work);
    if (!work) return nd_no_host_memory();
    work->base.answer = answer;
    work->choose_outputs = choose_outputs;
    ND_TRY(nd_begin_call_work(request, work, op));
    snprintf(work->call.subject, sizeof work->call.subject, "%s", subject);

    for (size_t i = 0; i < request->uri.query_count; i++) {
        const nd_query_item *item = &request->uri.query[i];
        if (!nd_body_reads_key(item->key))
            ND_TRY(nd_call_set_text(&work->call, item->key, item->value));
    }
    return nd_ok();
}

static nd_status begin_call(nd_request *request)
{
    const nd_op *op;
    ND_TRY(nd_op_find(request->name, &op));
    ND_TRY(nd_begin_call(request, op, ""));
    request->may_be_host_call = true;
    return nd_request_expect_tensors(request, request->work->is_job ? ND_RESIDENT : ND_PINNED);
}

static nd_status take_json_call(nd_body *body, nd_call *call)
{
    /* Arguments first, so that a slip in one is reported before any tensor is converted. */
    for (const cJSON *member = body->json.root->child; member; member = member->next)
        if (nd_call_find_input(call, member->string) < 0) ND_TRY(nd_call_set_json(call, member));

    for (const cJSON *member = body->json.root->child; member; member = member->next) {
        int index = nd_call_find_input(call, member->string);
        if (index < 0 || (cJSON_IsNull(member) && call->op->inputs[index].optional)) continue;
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
    for (size_t i = 0; i < body->tensors.count; i++) {
        ND_TRY(nd_call_vacant_input(call, body->tensors.items[i].name, &index));
        nd_body_take_binary(body, i, &call->inputs[index]);
    }
    return nd_ok();
}

nd_status nd_dispatch_call(nd_request *request, nd_format natural)
{
    nd_call_work *work = (nd_call_work *)request->work;
    ND_TRY(nd_call_check(&work->call));
    work->program.ttl = work->call.ttl.real;
    return nd_dispatch_program(request, &work->program, natural);
}

nd_status nd_answer_call(nd_request *request)
{
    nd_call_work *work = (nd_call_work *)request->work;
    ND_TRY(take_inputs(&request->body, &work->call));
    return nd_dispatch_call(request, work->call.store[0] ? ND_FORMAT_JSON : request->body.format);
}

static nd_status list_ops(nd_request *request)
{
    nd_text_print(&request->reply.json, "{\"ops\": ");
    nd_ops_describe(&request->reply.json);
    nd_text_print(&request->reply.json, "}");
    return nd_ok();
}

const nd_route nd_op_routes[] = {
    {"POST", "/v1/ops/*", nd_answer_call, begin_call, .ordering = ND_QUEUED,
     .subject = ND_ABOUT_STORED},
    {"GET", "/v1/ops", list_ops, ND_NO_KEYS, ND_UNQUEUED},
    {0},
};
