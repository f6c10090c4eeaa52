#include "server/engine/argument.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/parse.h"
#include "proto_json/number.h"

/* As JSON Schema names them. */
static const char *const type_names[] = {
    [ND_ARGUMENT_BOOL] = "boolean",  [ND_ARGUMENT_INTEGER] = "integer",
    [ND_ARGUMENT_REAL] = "number",   [ND_ARGUMENT_REALS] = "array",
    [ND_ARGUMENT_CHOICE] = "string", [ND_ARGUMENT_DTYPE] = "string",
    [ND_ARGUMENT_SHAPE] = "array",
};

int nd_argument_find(const nd_argument *arguments, const char *name)
{
    for (int i = 0; arguments[i].name; i++)
        if (!strcmp(arguments[i].name, name)) return i;
    return -1;
}

static nd_status add_to_charge(void *charge, uint64_t bytes)
{
    return nd_charge_add(charge, bytes);
}

nd_status nd_parse_json_text(const char *text, nd_charge *charge, nd_json *out)
{
    *out = (nd_json){0};
    nd_wire_limits limits = {.structure = 4 * ND_KIB, .nesting = 8};
    if (charge) {
        limits = (nd_wire_limits){UINT64_MAX, limits.nesting, add_to_charge, charge};
        ND_TRY(nd_charge_add(charge, strlen(text)));
    }
    nd_text copy = {0};
    nd_text_append(&copy, text, strlen(text));
    return nd_json_parse(&copy, limits, out);
}

static nd_status read_list(const cJSON *node, nd_scalar *out)
{
    size_t count = 0;
    const nd_status st = nd_json_reals(node, out->list.reals, ND_COUNT(out->list.reals), &count);
    out->list.count = (int)count;
    return st;
}

static nd_status parse_list(const char *text, nd_scalar *out)
{
    nd_json json;
    nd_status st = nd_parse_json_text(text, NULL, &json);
    if (!st.code) st = read_list(json.root, out);
    nd_json_free(&json);
    return st;
}

static nd_status parse_choice(const nd_argument *argument, const char *text, int *out)
{
    nd_nearest nearest = {.wanted = text};
    for (int i = 0; argument->choices[i]; i++) {
        if (!strcmp(text, argument->choices[i])) {
            *out = i;
            return nd_ok();
        }
        nd_nearest_offer(&nearest, argument->choices[i]);
    }
    return nd_nearest_refuse(&nearest, ND_BAD_ARGUMENT, "value");
}

static nd_status check_range(const nd_argument *argument, double value)
{
    if (!isfinite(value)) return nd_fail(ND_BAD_ARGUMENT, "it must be finite");
    if (value < argument->min)
        return nd_fail(ND_BAD_ARGUMENT, "%.10g is below the minimum of %g", value, argument->min);
    if (value > argument->max)
        return nd_fail(ND_BAD_ARGUMENT, "%.10g is above the maximum of %g", value, argument->max);
    return nd_ok();
}

static nd_status accept_value(const nd_argument *argument, nd_status st, nd_scalar value,
                              nd_scalar *out)
{
    if (out->given) return nd_fail(ND_BAD_REQUEST, "%s is given twice", argument->name);
    if (!st.code && argument->kind == ND_ARGUMENT_INTEGER)
        st = check_range(argument, (double)value.integer);
    if (!st.code && argument->kind == ND_ARGUMENT_REAL) st = check_range(argument, value.real);
    for (int i = 0; argument->kind == ND_ARGUMENT_REALS && i < value.list.count && !st.code; i++)
        st = check_range(argument, value.list.reals[i]);
    nd_status_locate(&st, "%s", argument->name);
    if (st.code) return st;
    *out = value;
    out->given = true;
    return st;
}

static nd_status read_text(const nd_argument *argument, const char *text, nd_scalar *out)
{
    switch (argument->kind) {
    case ND_ARGUMENT_BOOL: return nd_parse_bool(text, &out->flag);
    case ND_ARGUMENT_INTEGER: return nd_parse_integer(text, &out->integer);
    case ND_ARGUMENT_REAL: return nd_parse_real(text, &out->real);
    case ND_ARGUMENT_REALS: return parse_list(text, out);
    case ND_ARGUMENT_DTYPE: return nd_dtype_parse(text, &out->dtype);
    case ND_ARGUMENT_SHAPE: return nd_shape_parse(text, &out->shape);
    default: return parse_choice(argument, text, &out->choice);
    }
}

static nd_status refuse_kind(const char *wanted, const cJSON *node)
{
    return nd_fail(ND_BAD_ARGUMENT, "it must be %s, not %s", wanted, nd_json_kind(node));
}

static nd_status read_json(const nd_argument *argument, const cJSON *node, nd_scalar *out)
{
    switch (argument->kind) {
    case ND_ARGUMENT_BOOL:
        out->flag = cJSON_IsTrue(node);
        return cJSON_IsBool(node) ? nd_ok() : refuse_kind("true or false", node);
    case ND_ARGUMENT_INTEGER:
        return cJSON_IsNumber(node) ? nd_json_integer(node, &out->integer)
                                    : refuse_kind("a whole number", node);
    case ND_ARGUMENT_REAL:
        out->real = node->valuedouble;
        return cJSON_IsNumber(node) ? nd_ok() : refuse_kind("a number", node);
    case ND_ARGUMENT_REALS: return read_list(node, out);
    case ND_ARGUMENT_SHAPE: return nd_json_shape(node, &out->shape);
    default:
        return cJSON_IsString(node) ? read_text(argument, node->valuestring, out)
                                    : refuse_kind("a string", node);
    }
}

