/* /v1/optimizers/NAME/step: from a request to a step, and from its outcome to a reply. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto_json/number.h"
#include "server/http/route.h"
#include "server/http/routes/gates.h"
#include "server/http/view.h"
#include "server/http/work.h"
#include "server/optim/step.h"

typedef struct {
    nd_http_work base;
    char optimizer[ND_MAX_LABEL + 1];
    nd_step_arguments arguments;
    nd_worker worker;
    nd_scalar gate;
    nd_holdings reserved; /* while a gate holds it */

    bool applied;
    nd_step_record outcome;
    nd_operands parameters; /* with return=params */
} step_work;

static bool returns_parameters(const step_work *work)
{
    return work->arguments.options[ND_RETURN].given;
}

static bool is_workers(const step_work *work)
{
    return work->arguments.options[ND_WORKER].given;
}

/* For a list that outlasts the body, or the turn, in which it was made. */
static nd_status charge_list(nd_charge *charge, const nd_operands *list)
{
    uint64_t bytes = list->count * ND_TENSOR_RECORD_BYTES;
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].name) bytes += strlen(list->items[i].name);
    return nd_charge_add(charge, bytes);
}

/* ---- In the client's turn ---- */

/* Does all that can fail about returning the parameters, before the step changes them. */
static nd_status prepare_parameters(step_work *work, const nd_optimizer *optimizer)
{
    const size_t count = optimizer->definition.member_count;
    if (nd_format_holds_one(work->base.format) && count > 1)
        return nd_fail(ND_NOT_ACCEPTABLE,
                       "%zu parameters can be returned only as JSON or safetensors", count);
    uint64_t planned = 0;
    for (size_t i = 0; i < count; i++) {
        const nd_buffer *buffer = optimizer->states[i].buffer;
        nd_operand *operand;
        ND_TRY(nd_reply_validate(work->base.format, &buffer->tensor.spec, work->base.max_json,
                                 &planned));
        ND_TRY(nd_operands_add(&work->parameters, buffer->name, &operand));
    }
    return charge_list(&work->base.work.charge, &work->parameters);
}

static void collect(nd_work *base, const nd_optimizer *optimizer)
{
    step_work *work = (step_work *)base;
    work->outcome = optimizer->last;
    for (size_t i = 0; i < work->parameters.count; i++) {
        const nd_tensor *tensor = &optimizer->states[i].buffer->tensor;
        work->parameters.items[i].operand.tensor =
            (nd_tensor){tensor->spec, nd_block_hold(tensor->block)};
    }
}

static nd_status take_next_step(step_work *work, nd_optimizer *optimizer)
{
    nd_client *client = work->base.client;
    if (!is_workers(work)) return nd_step(client, optimizer, &work->arguments, NULL);
    work->worker = (nd_worker){{&work->base.work}, &work->arguments, collect};
    return nd_worker_join(client, optimizer, &work->worker);
}

/* Sets applied to whether this is the next step, and not a repeat of the last. */
static nd_status find_optimizer(step_work *work, nd_optimizer **out)
{
    ND_TRY(nd_preconditions_check(&work->base.preconditions, work->base.client, work->optimizer,
                                  NULL));
    ND_TRY(nd_optimizer_find(work->base.client, work->optimizer, out));
    if (returns_parameters(work)) ND_TRY(prepare_parameters(work, *out));
    ND_TRY(nd_worker_check(*out, &work->arguments));
    return nd_step_check_number(*out, &work->arguments, &work->applied);
}

static nd_status take_step(step_work *work)
{
    nd_optimizer *optimizer;
    ND_TRY(find_optimizer(work, &optimizer));
    if (work->applied) ND_TRY(take_next_step(work, optimizer));
    if (!work->base.work.deferred) collect(&work->base.work, optimizer);
    return nd_ok();
}

