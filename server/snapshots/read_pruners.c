#include "server/snapshots/read_pruners.h"

#include <string.h>

#include "server/prune/pruner.h"
#include "server/snapshots/format.h"

nd_status nd_pruner_reader_define(nd_pruner_reader *reader, const cJSON *key)
{
    char name[ND_MAX_LABEL + 1];
    const char *rest;
    ND_TRY(nd_snapshot_split_key(key->string, "pruner", name, &rest));
    if (strcmp(rest, ND_PRUNER_KEY)) return nd_ok();

    nd_pruner *pruner;
    nd_operands tensors = {0};
    nd_status st = nd_pruner_restore(reader->client, name, key->valuestring);
    if (!st.code) st = nd_pruner_find(reader->client, name, &pruner);
    if (!st.code) st = nd_pruner_list_tensors(pruner, &tensors);
    reader->awaited += tensors.count;
    nd_operands_free(&tensors);
    nd_status_locate(&st, "the pruner \"%s\"", name);
    return st;
}

nd_status nd_pruner_reader_place(nd_pruner_reader *reader, const nd_wire_tensor *tensor,
                                 nd_block **out)
{
    char name[ND_MAX_LABEL + 1];
    const char *rest;
    ND_TRY(nd_snapshot_split_key(tensor->name, "pruner", name, &rest));
    const nd_pruner *pruner =
        (nd_pruner *)nd_resources_peek(&reader->client->resources, ND_PRUNERS, name);
    nd_operands own = {0};
    const nd_status st = pruner ? nd_pruner_list_tensors(pruner, &own) : nd_ok();
    *out = NULL;
    for (size_t i = 0; i < own.count; i++) {
        const nd_tensor *wanted = &own.items[i].operand.tensor;
        if (!strcmp(own.items[i].name, rest) && nd_spec_equal(&wanted->spec, &tensor->spec))
            *out = wanted->block;
    }
    nd_operands_free(&own);
    reader->awaited--;
    if (st.code || *out) return st;
    return nd_fail(ND_BAD_REQUEST, "the tensor \"%.200s\" fits no pruner", tensor->name);
}

nd_status nd_pruner_reader_finish(const nd_pruner_reader *reader)
{
    if (reader->awaited) return nd_fail(ND_BAD_REQUEST, "it lacks a tensor of one of its pruners");
    ND_EACH_RESOURCE (item, &reader->client->resources, ND_PRUNERS) {
        nd_status st = nd_pruner_validate(reader->client, (nd_pruner *)item);
        nd_status_locate(&st, "the pruner \"%s\"", item->name);
        if (st.code) return st;
        nd_pruner_touch((nd_pruner *)item); /* its ttl counts from the end of the restore */
    }
    return nd_ok();
}
