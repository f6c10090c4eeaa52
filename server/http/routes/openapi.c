/* /openapi.json. The file openapi.json holds what is written by hand. Each operation in it gains
 * the parameters and replies that its route's row implies. The file differs from OpenAPI in these:
 *
 * - "@paths by tag" has the paths in groups, each under the tag of its operations.
 * - An operation's replies stand in the operation itself, without "responses" around them.
 * - A body or a reply ends with its media types, each with its schema, without "content".
 * - A string such as "#schemas/Buffer" refers to that component.
 * - "@fields" has an object's properties. Each is required unless its name ends in a question mark.
 * - Any other "@NAME": {} is replaced by members that come from the tables. */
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
    if (route->subject == ND_ABOUT_BUFFER || route->begin) print_shared_parameter("staging", out);
    if (route->begin) print_shared_parameter("stagedBytes", out);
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

static void print_algorithms(nd_text *out)
{
    nd_text_item(out, "\"enum\": [");
    for (size_t i = 0; nd_algorithm_at(i); i++)
        nd_text_item(out, "\"%s\"", nd_algorithm_at(i)->name);
    nd_text_print(out, "]");
}

static void print_version(nd_text *out)
{
    nd_text_member(out, "version", ND_VERSION);
}

static const struct {
    const char *key;
    void (*print)(nd_text *out);
} openings[] = {
    {"@version", print_version},       {"@binary media", print_binary_media},
    {"@algorithms", print_algorithms}, {"@hyperparameters", print_hyperparameters},
    {"@settings", print_settings},
};

/* Returns whether the member was one of those. */
static bool print_opening(const cJSON *member, nd_text *out)
{
    for (size_t i = 0; i < ND_COUNT(openings); i++) {
        if (strcmp(member->string, openings[i].key)) continue;
        openings[i].print(out);
        return true;
    }
    return false;
}

/* ---- The template. Its keys need no escapes, and its lists of numbers are flat. ---- */

static void print_value(const cJSON *node, nd_text *out);

static void print_member(const cJSON *member, nd_text *out)
{
    if (print_opening(member, out)) return;
    nd_text_item(out, "\"%.*s\": ", (int)strcspn(member->string, "?"), member->string);
    print_value(member, out);
}

static void print_fields(const cJSON *fields, nd_text *out)
{
    nd_text_item(out, "\"type\": \"object\", \"required\": [");
    for (const cJSON *field = fields->child; field; field = field->next)
        if (!strpbrk(field->string, "?@")) nd_text_item(out, "\"%s\"", field->string);
    nd_text_print(out, "], \"properties\": ");
    print_value(fields, out);
}

static void print_content(const cJSON *first, nd_text *out)
{
    nd_text_item(out, "\"content\": {");
    for (const cJSON *media = first; media; media = media->next) {
        if (print_opening(media, out)) continue;
        nd_text_item(out, "\"%s\": {\"schema\": ", media->string);
        print_value(media, out);
        nd_text_print(out, "}");
    }
    nd_text_print(out, "}");
}

static void print_object(const cJSON *object, nd_text *out)
{
    const cJSON *member = object->child;
    nd_text_item(out, "{");
    for (; member && !strchr(member->string, '/'); member = member->next)
        (strcmp(member->string, "@fields") ? print_member : print_fields)(member, out);
    if (member) print_content(member, out);
    nd_text_print(out, "}");
}

/* Accepts NULL. */
static void print_items(const cJSON *list, nd_text *out)
{
    for (const cJSON *item = list ? list->child : NULL; item; item = item->next)
        print_value(item, out);
}

static void print_value(const cJSON *node, nd_text *out)
{
    const char *text = node->valuestring;
    if (cJSON_IsObject(node)) {
        print_object(node, out);
    } else if (cJSON_IsArray(node)) {
        nd_text_item(out, "[");
        print_items(node, out);
        nd_text_print(out, "]");
    } else if (cJSON_IsNumber(node)) {
        nd_text_item(out, "%.15g", node->valuedouble);
    } else if (cJSON_IsBool(node)) {
        nd_text_item(out, cJSON_IsTrue(node) ? "true" : "false");
    } else if (nd_json_is_bulk(node)) {
        nd_text_item(out, "%.*s]", (int)strcspn(text, "]"), text);
    } else if (text[0] == '#') {
        nd_text_item(out, "{\"$ref\": \"#/components/%s\"}", text + 1);
    } else {
        nd_text_string(out, text);
    }
}

