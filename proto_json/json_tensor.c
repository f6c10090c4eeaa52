#include "proto_json/json_tensor.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/element.h"
#include "proto_json/bulk.h"
#include "proto_json/number.h"
#include "proto_json/widen.h"

#define BLOCK_BYTES 16384

/* A 0-d tensor's data as a numeral, or NULL if node is nothing of the kind. */
static const char *spell_scalar(const cJSON *node, char spare[ND_NUMBER_CAPACITY])
{
    if (cJSON_IsBool(node)) return cJSON_IsTrue(node) ? "true" : "false";
    if (cJSON_IsString(node)) {
        snprintf(spare, ND_NUMBER_CAPACITY, "\"%.20s\"", node->valuestring);
        const char *end = nd_numeral_end(spare);
        return end && !*end ? spare : NULL;
    }
    if (!cJSON_IsNumber(node)) return NULL;
    if (node->valuestring) return node->valuestring;
    nd_number_print(ND_F64, &node->valuedouble, 0, spare);
    return spare;
}

static bool is_numeric(const cJSON *node)
{
    char spare[ND_NUMBER_CAPACITY];
    return nd_json_is_bulk(node) || spell_scalar(node, spare);
}

/* Names the first thing that keeps a list from being bulk. */
static nd_status refuse_mixed_list(const cJSON *node)
{
    nd_shape position = {0};
    while (node && cJSON_IsArray(node)) {
        int64_t index = 0;
        for (node = node->child; node && is_numeric(node); node = node->next)
            index++;
        ND_TRY(nd_shape_append(&position, index));
    }
    return nd_fail(ND_BAD_ARGUMENT, "item %s is %s, not a number%s", nd_shape_show(&position).text,
                   nd_json_kind(node),
                   cJSON_IsNull(node) ? "; write a missing value as \"NaN\"" : "");
}

static nd_status measure_data(const cJSON *data, nd_shape *out)
{
    *out = (nd_shape){0};
    if (nd_json_is_bulk(data)) return nd_bulk_shape(data->valuestring, out);
    if (cJSON_IsArray(data)) return refuse_mixed_list(data);
    if (is_numeric(data)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "expected a list of numbers or a number, not %s%s",
                   nd_json_kind(data),
                   cJSON_IsString(data) ? "; a buffer is written {\"buffer\": NAME}" : "");
}

/* Data is flat, or nested as far as it can be: lists cannot show what lies past a 0. */
static nd_status check_fills(const nd_shape *data, const nd_shape *shape)
{
    const int64_t count = nd_shape_count(data), wanted = nd_shape_count(shape);
    if (count != wanted)
        return nd_fail(ND_BAD_ARGUMENT,
                       "shape %s holds %" PRId64 " values, but \"data\" has %" PRId64,
                       nd_shape_show(shape).text, wanted, count);
    const nd_shape shown = nd_shape_prefix(shape, count ? shape->rank : data->rank);
    if (data->rank <= 1 || (data->rank <= shape->rank && nd_shape_equal(data, &shown)))
        return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "\"data\" is nested as %s, but the shape is %s",
                   nd_shape_show(data).text, nd_shape_show(shape).text);
}

nd_status nd_json_tensor_check_data(const nd_json_tensor *tensor)
{
    nd_shape nesting;
    ND_TRY(measure_data(tensor->data, &nesting));
    return check_fills(&nesting, &tensor->spec.shape);
}

static nd_status check_keys(const cJSON *object, bool is_buffer)
{
    const char *const valid[] = {"dtype", "shape", "buffer", is_buffer ? "bytes" : "data", NULL};
    for (const cJSON *item = object->child; item; item = item->next)
        ND_TRY(nd_check_listed(item->string, valid, "tensor key"));
    return nd_ok();
}

static nd_status read_string(const cJSON *node, const char **out)
{
    if (!cJSON_IsString(node))
        return nd_fail(ND_BAD_ARGUMENT, "\"%s\" must be a string, not %s", node->string,
                       nd_json_kind(node));
    *out = node->valuestring;
    return nd_ok();
}

