/* A step is one request, with its arguments in the query. Its gradients go as safetensors, or as
 * JSON if any is a buffer, since only JSON can name one. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "clients/c/call.h"
#include "clients/c/exchange.h"
#include "clients/c/optimizer.h"
#include "clients/c/staging.h"

struct numd_step {
    numd_optimizer *optimizer;
    numd_call *call; /* its inputs are the gradients, and its outputs the parameters */
};

numd_status numd_step_new(numd_optimizer *optimizer, numd_step **out)
{
    ND_REQUIRE(out);
    *out = NULL;
    ND_REQUIRE(optimizer);
    numd_call *call;
    ND_CLIENT_TRY(numd_call_new(optimizer->client, "step", &call));
    call->apart = ND_ITEM_ARGUMENT; /* a parameter may be called "lr" */
    if (!(*out = malloc(sizeof **out))) {
        numd_call_free(call);
        return nd_error_no_memory();
    }
    **out = (numd_step){optimizer, call};
    return NUMD_OK;
}

static numd_call *call_of(const numd_step *step)
{
    return step ? step->call : NULL;
}

void numd_step_free(numd_step *step)
{
    numd_call_free(call_of(step));
    free(step);
}

void numd_step_tensor(numd_step *step, const char *param, const numd_tensor *gradient)
{
    numd_call_tensor(call_of(step), param, gradient);
}

void numd_step_buffer(numd_step *step, const char *param, const char *name)
{
    numd_call_buffer(call_of(step), param, name);
}

void numd_step_text(numd_step *step, const char *key, const char *value)
{
    numd_call_text(call_of(step), key, value);
}

void numd_step_number(numd_step *step, const char *key, double value)
{
    numd_call_number(call_of(step), key, value);
}

static bool has_argument(const numd_call *call, const char *key)
{
    for (size_t i = 0; i < call->item_count; i++)
        if (call->items[i].kind == ND_ITEM_ARGUMENT && !strcmp(call->items[i].key, key))
            return true;
    return false;
}

void numd_step_return_params(numd_step *step)
{
    if (step && !step->call->fault.status && !has_argument(step->call, "return"))
        numd_step_text(step, "return", "params");
}

const char *numd_step_param_name(const numd_step *step, size_t index)
{
    return numd_call_output_name(call_of(step), index);
}

const numd_tensor *numd_step_param(const numd_step *step, const char *name)
{
    return numd_call_output(call_of(step), name);
}

numd_status numd_step_take(numd_step *step, const char *name, numd_tensor *out)
{
    return numd_call_take(call_of(step), name, out);
}

static nd_status encode_as_json(const numd_call *call, nd_encoder **out)
{
    ND_TRY(nd_encoder_open(nd_memory_source(), out));
    const char *before = "{\"grads\":{";
    for (const nd_call_item *item = call->items; item < call->items + call->item_count; item++) {
        if (item->kind == ND_ITEM_ARGUMENT) continue;
        nd_encoder_print(*out, "%s", before);
        before = ",";
        nd_encoder_quote(*out, item->key);
        if (item->kind == ND_ITEM_BUFFER) {
            nd_encoder_print(*out, ":{\"buffer\":");
            nd_encoder_quote(*out, item->value);
            nd_encoder_print(*out, "}");
        } else {
            const nd_encoder_tensor gradient = nd_memory_tensor(item->key, &item->tensor);
            nd_encoder_print(*out, ":");
            nd_encoder_add_tensor(*out, ND_FORMAT_JSON, &gradient);
        }
    }
    nd_encoder_print(*out, "}}");
    return nd_encoder_status(*out);
}

static nd_request make_request(const numd_step *step)
{
    const numd_call *call = step->call;
    nd_request request = nd_pinned_request(step->optimizer, "POST", "/step");
    if (!has_argument(call, "step"))
        nd_text_print(&request.target, "?step=%" PRIu64, (uint64_t)step->optimizer->steps + 1);
    for (size_t i = 0; i < call->item_count; i++)
        if (call->items[i].kind == ND_ITEM_ARGUMENT)
            nd_target_query(&request.target, "", call->items[i].key, "", call->items[i].value);
    return request;
}

static numd_status send_step(const numd_step *step, nd_json *results)
{
    numd_call *call = step->call;
    const bool as_json = nd_call_count(call, ND_ITEM_BUFFER) > 0;
    nd_encoder *body = NULL;
    numd_status status = nd_error_adopt(as_json ? encode_as_json(call, &body)
                                                : nd_call_encode_tensors(call, NULL, &body),
                                        NUMD_INVALID);
    const uint64_t bytes = !status && body && !as_json ? nd_encoder_bounds(body).least : 0;
    if (!status) status = nd_prepare_staging(call->client, bytes);
    if (!status) {
        nd_request request = make_request(step);
        request.content_type = as_json ? ND_FORMAT_JSON : ND_FORMAT_SAFETENSORS;
        request.json = results;
        status = nd_exchange(call->client, request, body,
                             has_argument(call, "return") ? &call->outputs : NULL);
    }
    nd_encoder_close(body);
    return status;
}

static numd_status read_outcome(const cJSON *results, numd_step_outcome *out)
{
    const cJSON *norm = cJSON_GetObjectItemCaseSensitive(results, "grad_norm");
    const char *word = cJSON_GetStringValue(norm);
    out->grad_norm = word && !strcmp(word, "Infinity") ? INFINITY : cJSON_GetNumberValue(norm);
    out->applied = cJSON_IsTrue(cJSON_GetObjectItemCaseSensitive(results, "applied"));
    return nd_reply_integer(results, "step", &out->step);
}

numd_status numd_step_run(numd_step *step, numd_step_outcome *outcome)
{
    numd_step_outcome found = {.grad_norm = NAN};
    if (outcome) *outcome = found;
    ND_REQUIRE(step);
    if (step->call->fault.status) return nd_error_restore(&step->call->fault);
    nd_tensor_list_clear(&step->call->outputs);

    nd_json results = {0};
    numd_status status = send_step(step, &results);
    if (!status) status = read_outcome(results.root, &found);
    nd_json_free(&results);
    if (status) {
        nd_tensor_list_clear(&step->call->outputs);
        return status;
    }
    step->optimizer->steps = found.step;
    if (outcome) *outcome = found;
    return NUMD_OK;
}
