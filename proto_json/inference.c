#include "proto_json/inference.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "proto_json/triangles.h"
#include "proto_json/widen.h"

/* Far more than any op has. */
#define MOST_ITEMS 64

static const char *const type_names[ND_DTYPE_COUNT] = {
    [ND_F64] = "FP64",  [ND_F32] = "FP32",  [ND_F16] = "FP16",  [ND_BF16] = "BF16",
    [ND_I64] = "INT64", [ND_I32] = "INT32", [ND_I16] = "INT16", [ND_I8] = "INT8",
    [ND_U8] = "UINT8",  [ND_BOOL] = "BOOL",
};

const char *nd_inference_type_name(nd_dtype dtype)
{
    return type_names[dtype];
}

static bool is_empty_list(const cJSON *node)
{
    size_t count;
    return nd_json_is_bulk(node) && !nd_json_reals(node, &(double){0}, 0, &count).code;
}

nd_status nd_inference_list(const cJSON *request, const char *key, const cJSON **first)
{
    *first = NULL;
    if (!cJSON_IsObject(request))
        return nd_fail(ND_BAD_REQUEST, "the request must be an object, not %s",
                       nd_json_kind(request));
    const cJSON *list = nd_json_member(request, key);
    if (!list || cJSON_IsNull(list) || is_empty_list(list)) return nd_ok();
    if (!cJSON_IsArray(list) || nd_json_is_bulk(list))
        return nd_fail(ND_BAD_REQUEST, "\"%s\" must be a list of objects", key);
    int index = 0;
    for (const cJSON *item = list->child; item; item = item->next, index++) {
        if (!cJSON_IsObject(item) || !cJSON_IsString(nd_json_member(item, "name")))
            return nd_fail(ND_BAD_REQUEST, "item %d of \"%s\" must be an object with a \"name\"",
                           index, key);
        if (index == MOST_ITEMS)
            return nd_fail(ND_BAD_REQUEST, "\"%s\" has more items than any op", key);
    }
    *first = list->child;
    return nd_ok();
}

nd_status nd_inference_parameters(const cJSON *object, const cJSON **out)
{
    *out = nd_json_member(object, "parameters");
    if (cJSON_IsNull(*out)) *out = NULL;
    if (!*out || cJSON_IsObject(*out)) return nd_ok();
    return nd_fail(ND_BAD_REQUEST, "\"parameters\" must be an object, not %s", nd_json_kind(*out));
}

nd_status nd_inference_check_keys(const cJSON *object, const char *const *keys, const char *what)
{
    for (const cJSON *item = object ? object->child : NULL; item; item = item->next)
        ND_TRY(nd_check_listed(item->string, keys, what));
    return nd_ok();
}

static nd_status read_spec(const cJSON *input, nd_json_tensor *out)
{
    const cJSON *type = nd_json_member(input, "datatype"), *shape = nd_json_member(input, "shape");
    if (!cJSON_IsString(type) || !shape)
        return nd_fail(ND_BAD_REQUEST, "an input needs a \"datatype\" and a \"shape\"");
    nd_spec *spec = &out->spec;
    for (spec->dtype = 0; spec->dtype < ND_DTYPE_COUNT; spec->dtype++)
        if (!strcmp(type->valuestring, type_names[spec->dtype]))
            return nd_json_shape(shape, &spec->shape);
    out->unsigned_size = nd_unsigned_size(type->valuestring, "UINT");
    spec->dtype = nd_widened_dtype(out->unsigned_size);
    if (out->unsigned_size) return nd_json_shape(shape, &spec->shape);
    return nd_fail(ND_BAD_ARGUMENT,
                   "the datatype %.40s is not supported; use FP64, FP32, FP16, BF16, INT64, INT32, "
                   "INT16, INT8, UINT64, UINT32, UINT16, UINT8 or BOOL",
                   type->valuestring);
}

static nd_wire_tensor on_the_wire(const cJSON *input, const nd_json_tensor *tensor)
{
    return (nd_wire_tensor){nd_json_member(input, "name")->valuestring, tensor->spec,
                            .unsigned_size = tensor->unsigned_size};
}

static nd_status check_size(const cJSON *input, const cJSON *size, nd_wire_tensor tensor)
{
    int64_t bytes = -1;
    if (!cJSON_IsNumber(size) || nd_json_integer(size, &bytes).code)
        return nd_fail(ND_BAD_REQUEST, "binary_data_size must be a whole number");
    if ((uint64_t)bytes == nd_wire_bytes(&tensor)) return nd_ok();
    return nd_fail(ND_BAD_REQUEST, "binary_data_size is %" PRId64 ", but %s %s takes %" PRIu64,
                   bytes, nd_json_member(input, "datatype")->valuestring,
                   nd_shape_show(&tensor.spec.shape).text, nd_wire_bytes(&tensor));
}

static nd_status read_input(const cJSON *input, nd_json_tensor *out)
{
    static const char *const keys[] = {"name", "datatype", "shape", "data", "parameters", NULL};
    static const char *const parameter_keys[] = {"binary_data_size", ND_MLSERVER_PARAMETERS, NULL};
    const cJSON *parameters;
    *out = (nd_json_tensor){.typed = true, .data = nd_json_member(input, "data")};
    ND_TRY(nd_inference_check_keys(input, keys, "key"));
    ND_TRY(nd_inference_parameters(input, &parameters));
    ND_TRY(nd_inference_check_keys(parameters, parameter_keys, "parameter"));
    ND_TRY(read_spec(input, out));

    const cJSON *size = nd_json_member(parameters, parameter_keys[0]);
    if (!size == !out->data)
        return nd_fail(ND_BAD_REQUEST,
                       "an input has either \"data\" or the parameter binary_data_size");
    return size ? check_size(input, size, on_the_wire(input, out)) : nd_json_tensor_check_data(out);
}

nd_status nd_inference_read_input(const cJSON *input, nd_json_tensor *out)
{
    nd_status st = read_input(input, out);
    nd_status_locate(&st, "%.100s", nd_json_member(input, "name")->valuestring);
    return st;
}

nd_status nd_inference_read_header(nd_text *text, nd_wire_limits limits, nd_inference_header *out)
{
    const cJSON *input;
    *out = (nd_inference_header){0};
    ND_TRY(nd_json_parse(text, limits, &out->json));
    ND_TRY(nd_inference_list(out->json.root, "inputs", &input));
    out->tensors = calloc(MOST_ITEMS, sizeof *out->tensors);
    if (!out->tensors) return nd_no_host_memory();
    for (; input; input = input->next) {
        nd_json_tensor tensor;
        ND_TRY(nd_inference_read_input(input, &tensor));
        if (!tensor.data) out->tensors[out->count++] = on_the_wire(input, &tensor);
    }
    return nd_ok();
}

void nd_inference_free(nd_inference_header *header)
{
    nd_json_free(&header->json);
    free(header->tensors);
    *header = (nd_inference_header){0};
}
