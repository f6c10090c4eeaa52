#include "proto_json/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "proto_json/triangles.h"
#include "proto_json/unicode.h"
#include "proto_json/widen.h"

#define METADATA_KEY "__metadata__"
#define DATA_ALIGNMENT 8

static const char *const type_names[ND_DTYPE_COUNT] = {
    [ND_F64] = "F64", [ND_F32] = "F32", [ND_F16] = "F16", [ND_BF16] = "BF16", [ND_I64] = "I64",
    [ND_I32] = "I32", [ND_I16] = "I16", [ND_I8] = "I8",   [ND_U8] = "U8",     [ND_BOOL] = "BOOL",
};

typedef struct {
    nd_wire_tensor tensor;
    const char *type_name;
    bool allows_packing;
    int64_t begin, end;
    size_t rank; /* among the keys; orders empty tensors that share an offset */
} entry;

static nd_status read_dtype(const cJSON *node, entry *out)
{
    if (!cJSON_IsString(node))
        return nd_fail(ND_BAD_REQUEST, "expected a string, not %s", nd_json_kind(node));
    out->type_name = node->valuestring;
    for (nd_dtype dtype = 0; dtype < ND_DTYPE_COUNT; dtype++) {
        if (strcmp(node->valuestring, type_names[dtype])) continue;
        out->tensor.spec.dtype = dtype;
        return nd_ok();
    }
    out->tensor.unsigned_size = nd_unsigned_size(node->valuestring, "U");
    out->tensor.spec.dtype = nd_widened_dtype(out->tensor.unsigned_size);
    if (out->tensor.unsigned_size) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "%.40s is not supported; convert it to F64, F32, F16, BF16, I64, I32, I16, I8, "
                   "U8 or BOOL",
                   node->valuestring);
}

/* What would be a wrong value in a call is a malformed file here. */
static nd_status as_malformed(nd_status st)
{
    if (st.code == ND_BAD_ARGUMENT) st.code = ND_BAD_REQUEST;
    return st;
}

static nd_status read_shape(const cJSON *node, entry *out)
{
    return as_malformed(nd_json_shape(node, &out->tensor.spec.shape));
}

/* Needs the dtype and the shape. */
static nd_status read_triangle(const cJSON *node, entry *out)
{
    if (!node || !out->allows_packing) return nd_ok();
    out->tensor.packing = nd_packing_named(cJSON_GetStringValue(node));
    if (!out->tensor.packing) return nd_fail(ND_BAD_REQUEST, "expected \"lower\" or \"upper\"");
    if (out->tensor.unsigned_size)
        return nd_fail(ND_BAD_ARGUMENT, "%s cannot be packed; send it whole", out->type_name);
    return nd_check_packable(&out->tensor.spec.shape);
}

/* Needs all the other fields. */
static nd_status read_offsets(const cJSON *node, entry *out)
{
    int64_t range[2] = {0};
    size_t count = 0;
    ND_TRY(as_malformed(nd_json_integers(node, range, ND_COUNT(range), &count)));
    out->begin = range[0];
    out->end = range[1];
    if (count != 2 || out->begin < 0 || out->end < out->begin)
        return nd_fail(ND_BAD_REQUEST, "expected [begin, end] with 0 <= begin <= end");

    const uint64_t bytes = nd_wire_bytes(&out->tensor);
    if ((uint64_t)(out->end - out->begin) == bytes) return nd_ok();
    return nd_fail(ND_BAD_REQUEST, "they span %" PRId64 " bytes, but %s %s takes %" PRIu64,
                   out->end - out->begin, out->type_name,
                   nd_shape_show(&out->tensor.spec.shape).text, bytes);
}

static nd_status read_entry(const cJSON *node, entry *out)
{
    static const struct {
        const char *key;
        nd_status (*read)(const cJSON *node, entry *out);
    } fields[] = {{"dtype", read_dtype},
                  {"shape", read_shape},
                  {"triangle", read_triangle},
                  {"data_offsets", read_offsets}};

    if (!cJSON_IsObject(node))
        return nd_fail(ND_BAD_REQUEST, "tensor \"%.100s\" is %s, not an object", node->string,
                       nd_json_kind(node));
    out->tensor.name = node->string;
    for (size_t i = 0; i < ND_COUNT(fields); i++) {
        nd_status st = fields[i].read(nd_json_member(node, fields[i].key), out);
        nd_status_locate(&st, "%s of tensor \"%.100s\"", fields[i].key, node->string);
        if (st.code) return st;
    }
    return nd_ok();
}

static nd_status read_metadata(const cJSON *node, nd_safetensors_header *header)
{
    if (cJSON_IsNull(node)) return nd_ok();
    if (!cJSON_IsObject(node))
        return nd_fail(ND_BAD_REQUEST, METADATA_KEY " is %s, not an object", nd_json_kind(node));
    for (const cJSON *item = node->child; item; item = item->next) {
        if (!cJSON_IsString(item))
            return nd_fail(ND_BAD_REQUEST, METADATA_KEY " holds only strings, but \"%.100s\" is %s",
                           item->string, nd_json_kind(item));
    }
    header->metadata = node;
    return nd_ok();
}

