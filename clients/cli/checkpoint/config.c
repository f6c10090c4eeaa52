#include "clients/cli/checkpoint/config.h"

#include <stdlib.h>

#define COMPUTE_KEY "bnb_4bit_compute_dtype"

nd_status nd_config_check(const cJSON *config)
{
    const nd_kind *kind = nd_kind_of(config);
    if (nd_member(config, ND_QUANTIZATION_KEY))
        return nd_fail(ND_BAD_ARGUMENT, "this is already quantized: its " ND_CONFIG_FILE
                                        " has a " ND_QUANTIZATION_KEY);
    if (!kind)
        return nd_fail(ND_BAD_ARGUMENT,
                       "numctl does not know which layers of a \"%.40s\" model run in four bits. "
                       "Load it in transformers with a BitsAndBytesConfig and save that, or for a "
                       "loader of your own, quantize a file that has no " ND_CONFIG_FILE
                       " beside it",
                       nd_model_type(config));
    if (kind->unless && cJSON_IsTrue(nd_member(config, kind->unless)))
        return nd_fail(ND_BAD_ARGUMENT,
                       "this model does not run in four bits until %s is false in " ND_CONFIG_FILE,
                       kind->unless);
    return nd_ok();
}

/* ---- The layers that stay in floats ---- */

typedef enum { APART, OVERLAPS, SAME } relation;

/* transformers skips a layer whose name starts or ends with an entry of the list. */
static relation relate(const char *entry, const char *weight_name)
{
    const size_t length = strlen(entry), layer = strlen(weight_name) - strlen(ND_WEIGHT_KEY);
    if (length > layer ||
        (memcmp(entry, weight_name, length) && memcmp(entry, weight_name + layer - length, length)))
        return APART;
    return length == layer ? SAME : OVERLAPS;
}

/* Lists a layer unless it is quantized. An entry is also read as a regular expression, so a name
 * that would cover quantized layers too is closed with a dollar sign. */
static nd_status skip(const nd_rewrite *job, const char *layer, cJSON *list)
{
    relation closest = APART;
    for (size_t i = 0; i < job->in.count; i++) {
        if (job->fates[i] != ND_CONVERTED) continue;
        const char *name = job->in.tensors[i].name;
        const relation whole = relate(layer, name), base = relate(layer, nd_base_name(name));
        closest = ND_MAX(closest, ND_MAX(whole, base));
    }
    if (closest == SAME) return nd_ok();
    char *entry;
    if (asprintf(&entry, "%s%s", layer, closest == OVERLAPS ? "$" : "") < 0)
        return nd_no_host_memory();
    const cJSON *listed = list->child;
    while (listed && strcmp(listed->valuestring, entry))
        listed = listed->next;
    const bool added = listed || cJSON_AddItemToArray(list, cJSON_CreateString(entry));
    free(entry);
    return added ? nd_ok() : nd_no_host_memory();
}

/* One checkpoint loads as the base model and as one with a head, so both names are listed. */
static nd_status skip_weight(const nd_rewrite *job, const char *name, cJSON *list)
{
    char *layer = strndup(name, strlen(name) - strlen(ND_WEIGHT_KEY));
    nd_status st = layer ? skip(job, layer, list) : nd_no_host_memory();
    if (!st.code) st = skip(job, nd_base_name(layer), list);
    free(layer);
    return st;
}

/* transformers expects four bits of every linear layer that is not in the list. */
static nd_status list_skipped(const nd_rewrite *job, cJSON *list)
{
    const char *heads = job->kind->heads;
    for (nd_word head; nd_next_word(&heads, &head);)
        ND_TRY(skip(job, head.text, list));
    for (size_t i = 0; i < job->in.count; i++) {
        const nd_stored *tensor = &job->in.tensors[i];
        if (job->fates[i] == ND_COPIED && tensor->spec.shape.rank == 2 &&
            nd_name_matches(tensor->name, "?*" ND_WEIGHT_KEY))
            ND_TRY(skip_weight(job, tensor->name, list));
    }
    return nd_ok();
}

/* ---- The settings ---- */

static nd_dtype quantized_dtype(const nd_rewrite *job)
{
    size_t i = 0;
    while (job->fates[i] != ND_CONVERTED)
        i++;
    return job->in.tensors[i].spec.dtype;
}

nd_status nd_config_add_quantization(const nd_rewrite *job, cJSON *config)
{
    const nd_options *options = job->run->options;
    if (!cJSON_IsObject(nd_member(config, ND_QUANTIZATION_KEY)))
        ND_TRY(nd_member_set(config, ND_QUANTIZATION_KEY, cJSON_CreateObject()));
    cJSON *settings = nd_member(config, ND_QUANTIZATION_KEY);
    ND_TRY(nd_member_set(settings, "quant_method", cJSON_CreateString("bitsandbytes")));
    ND_TRY(nd_member_set(settings, "load_in_4bit", cJSON_CreateTrue()));
    ND_TRY(nd_member_set(settings, "load_in_8bit", cJSON_CreateFalse()));
    ND_TRY(nd_member_set(settings, "bnb_4bit_quant_type", cJSON_CreateString(options->format)));
    ND_TRY(nd_member_set(settings, "bnb_4bit_quant_storage", cJSON_CreateString("uint8")));
    ND_TRY(nd_member_set(settings, "bnb_4bit_use_double_quant", cJSON_CreateBool(options->nested)));
    if (!nd_member(settings, COMPUTE_KEY))
        ND_TRY(nd_member_set(settings, COMPUTE_KEY,
                             cJSON_CreateString(nd_torch_dtype(quantized_dtype(job)))));
    cJSON *skipped = cJSON_CreateArray();
    ND_TRY(nd_member_set(settings, "llm_int8_skip_modules", skipped));
    return list_skipped(job, skipped);
}

nd_status nd_config_drop_quantization(const nd_rewrite *job, cJSON *config)
{
    (void)job;
    cJSON_DeleteItemFromObjectCaseSensitive(config, ND_QUANTIZATION_KEY);
    return nd_ok();
}

const char *nd_config_difference(const cJSON *ours, const cJSON *theirs)
{
    if (!nd_model_type(theirs)) return "model_type";
    for (const cJSON *setting = ours->child; setting; setting = setting->next) {
        const char *key = setting->string;
        if (key[0] == '_' || !strcmp(key, "transformers_version") ||
            !strcmp(key, ND_QUANTIZATION_KEY))
            continue;
        const cJSON *other = nd_member(theirs, key);
        if (other && !cJSON_Compare(setting, other, true)) return key;
    }
    return NULL;
}
