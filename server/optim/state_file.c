#include "server/optim/state_file.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/parse.h"
#include "proto_json/number.h"
#include "server/engine/store.h"

#define FORMAT "1"

static const nd_spec step_spec = {ND_I64};

/* ---- Export ---- */

/* suffix is NULL for a parameter itself. */
static nd_status export_tensor(nd_state_file *file, const char *owner, const char *suffix,
                               const nd_spec *spec, nd_block *block)
{
    char name[ND_STATE_NAME_CAPACITY];
    char *end = stpcpy(name, owner); /* A trainer waits for thousands of these at a checkpoint. */
    if (suffix) stpcpy(stpcpy(end, ":"), suffix);
    return nd_operands_hold(&file->tensors, name, &(nd_tensor){*spec, block});
}

static nd_status export_state(nd_client *client, const nd_state *state, nd_state_file *file)
{
    const unsigned arrays = nd_state_has(state) & ~state->blank;
    for (int array = 0; array < ND_ARRAY_COUNT; array++) {
        if (!(arrays >> array & 1)) continue;
        const nd_array_form form = nd_state_form(state, array);
        ND_TRY(export_tensor(file, state->name, form.name, &form.spec, state->arrays[array]));
    }
    nd_block *steps;
    ND_TRY(nd_block_of_value(&client->heap, &state->steps, sizeof state->steps, &steps));
    const nd_status st = export_tensor(file, state->name, ND_STEP_ARRAY, &step_spec, steps);
    nd_block_drop(steps);
    return st;
}

static nd_status export_metadata(const nd_optimizer *optimizer, nd_state_file *file)
{
    nd_text_print(&file->definition, "{");
    nd_definition_print(&optimizer->definition, &file->definition);
    nd_text_print(&file->definition, "}");
    snprintf(file->step, sizeof file->step, "%" PRId64, optimizer->last.number);
    snprintf(file->block_size, sizeof file->block_size, "%d", ND_STATE_BLOCK);
    nd_number_print(ND_F64, &optimizer->last.grad_norm, 0, file->grad_norm);
    // clang-format off
    const char *const metadata[ND_COUNT(file->metadata)] = {
        "format", FORMAT,
        "definition", file->definition.data,
        "step", file->step,
        "block_size", file->block_size,
        optimizer->last.has_norm ? "grad_norm" : NULL, file->grad_norm,
    };
    // clang-format on
    memcpy(file->metadata, metadata, sizeof metadata);
    return nd_text_status(&file->definition);
}

nd_status nd_state_file_export(nd_client *client, const nd_optimizer *optimizer,
                               bool with_parameters, nd_state_file *out)
{
    for (size_t i = 0; i < optimizer->state_count; i++) {
        ND_TRY(export_state(client, &optimizer->states[i], out));
        const nd_buffer *buffer = optimizer->states[i].buffer;
        if (!with_parameters || !buffer) continue;
        ND_TRY(export_tensor(out, buffer->name, NULL, &buffer->tensor.spec, buffer->tensor.block));
    }
    return export_metadata(optimizer, out);
}

void nd_state_file_free(nd_state_file *file)
{
    nd_operands_free(&file->tensors);
    nd_text_free(&file->definition);
}

/* ---- Import ---- */

typedef struct {
    nd_optimizer *draft;
    nd_scratch *scratch;
    nd_heap validation;
    nd_step_record last;
    const nd_operands *tensors;
    const nd_operand **weights; /* for each parameter, the file's, or NULL */
    nd_named_tensor *restored;
    size_t restored_count;
} importing;

/* An import's count is far enough below 2^63 that counting on from it cannot overflow. A snapshot
 * may have counted on from there. */
static bool is_count_of_steps(const nd_client *client, int64_t steps)
{
    const int64_t most_imported = (int64_t)1 << 62;
    return steps >= 0 && steps <= (client->restoring ? most_imported / 2 * 3 : most_imported);
}

static const char *text_of(const cJSON *metadata, const char *key)
{
    return cJSON_GetStringValue(nd_json_member(metadata, key));
}