static nd_status describe_inline(const cJSON *dtype, const cJSON *shape, nd_json_tensor *out)
{
    if (dtype) {
        const char *name = "";
        ND_TRY(read_string(dtype, &name));
        out->unsigned_size = nd_unsigned_size(name, "u") + nd_unsigned_size(name, "uint");
        out->spec.dtype = nd_widened_dtype(out->unsigned_size);
        if (!out->unsigned_size) ND_TRY(nd_dtype_parse(name, &out->spec.dtype));
        out->typed = true;
    }
    ND_TRY(measure_data(out->data, &out->spec.shape));
    if (!shape) return nd_ok();

    const nd_shape nesting = out->spec.shape;
    nd_status st = nd_json_shape(shape, &out->spec.shape);
    nd_status_locate(&st, "\"shape\"");
    return st.code ? st : check_fills(&nesting, &out->spec.shape);
}

nd_status nd_json_tensor_describe(const cJSON *node, nd_dtype dtype, nd_json_tensor *out)
{
    *out = (nd_json_tensor){.spec.dtype = dtype, .data = node};
    if (!cJSON_IsObject(node)) return measure_data(node, &out->spec.shape);

    const cJSON *buffer = nd_json_member(node, "buffer");
    out->data = nd_json_member(node, "data");
    if (buffer && out->data)
        return nd_fail(ND_BAD_REQUEST, "a tensor has \"data\" or \"buffer\", not both");
    ND_TRY(check_keys(node, buffer != NULL));
    if (buffer) return read_string(buffer, &out->buffer);
    if (!out->data) return nd_fail(ND_BAD_REQUEST, "a tensor needs \"data\" or \"buffer\"");
    return describe_inline(nd_json_member(node, "dtype"), nd_json_member(node, "shape"), out);
}

static bool store(const nd_numeral *numeral, const nd_json_tensor *tensor, void *block, int64_t i)
{
    const nd_dtype dtype = tensor->spec.dtype;
    if (nd_dtype_is_float(dtype)) {
        double real;
        return nd_numeral_real(numeral, &real) && nd_store_real(dtype, block, i, real);
    }
    int64_t integer;
    return nd_numeral_integer(numeral, &integer) == ND_WHOLE &&
           (!tensor->unsigned_size || nd_unsigned_holds(tensor->unsigned_size, integer)) &&
           nd_store_integer(dtype, block, i, integer);
}

static nd_status refuse_value(const nd_numeral *numeral, const nd_json_tensor *tensor,
                              int64_t index)
{
    const nd_spec *spec = &tensor->spec;
    nd_shape position = spec->shape;
    for (int axis = position.rank - 1; axis >= 0; axis--) {
        position.dims[axis] = index % spec->shape.dims[axis];
        index /= spec->shape.dims[axis];
    }
    char type[40];
    snprintf(type, sizeof type, "u%zu read as ", 8 * tensor->unsigned_size);
    nd_status st = nd_fail(ND_BAD_ARGUMENT, "%.*s does not fit %s%s", ND_NUMERAL_TEXT(numeral),
                           tensor->unsigned_size ? type : "", nd_dtype_name(spec->dtype));
    if (position.rank) nd_status_locate(&st, "item %s", nd_shape_show(&position).text);
    return st;
}

nd_status nd_json_tensor_read(const nd_json_tensor *tensor,
                              nd_status (*write)(void *context, const void *bytes, size_t length),
                              void *context)
{
    union {
        double f64[BLOCK_BYTES / 8];
        float f32[BLOCK_BYTES / 4];
        int64_t i64[BLOCK_BYTES / 8];
        int32_t i32[BLOCK_BYTES / 4];
        int16_t i16[BLOCK_BYTES / 2];
    } block;
    char spare[ND_NUMBER_CAPACITY];
    const cJSON *data = tensor->data;
    nd_numeral numeral = {.end = nd_json_is_bulk(data) ? data->valuestring
                                                       : spell_scalar(data, spare)};
    if (!numeral.end) return nd_fail(ND_INTERNAL, "this tensor holds no data to read");

    const nd_dtype dtype = tensor->spec.dtype;
    const int64_t size = (int64_t)nd_dtype_size(dtype), total = nd_shape_count(&tensor->spec.shape);
    for (int64_t done = 0; done < total;) {
        const int64_t count = ND_MIN(total - done, BLOCK_BYTES / size);
        for (int64_t i = 0; i < count; i++, done++) {
            nd_bulk_next(numeral.end, &numeral);
            if (!store(&numeral, tensor, &block, i)) return refuse_value(&numeral, tensor, done);
        }
        ND_TRY(write(context, &block, (size_t)(count * size)));
    }
    return nd_ok();
}
