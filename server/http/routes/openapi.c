/* /openapi.json. The file openapi.json holds what is written by hand. Each operation in it gains
 * the parameters and replies that its route's row implies, and each member that reads "@NAME": {}
 * is replaced by members that come from the tables. */
#include <ctype.h>
#include <string.h>

#include "server/engine/call.h"
#include "server/http/embed.h"
#include "server/http/route.h"
#include "server/ops/table.h"
#include "server/optim/hyper.h"

ND_EMBED(nd_openapi_template, "openapi.json");

#define REF(kind, name) "\"$ref\": \"#/components/" kind "/" name "\""
#define BYTES_AS(type) "\"application/" type "\": {\"schema\": {" REF("schemas", "Bytes") "}}"

static void print_binary_media(nd_text *out)
{
    nd_text_item(out, BYTES_AS("x-npy"));
    nd_text_item(out, BYTES_AS("octet-stream"));
    nd_text_item(out, BYTES_AS("x-safetensors"));
}

/* ---- Parameters ---- */

static void print_shared_parameter(const char *name, nd_text *out)
{
    nd_text_item(out, "{" REF("parameters", "%s") "}", name);
}

static void print_in_query(const nd_argument *argument, const nd_scalar *fallback, bool required,
                           nd_text *out)
{
    nd_text_item(out, "{\"name\": \"%s\", \"in\": \"query\"", argument->name);
    if (required) nd_text_item(out, "\"required\": true");
    nd_text_item(out, "\"schema\": ");
    nd_argument_schema(argument, fallback, true, out);
    nd_text_print(out, "}");
}

static void print_route_parameters(const nd_route *route, nd_text *out)
{
    if (route->ordering != ND_PROBE && route->ordering != ND_ADMINISTRATIVE)
        print_shared_parameter("client", out);
    if (route->subject != ND_ABOUT_NOTHING) {
        print_shared_parameter("ifMatch", out);
        print_shared_parameter("ifNoneMatch", out);
    }
    for (const char *const *key = route->keys; key && *key; key++)
        print_shared_parameter(*key, out);
    for (const nd_argument *const *row = route->arguments; row && *row; row++)
        print_in_query(*row, NULL, (*row)->absence == ND_REQUIRED, out);
}

/* ---- A call of an op ---- */

static const nd_scalar *default_of(const nd_argument *argument)
{
    return argument->absence == ND_FALLS_BACK ? &argument->fallback : NULL;
}

/* An op's own ttl, which a pruner has, hides that of stored outputs. */
static bool takes_store_ttl(const nd_op *op)
{
    return op->outputs[0].name && nd_argument_find(op->arguments, nd_ttl_argument.name) < 0;
}

static void print_call_parameters(const nd_op *op, nd_text *out)
{
    print_shared_parameter("prefer", out);
    print_shared_parameter("dtype", out);
    print_shared_parameter("shape", out);
    for (const nd_argument *argument = op->arguments; argument->name; argument++)
        print_in_query(argument, default_of(argument), false, out);
    if (takes_store_ttl(op)) print_in_query(&nd_ttl_argument, NULL, false, out);
    for (const nd_port *input = op->inputs; input->name; input++) {
        nd_text_item(out, "{\"name\": \"%s\", \"in\": \"query\"", input->name);
        nd_text_member(out, "description", "@ and a buffer's name");
        nd_text_item(out, "\"schema\": {\"type\": \"string\", \"pattern\": \"^@\"}}");
    }
    for (const nd_port *output = op->outputs; output->name; output++) {
        nd_text_item(out, "{\"name\": \"store.%s\", \"in\": \"query\"", output->name);
        nd_text_item(out, "\"schema\": {" REF("schemas", "BufferName") "}}");
    }
}

static void print_ports(const nd_port *ports, const char *schema, nd_text *out)
{
    for (const nd_port *port = ports; port->name; port++) {
        nd_text_item(out, "\"%s\": {" REF("schemas", "%s"), port->name, schema);
        nd_text_member(out, "description", port->doc);
        nd_text_print(out, "}");
    }
}

