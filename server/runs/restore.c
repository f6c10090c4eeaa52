/* Puts a checkpoint back into a client's buffers and optimizers. */
#include <stdio.h>
#include <stdlib.h>

#include "server/runs/parts.h"

typedef struct {
    nd_client *client;
    const nd_capture *contents;
} restoring;

/* Returns st, or else whatever the copies that are under way come to. */
static nd_status finish_loading(nd_client *client, nd_writer *writer, nd_status st)
{
    const nd_status written = nd_writer_finish(writer), waited = nd_stream_wait(client->stream);
    return st.code ? st : written.code ? written : waited;
}

static nd_status check_target(void *context, const cJSON *node)
{
    const restoring *work = context;
    const nd_captured *tensor;
    nd_buffer *buffer;
    ND_TRY(nd_part_find_tensor(work->contents, node->string, &tensor));
    ND_TRY(nd_part_find_range(work->client, node, &tensor->spec, &buffer, &(nd_tensor){0}));
    return nd_block_unshare(&buffer->tensor.block, work->client->stream);
}

static nd_status fill_targets(nd_client *client, const nd_capture *contents, const cJSON *targets)
{
    nd_writer writer = {0};
    nd_status st = nd_ok();
    for (const cJSON *node = targets ? targets->child : NULL; node && !st.code; node = node->next) {
        const nd_captured *tensor = nd_capture_find(contents, node->string);
        nd_buffer *buffer;
        nd_tensor range;
        st = nd_part_find_range(client, node, &tensor->spec, &buffer, &range);
        if (st.code) break;
        nd_buffers_changed(&client->buffers, buffer);
        st = nd_capture_load(contents, tensor, client->stream, &writer, range.block, range.offset);
    }
    return finish_loading(client, &writer, st);
}

/* An optimizer's state in a checkpoint, as the state file that it is imported from. */
typedef struct {
    char name[ND_MAX_LABEL + 1];
    nd_id id;
    nd_placement placement;
    cJSON *metadata;
    nd_operands tensors;        /* without blocks, until they are loaded */
    const nd_captured **stored; /* for each of those */
} saved_state;

static nd_status match_array(const nd_capture *contents, const nd_optimizer_part *of,
                             const nd_state *state, const char *array, saved_state *out)
{
    const nd_captured *tensor = nd_capture_find(contents, nd_part_array_key(of, state, array).text);
    char name[ND_STATE_NAME_CAPACITY];
    nd_operand *operand;
    if (!tensor) return nd_ok();
    snprintf(name, sizeof name, "%s:%s", state->name, array);
    out->stored[out->tensors.count] = tensor;
    ND_TRY(nd_operands_add(&out->tensors, name, &operand));
    operand->tensor.spec = tensor->spec;
    return nd_ok();
}

static nd_status match_tensors(const nd_capture *contents, const nd_optimizer_part *of,
                               saved_state *out)
{
    const nd_optimizer *optimizer = of->optimizer;
    const char *count =
        nd_capture_value(contents, nd_part_metadata_key(of->part, ND_COUNT_KEY).text);
    if (!count) return nd_fail(ND_NOT_FOUND, "the checkpoint has no optimizer under that name");
    out->stored = calloc(optimizer->state_count * (ND_ARRAY_COUNT + 1) + 1, sizeof(nd_captured *));
    if (!out->stored) return nd_no_host_memory();
    size_t counted = 0;
    for (const nd_state *state = optimizer->states;
         state < optimizer->states + optimizer->state_count; state++) {
        for (unsigned left = nd_state_uses(state, NULL); left; left &= left - 1)
            ND_TRY(match_array(contents, of, state, nd_state_form(state, __builtin_ctz(left)).name,
                               out));
        const size_t before = out->tensors.count;
        ND_TRY(match_array(contents, of, state, ND_STEP_ARRAY, out));
        counted += out->tensors.count - before;
    }
    if (counted == optimizer->state_count && out->tensors.count == strtoull(count, NULL, 10))
        return nd_ok();
    return nd_fail(ND_CONFLICT,
                   "the optimizer has other parameters, or another kind of state, than "
                   "the one in the checkpoint");
}

