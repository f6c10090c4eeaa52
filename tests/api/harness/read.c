/* Reply bodies. */
#include "tests/api/harness/formats.h"

#include <math.h>
#include <string.h>

static void delete_json(void *root)
{
    cJSON_Delete(root);
}

const cJSON *parse_json(api_body body)
{
    const char *terminated = scratch_copy(body.data, body.length);
    cJSON *root = cJSON_ParseWithOpts(terminated, NULL, true);
    if (!root) give_up("this is not JSON: %.200s", terminated);
    at_case_end(delete_json, root);
    return root;
}

static const cJSON *member(const cJSON *object, const char *key, int type)
{
    const cJSON *item = cJSON_GetObjectItemCaseSensitive(object, key);
    if (!item || !(item->type & type)) give_up("a tensor's \"%s\" is missing or mistyped", key);
    return item;
}

static const char *shape_in(const cJSON *object)
{
    const char *shape = "";
    for (const cJSON *extent = member(object, "shape", cJSON_Array)->child; extent;
         extent = extent->next)
        shape = text("%s %.0f", shape, extent->valuedouble);
    return shape;
}

static api_dtype dtype_in(const cJSON *object)
{
    return dtype_named(member(object, "dtype", cJSON_String)->valuestring);
}

static double element_value(const cJSON *item)
{
    if (cJSON_IsNumber(item) && isfinite(item->valuedouble)) return item->valuedouble;
    if (cJSON_IsBool(item)) return cJSON_IsTrue(item);
    const char *word = cJSON_IsString(item) ? item->valuestring : "";
    if (!strcmp(word, "NaN")) return NAN;
    if (!strcmp(word, "Infinity")) return INFINITY;
    if (!strcmp(word, "-Infinity")) return -INFINITY;
    give_up("a tensor's data holds something that is no number");
}

static void read_nested(const cJSON *item, api_tensor tensor, int axis, size_t *next)
{
    if (axis == tensor.rank) {
        set_element(tensor, (*next)++, element_value(item));
        return;
    }
    if (!cJSON_IsArray(item) || (size_t)cJSON_GetArraySize(item) != tensor.extents[axis])
        give_up("the data is not nested as [%s] along axis %d", tensor.shape, axis);
    for (const cJSON *child = item->child; child; child = child->next)
        read_nested(child, tensor, axis + 1, next);
}

api_tensor read_json_tensor(const cJSON *object)
{
    const api_tensor tensor = zeros(dtype_in(object), shape_in(object));
    size_t next = 0;
    read_nested(member(object, "data", ~0), tensor, 0, &next);
    return tensor;
}

api_tensor read_raw(api_body body, api_dtype dtype, const char *shape)
{
    const api_tensor tensor = zeros(dtype, shape);
    if (body.length != tensor.bytes)
        give_up("%s[%s] came with %zu bytes", dtypes[dtype].name, tensor.shape, body.length);
    memcpy(tensor.data, body.data, body.length);
    return tensor;
}

static const char *between(const char *dictionary, const char *opening, const char *closing)
{
    const char *start = strstr(dictionary, opening);
    if (!start) give_up("no %s in the header %s", opening, dictionary);
    start += strlen(opening);
    return scratch_copy(start, strcspn(start, closing));
}

static api_dtype dtype_of_descr(const char *descr)
{
    for (api_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        const api_dtype_facts facts = dtypes[dtype];
        if (facts.numpy && !strcmp(descr, text("%c%s", facts.size > 1 ? '<' : '|', facts.numpy)))
            return dtype;
    }
    give_up("the descr '%s' is not a little-endian dtype", descr);
}

api_tensor read_npy(api_body body)
{
    if (memcmp(first_bytes(body, 10).data, "\x93NUMPY\x01\x00", 8)) give_up("this is no .npy 1.0");
    uint16_t length = 0;
    memcpy(&length, body.data + 8, sizeof length);
    const char *header = scratch_copy(first_bytes(bytes_after(body, 10), length).data, length);
    if ((10 + length) % 64 || header[length - 1] != '\n' ||
        !strstr(header, "'fortran_order': False"))
        give_up("the header %s is not padded, or not in C order", header);

    const char *shape = between(header, "'shape': (", ")");
    if (*shape && !strchr(shape, ',')) give_up("(%s) is no Python tuple", shape);
    return read_raw(bytes_after(body, 10 + length),
                    dtype_of_descr(between(header, "'descr': '", "'")), shape);
}

static api_tensor read_entry(const cJSON *entry, api_body data)
{
    const cJSON *offsets = member(entry, "data_offsets", cJSON_Array);
    if (cJSON_GetArraySize(offsets) != 2) give_up("%s has no two offsets", entry->string);
    const size_t begin = offsets->child->valuedouble, end = offsets->child->next->valuedouble;
    return read_raw(bytes_after(first_bytes(data, end), begin), dtype_in(entry), shape_in(entry));
}

static api_body header_text(api_body body)
{
    uint64_t length = 0;
    memcpy(&length, first_bytes(body, sizeof length).data, sizeof length);
    return first_bytes(bytes_after(body, sizeof length), length);
}

const cJSON *safetensors_header(api_body body)
{
    return parse_json(header_text(body));
}

const char *metadata_of(api_body body, const char *key)
{
    const cJSON *metadata = cJSON_GetObjectItem(safetensors_header(body), "__metadata__");
    return cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(metadata, key));
}

const api_named *read_safetensors(api_body body)
{
    const cJSON *header = safetensors_header(body);
    const api_body data = bytes_after(body, sizeof(uint64_t) + header_text(body).length);

    api_named *tensors = scratch((cJSON_GetArraySize(header) + 1) * sizeof *tensors);
    size_t count = 0, covered = 0;
    for (const cJSON *entry = header->child; entry; entry = entry->next) {
        if (!strcmp(entry->string, "__metadata__")) continue;
        tensors[count] = (api_named){entry->string, read_entry(entry, data)};
        covered += tensors[count++].tensor.bytes;
    }
    if (covered != data.length) give_up("tensors cover %zu of %zu bytes", covered, data.length);
    return tensors;
}