static nd_status perform(nd_work *base)
{
    step_work *work = (step_work *)base;
    nd_holdings_trim(&work->reserved, 0);
    const nd_status st = take_step(work);
    if (!base->deferred) nd_step_arguments_close(&work->arguments);
    return st;
}

static nd_status rehearse(nd_http_work *base)
{
    step_work *work = (step_work *)base;
    nd_optimizer *optimizer;
    ND_TRY(find_optimizer(work, &optimizer));
    if (work->applied)
        return nd_step_rehearse(base->client, optimizer, &work->arguments, &work->reserved);
    nd_status st = nd_fail(ND_STEP_MISMATCH,
                           "step %" PRId64 " had already been taken, so these gradients were not "
                           "applied; is another trainer using that name?",
                           optimizer->last.number);
    nd_status_add_detail(&st, "step", optimizer->last.number);
    return st;
}

static void destroy(nd_work *base)
{
    step_work *work = (step_work *)base;
    nd_step_arguments_close(&work->arguments);
    nd_holdings_trim(&work->reserved, 0);
    nd_operands_free(&work->parameters);
    nd_preconditions_free(&work->base.preconditions);
    free(work);
}

/* ---- The reply ---- */

/* The members of the reply's object, without its braces. */
typedef struct {
    char text[128];
} outcome_text;

static outcome_text show_outcome(const step_work *work)
{
    outcome_text shown;
    const int length =
        snprintf(shown.text, sizeof shown.text, "\"step\": %" PRId64 ", \"applied\": %s",
                 work->outcome.number, work->applied ? "true" : "false");
    if (!work->outcome.has_norm) return shown;
    char norm[ND_NUMBER_CAPACITY];
    const char *quote = isfinite(work->outcome.grad_norm) ? "" : "\"";
    nd_number_print(ND_F64, &work->outcome.grad_norm, 0, norm);
    snprintf(shown.text + length, sizeof shown.text - length, ", \"grad_norm\": %s%s%s", quote,
             norm, quote);
    return shown;
}

static nd_status encode_json(const step_work *work, nd_reply *reply)
{
    nd_encoder *encoder;
    ND_TRY(nd_reply_content(reply, work->base.client, ND_FORMAT_JSON, &encoder));
    nd_encoder_print(encoder, "{%s, \"params\": {", show_outcome(work).text);
    for (size_t i = 0; i < work->parameters.count; i++) {
        const nd_named_operand *item = &work->parameters.items[i];
        if (i) nd_encoder_print(encoder, ", ");
        ND_TRY(nd_reply_member(reply, item->name, &item->operand.tensor));
    }
    nd_encoder_print(encoder, "}}\n");
    return nd_ok();
}

static nd_status answer(const nd_http_work *base, nd_reply *reply)
{
    const step_work *work = (const step_work *)base;
    reply->took_effect = true;
    char outcome[sizeof(outcome_text) + 2];
    snprintf(outcome, sizeof outcome, "{%s}", show_outcome(work).text);
    if (!returns_parameters(work)) {
        nd_text_print(&reply->json, "%s", outcome);
        return nd_ok();
    }
    if (base->format == ND_FORMAT_JSON) return encode_json(work, reply);
    if (base->format == ND_FORMAT_SAFETENSORS)
        return nd_reply_safetensors(reply, base->client, &work->parameters,
                                    (const char *const[]){"numd", outcome, NULL});
    nd_reply_header(reply, "X-Numd-Step", "%s", outcome);
    return nd_reply_tensor(reply, base->client, base->format, NULL,
                           &work->parameters.items[0].operand.tensor);
}

static void explain(const nd_http_work *base, nd_reply *reply)
{
    if (base->work.outcome.code == ND_WORKERS_MISSING)
        nd_worker_print_missing(&((const step_work *)base)->worker, &reply->error_members);
}

/* ---- The request ---- */

