#include "clients/cli/checkpoint/foreign.h"

#include <fnmatch.h>

static const struct {
    const char *pattern, *stand_in;
    int packed_bits; /* of an element that is smaller than a byte */
} dtypes[] = {{"U16", "I16"}, {"U32", "I32"},  {"U64", "I64"},   {"C64", "I64"},
              {"F8_*", "U8"}, {"F4", "U8", 4}, {"F6_*", "U8", 6}};

static nd_status count_in_bytes(cJSON *entry, int bits)
{
    const cJSON *dims = nd_member(entry, "shape");
    nd_shape shape;
    ND_TRY(nd_shape_parse(cJSON_IsRaw(dims) ? dims->valuestring : "none", &shape));
    shape = (nd_shape){1, {nd_ceil_div(nd_shape_count(&shape) * bits, 8)}};
    return nd_member_set(entry, "shape", cJSON_CreateRaw(nd_shape_show(&shape).text));
}

static nd_status disguise_entry(cJSON *entry, cJSON *originals)
{
    const char *dtype = cJSON_GetStringValue(nd_member(entry, "dtype"));
    if (!dtype || !strcmp(entry->string, "__metadata__")) return nd_ok();
    for (size_t i = 0; i < ND_COUNT(dtypes); i++) {
        if (fnmatch(dtypes[i].pattern, dtype, 0)) continue;
        ND_TRY(nd_member_set(originals, entry->string, cJSON_Duplicate(entry, true)));
        if (dtypes[i].packed_bits) ND_TRY(count_in_bytes(entry, dtypes[i].packed_bits));
        return nd_member_set(entry, "dtype", cJSON_CreateString(dtypes[i].stand_in));
    }
    return nd_ok();
}

nd_status nd_foreign_disguise(nd_text *json, cJSON **originals)
{
    cJSON *root;
    if (!(*originals = cJSON_CreateObject())) return nd_no_host_memory();
    ND_TRY(nd_document_parse(json->data, json->length, &root));
    nd_status st = nd_ok();
    for (cJSON *entry = root->child; entry && !st.code; entry = entry->next) {
        st = disguise_entry(entry, *originals);
        nd_status_locate(&st, "tensor \"%.100s\"", entry->string);
    }
    if (!st.code && (*originals)->child) {
        nd_text_free(json);
        st = nd_document_print(root, json);
    }
    cJSON_Delete(root);
    return st;
}

static nd_status restore_entry(cJSON *entry, const cJSON *original)
{
    ND_TRY(nd_member_set(entry, "dtype", cJSON_Duplicate(nd_member(original, "dtype"), true)));
    return nd_member_set(entry, "shape", cJSON_Duplicate(nd_member(original, "shape"), true));
}

nd_status nd_foreign_restore(nd_text *header, nd_stored *const *tensors, size_t count)
{
    uint64_t length = header->length - sizeof length;
    cJSON *root = NULL;
    nd_status st = nd_ok();
    for (size_t i = 0; i < count && !st.code; i++) {
        if (!tensors[i]->foreign) continue;
        if (!root) st = nd_document_parse(header->data + sizeof length, length, &root);
        if (!st.code) st = restore_entry(nd_member(root, tensors[i]->name), tensors[i]->foreign);
    }
    if (root && !st.code) {
        header->length = sizeof length;
        st = nd_document_print(root, header);
        nd_text_print(header, "%*s", (int)(-header->length % sizeof length), "");
        length = header->length - sizeof length;
        memcpy(header->data, &length, sizeof length);
    }
    cJSON_Delete(root);
    return st.code ? st : nd_text_status(header);
}
