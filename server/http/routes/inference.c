/* /v2: the Open Inference Protocol, with its binary tensor extension. A model is an op, and its
 * parameters are what a query of /v1/ops would hold. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "proto_json/inference.h"
#include "server/http/routes/ops.h"
#include "server/ops/table.h"

#define HEADER_LENGTH "Inference-Header-Content-Length"
#define LONGEST_ID 255

typedef struct {
    nd_call_work base;
    char id[LONGEST_ID + 1];
    bool has_id;
    nd_format usual; /* JSON or RAW, for an output that does not say */
    /* The outputs that the request names, in its order. With none, the reply holds all. */
    int named[ND_MAX_OUTPUTS], named_count;
    nd_format named_as[ND_MAX_OUTPUTS];
} inference;

/* ---- The request ---- */

static nd_status read_id(const cJSON *id, inference *work)
{
    if (!id || cJSON_IsNull(id)) return nd_ok();
    if (!cJSON_IsString(id) || strlen(id->valuestring) > LONGEST_ID)
        return nd_fail(ND_BAD_REQUEST, "\"id\" must be a string of at most %d bytes", LONGEST_ID);
    memcpy(work->id, id->valuestring, strlen(id->valuestring));
    work->has_id = true;
    return nd_ok();
}

/* Leaves *out alone if there is no flag. */
static nd_status read_binary_flag(const cJSON *flag, nd_format *out)
{
    if (!flag) return nd_ok();
    if (!cJSON_IsBool(flag))
        return nd_fail(ND_BAD_REQUEST, "%s must be true or false", flag->string);
    *out = cJSON_IsTrue(flag) ? ND_FORMAT_RAW : ND_FORMAT_JSON;
    return nd_ok();
}

/* The protocol has no lists among parameters, so a string is read as it would be in a query. */
static nd_status read_parameter(const cJSON *parameter, inference *work)
{
    /* Triton's client sends the first two for a batcher, which numd does not have. */
    static const char *const passed_over[] = {"timeout", "priority", ND_MLSERVER_PARAMETERS};
    nd_call *call = &work->base.call;
    const char *key = parameter->string;
    if (!strcmp(key, "binary_data_output")) return read_binary_flag(parameter, &work->usual);
    for (size_t i = 0; i < ND_COUNT(passed_over); i++)
        if (!strcmp(key, passed_over[i])) return nd_ok();
    const char *text = cJSON_GetStringValue(parameter);
    if (nd_call_find_input(call, key) >= 0 && !(text && text[0] == '@'))
        return nd_fail(ND_BAD_ARGUMENT, "as a parameter, %s names a buffer, like \"@NAME\"", key);
    return text ? nd_call_set_text(call, key, text) : nd_call_set_json(call, parameter);
}

static nd_status read_output(const cJSON *output, inference *work)
{
    static const char *const keys[] = {"name", "parameters", NULL};
    static const char *const parameter_keys[] = {"binary_data", ND_MLSERVER_PARAMETERS, NULL};
    const char *name = nd_json_member(output, "name")->valuestring;
    const cJSON *parameters;
    int index;
    ND_TRY(nd_inference_check_keys(output, keys, "key of an output"));
    ND_TRY(nd_inference_parameters(output, &parameters));
    ND_TRY(nd_inference_check_keys(parameters, parameter_keys, "parameter of an output"));
    ND_TRY(nd_call_find_output(&work->base.call, name, &index));
    if (work->named_as[index]) return nd_fail(ND_BAD_REQUEST, "%s is asked for twice", name);
    work->named[work->named_count++] = index;
    work->named_as[index] = work->usual;
    return read_binary_flag(nd_json_member(parameters, parameter_keys[0]), &work->named_as[index]);
}

static nd_status take_inputs(nd_body *body, const cJSON *input, nd_call *call)
{
    for (size_t binary = 0; input; input = input->next) {
        const char *name = nd_json_member(input, "name")->valuestring;
        nd_json_tensor tensor;
        int index;
        ND_TRY(nd_call_vacant_input(call, name, &index));
        ND_TRY(nd_inference_read_input(input, &tensor));
        if (tensor.data) {
            nd_status st = nd_body_take_values(body, &tensor, &call->inputs[index]);
            nd_status_locate(&st, "%s", name);
            if (st.code) return st;
        } else if (binary < body->tensors.count) {
            nd_body_take_binary(body, binary++, &call->inputs[index]);
        } else {
            return nd_fail(ND_BAD_REQUEST, "%s is binary, so the request needs " HEADER_LENGTH,
                           name);
        }
    }
    return nd_ok();
}

