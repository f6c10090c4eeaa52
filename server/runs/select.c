/* Chooses the tensors of a checkpoint that a reply or an export is to hold. */
#include <stdlib.h>

#include "common/parse.h"
#include "server/runs/parts.h"

static nd_status make_room(nd_selection *selection, size_t count)
{
    selection->tensors = calloc(count + 1, sizeof *selection->tensors);
    return selection->tensors ? nd_ok() : nd_no_host_memory();
}

nd_status nd_checkpoint_select(const nd_capture *contents, const cJSON *keys, nd_selection *out)
{
    const cJSON *key;
    ND_TRY(nd_json_strings(keys, "return", &key));
    bool *taken = calloc(contents->count + 1, sizeof *taken);
    nd_status st = taken ? make_room(out, contents->count) : nd_no_host_memory();
    for (; key && !st.code; key = key->next) {
        const nd_captured *tensor;
        st = nd_part_find_tensor(contents, key->valuestring, &tensor);
        if (!st.code && taken[tensor - contents->tensors])
            st = nd_fail(ND_BAD_ARGUMENT, "return lists \"%.200s\" twice", tensor->name);
        if (st.code) break;
        taken[tensor - contents->tensors] = true;
        out->tensors[out->count++] = (nd_encoder_tensor){tensor->name, tensor->spec, tensor};
    }
    free(taken);
    return st;
}

/* The caller ends *out with nd_json_free. It has no root if the key is absent. */
static nd_status parse_value(const nd_capture *contents, const char *key, nd_json *out)
{
    const char *text = nd_capture_value(contents, key);
    *out = (nd_json){0};
    nd_status st = text ? nd_parse_json_text(text, &(nd_charge){0}, out) : nd_ok();
    nd_status_locate(&st, "the checkpoint's %s", key);
    return st;
}

static nd_status refuse_shard(const nd_capture *contents, const char *part)
{
    nd_json sharded;
    nd_status st = parse_value(contents, "sharded", &sharded);
    for (const cJSON *item = sharded.root ? sharded.root->child : NULL; item; item = item->next)
        if (cJSON_IsString(item) && !strcmp(item->valuestring, part))
            st = nd_fail(ND_CONFLICT,
                         "each rank has only a shard of \"%.100s\"; give the rank to get its shard",
                         part);
    nd_json_free(&sharded);
    return st;
}

static void select_if_in(nd_selection *out, const char *part, const char *key,
                         const nd_captured *tensor)
{
    const size_t length = part ? strlen(part) : 0;
    if (part && (strncmp(key, part, length) || key[length] != '/')) return;
    out->tensors[out->count++] =
        (nd_encoder_tensor){part ? key + length + 1 : key, tensor->spec, tensor};
}

static nd_status refuse_part(const nd_capture *contents, const char *part)
{
    nd_text parts = {0};
    const char *last = "";
    for (size_t i = 0; i < contents->count; i++) {
        const char *key = contents->by_name[i]->name;
        const size_t length = strcspn(key, "/");
        if (key[length] && strncmp(key, last, length + 1))
            nd_text_item(&parts, "%.*s", (int)length, key);
        last = key;
    }
    const nd_status st = nd_fail(
        ND_NOT_FOUND,
        "the checkpoint has no tensors in a part \"%.100s\"; those with tensors are: %.250s", part,
        parts.data ? parts.data : "none");
    nd_text_free(&parts);
    return st;
}

nd_status nd_checkpoint_select_part(const nd_capture *contents, const char *part,
                                    bool accepts_shard, nd_selection *out)
{
    if (part && !accepts_shard) ND_TRY(refuse_shard(contents, part));
    ND_TRY(parse_value(contents, "aliases", &out->aliases));
    const cJSON *aliases = cJSON_IsObject(out->aliases.root) ? out->aliases.root : NULL;
    ND_TRY(make_room(out, contents->count + (size_t)cJSON_GetArraySize(aliases)));
    for (size_t i = 0; i < contents->count; i++)
        select_if_in(out, part, contents->by_name[i]->name, contents->by_name[i]);
    for (const cJSON *alias = aliases ? aliases->child : NULL; alias; alias = alias->next) {
        const nd_captured *tensor =
            cJSON_IsString(alias) ? nd_capture_find(contents, alias->valuestring) : NULL;
        if (tensor && !nd_capture_find(contents, alias->string))
            select_if_in(out, part, alias->string, tensor);
    }
    return part && !out->count ? refuse_part(contents, part) : nd_ok();
}

void nd_selection_free(nd_selection *selection)
{
    free(selection->tensors);
    nd_json_free(&selection->aliases);
}