static void print_property(const nd_argument *argument, const nd_scalar *fallback, nd_text *out)
{
    nd_text_item(out, "\"%s\": ", argument->name);
    nd_argument_schema(argument, fallback, false, out);
}

/* No key of the body is required, since all may be in the query. */
static void print_body(const nd_op *op, nd_text *out)
{
    static const char closed[] = "\"type\": \"object\", \"additionalProperties\": false";
    nd_text_item(out, "\"requestBody\": {\"content\": {\"application/json\": {\"schema\": {");
    nd_text_print(out, "%s, \"properties\": {\"store\": {%s, \"properties\": {", closed, closed);
    print_ports(op->outputs, "BufferName", out);
    nd_text_print(out, "}}");
    print_ports(op->inputs, "Tensor", out);
    for (const nd_argument *argument = op->arguments; argument->name; argument++)
        print_property(argument, default_of(argument), out);
    if (takes_store_ttl(op)) print_property(&nd_ttl_argument, NULL, out);
    nd_text_print(out, "}}}");
    print_binary_media(out);
    nd_text_print(out, "}}");
}

static void print_outputs(const nd_port *outputs, nd_text *out)
{
    nd_text_item(out, "\"200\": {\"description\": \"The outputs; in .npy or raw, the first.\"");
    nd_text_item(out, "\"content\": {\"application/json\": {\"schema\": {\"type\": \"object\"");
    nd_text_item(out, "\"required\": [");
    for (const nd_port *port = outputs; port->name; port++)
        if (!port->optional) nd_text_item(out, "\"%s\"", port->name);
    nd_text_print(out, "], \"properties\": {");
    print_ports(outputs, "Output", out);
    nd_text_print(out, "}}}");
    print_binary_media(out);
    nd_text_print(out, "}}");
}

/* ---- What the template leaves open ---- */

/* No default is given, since each algorithm has its own. */
static void print_hyperparameters(nd_text *out)
{
    for (size_t i = 0; nd_hyper_at(i); i++)
        print_property(nd_hyper_at(i), NULL, out);
}

static void print_settings(nd_text *out)
{
    for (const nd_argument *argument = nd_setting_arguments; argument->name; argument++)
        print_property(argument, NULL, out);
}

static void print_version(nd_text *out)
{
    nd_text_member(out, "version", ND_VERSION);
}

static const struct {
    const char *key;
    void (*print)(nd_text *out);
} openings[] = {
    {"@version", print_version},
    {"@binary media", print_binary_media},
    {"@hyperparameters", print_hyperparameters},
    {"@settings", print_settings},
};

static void print_children(const cJSON *parent, nd_text *out);

/* Prints a member or an item of the template. Its keys need no escapes, and its lists of numbers
 * are flat. */
static void print_node(const cJSON *node, nd_text *out)
{
    for (size_t i = 0; node->string && i < ND_COUNT(openings); i++) {
        if (strcmp(node->string, openings[i].key)) continue;
        openings[i].print(out);
        return;
    }
    nd_text_item(out, node->string ? "\"%s\": " : "%s", node->string ? node->string : "");
    if (cJSON_IsString(node)) nd_text_quote(out, node->valuestring);
    if (cJSON_IsNumber(node)) nd_text_print(out, "%.15g", node->valuedouble);
    if (cJSON_IsBool(node)) nd_text_print(out, cJSON_IsTrue(node) ? "true" : "false");
    if (nd_json_is_bulk(node))
        nd_text_append(out, node->valuestring, strcspn(node->valuestring, "]") + 1);
    if (!cJSON_IsArray(node) && !cJSON_IsObject(node)) return;
    nd_text_print(out, cJSON_IsArray(node) ? "[" : "{");
    print_children(node, out);
    nd_text_print(out, cJSON_IsArray(node) ? "]" : "}");
}

