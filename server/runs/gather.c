/* Lists what goes into a checkpoint, and marks it with its format. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/parse.h"
#include "server/runs/parts.h"

#define FORMAT 1
#define SOURCES_KEY "sources"

typedef struct {
    nd_client *client;
    nd_capture *contents;
} gathering;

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

static nd_status gather_range(void *context, const cJSON *node)
{
    const gathering *work = context;
    nd_tensor range;
    ND_TRY(nd_part_find_range(work->client, node, NULL, &(nd_buffer *){NULL}, &range));
    return nd_capture_add(work->contents, "", node->string, &range);
}

static nd_status gather_state(const nd_optimizer_part *of, const nd_state_file *file,
                              nd_capture *contents)
{
    char count[24];
    snprintf(count, sizeof count, "%zu", file->tensors.count);
    nd_capture_note(contents, "", nd_part_metadata_key(of->part, ND_COUNT_KEY).text, count);
    for (const char *const *pair = file->metadata; *pair; pair += 2)
        if (strcmp(pair[0], "definition"))
            nd_capture_note(contents, "", nd_part_metadata_key(of->part, pair[0]).text, pair[1]);
    /* A state file lists its states in order, and each ends with its count of steps. */
    const nd_state *state = of->optimizer->states;
    for (size_t i = 0; i < file->tensors.count; i++) {
        const nd_named_operand *item = &file->tensors.items[i];
        const char *array = strrchr(item->name, ':') + 1;
        ND_TRY(nd_capture_add(contents, "", nd_part_array_key(of, state, array).text,
                              &item->operand.tensor));
        state += !strcmp(array, ND_STEP_ARRAY);
    }
    return nd_ok();
}

static nd_status gather_optimizer(void *context, const cJSON *node)
{
    const gathering *work = context;
    nd_capture *contents = work->contents;
    nd_optimizer_part of;
    nd_state_file file = {0};
    nd_status st = nd_part_find_optimizer(work->client, node, &of);
    if (!st.code) st = nd_state_file_export(work->client, of.optimizer, false, &file);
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
    gathering work = {client, contents};
    nd_json json;
    nd_charge parsed = {&client->heap.host};
    nd_status st = nd_parse_json_text(text, &parsed, &json);
    if (!st.code)
        st = nd_part_check_object(json.root, (const char *const[]){"optimizers", "tensors", NULL});
    if (!st.code) st = nd_part_each(json.root, "optimizers", gather_optimizer, &work);
    if (!st.code) st = nd_part_each(json.root, "tensors", gather_range, &work);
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
        ND_TRY(nd_part_check_key(item->name));
        ND_TRY(nd_capture_add(*out, "", item->name, &item->operand.tensor));
    }
    ND_TRY(nd_text_status(&(*out)->metadata));
    return nd_capture_index(*out);
}
