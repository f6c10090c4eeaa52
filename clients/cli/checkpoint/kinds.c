#include "clients/cli/checkpoint/kinds.h"

#include "clients/cli/checkpoint/layers.h"

#define LLAMA_LAYERS "self_attn.*_proj mlp.*_proj"
#define TASK_HEADS " classifier qa_outputs"
#define DECODER_HEADS "lm_head score" TASK_HEADS

/* tests/python/client/test_models.py runs a model of every type in this table. */
static const nd_kind kinds[] = {
    {"llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi3", LLAMA_LAYERS, DECODER_HEADS},
    {"olmo olmo2 granite cohere stablelm smollm3", LLAMA_LAYERS, DECODER_HEADS},
    {"phi opt", "self_attn.*_proj self_attn.dense fc[12] project_in project_out", DECODER_HEADS},
    {"gpt2", "[cq]_attn c_proj c_fc", DECODER_HEADS " multiple_choice_head", .conv1d = true},
    {"gpt_bigcode starcoder2 gpt_neo gptj", "*attn.*_proj c_attn c_proj c_fc fc_in fc_out",
     DECODER_HEADS},
    {"gpt_neox bloom", "query_key_value *attention.dense mlp.dense_*", DECODER_HEADS " embed_out",
     .unless = "slow_but_exact"},
    {"bert roberta xlm-roberta",
     "self.query self.key self.value output.dense intermediate.dense pooler.dense transform.dense "
     "lm_head.dense",
     "pooler.dense cls.predictions.transform.dense cls.predictions.decoder cls.seq_relationship "
     "lm_head.dense lm_head.decoder" TASK_HEADS},
    {"distilbert", "attention.*_lin ffn.lin[12] vocab_transform",
     "vocab_transform vocab_projector pre_classifier" TASK_HEADS},
    /* transformers keeps T5's wo in floats, whatever the config says. */
    {"t5", "*Attention.[qkvo] wi wi_[01]", "lm_head classification_head" TASK_HEADS},
};

bool nd_next_word(const char **list, nd_word *out)
{
    const size_t length = strcspn(*list, " ");
    snprintf(out->text, sizeof out->text, "%.*s", (int)length, *list);
    *list += length + strspn(*list + length, " ");
    return length;
}

const char *nd_model_type(const cJSON *config)
{
    return cJSON_GetStringValue(nd_member(config, "model_type"));
}

const nd_kind *nd_kind_of(const cJSON *config)
{
    const char *type = nd_model_type(config);
    nd_word word;
    for (const nd_kind *kind = kinds; type && kind < kinds + ND_COUNT(kinds); kind++)
        for (const char *list = kind->model_types; nd_next_word(&list, &word);)
            if (!strcmp(word.text, type)) return kind;
    return NULL;
}

bool nd_kind_quantizes(const nd_kind *kind, const char *tensor_name)
{
    nd_word word;
    for (const char *list = kind->linear; nd_next_word(&list, &word);) {
        char pattern[sizeof word.text + sizeof ND_WEIGHT_KEY];
        snprintf(pattern, sizeof pattern, "%s" ND_WEIGHT_KEY, word.text);
        if (nd_name_ends_in(tensor_name, pattern)) return true;
    }
    return false;
}

const char *nd_base_name(const char *name)
{
    const char *list = "model. transformer. gpt_neox. bert. roberta. distilbert.";
    for (nd_word prefix; nd_next_word(&list, &prefix);)
        if (!strncmp(name, prefix.text, strlen(prefix.text))) return name + strlen(prefix.text);
    return name;
}