static nd_status infer(nd_request *request)
{
    /* KServe's client sends a model_name besides the one in the path, which is what counts. */
    static const char *const keys[] = {"id", "model_name", "parameters", "inputs", "outputs", NULL};
    inference *work = (inference *)request->work;
    nd_body *body = &request->body;
    const cJSON *root = body->format == ND_FORMAT_JSON ? body->json.root : body->metadata;
    const cJSON *parameters, *input, *output;
    if (!root) return nd_fail(ND_BAD_REQUEST, "the body is empty, and a request is needed");
    ND_TRY(nd_inference_list(root, "inputs", &input));
    ND_TRY(nd_inference_list(root, "outputs", &output));
    ND_TRY(nd_inference_check_keys(root, keys, "key"));
    ND_TRY(nd_inference_parameters(root, &parameters));
    ND_TRY(read_id(nd_json_member(root, "id"), work));
    for (const cJSON *each = parameters ? parameters->child : NULL; each; each = each->next)
        ND_TRY(read_parameter(each, work));
    for (; output; output = output->next)
        ND_TRY(read_output(output, work));
    ND_TRY(take_inputs(body, input, &work->base.call));
    return nd_dispatch_call(request, ND_FORMAT_JSON);
}

/* ---- The reply ---- */

static nd_status choose_outputs(nd_call_work *base)
{
    inference *work = (inference *)base;
    const nd_call *call = &base->call;
    const bool all = work->named_count == 0;
    for (int i = 0; call->op->outputs[i].name; i++) {
        const nd_port *port = &call->op->outputs[i];
        if (work->named_as[i] && !call->outputs[i].block)
            return nd_fail(ND_BAD_ARGUMENT, "this call has no output %s (%s)", port->name,
                           port->doc);
        base->sent_as[i] = work->named_as[i];
        if (all && call->outputs[i].block && !call->store[i]) {
            base->sent_as[i] = work->usual;
            work->named[work->named_count++] = i;
        }
    }
    return nd_ok();
}

static void print_output(nd_encoder *encoder, const nd_encoder_tensor *output, nd_format format)
{
    nd_encoder_print(encoder, "{\"name\": \"%s\", \"datatype\": \"%s\", \"shape\": %s, ",
                     output->name, nd_inference_type_name(output->spec.dtype),
                     nd_shape_show(&output->spec.shape).text);
    if (format == ND_FORMAT_JSON) {
        nd_encoder_print(encoder, "\"data\": ");
        nd_encoder_add_list(encoder, output);
    } else {
        nd_encoder_print(encoder, "\"parameters\": {\"binary_data_size\": %" PRIu64 "}",
                         nd_spec_bytes(&output->spec));
    }
    nd_encoder_print(encoder, "}");
}

static nd_status answer(const nd_http_work *base, nd_reply *reply)
{
    const inference *work = (const inference *)base;
    const nd_call *call = &work->base.call;
    const nd_format *sent_as = work->base.sent_as;
    bool binary = false;
    for (int k = 0; k < work->named_count; k++)
        binary |= sent_as[work->named[k]] == ND_FORMAT_RAW;

    nd_encoder *encoder;
    nd_encoder_tensor held[ND_MAX_OUTPUTS];
    reply->took_effect = nd_call_stores(call);
    ND_TRY(
        nd_reply_content(reply, base->client, binary ? ND_FORMAT_RAW : ND_FORMAT_JSON, &encoder));
    nd_encoder_print(encoder, "{\"model_name\": \"%s\", \"model_version\": \"1\"", call->op->name);
    if (work->has_id) {
        nd_encoder_print(encoder, ", \"id\": ");
        nd_encoder_quote(encoder, work->id);
    }
    nd_encoder_print(encoder, ", \"outputs\": [");
    for (int k = 0; k < work->named_count; k++) {
        const int i = work->named[k];
        ND_TRY(nd_reply_hold(reply, call->op->outputs[i].name, &call->outputs[i], &held[k]));
        if (k) nd_encoder_print(encoder, ", ");
        print_output(encoder, &held[k], sent_as[i]);
    }
    nd_encoder_print(encoder, "]}");
    if (!binary) return nd_ok();

    uint64_t length;
    ND_TRY(nd_reply_measure_json(reply, base->max_json, &length));
    nd_reply_header(reply, HEADER_LENGTH, "%" PRIu64, length);
    for (int k = 0; k < work->named_count; k++)
        if (sent_as[work->named[k]] == ND_FORMAT_RAW)
            nd_encoder_add_tensor(encoder, ND_FORMAT_RAW, &held[k]);
    return nd_ok();
}

