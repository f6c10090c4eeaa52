/* /openapi.json. openapi.json holds what is written by hand. Each member of it that reads
 * "@NAME": {} is replaced by members that come from the tables. */
#include <string.h>

#include "server/engine/call.h"
#include "server/http/embed.h"
#include "server/http/route.h"
#include "server/optim/hyper.h"
#include "server/prune/pruner.h"

ND_EMBED(nd_openapi_template, "openapi.json");

#define REF(kind, name) "\"$ref\": \"#/components/" kind "/" name "\""
#define BYTES_AS(type) "\"application/" type "\": {\"schema\": {" REF("schemas", "Bytes") "}}"
#define BINARY_MEDIA BYTES_AS("x-npy") ", " BYTES_AS("octet-stream") ", " BYTES_AS("x-safetensors")

/* A route that calls an op. */
typedef struct {
    const nd_op *op;
    const char *id, *tag;
    const char *report; /* the schema of its reply, if the op has no outputs */
    bool creates;
} operation;

/* ---- A call ---- */

static const nd_scalar *default_of(const nd_argument *argument)
{
    return argument->absence == ND_FALLS_BACK ? &argument->fallback : NULL;
}

/* An op's own ttl, which a pruner has, stands in front of that of stored outputs. */
static bool takes_store_ttl(const nd_op *op)
{
    return op->outputs[0].name && nd_argument_find(op->arguments, nd_ttl_argument.name) < 0;
}

static void print_in_query(const nd_argument *argument, const nd_scalar *fallback, nd_text *out)
{
    nd_text_print(out, ", {\"name\": \"%s\", \"in\": \"query\", \"schema\": ", argument->name);
    nd_argument_schema(argument, fallback, true, out);
    nd_text_print(out, "}");
}

static void print_query(const nd_op *op, nd_text *out)
{
    nd_text_print(out, "\"parameters\": [{" REF("parameters", "prefer") "}, {" REF(
                           "parameters", "dtype") "}, {" REF("parameters", "shape") "}");
    nd_text_print(out,
                  ", {" REF("parameters", "ifMatch") "}, {" REF("parameters", "ifNoneMatch") "}");
    for (const nd_argument *argument = op->arguments; argument->name; argument++)
        print_in_query(argument, default_of(argument), out);
    if (takes_store_ttl(op)) print_in_query(&nd_ttl_argument, NULL, out);
    for (const nd_port *input = op->inputs; input->name; input++)
        nd_text_print(
            out,
            ", {\"name\": \"%s\", \"in\": \"query\", \"description\": \"@ and a buffer's name\", "
            "\"schema\": {\"type\": \"string\", \"pattern\": \"^@\"}}",
            input->name);
    for (const nd_port *output = op->outputs; output->name; output++)
        nd_text_print(out,
                      ", {\"name\": \"store.%s\", \"in\": \"query\", \"schema\": {" REF(
                          "schemas", "BufferName") "}}",
                      output->name);
    nd_text_print(out, "]");
}

static void print_ports(const nd_port *ports, const char *schema, nd_text *out)
{
    for (const nd_port *port = ports; port->name; port++) {
        nd_text_print(out, "%s\"%s\": {" REF("schemas", "%s"), port == ports ? "" : ", ",
                      port->name, schema);
        nd_print_description(port->doc, out);
        nd_text_print(out, "}");
    }
}

static void print_property(const nd_argument *argument, const nd_scalar *fallback, nd_text *out)
{
    nd_text_print(out, "\"%s\": ", argument->name);
    nd_argument_schema(argument, fallback, false, out);
}

/* Nothing is required of it, since all may be in the query. */
static void print_body(const nd_op *op, nd_text *out)
{
    nd_text_print(
        out,
        "\"requestBody\": {\"content\": {\"application/json\": {\"schema\": {\"type\": \"object\", "
        "\"additionalProperties\": false, \"properties\": {\"store\": {\"type\": \"object\", "
        "\"additionalProperties\": false, \"properties\": {");
    print_ports(op->outputs, "BufferName", out);
    nd_text_print(out, op->inputs[0].name ? "}}, " : "}}");
    print_ports(op->inputs, "Tensor", out);
    for (const nd_argument *argument = op->arguments; argument->name; argument++) {
        nd_text_print(out, ", ");
        print_property(argument, default_of(argument), out);
    }
    if (takes_store_ttl(op)) {
        nd_text_print(out, ", ");
        print_property(&nd_ttl_argument, NULL, out);
    }
    nd_text_print(out, "}}}, " BINARY_MEDIA "}}");
}

