/* Request bodies. */
#include "tests/api/harness/formats.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

api_body labelled(api_body body, const char *type)
{
    return (api_body){type, body.data, body.length};
}

api_body first_bytes(api_body body, size_t length)
{
    if (length > body.length) give_up("%zu bytes end before byte %zu", body.length, length);
    return (api_body){body.type, body.data, length};
}

api_body bytes_after(api_body body, size_t offset)
{
    const size_t skipped = first_bytes(body, offset).length;
    return (api_body){body.type, body.data + skipped, body.length - skipped};
}

api_body joined(api_body first, api_body second)
{
    char *data = scratch(first.length + second.length);
    memcpy(mempcpy(data, first.data, first.length), second.data, second.length);
    return (api_body){first.type, data, first.length + second.length};
}

api_body json_body(const char *single_quoted)
{
    const size_t length = strlen(single_quoted);
    char *data = scratch_copy(single_quoted, length);
    for (char *quote = data; (quote = strchr(quote, '\''));)
        *quote = '"';
    return (api_body){MEDIA_JSON, data, length};
}

static int print_element(char *at, api_dtype dtype, double value)
{
    if (dtype == BOOL) return sprintf(at, value != 0 ? "true" : "false");
    if (isnan(value)) return sprintf(at, "'NaN'");
    if (isinf(value)) return sprintf(at, value > 0 ? "'Infinity'" : "'-Infinity'");
    return sprintf(at, "%.17g", value);
}

const char *json_tensor(api_tensor tensor)
{
    enum { LONGEST_ELEMENT = 26 };
    char *list = scratch(tensor.count * LONGEST_ELEMENT), *at = list;
    for (size_t i = 0; i < tensor.count; i++) {
        if (i) *at++ = ',';
        at += print_element(at, tensor.dtype, element(tensor, i));
    }
    return json("{'dtype': '%s', 'shape': [%s], 'data': [%s]}", dtypes[tensor.dtype].name,
                tensor.shape, list)
        .data;
}

api_body raw(api_tensor tensor)
{
    return (api_body){MEDIA_RAW, tensor.data, tensor.bytes};
}

const char *raw_query(api_tensor tensor)
{
    return text("dtype=%s&shape=%s", dtypes[tensor.dtype].name, tensor.rank ? tensor.shape : "[]");
}

api_body npy_file(int version, const char *dictionary, api_body data)
{
    const size_t prefix = version == 1 ? 10 : 12;
    const size_t total = nd_round_up(prefix + strlen(dictionary) + 1, 64);
    const uint32_t length = total - prefix;
    char *head = scratch(total);
    sprintf(head, "\x93NUMPY%c", version);
    memcpy(head + 8, &length, prefix - 8);
    sprintf(head + prefix, "%-*s\n", (int)length - 1, dictionary);
    return joined((api_body){MEDIA_NPY, head, total}, data);
}

/* Where the element at a row-major index lies when the first axis runs fastest. */
static size_t fortran_index(api_tensor tensor, size_t index)
{
    size_t place = 0;
    for (int axis = tensor.rank - 1; axis >= 0; axis--) {
        place = place * tensor.extents[axis] + index % tensor.extents[axis];
        index /= tensor.extents[axis];
    }
    return place;
}

static api_tensor rearranged(api_tensor tensor, api_npy_style style)
{
    if (!style.big_endian && !style.fortran_order) return tensor;
    const api_tensor result = zeros(tensor.dtype, tensor.shape);
    const size_t size = dtypes[tensor.dtype].size;
    for (size_t i = 0; i < tensor.count; i++) {
        const char *from = (char *)tensor.data + i * size;
        char *to =
            (char *)result.data + (style.fortran_order ? fortran_index(tensor, i) : i) * size;
        for (size_t byte = 0; byte < size; byte++)
            to[byte] = from[style.big_endian ? size - 1 - byte : byte];
    }
    return result;
}

api_body styled_npy(api_tensor tensor, api_npy_style style)
{
    const char *order = dtypes[tensor.dtype].size == 1 ? "|" : style.big_endian ? ">" : "<";
    const char *dictionary =
        text("{'descr': '%s%s', 'fortran_order': %s, 'shape': (%s%s), }", order,
             dtypes[tensor.dtype].numpy, style.fortran_order ? "True" : "False", tensor.shape,
             tensor.rank == 1 ? "," : "");
    return npy_file(ND_MAX(style.version, 1), dictionary, raw(rearranged(tensor, style)));
}

api_body npy(api_tensor tensor)
{
    return styled_npy(tensor, (api_npy_style){0});
}

api_body safetensors_file(const char *header, api_body data)
{
    const uint64_t length = strlen(header);
    const api_body prefix = {MEDIA_SAFETENSORS, (const char *)&length, sizeof length};
    return joined(joined(prefix, json_body(header)), data);
}

api_body safetensors(const api_named *tensors)
{
    return safetensors_with(tensors, NULL);
}

api_body safetensors_with(const api_named *tensors, const cJSON *metadata)
{
    char *printed = cJSON_PrintUnformatted(metadata);
    at_case_end(cJSON_free, printed);
    const char *entries = printed ? text("'__metadata__':%s", printed) : "";
    api_body data = {.data = ""};
    for (; tensors->name; tensors++) {
        const api_tensor tensor = tensors->tensor;
        entries = text("%s%s'%s':{'dtype':'%s','shape':[%s],'data_offsets':[%zu,%zu]}", entries,
                       *entries ? "," : "", tensors->name, dtypes[tensor.dtype].safetensors,
                       tensor.shape, data.length, data.length + tensor.bytes);
        data = joined(data, raw(tensor));
    }
    return safetensors_file(text("{%s}", entries), data);
}