/* Accepts NULL. */
static void print_children(const cJSON *parent, nd_text *out)
{
    for (const cJSON *child = parent ? parent->child : NULL; child; child = child->next)
        print_node(child, out);
}

/* ---- Operations ---- */

/* Adds members to an open operation. written is what the template says of it, and op is what it
 * calls; either may be NULL. */
static void print_operation(const nd_route *route, const cJSON *written, const nd_op *op,
                            nd_text *out)
{
    const cJSON *parameters = nd_json_member(written, "parameters"),
                *responses = nd_json_member(written, "responses");
    for (const cJSON *node = written ? written->child : NULL; node; node = node->next)
        if (node != parameters && node != responses) print_node(node, out);
    if (route->ordering == ND_PROBE) nd_text_item(out, "\"security\": []");
    if (op) nd_text_member(out, "description", op->doc);
    if (op) print_body(op, out);

    nd_text_item(out, "\"parameters\": [");
    print_route_parameters(route, out);
    print_children(parameters, out);
    if (op) print_call_parameters(op, out);

    nd_text_print(out, "], \"responses\": {");
    print_children(responses, out);
    if (op && op->outputs[0].name) print_outputs(op->outputs, out);
    if (op) nd_text_item(out, "\"202\": {" REF("responses", "Job") "}");
    nd_text_item(out, "\"default\": {" REF("responses", "%s") "}}",
                 nd_protocol_of(route->path) == ND_NATIVE_PROTOCOL ? "Error" : "InferenceError");
}

static void print_op_path(const nd_op *op, const char *family, nd_text *out)
{
    static const nd_route any_op = {"POST", "/v1/ops/*", .subject = ND_ABOUT_STORED};
    nd_text_item(out, "\n\"/v1/ops/%s\": {\"post\": {\"operationId\": \"%s\", \"tags\": [\"%s\"]",
                 op->name, op->name, family);
    print_operation(&any_op, NULL, op, out);
    nd_text_print(out, "}}");
}

/* An operation that no route serves is left out. */
static void print_path(const nd_service *service, const cJSON *path, nd_text *out)
{
    nd_text_item(out, "\n\"%s\": {", path->string);
    for (const cJSON *node = path->child; node; node = node->next) {
        char method[16] = "";
        for (size_t i = 0; node->string[i] && i + 1 < sizeof method; i++)
            method[i] = (char)toupper((unsigned char)node->string[i]);
        const nd_route *route = nd_route_for(service, method, path->string);
        if (node == nd_json_member(path, "parameters")) print_node(node, out);
        if (!route) continue;
        nd_text_item(out, "\"%s\": {", node->string);
        print_operation(route, node, route->op, out);
        nd_text_print(out, "}");
    }
    nd_text_print(out, "}");
}

static void print_document(const nd_service *service, const cJSON *root, nd_text *out)
{
    const cJSON *paths = nd_json_member(root, "paths");
    nd_text_print(out, "{");
    for (const cJSON *node = root->child; node; node = node->next)
        if (node != paths) print_node(node, out);
    nd_text_item(out, "\"paths\": {");
    nd_ops_print_each(print_op_path, out);
    for (const cJSON *path = paths->child; path; path = path->next)
        print_path(service, path, out);
    nd_text_print(out, "}}");
}

static nd_status answer_openapi(nd_request *request)
{
    nd_text text = {0};
    nd_json json;
    nd_text_append(&text, nd_openapi_template, strlen(nd_openapi_template));
    const nd_status st = nd_json_parse(&text, ND_DEFAULT_WIRE_LIMITS, &json);
    if (!st.code) print_document(request->service, json.root, &request->reply.json);
    nd_json_free(&json);
    return st;
}

const nd_route nd_openapi_routes[] = {
    {"GET", "/openapi.json", answer_openapi, .ordering = ND_PROBE},
    {0},
};