static nd_status read_metadata(nd_client *client, const cJSON *metadata, nd_definition *definition,
                               nd_step_record *last)
{
    const char *format = text_of(metadata, "format"), *text = text_of(metadata, "definition");
    const char *step = text_of(metadata, "step"), *block_size = text_of(metadata, "block_size");
    const char *grad_norm = text_of(metadata, "grad_norm");
    if (!format || !text || !step || !block_size)
        return nd_fail(ND_BAD_ARGUMENT, "this is no optimizer state file: its metadata lacks "
                                        "format, definition, step or block_size");
    if (strcmp(format, FORMAT))
        return nd_fail(ND_BAD_ARGUMENT,
                       "the state file has format %.20s, and this numd reads up to " FORMAT,
                       format);
    int64_t block;
    if (nd_parse_integer(block_size, &block).code || block != ND_STATE_BLOCK)
        return nd_fail(ND_BAD_ARGUMENT, "the state file's block_size is %.20s, not %d", block_size,
                       ND_STATE_BLOCK);
    if (nd_parse_integer(step, &last->number).code || !is_count_of_steps(client, last->number))
        return nd_fail(ND_BAD_ARGUMENT, "the state file's step, \"%.40s\", is no count", step);
    last->has_norm = grad_norm != NULL;
    char *end = NULL;
    last->grad_norm = grad_norm ? strtod(grad_norm, &end) : 0;
    if (end && (end == grad_norm || *end))
        return nd_fail(ND_BAD_ARGUMENT, "the state file's grad_norm, \"%.40s\", is no number",
                       grad_norm);

    nd_json json;
    nd_charge parsed = {&client->heap.records};
    nd_status st = nd_parse_json_text(text, &parsed, &json);
    if (!st.code) st = nd_definition_read(json.root, &client->heap.records, definition);
    nd_status_locate(&st, "the state file's definition");
    nd_json_free(&json);
    nd_charge_refund(&parsed);
    return st;
}

nd_status nd_state_file_is_paged(nd_client *client, const cJSON *metadata, bool *out)
{
    nd_definition definition = {0};
    const nd_status st = read_metadata(client, metadata, &definition, &(nd_step_record){0});
    *out = definition.settings[ND_SET_PAGED].flag;
    nd_definition_free(&definition);
    return st;
}

nd_status nd_state_file_place(nd_heap *heap, const nd_spec *spec, nd_placement placement,
                              nd_block **out)
{
    /* A count of steps has never been charged for. */
    if (nd_spec_equal(spec, &step_spec))
        return nd_block_of_value(heap, &(int64_t){0}, sizeof(int64_t), out);
    return nd_block_new(heap, nd_spec_bytes(spec), placement, out);
}

/* Opens each parameter, as the file has it or else as its buffer does. */
static nd_status claim_parameters(importing *in)
{
    const nd_definition *definition = &in->draft->definition;
    nd_client *client = in->scratch->client;
    for (size_t i = 0; i < in->tensors->count; i++) {
        const ptrdiff_t index = nd_definition_find(definition, in->tensors->items[i].name);
        if (index >= 0) in->weights[index] = &in->tensors->items[i].operand;
    }
    for (size_t i = 0; i < definition->member_count; i++) {
        char *name = definition->members[i].name;
        const nd_operand named = {.buffer = name};
        nd_value value;
        ND_TRY(nd_operand_resolve(in->weights[i] ? in->weights[i] : &named, in->scratch, &value));
        ND_TRY(nd_optimizer_claim(in->draft, client, i, &value.tensor.spec));
        if (!in->weights[i]) continue;
        ND_TRY(nd_value_own(&value, in->scratch));
        in->restored[in->restored_count++] = (nd_named_tensor){name, value.tensor};
    }
    return nd_ok();
}

static nd_status check_spec(const nd_spec *found, const nd_spec *wanted)
{
    if (nd_spec_equal(found, wanted)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "it is %s %s where %s %s is needed",
                   nd_dtype_name(found->dtype), nd_shape_show(&found->shape).text,
                   nd_dtype_name(wanted->dtype), nd_shape_show(&wanted->shape).text);
}