nd_status nd_argument_from_text(const nd_argument *argument, const char *text, nd_scalar *out)
{
    nd_scalar value = {0};
    const nd_status st = read_text(argument, text, &value);
    return accept_value(argument, st, value, out);
}

nd_status nd_argument_from_json(const nd_argument *argument, const cJSON *node, nd_scalar *out)
{
    if (cJSON_IsNull(node)) return nd_ok();
    nd_scalar value = {0};
    const nd_status st = read_json(argument, node, &value);
    return accept_value(argument, st, value, out);
}

static void print_real(double value, nd_text *out)
{
    char digits[ND_NUMBER_CAPACITY];
    nd_text_append(out, digits, nd_number_print(ND_F64, &value, 0, digits));
}

void nd_argument_print(const nd_argument *argument, const nd_scalar *value, nd_text *out)
{
    switch (argument->kind) {
    case ND_ARGUMENT_BOOL: nd_text_print(out, value->flag ? "true" : "false"); break;
    case ND_ARGUMENT_INTEGER: nd_text_print(out, "%" PRId64, value->integer); break;
    case ND_ARGUMENT_REAL: print_real(value->real, out); break;
    case ND_ARGUMENT_REALS:
        for (int i = 0; i < value->list.count; i++) {
            nd_text_print(out, i ? ", " : "[");
            print_real(value->list.reals[i], out);
        }
        nd_text_print(out, value->list.count ? "]" : "[]");
        break;
    case ND_ARGUMENT_CHOICE: nd_text_quote(out, argument->choices[value->choice]); break;
    case ND_ARGUMENT_DTYPE: nd_text_quote(out, nd_dtype_name(value->dtype)); break;
    case ND_ARGUMENT_SHAPE: nd_text_print(out, "%s", nd_shape_show(&value->shape).text); break;
    }
}

static void describe_bound(const char *key, double bound, nd_text *out)
{
    if (!isfinite(bound)) return;
    nd_text_print(out, ", \"%s\": ", key);
    print_real(bound, out);
}

static bool is_numeric(nd_argument_kind kind)
{
    return kind == ND_ARGUMENT_INTEGER || kind == ND_ARGUMENT_REAL || kind == ND_ARGUMENT_REALS;
}

static void describe_values(const nd_argument *argument, const char *choices_key, nd_text *out)
{
    if (argument->kind == ND_ARGUMENT_CHOICE) {
        nd_text_print(out, ", \"%s\": [", choices_key);
        for (size_t i = 0; argument->choices[i]; i++)
            nd_text_item(out, "\"%s\"", argument->choices[i]);
        nd_text_print(out, "]");
    } else if (is_numeric(argument->kind)) {
        describe_bound("minimum", argument->min, out);
        describe_bound("maximum", argument->max, out);
    }
}

void nd_argument_describe(const nd_argument *argument, const nd_scalar *fallback, nd_text *out)
{
    nd_text_item(out, "{\"name\": \"%s\", \"type\": \"%s\", \"default\": ", argument->name,
                 type_names[argument->kind]);
    if (fallback)
        nd_argument_print(argument, fallback, out);
    else
        nd_text_print(out, "null");
    describe_values(argument, "choices", out);
    if (argument->absence == ND_REQUIRED) nd_text_print(out, ", \"required\": true");
    nd_text_member(out, "doc", argument->doc);
    nd_text_print(out, "}");
}

/* In words, and not as the keyword "default", which generated clients send with every call. They
 * would give an argument twice, in the query and the body, or beside one that excludes it. */
static void describe_with_default(const nd_argument *argument, const nd_scalar *fallback,
                                  nd_text *out)
{
    nd_text words = {0};
    if (argument->doc) nd_text_print(&words, "%s; ", argument->doc);
    nd_text_print(&words, "by default ");
    nd_argument_print(argument, fallback, &words);
    if (words.failed)
        out->failed = true;
    else
        nd_text_member(out, "description", words.data);
    nd_text_free(&words);
}

void nd_argument_schema(const nd_argument *argument, const nd_scalar *fallback, bool in_query,
                        nd_text *out)
{
    const nd_argument_kind kind = argument->kind;
    const bool is_list = kind == ND_ARGUMENT_REALS || kind == ND_ARGUMENT_SHAPE;
    nd_text_print(out, "{\"type\": \"%s\"", is_list && in_query ? "string" : type_names[kind]);
    if (!is_list) describe_values(argument, "enum", out);
    for (nd_dtype dtype = 0; kind == ND_ARGUMENT_DTYPE && dtype < ND_DTYPE_COUNT; dtype++)
        nd_text_print(out, "%s\"%s\"%s", dtype ? ", " : ", \"enum\": [", nd_dtype_name(dtype),
                      dtype + 1 < ND_DTYPE_COUNT ? "" : "]");
    if (is_list && !in_query) {
        nd_text_print(out, ", \"items\": {\"type\": \"%s\"",
                      kind == ND_ARGUMENT_SHAPE ? "integer" : "number");
        describe_values(argument, "enum", out);
        nd_text_print(out, "}");
    }
    if (fallback)
        describe_with_default(argument, fallback, out);
    else
        nd_text_member(out, "description", argument->doc);
    nd_text_print(out, "}");
}
