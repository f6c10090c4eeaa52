/* A pruner as a snapshot holds it. */
#include <inttypes.h>

#include "server/ops/sparse/rows.h"
#include "server/prune/pruner.h"

nd_status nd_pruner_list_tensors(const nd_pruner *pruner, nd_operands *out)
{
    /* The rows after these hold an earlier owner's bytes. */
    const nd_shape filled = {2, {pruner->gradients, nd_gradient_width(&pruner->window)}};
    const nd_spec mask = {ND_BOOL, {1, {pruner->window.size}}};
    ND_TRY(nd_operands_hold(out, "values", &(nd_tensor){{ND_F32, filled}, pruner->values}));
    if (pruner->indices)
        ND_TRY(nd_operands_hold(out, "indices", &(nd_tensor){{ND_I16, filled}, pruner->indices}));
    return pruner->mask ? nd_operands_hold(out, "mask", &(nd_tensor){mask, pruner->mask}) : nd_ok();
}

static nd_status read_member(const cJSON *json, const nd_argument *argument, nd_scalar *out)
{
    const cJSON *member = cJSON_GetObjectItemCaseSensitive(json, argument->name);
    *out = argument->fallback;
    if (member) ND_TRY(nd_argument_from_json(argument, member, out));
    if (out->given || argument->absence != ND_REQUIRED) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "its definition lacks %s", argument->name);
}

static nd_status restore(nd_scratch *scratch, const char *name, const cJSON *json)
{
    const nd_argument *rows = nd_pruner_define_op.arguments;
    nd_scalar arguments[ND_MAX_ARGUMENTS], masked, gradients;
    for (int i = 0; rows[i].name; i++)
        ND_TRY(read_member(json, &rows[i], &arguments[i]));
    nd_pruner draft = {0};
    ND_TRY(nd_pruner_draft(scratch, arguments, NULL, &draft));

    const nd_argument count = {"gradients", ND_ARGUMENT_INTEGER, .max = (double)draft.window.m,
                               .absence = ND_REQUIRED};
    ND_TRY(read_member(json, &count, &gradients));
    draft.gradients = gradients.integer;
    ND_TRY(read_member(json, &(nd_argument){"masked", ND_ARGUMENT_BOOL}, &masked));
    if (masked.flag) ND_TRY(nd_scratch_block(scratch, draft.window.size, &draft.mask));
    return nd_pruner_attach(scratch->client, name, &draft);
}

nd_status nd_pruner_restore(nd_client *client, const char *name, const char *text)
{
    nd_json json;
    nd_scratch scratch = nd_scratch_begin(client);
    nd_status st = nd_parse_json_text(text, NULL, &json);
    if (!st.code) st = restore(&scratch, name, json.root);
    nd_json_free(&json);
    return nd_scratch_end(&scratch, st);
}

nd_status nd_pruner_validate(nd_client *client, const nd_pruner *pruner)
{
    if (!pruner->indices || pruner->gradients == 0) return nd_ok();
    nd_heap validation = nd_heap_unlimited(client->heap.memory);
    nd_scratch scratch = nd_scratch_begin(client);
    scratch.heap = &validation;
    const nd_sparse_task rows = {pruner->window.pattern, pruner->gradients,
                                 .indices = pruner->window.indices};
    int64_t bad = -1;
    ND_TRY(nd_scratch_end(&scratch, nd_find_bad_entry(&scratch, &rows, false, &bad)));
    if (bad < 0) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "index %" PRId64 " is repeated, or outside its block", bad);
}
