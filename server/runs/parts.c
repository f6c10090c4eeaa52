#include "server/runs/parts.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

nd_status nd_part_check_key(const char *key)
{
    const char *fault = !*key || strlen(key) > ND_MAX_PART_KEY ? "is not 1 to 1024 bytes long"
                        : !strcmp(key, "__metadata__")         ? "is reserved by safetensors"
                                                               : nd_text_fault(key);
    return fault ? nd_fail(ND_BAD_ARGUMENT, "the key \"%.100s\" %s", key, fault) : nd_ok();
}

nd_status nd_part_check_object(const cJSON *node, const char *const *valid)
{
    if (!cJSON_IsObject(node))
        return nd_fail(ND_BAD_ARGUMENT, "expected an object, and found %s", nd_json_kind(node));
    for (const cJSON *member = node->child; valid && member; member = member->next)
        ND_TRY(nd_check_listed(member->string, valid, "key"));
    return nd_ok();
}

nd_status nd_part_each(const cJSON *parent, const char *key, nd_part_visitor *visit, void *context)
{
    const cJSON *object = nd_json_member(parent, key);
    nd_status st = object ? nd_part_check_object(object, NULL) : nd_ok();
    for (const cJSON *member = object ? object->child : NULL; member && !st.code;
         member = member->next) {
        st = nd_part_check_key(member->string);
        if (!st.code) st = visit(context, member);
        nd_status_locate(&st, "\"%.150s\"", member->string);
    }
    nd_status_locate(&st, "%s", key);
    return st;
}

nd_status nd_part_find_tensor(const nd_capture *contents, const char *key, const nd_captured **out)
{
    *out = nd_capture_find(contents, key);
    return *out ? nd_ok() : nd_fail(ND_NOT_FOUND, "the checkpoint has no tensor \"%.200s\"", key);
}

static nd_status read_text(const cJSON *object, const char *key, const char **out)
{
    *out = cJSON_GetStringValue(nd_json_member(object, key));
    return *out ? nd_ok() : nd_fail(ND_BAD_ARGUMENT, "%s must be given, as a string", key);
}

nd_status nd_part_find_range(nd_client *client, const cJSON *node, const nd_spec *spec,
                             nd_buffer **buffer, nd_tensor *out)
{
    const char *name, *dtype;
    int64_t offset = 0;
    ND_TRY(nd_part_check_object(
        node, (const char *const[]){"buffer", "offset", spec ? NULL : "dtype", "shape", NULL}));
    ND_TRY(read_text(node, "buffer", &name));
    ND_TRY(nd_buffers_use(&client->buffers, name, buffer));
    *out = (*buffer)->tensor;
    if (spec) out->spec = *spec;
    if (nd_json_member(node, "offset"))
        ND_TRY(nd_json_integer(nd_json_member(node, "offset"), &offset));
    if (nd_json_member(node, "shape"))
        ND_TRY(nd_json_shape(nd_json_member(node, "shape"), &out->spec.shape));
    if (nd_json_member(node, "dtype")) {
        ND_TRY(read_text(node, "dtype", &dtype));
        ND_TRY(nd_dtype_parse(dtype, &out->spec.dtype));
    }
    const uint64_t bytes = nd_spec_bytes(&out->spec), size = out->block->bytes;
    out->offset = (uint64_t)offset;
    if (offset >= 0 && out->offset <= size && bytes <= size - out->offset) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "%" PRIu64 " bytes at offset %" PRId64
                   " lie outside \"%.200s\", which has %" PRIu64,
                   bytes, offset, name, size);
}

nd_status nd_part_find_optimizer(nd_client *client, const cJSON *node, nd_optimizer_part *out)
{
    const char *name;
    *out = (nd_optimizer_part){node->string};
    ND_TRY(nd_part_check_object(node, (const char *const[]){"name", "keys", NULL}));
    ND_TRY(read_text(node, "name", &name));
    ND_TRY(nd_optimizer_find(client, name, &out->optimizer));
    const nd_definition *definition = &out->optimizer->definition;
    out->keys = calloc(definition->member_count + 1, sizeof(char *));
    if (!out->keys) return nd_no_host_memory();

    const cJSON *keys = nd_json_member(node, "keys"),
                *key = cJSON_IsArray(keys) ? keys->child : NULL;
    size_t count = 0;
    for (; count < definition->member_count && (!keys || (key && cJSON_IsString(key))); count++) {
        out->keys[count] = keys ? key->valuestring : definition->members[count].name;
        ND_TRY(nd_part_check_key(out->keys[count]));
        if (keys) key = key->next;
    }
    if (count == definition->member_count && !key) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "keys must list a string for each of the %zu parameters",
                   definition->member_count);
}

nd_part_key nd_part_array_key(const nd_optimizer_part *of, const nd_state *state, const char *array)
{
    nd_part_key key;
    const char *owner = state->buffer ? of->keys[state - of->optimizer->states] : state->name + 1;
    stpcpy(stpcpy(stpcpy(stpcpy(stpcpy(key.text, of->part), "/"), owner), "."), array);
    return key;
}

nd_part_key nd_part_metadata_key(const char *part, const char *own)
{
    nd_part_key key;
    snprintf(key.text, sizeof key.text, ND_OPTIMIZER_PREFIX "%s/%s", part, own);
    return key;
}