/* The definition is the optimizer's own, and the rest is the checkpoint's. */
static nd_status match_metadata(const nd_capture *contents, const nd_optimizer_part *of,
                                saved_state *out)
{
    const nd_part_key prefix = nd_part_metadata_key(of->part, "");
    nd_text definition = {0};
    nd_text_print(&definition, "{");
    nd_definition_print(&of->optimizer->definition, &definition);
    nd_text_print(&definition, "}");
    out->metadata = cJSON_CreateObject();
    bool whole =
        !definition.failed && cJSON_AddStringToObject(out->metadata, "definition", definition.data);
    for (const char *key = NULL; whole && (key = nd_capture_next_key(contents, key));)
        if (!strncmp(key, prefix.text, strlen(prefix.text)))
            whole = cJSON_AddStringToObject(out->metadata, key + strlen(prefix.text),
                                            nd_capture_value_at(key));
    nd_text_free(&definition);
    return whole ? nd_ok() : nd_no_host_memory();
}

static nd_status import(nd_client *client, const nd_capture *contents, saved_state *saved)
{
    nd_writer writer = {0};
    nd_status st = nd_ok();
    const size_t count = saved->tensors.count;
    for (size_t i = 0; i < count && !st.code; i++) {
        nd_tensor *tensor = &saved->tensors.items[i].operand.tensor;
        st = nd_state_file_place(&client->heap, &tensor->spec, saved->placement, &tensor->block);
    }
    for (size_t i = 0; i < count && !st.code; i++)
        st = nd_capture_load(contents, saved->stored[i], client->stream, &writer,
                             saved->tensors.items[i].operand.tensor.block, 0);
    st = finish_loading(client, &writer, st);
    if (!st.code)
        st = nd_state_file_import(client, saved->name, saved->metadata, &saved->tensors,
                                  (nd_scalar){0});
    if (!st.code) nd_optimizer_peek(client, saved->name)->id = saved->id;
    for (size_t i = 0; i < count; i++) {
        nd_block_drop(saved->tensors.items[i].operand.tensor.block);
        saved->tensors.items[i].operand.tensor.block = NULL;
    }
    return st;
}

static nd_status restore_optimizer(void *context, const cJSON *node)
{
    const restoring *work = context;
    nd_client *client = work->client;
    const nd_capture *contents = work->contents;
    nd_optimizer_part of;
    saved_state saved = {0};
    nd_status st = nd_part_find_optimizer(client, node, &of);
    if (!st.code) st = match_tensors(contents, &of, &saved);
    if (!st.code) st = match_metadata(contents, &of, &saved);
    if (!st.code) {
        memcpy(saved.name, of.optimizer->resource.name, sizeof saved.name);
        saved.id = of.optimizer->id;
        saved.placement =
            of.optimizer->definition.settings[ND_SET_PAGED].flag ? ND_PAGED : ND_RESIDENT;
        st = import(client, contents, &saved);
        /* A run that fills its quota or the card must still resume. */
        if (st.code == ND_QUOTA_EXCEEDED || st.code == ND_OUT_OF_MEMORY || st.code == ND_BUSY) {
            nd_optimizer_delete(client, of.optimizer);
            st = import(client, contents, &saved);
        }
    }
    cJSON_Delete(saved.metadata);
    nd_operands_free(&saved.tensors);
    free(saved.stored);
    free(of.keys);
    return st;
}

nd_status nd_checkpoint_restore(nd_client *client, const nd_capture *contents, const cJSON *targets)
{
    restoring work = {client, contents};
    ND_TRY(nd_part_check_object(targets,
                                (const char *const[]){"tensors", "optimizers", "return", NULL}));
    ND_TRY(nd_part_each(targets, "tensors", check_target, &work));
    ND_TRY(nd_part_each(targets, "optimizers", restore_optimizer, &work));
    return fill_targets(client, contents, nd_json_member(targets, "tensors"));
}