static nd_status begin_inference(nd_request *request)
{
    const nd_argument header_length = {HEADER_LENGTH, ND_ARGUMENT_INTEGER, .min = 1, .max = 0x1p63};
    const char *given = nd_request_header(request, HEADER_LENGTH);
    nd_scalar length = {0};
    const nd_op *op;
    ND_TRY(nd_op_find(request->name, &op));
    if (given) ND_TRY(nd_argument_from_text(&header_length, given, &length));

    inference *work = calloc(1, sizeof *work);
    if (!work) return nd_no_host_memory();
    work->base.base.answer = answer;
    work->base.choose_outputs = choose_outputs;
    work->usual = ND_FORMAT_JSON;
    ND_TRY(nd_begin_call_work(request, &work->base, op));
    request->may_be_host_call = true;
    return nd_request_expect_inference(request, request->work->is_job ? ND_RESIDENT : ND_PINNED,
                                       length.integer);
}

/* ---- Metadata and health ---- */

static nd_status describe_server(nd_request *request)
{
    nd_text_print(
        &request->reply.json,
        "{\"name\": \"numd\", \"version\": \"%s\", \"extensions\": [\"binary_tensor_data\"]}",
        ND_VERSION);
    return nd_ok();
}

/* The protocol wants one datatype and one rank for each, and ops take many. */
static void describe_ports(const char *key, const nd_port *ports, nd_text *json)
{
    nd_text_item(json, "\"%s\": [", key);
    for (const nd_port *port = ports; port->name; port++)
        nd_text_item(json, "{\"name\": \"%s\", \"datatype\": \"ANY\", \"shape\": [-1]}",
                     port->name);
    nd_text_print(json, "]");
}

static nd_status describe_model(nd_request *request)
{
    const nd_op *op;
    nd_text *json = &request->reply.json;
    ND_TRY(nd_op_find(request->name, &op));
    nd_text_print(json, "{\"name\": \"%s\", \"versions\": [\"1\"], \"platform\": \"numd\"",
                  op->name);
    describe_ports("inputs", op->inputs, json);
    describe_ports("outputs", op->outputs, json);
    nd_text_print(json, "}");
    return nd_ok();
}

/* A daemon that is not ready admits no request, so this has only to say so. */
static nd_status confirm_model(nd_request *request)
{
    const nd_op *op;
    ND_TRY(nd_op_find(request->name, &op));
    nd_text_print(&request->reply.json, "{\"name\": \"%s\", \"ready\": true}", op->name);
    return nd_ok();
}

static nd_status confirm_live(nd_request *request)
{
    nd_text_print(&request->reply.json, "{\"live\": true}");
    return nd_ok();
}

static nd_status confirm_ready(nd_request *request)
{
    ND_TRY(nd_service_ready(request->service));
    nd_text_print(&request->reply.json, "{\"ready\": true}");
    return nd_ok();
}

const nd_route nd_inference_routes[] = {
    {"POST", "/v2/models/{name}/infer", infer, begin_inference, ND_NO_KEYS, ND_QUEUED,
     .subject = ND_ABOUT_STORED},
    {"POST", "/v2/models/{name}/versions/1/infer", infer, begin_inference, ND_NO_KEYS, ND_QUEUED,
     .subject = ND_ABOUT_STORED},
    {"GET", "/v2/models/{name}", describe_model, ND_NO_KEYS, ND_UNQUEUED},
    {"GET", "/v2/models/{name}/versions/1", describe_model, ND_NO_KEYS, ND_UNQUEUED},
    {"GET", "/v2/models/{name}/ready", confirm_model, ND_NO_KEYS, ND_UNQUEUED},
    {"GET", "/v2/models/{name}/versions/1/ready", confirm_model, ND_NO_KEYS, ND_UNQUEUED},
    {"GET", "/v2/health/live", confirm_live, ND_NO_KEYS, ND_MONITORING},
    {"GET", "/v2/health/ready", confirm_ready, ND_NO_KEYS, ND_MONITORING},
    {"GET", "/v2", describe_server, ND_NO_KEYS, ND_UNQUEUED},
    {0},
};
