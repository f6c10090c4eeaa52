#include "server/runs/contents.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/parse.h"
#include "server/optim/state_file.h"

#define FORMAT 1
#define SOURCES_KEY "sources"
/* Beside an optimizer's own metadata, how many tensors it has in the checkpoint. */
#define COUNT_KEY "tensors"

enum { MAX_KEY = 1024 };

typedef struct {
    char text[2 * MAX_KEY + sizeof(nd_array_form) + sizeof ND_OPTIMIZER_PREFIX];
} key_text;

nd_status nd_checkpoint_check_format(const nd_capture *contents)
{
    const char *text = nd_capture_value(contents, "format");
    int64_t format;
    if (!text || nd_parse_integer(text, &format).code || format < 1)
        return nd_fail(ND_STORAGE_ERROR, "its metadata has no format number");
    if (format <= FORMAT) return nd_ok();
    return nd_fail(ND_STORAGE_ERROR, "it has format %" PRId64 ", and this numd reads up to %d",
                   format, FORMAT);
}

/* ---- What a request names ---- */

static nd_status check_key(const char *key)
{
    const char *fault = !*key || strlen(key) > MAX_KEY ? "is not 1 to 1024 bytes long"
                        : !strcmp(key, "__metadata__") ? "is reserved by safetensors"
                                                       : nd_text_fault(key);
    return fault ? nd_fail(ND_BAD_ARGUMENT, "the key \"%.100s\" %s", key, fault) : nd_ok();
}

/* valid ends with NULL. */
static nd_status check_object(const cJSON *node, const char *const *valid)
{
    if (!cJSON_IsObject(node))
        return nd_fail(ND_BAD_ARGUMENT, "expected an object, and found %s", nd_json_kind(node));
    for (const cJSON *member = node->child; valid && member; member = member->next)
        ND_TRY(nd_check_listed(member->string, valid, "key"));
    return nd_ok();
}

typedef nd_status member_visitor(nd_client *client, nd_capture *contents, const cJSON *member);

/* Visits the members of the object under key, if there is one. */
static nd_status each_member(const cJSON *parent, const char *key, member_visitor *visit,
                             nd_client *client, const nd_capture *contents)
{
    const cJSON *object = nd_json_member(parent, key);
    nd_status st = object ? check_object(object, NULL) : nd_ok();
    for (const cJSON *member = object ? object->child : NULL; member && !st.code;
         member = member->next) {
        st = check_key(member->string);
        if (!st.code) st = visit(client, (nd_capture *)contents, member);
        nd_status_locate(&st, "\"%.150s\"", member->string);
    }
    nd_status_locate(&st, "%s", key);
    return st;
}

static nd_status read_text(const cJSON *object, const char *key, const char **out)
{
    *out = cJSON_GetStringValue(nd_json_member(object, key));
    return *out ? nd_ok() : nd_fail(ND_BAD_ARGUMENT, "%s must be given, as a string", key);
}

/* Reads {"buffer", "offset", "dtype", "shape"}, as a range of that buffer. Unless spec is NULL, it
 * takes the place of the buffer's own. */