static nd_status import_array(importing *in, nd_state *state, const char *suffix,
                              const nd_tensor *tensor)
{
    if (!strcmp(suffix, ND_STEP_ARRAY)) {
        ND_TRY(check_spec(&tensor->spec, &step_spec));
        ND_TRY(nd_block_fetch(tensor->block, in->scratch->stream, 0, &state->steps,
                              sizeof state->steps));
        if (is_count_of_steps(in->scratch->client, state->steps)) return nd_ok();
        return nd_fail(ND_BAD_ARGUMENT, "%" PRId64 " is no count of steps", state->steps);
    }
    for (int array = 0; array < ND_ARRAY_COUNT; array++) {
        if (!(nd_state_uses(state, NULL) >> array & 1)) continue;
        const nd_array_form form = nd_state_form(state, array);
        if (strcmp(suffix, form.name)) continue;
        ND_TRY(check_spec(&tensor->spec, &form.spec));
        return nd_state_adopt(state, array, tensor->block, in->scratch);
    }
    return nd_fail(ND_BAD_ARGUMENT, "this optimizer keeps no such state");
}

static nd_status import_tensor(importing *in, const nd_named_operand *item)
{
    const nd_definition *definition = &in->draft->definition;
    if (nd_definition_find(definition, item->name) >= 0) return nd_ok();
    char owner[ND_MAX_BUFFER_NAME + 2];
    const char *colon = strrchr(item->name, ':');
    snprintf(owner, sizeof owner, "%.*s", colon ? (int)(colon - item->name) : 0, item->name);
    nd_state *state = colon ? nd_optimizer_state_named(in->draft, owner) : NULL;
    if (!state)
        return nd_fail(ND_BAD_ARGUMENT, "it belongs to none of the parameters%s",
                       in->draft->groups ? " or groups" : "");
    return import_array(in, state, colon + 1, &item->operand.tensor);
}

static nd_status validate(importing *in, const nd_state *state)
{
    if (state->steps < 0)
        return nd_fail(ND_BAD_ARGUMENT, "the state file lacks \"%s:" ND_STEP_ARRAY "\"",
                       state->name);
    ND_TRY(nd_state_require(state,
                            nd_state_uses(state, state->hyper) & ~nd_state_starts_blank(state)));
    nd_heap *own = in->scratch->heap;
    in->scratch->heap = &in->validation;
    const nd_status st = state->layout->validate(state, in->draft->last.number, in->scratch);
    in->scratch->heap = own;
    return st;
}

static nd_status build(nd_optimizer *draft, nd_scratch *scratch, void *context)
{
    importing *in = context;
    in->draft = draft;
    in->scratch = scratch;
    draft->last = in->last;
    ND_TRY(claim_parameters(in));
    for (size_t i = 0; i < in->draft->state_count; i++)
        in->draft->states[i].steps = -1; /* until the file gives it */
    for (size_t i = 0; i < in->tensors->count; i++) {
        nd_status st = import_tensor(in, &in->tensors->items[i]);
        nd_status_locate(&st, "\"%.200s\" in the state file", in->tensors->items[i].name);
        if (st.code) return st;
    }
    for (size_t i = 0; i < in->draft->state_count; i++)
        ND_TRY(validate(in, &in->draft->states[i]));
    ND_TRY(nd_optimizer_complete(in->draft, in->scratch));
    return nd_store_commit(in->scratch, in->restored, in->restored_count, (nd_store_options){0});
}

nd_status nd_state_file_import(nd_client *client, const char *name, const cJSON *metadata,
                               const nd_operands *tensors, nd_scalar paged)
{
    const nd_optimizer *old = nd_optimizer_peek(client, name);
    importing in = {.validation = nd_heap_unlimited(client->heap.memory), .tensors = tensors};
    nd_definition definition = {0};
    nd_status st = read_metadata(client, metadata, &definition, &in.last);
    if (!paged.given && old) paged = old->definition.settings[ND_SET_PAGED];
    if (paged.given) definition.settings[ND_SET_PAGED] = paged;

    in.weights = calloc(definition.member_count + 1, sizeof(nd_operand *));
    in.restored = calloc(definition.member_count + 1, sizeof *in.restored);
    if (!st.code && (!in.weights || !in.restored)) st = nd_no_host_memory();
    if (!st.code && old) st = nd_definition_check_fit(&old->definition, &definition);
    if (!st.code) st = nd_optimizer_replace(client, name, &definition, build, &in);
    nd_definition_free(&definition);
    free(in.weights);
    free(in.restored);
    return st;
}