/* ---- Operations ---- */

static bool is_reply(const cJSON *member)
{
    return isdigit((unsigned char)member->string[0]);
}

static void print_replies(const nd_route *route, const cJSON *written, nd_text *out)
{
    const nd_op *op = route->op;
    nd_text_item(out, "\"responses\": {");
    for (const cJSON *member = written->child; member; member = member->next)
        if (is_reply(member)) print_member(member, out);
    if (op && op->outputs[0].name) print_outputs(op->outputs, out);
    if (op) nd_text_item(out, "\"202\": {" REF("responses", "Job") "}");
    if (!strcmp(route->method, "DELETE") && !nd_json_member(written, "204"))
        nd_text_item(out, "\"204\": {\"description\": \"Done.\"}");
    if (!strcmp(route->method, "GET") && route->subject != ND_ABOUT_NOTHING)
        nd_text_item(out, "\"304\": {" REF("responses", "NotModified") "}");
    nd_text_item(out, "\"default\": {" REF("responses", "%s") "}}",
                 nd_protocol_of(route->path) == ND_NATIVE_PROTOCOL ? "Error" : "InferenceError");
}

/* Adds members to an open operation. written is what the template says of it. */
static void print_operation(const nd_route *route, const char *tag, const cJSON *written,
                            nd_text *out)
{
    const nd_op *op = route->op;
    const cJSON *parameters = nd_json_member(written, "parameters");
    for (const cJSON *member = written->child; member; member = member->next)
        if (member != parameters && !is_reply(member)) print_member(member, out);
    nd_text_item(out, "\"tags\": [\"%s\"]", tag);
    if (route->ordering == ND_PROBE) nd_text_item(out, "\"security\": []");
    if (op) nd_text_member(out, "description", op->doc);
    if (op) print_body(op, out);

    nd_text_item(out, "\"parameters\": [");
    print_route_parameters(route, out);
    print_items(parameters, out);
    if (op) print_call_parameters(op, out);
    nd_text_print(out, "]");
    print_replies(route, written, out);
}

static void print_op_path(const nd_op *op, const char *family, nd_text *out)
{
    const nd_route route = {"POST", "/v1/ops/*", .subject = ND_ABOUT_STORED, .op = op};
    nd_text_item(out, "\n\"/v1/ops/%s\": {\"post\": {\"operationId\": \"%s\"", op->name, op->name);
    print_operation(&route, family, &(cJSON){0}, out);
    nd_text_print(out, "}}");
}

/* An operation that no route serves is left out. */
static void print_path(const nd_service *service, const char *tag, const cJSON *path, nd_text *out)
{
    const cJSON *parameters = nd_json_member(path, "parameters");
    nd_text_item(out, "\n\"%s\": {", path->string);
    if (parameters)
        print_member(parameters, out);
    else if (strstr(path->string, "{name}"))
        nd_text_item(out, "\"parameters\": [{" REF("parameters", "name") "}]");
    for (const cJSON *node = path->child; node; node = node->next) {
        char method[16] = "";
        for (size_t i = 0; node->string[i] && i + 1 < sizeof method; i++)
            method[i] = (char)toupper((unsigned char)node->string[i]);
        const nd_route *route = nd_route_for(service, method, path->string);
        if (!route) continue;
        nd_text_item(out, "\"%s\": {", node->string);
        print_operation(route, tag, node, out);
        nd_text_print(out, "}");
    }
    nd_text_print(out, "}");
}

static void print_document(const nd_service *service, const cJSON *root, nd_text *out)
{
    const cJSON *groups = nd_json_member(root, "@paths by tag");
    nd_text_print(out, "{");
    for (const cJSON *member = root->child; member; member = member->next)
        if (member != groups) print_member(member, out);
    nd_text_item(out, "\"paths\": {");
    nd_ops_print_each(print_op_path, out);
    for (const cJSON *group = groups->child; group; group = group->next)
        for (const cJSON *path = group->child; path; path = path->next)
            print_path(service, group->string, path, out);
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