static nd_status find_range(nd_client *client, const cJSON *node, const nd_spec *spec,
                            nd_buffer **buffer, nd_tensor *out)
{
    const char *name, *dtype;
    int64_t offset = 0;
    ND_TRY(check_object(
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

/* An optimizer as a part of a run. Its state is stored under keys that the caller gives its
 * parameters, so that the optimizer and its buffers may have other names in another process. */
typedef struct {
    const char *part;
    nd_optimizer *optimizer;
    const char **keys; /* owned; one for each parameter */
} optimizer_part;

/* The caller frees out->keys, whatever the outcome. */
static nd_status find_part(nd_client *client, const cJSON *node, optimizer_part *out)
{
    const char *name;
    *out = (optimizer_part){node->string};
    ND_TRY(check_object(node, (const char *const[]){"name", "keys", NULL}));
    ND_TRY(read_text(node, "name", &name));
    ND_TRY(nd_optimizer_find(client, name, &out->optimizer));
    const nd_definition *definition = &out->optimizer->definition;
    out->keys = calloc(definition->member_count + 1, sizeof(char *));
    if (!out->keys) return nd_no_host_memory();

    const cJSON *keys = nd_json_member(node, "keys"),
                *key = cJSON_IsArray(keys) ? keys->child : NULL;
    size_t count = 0;
    for (; count < definition->member_count && (!keys || cJSON_IsString(key)); count++) {
        out->keys[count] = keys ? key->valuestring : definition->members[count].name;
        ND_TRY(check_key(out->keys[count]));
        if (keys) key = key->next;
    }
    if (count == definition->member_count && !key) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "keys must list a string for each of the %zu parameters",
                   definition->member_count);
}

static key_text key_of_array(const optimizer_part *of, const nd_state *state, const char *array)
{
    key_text key;
    const char *owner = state->buffer ? of->keys[state - of->optimizer->states] : state->name + 1;
    stpcpy(stpcpy(stpcpy(stpcpy(stpcpy(key.text, of->part), "/"), owner), "."), array);
    return key;
}

static key_text key_of_metadata(const char *part, const char *own)
{
    key_text key;
    snprintf(key.text, sizeof key.text, ND_OPTIMIZER_PREFIX "%s/%s", part, own);
    return key;
}

/* ---- Gathering ---- */

static nd_status gather_range(nd_client *client, nd_capture *contents, const cJSON *node)
{
    nd_tensor range;
    ND_TRY(find_range(client, node, NULL, &(nd_buffer *){NULL}, &range));
    return nd_capture_add(contents, "", node->string, &range);
}

static nd_status gather_state(const optimizer_part *of, const nd_state_file *file,
                              nd_capture *contents)
{
    char count[24];
    snprintf(count, sizeof count, "%zu", file->tensors.count);
    nd_capture_note(contents, "", key_of_metadata(of->part, COUNT_KEY).text, count);
    for (const char *const *pair = file->metadata; *pair; pair += 2)
        if (strcmp(pair[0], "definition"))
            nd_capture_note(contents, "", key_of_metadata(of->part, pair[0]).text, pair[1]);
    /* A state file lists its states in order, and each ends with its count of steps. */
    const nd_state *state = of->optimizer->states;
    for (size_t i = 0; i < file->tensors.count; i++) {
        const nd_named_operand *item = &file->tensors.items[i];
        const char *array = strrchr(item->name, ':') + 1;
        ND_TRY(nd_capture_add(contents, "", key_of_array(of, state, array).text,
                              &item->operand.tensor));
        state += !strcmp(array, ND_STEP_ARRAY);
    }
    return nd_ok();
}

static nd_status gather_optimizer(nd_client *client, nd_capture *contents, const cJSON *node)
{
    optimizer_part of;
    nd_state_file file = {0};
    nd_status st = find_part(client, node, &of);
    if (!st.code) st = nd_state_file_export(client, of.optimizer, false, &file);
    if (!st.code) st = gather_state(&of, &file, contents);
    if (!st.code) {
        const double pace = nd_optimizer_pace(of.optimizer);
        contents->next_write = contents->urgent_bytes ? fmin(contents->next_write, pace) : pace;
        contents->urgent_bytes = contents->bytes;
    }
    nd_state_file_free(&file);
    free(of.keys);
    return st;
}

/* Optimizers go first, since their next step waits until their state has been copied. */
static nd_status gather_sources(nd_client *client, const char *text, nd_capture *contents)
{
    nd_json json;
    nd_charge parsed = {&client->heap.host};
    nd_status st = nd_parse_json_text(text, &parsed, &json);
    if (!st.code)
        st = check_object(json.root, (const char *const[]){"optimizers", "tensors", NULL});
    if (!st.code) st = each_member(json.root, "optimizers", gather_optimizer, client, contents);
    if (!st.code) st = each_member(json.root, "tensors", gather_range, client, contents);
    nd_status_locate(&st, SOURCES_KEY);
    nd_json_free(&json);
    nd_charge_refund(&parsed);
    return st;
}

nd_status nd_checkpoint_gather(nd_client *client, int64_t step, const nd_operands *tensors,
                               const cJSON *metadata, nd_capture **out)
{
    static const char *const replaced[] = {"checksum", "format", "step", SOURCES_KEY, NULL};
    const char *sources = cJSON_GetStringValue(nd_json_member(metadata, SOURCES_KEY));
    char number[24];
    ND_TRY(nd_capture_new(out));
    snprintf(number, sizeof number, "%d", FORMAT);
    nd_capture_note(*out, "", "format", number);
    snprintf(number, sizeof number, "%" PRId64, step);
    nd_capture_note(*out, "", "step", number);
    if (sources) ND_TRY(gather_sources(client, sources, *out));

    /* An export has the daemon's keys, and can be sent back as it is. */
    for (const cJSON *key = metadata ? metadata->child : NULL; key; key = key->next) {
        if (sources && key->string[0] == '/')
            return nd_fail(ND_BAD_ARGUMENT, "the metadata key \"%.100s\" is the daemon's",
                           key->string);
        const char *const *own = replaced;
        while (*own && strcmp(*own, key->string))
            own++;
        if (!*own) nd_capture_note(*out, "", key->string, key->valuestring);
    }
    for (size_t i = 0; i < tensors->count; i++) {
        const nd_named_operand *item = &tensors->items[i];
        ND_TRY(check_key(item->name));
        ND_TRY(nd_capture_add(*out, "", item->name, &item->operand.tensor));
    }
    ND_TRY(nd_text_status(&(*out)->metadata));
    return nd_capture_index(*out);
}

/* ---- Restoring ---- */

static nd_status find_tensor(const nd_capture *contents, const char *key, const nd_captured **out)
{
    *out = nd_capture_find(contents, key);
    return *out ? nd_ok() : nd_fail(ND_NOT_FOUND, "the checkpoint has no tensor \"%.200s\"", key);
}

/* Returns st, or else whatever the copies that are under way come to. */
static nd_status finish_loading(nd_client *client, nd_writer *writer, nd_status st)
{
    const nd_status written = nd_writer_finish(writer), waited = nd_stream_wait(client->stream);
    return st.code ? st : written.code ? written : waited;
}

static nd_status check_target(nd_client *client, nd_capture *contents, const cJSON *node)
{
    const nd_captured *tensor;
    nd_buffer *buffer;
    ND_TRY(find_tensor(contents, node->string, &tensor));
    ND_TRY(find_range(client, node, &tensor->spec, &buffer, &(nd_tensor){0}));
    return nd_block_unshare(&buffer->tensor.block, client->stream);
}

static nd_status fill_targets(nd_client *client, const nd_capture *contents, const cJSON *targets)
{
    nd_writer writer = {0};
    nd_status st = nd_ok();
    for (const cJSON *node = targets ? targets->child : NULL; node && !st.code; node = node->next) {
        const nd_captured *tensor = nd_capture_find(contents, node->string);
        nd_buffer *buffer;
        nd_tensor range;
        st = find_range(client, node, &tensor->spec, &buffer, &range);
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

static nd_status match_array(const nd_capture *contents, const optimizer_part *of,
                             const nd_state *state, const char *array, saved_state *out)
{
    const nd_captured *tensor = nd_capture_find(contents, key_of_array(of, state, array).text);
    char name[ND_STATE_NAME_CAPACITY];
    nd_operand *operand;
    if (!tensor) return nd_ok();
    snprintf(name, sizeof name, "%s:%s", state->name, array);
    out->stored[out->tensors.count] = tensor;
    ND_TRY(nd_operands_add(&out->tensors, name, &operand));
    operand->tensor.spec = tensor->spec;
    return nd_ok();
}

static nd_status match_tensors(const nd_capture *contents, const optimizer_part *of,
                               saved_state *out)
{
    const nd_optimizer *optimizer = of->optimizer;
    const char *count = nd_capture_value(contents, key_of_metadata(of->part, COUNT_KEY).text);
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
static nd_status match_metadata(const nd_capture *contents, const optimizer_part *of,
                                saved_state *out)
{
    const key_text prefix = key_of_metadata(of->part, "");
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

static nd_status restore_optimizer(nd_client *client, nd_capture *contents, const cJSON *node)
{
    optimizer_part of;
    saved_state saved = {0};
    nd_status st = find_part(client, node, &of);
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
    ND_TRY(check_object(targets, (const char *const[]){"tensors", "optimizers", "return", NULL}));
    ND_TRY(each_member(targets, "tensors", check_target, client, contents));
    ND_TRY(each_member(targets, "optimizers", restore_optimizer, client, contents));
    return fill_targets(client, contents, nd_json_member(targets, "tensors"));
}

/* ---- Selecting ---- */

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
        st = find_tensor(contents, key->valuestring, &tensor);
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