static void print_outputs(const nd_port *outputs, nd_text *out)
{
    nd_text_print(
        out,
        "\"200\": {\"description\": \"The outputs; in .npy or raw, the first.\", "
        "\"content\": {\"application/json\": {\"schema\": {\"type\": \"object\", \"required\": [");
    const char *separator = "";
    for (const nd_port *port = outputs; port->name; port++) {
        if (port->optional) continue;
        nd_text_print(out, "%s\"%s\"", separator, port->name);
        separator = ", ";
    }
    nd_text_print(out, "], \"properties\": {");
    print_ports(outputs, "Output", out);
    nd_text_print(out, "}}}, " BINARY_MEDIA "}}, ");
}

static void print_report(int status, const char *schema, nd_text *out)
{
    nd_text_print(out,
                  "\"%d\": {\"description\": \"Done.\", \"content\": {\"application/json\": "
                  "{\"schema\": {" REF("schemas", "%s") "}}}}, ",
                  status, schema);
}

static void print_operation(const char *method, operation route, nd_text *out)
{
    nd_text_print(out, "\"%s\": {\"operationId\": \"%s\", \"tags\": [\"%s\"]", method, route.id,
                  route.tag);
    nd_print_description(route.op->doc, out);
    nd_text_print(out, ", ");
    print_query(route.op, out);
    nd_text_print(out, ", ");
    print_body(route.op, out);
    nd_text_print(out, ", \"responses\": {");
    if (route.creates) print_report(MHD_HTTP_CREATED, route.report, out);
    if (route.report)
        print_report(MHD_HTTP_OK, route.report, out);
    else
        print_outputs(route.op->outputs, out);
    nd_text_print(out, "\"202\": {" REF("responses", "Job") "}, \"default\": {" REF("responses",
                                                                                    "Error") "}}}");
}

/* ---- What the template leaves open ---- */

static void print_op_path(const nd_op *op, const char *family, nd_text *out)
{
    nd_text_print(out, "\n\"/v1/ops/%s\": {\"parameters\": [{" REF("parameters", "client") "}], ",
                  op->name);
    print_operation("post", (operation){op, op->name, family}, out);
    nd_text_print(out, "}");
}

static void print_op_paths(nd_text *out)
{
    nd_ops_print_each(print_op_path, out);
}

static void print_pruner_definition(nd_text *out)
{
    print_operation(
        "put", (operation){&nd_pruner_define_op, "definePruner", "Pruners", "Pruner", true}, out);
}

static void print_pruner_paths(nd_text *out)
{
    static const operation routes[] = {{&nd_pruner_gradients_op, "gradients", "Pruners", "Intake"},
                                       {&nd_pruner_prune_op, "prune", "Pruners"},
                                       {&nd_pruner_solve_op, "solve", "Pruners"},
                                       {&nd_pruner_terms_op, "terms", "Pruners"}};
    for (size_t i = 0; i < ND_COUNT(routes); i++) {
        nd_text_print(out,
                      "%s\n\"/v1/pruners/{name}/%s\": {\"parameters\": [{" REF(
                          "parameters", "client") "}, {" REF("parameters", "name") "}], ",
                      i ? "," : "", routes[i].id);
        print_operation("post", routes[i], out);
        nd_text_print(out, "}");
    }
}

/* Their defaults are each algorithm's own. */
static void print_properties(const nd_argument *arguments, nd_text *out)
{
    for (const nd_argument *argument = arguments; argument->name; argument++) {
        if (argument != arguments) nd_text_print(out, ", ");
        print_property(argument, NULL, out);
    }
}

static void print_hyperparameters(nd_text *out)
{
    for (size_t i = 0; nd_hyper_at(i); i++) {
        if (i) nd_text_print(out, ", ");
        print_property(nd_hyper_at(i), NULL, out);
    }
}

static void print_settings(nd_text *out)
{
    print_properties(nd_setting_arguments, out);
}

static void print_version(nd_text *out)
{
    nd_text_print(out, "\"version\": \"%s\"", ND_VERSION);
}

/* In the template's order. */
static const struct {
    const char *member;
    void (*print)(nd_text *out);
} openings[] = {
    {"\"@version\": {}", print_version},
    {"\"@op paths\": {}", print_op_paths},
    {"\"@define pruner\": {}", print_pruner_definition},
    {"\"@pruner paths\": {}", print_pruner_paths},
    {"\"@hyperparameters\": {}", print_hyperparameters},
    {"\"@settings\": {}", print_settings},
};

static nd_status answer_openapi(nd_request *request)
{
    nd_text *out = &request->reply.json;
    const char *rest = nd_openapi_template;
    for (size_t i = 0; i < ND_COUNT(openings); i++) {
        const char *found = strstr(rest, openings[i].member);
        if (!found) return nd_fail(ND_INTERNAL, "the template lacks %s", openings[i].member);
        nd_text_append(out, rest, (size_t)(found - rest));
        openings[i].print(out);
        rest = found + strlen(openings[i].member);
    }
    nd_text_append(out, rest, strlen(rest));
    return nd_ok();
}

const nd_route nd_openapi_routes[] = {
    {"GET", "/openapi.json", answer_openapi, .ordering = ND_PROBE},
    {0},
};