static int compare_entries(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    if (a->begin != b->begin) return a->begin < b->begin ? -1 : 1;
    if (a->end != b->end) return a->end < b->end ? -1 : 1;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

/* Puts the tensors in the order of their ranges, which must tile the data. */
static nd_status arrange(entry *entries, nd_safetensors_header *header)
{
    if (!entries) return nd_ok();
    header->tensors = calloc(header->count, sizeof *header->tensors);
    if (!header->tensors) return nd_no_host_memory();

    qsort(entries, header->count, sizeof *entries, compare_entries);
    for (size_t i = 0; i < header->count; i++) {
        const int64_t covered = i ? entries[i - 1].end : 0;
        if (entries[i].begin > covered)
            return nd_fail(ND_BAD_REQUEST,
                           "bytes %" PRId64 " to %" PRId64 " are a hole before tensor \"%.100s\"",
                           covered, entries[i].begin, entries[i].tensor.name);
        if (i && entries[i].begin < covered)
            return nd_fail(ND_BAD_REQUEST, "tensors \"%.100s\" and \"%.100s\" overlap",
                           entries[i - 1].tensor.name, entries[i].tensor.name);
        header->tensors[i] = entries[i].tensor;
    }
    return nd_ok();
}

/* entries grows as an array of them. */
static nd_status read_entries(nd_safetensors_header *header, bool allows_packing, nd_text *entries)
{
    for (const cJSON *node = header->json.root->child; node; node = node->next) {
        if (!strcmp(node->string, METADATA_KEY)) {
            ND_TRY(read_metadata(node, header));
            continue;
        }
        entry next = {.allows_packing = allows_packing, .rank = header->count++};
        ND_TRY(read_entry(node, &next));
        nd_text_append(entries, &next, sizeof next);
    }
    ND_TRY(nd_text_status(entries));
    return arrange((entry *)entries->data, header);
}

nd_status nd_safetensors_read_header(nd_text *text, nd_wire_limits limits,
                                     nd_safetensors_header *out)
{
    *out = (nd_safetensors_header){0};
    const nd_encoding encoding = nd_encoding_detect(text->data, text->length);
    ND_TRY(as_malformed(nd_json_parse(text, limits, &out->json)));
    if (encoding.unit != 1 || encoding.mark || !cJSON_IsObject(out->json.root))
        return nd_fail(ND_BAD_REQUEST, "expected a JSON object in plain UTF-8");

    nd_text entries = {0};
    const nd_status st = read_entries(out, limits.allows_packing, &entries);
    nd_text_free(&entries);
    return st;
}

void nd_safetensors_free(nd_safetensors_header *header)
{
    nd_json_free(&header->json);
    free(header->tensors);
    *header = (nd_safetensors_header){0};
}

/* Starts a member of the object that is being written. */
static void write_key(nd_text *out, bool first, const char *key)
{
    if (!first) nd_text_append(out, ",", 1);
    nd_text_quote(out, key);
    nd_text_append(out, ":", 1);
}

static void write_metadata(nd_text *out, const char *const *metadata)
{
    write_key(out, true, METADATA_KEY);
    nd_text_append(out, "{", 1);
    for (size_t i = 0; metadata[i]; i += 2) {
        write_key(out, i == 0, metadata[i]);
        nd_text_quote(out, metadata[i + 1]);
    }
    nd_text_append(out, "}", 1);
}

nd_status nd_safetensors_write_header(nd_text *out, const nd_encoder_tensor *const *tensors,
                                      size_t count, const char *const *metadata)
{
    const size_t start = out->length;
    uint64_t json_length = 0, offset = 0;
    nd_text_append(out, &json_length, sizeof json_length);
    nd_text_append(out, "{", 1);
    if (metadata) write_metadata(out, metadata);
    for (size_t i = 0; i < count; i++) {
        const nd_spec *spec = &tensors[i]->spec;
        if (!tensors[i]->name || !strcmp(tensors[i]->name, METADATA_KEY))
            return nd_fail(ND_NOT_ACCEPTABLE,
                           "a tensor in safetensors needs a name other than " METADATA_KEY);
        const nd_matrix_packing packing = tensors[i]->packing;
        const uint64_t begin = offset;
        if (__builtin_add_overflow(begin, nd_triangles_of(spec, packing).bytes, &offset))
            return nd_fail(ND_TOO_LARGE, "the tensors are too large to count");
        write_key(out, i == 0 && !metadata, tensors[i]->name);
        nd_text_print(out,
                      "{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]",
                      type_names[spec->dtype], nd_shape_show(&spec->shape).text, begin, offset);
        if (packing) nd_text_print(out, ",\"triangle\":\"%s\"", nd_packing_name(packing));
        nd_text_append(out, "}", 1);
    }
    nd_text_print(out, "}%*s", (int)(-(out->length - start + 1) % DATA_ALIGNMENT), "");
    ND_TRY(nd_text_status(out));

    json_length = out->length - start - sizeof json_length;
    memcpy(out->data + start, &json_length, sizeof json_length);
    return nd_ok();
}