static nd_status begin_step(nd_request *request)
{
    step_work *work = calloc(1, sizeof *work);
    if (!work) return nd_no_host_memory();
    work->base = (nd_http_work){{perform, destroy}, answer, explain};
    snprintf(work->optimizer, sizeof work->optimizer, "%s", request->name);
    nd_step_arguments_open(&work->arguments, &request->client->heap.host);
    ND_TRY(nd_begin_work(request, &work->base));

    for (size_t i = 0; i < request->uri.query_count; i++) {
        const nd_query_item *item = &request->uri.query[i];
        if (!nd_body_reads_key(item->key) && strcmp(item->key, nd_gate_argument.name))
            ND_TRY(nd_step_set_text(&work->arguments, item->key, item->value));
    }
    ND_TRY(nd_request_scalar(request, &nd_gate_argument, &work->gate));
    request->is_gated = work->gate.given;
    const bool may_wait = work->base.is_job || request->is_gated || is_workers(work);
    return nd_request_expect_tensors(request, may_wait ? ND_RESIDENT : ND_PINNED);
}

static nd_status take_json_gradients(nd_body *body, const cJSON *grads, nd_operands *out)
{
    if (!cJSON_IsObject(grads))
        return nd_fail(ND_BAD_ARGUMENT, "grads must map parameters to tensors, and is %s",
                       nd_json_kind(grads));
    for (const cJSON *grad = grads->child; grad; grad = grad->next) {
        if (cJSON_IsNull(grad)) continue; /* as Python has a parameter without a gradient */
        nd_operand *operand;
        ND_TRY(nd_operands_add(out, grad->string, &operand));
        nd_status st = nd_is_view(grad) ? nd_view_read(grad, operand)
                                        : nd_body_take_json(body, grad, true, operand);
        nd_status_locate(&st, "the gradient of \"%s\"", grad->string);
        if (st.code) return st;
    }
    return nd_ok();
}

static nd_status take_body(nd_body *body, nd_step_arguments *arguments)
{
    const nd_format declared = body->options.declared;
    if (body->format == ND_FORMAT_NONE &&
        (declared == ND_FORMAT_NPY || declared == ND_FORMAT_SAFETENSORS))
        return nd_fail(ND_BAD_REQUEST,
                       "the body is empty, but its Content-Type promises gradients");
    if (body->format == ND_FORMAT_NONE) return nd_ok();
    arguments->grads_listed = true;
    if (nd_body_is_one_tensor(body)) {
        nd_operand *operand;
        ND_TRY(nd_operands_add(&arguments->grads, NULL, &operand));
        return nd_body_take_only(body, true, operand);
    }
    if (body->format == ND_FORMAT_SAFETENSORS) {
        arguments->grads = body->tensors;
        body->tensors = (nd_operands){0};
        return nd_ok();
    }

    const cJSON *grads = nd_json_member(body->json.root, "grads");
    for (const cJSON *member = body->json.root->child; member; member = member->next)
        if (member != grads) ND_TRY(nd_step_set_json(arguments, member));
    arguments->grads_listed = grads != NULL;
    return grads ? take_json_gradients(body, grads, &arguments->grads) : nd_ok();
}

static nd_status step(nd_request *request)
{
    step_work *work = (step_work *)request->work;
    ND_TRY(take_body(&request->body, &work->arguments));
    ND_TRY(charge_list(&work->arguments.host, &work->arguments.grads));
    if (!request->is_gated) return nd_dispatch(request, request->body.format);
    if (work->base.is_job || is_workers(work) || returns_parameters(work))
        return nd_fail(ND_BAD_REQUEST, "a step at a gate cannot be a job, a worker's, or return "
                                       "the parameters");
    return nd_dispatch_gated(request, (uint32_t)work->gate.integer, rehearse);
}

const nd_route nd_step_routes[] = {
    {"POST", "/v1/optimizers/{name}/step", step, begin_step, .ordering = ND_QUEUED,
     .subject = ND_ABOUT_OPTIMIZER},
    {0},
};
