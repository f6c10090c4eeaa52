#include "clients/cli/checkpoint/layers.h"

#include <fnmatch.h>

bool nd_name_matches(const char *name, const char *pattern)
{
    return fnmatch(pattern, name, 0) == 0;
}

bool nd_name_ends_in(const char *name, const char *pattern)
{
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.'))
        if (nd_name_matches(dot + 1, pattern)) return true;
    return nd_name_matches(name, pattern);
}

bool nd_marks_quantized(const char *name)
{
    return strstr(name, ND_STATE_KEY) || nd_name_matches(name, "*" ND_ROW_ABSMAX_KEY) ||
           nd_name_matches(name, "*.qweight");
}

/* patterns ends with NULL. They are for the layer's own name, such as "wte" in "model.wte.weight";
 * for a member of a list, that is the list's. */
static bool is_layer_among(const char *name, const char *const *patterns)
{
    const char *end = strrchr(name, '.'), *start = end;
    if (!end) return false;
    for (;; end = --start) {
        while (start > name && start[-1] != '.')
            start--;
        if (start == name || start + strspn(start, "0123456789") != end) break;
    }
    char layer[128];
    snprintf(layer, sizeof layer, "%.*s", (int)(end - start), start);
    while (*patterns && !nd_name_matches(layer, *patterns))
        patterns++;
    return *patterns;
}

const char *nd_why_left_alone(const char *name)
{
    static const char *const embeddings[] = {"*emb",    "*embed",   "*embedding", "*embeddings",
                                             "embed_*", "wte",      "wpe",        "shared",
                                             "*_token", "*_tokens", "*_bias",     NULL};
    static const char *const norms[] = {"*[Nn]orm", "*[Nn]orm[0-9]", "ln", "ln_*", NULL};
    static const char *const heads[] = {"head",  "*_head",     "embed_out",       "classifier",
                                        "score", "qa_outputs", "vocab_projector", NULL};
    if (is_layer_among(name, heads) || !strcmp(name, "output.weight") ||
        !strcmp(name, "proj_out.weight") || nd_name_ends_in(name, "predictions.decoder.weight") ||
        nd_name_ends_in(name, "lm_head.decoder.weight"))
        return "the output head";
    if (is_layer_among(name, embeddings)) return "an embedding";
    return is_layer_among(name, norms) ? "a norm" : NULL;
}

bool nd_has_conv1d_name(const char *name)
{
    return is_layer_among(name, (const char *const[]){"c_attn", "q_attn", "c_fc", "c_proj", NULL});
}

/* GPT-2 has query, key and value side by side, in a block whose perceptron has its names too. Its
 * blocks have no linear layer with another name. */
nd_conv1d_sign nd_conv1d_sign_of(const nd_checkpoint *checkpoint, const char *name,
                                 const nd_shape *shape)
{
    static const char attention[] = "attn.c_attn.weight";
    if (shape->rank != 2 || !nd_name_ends_in(name, "weight") || nd_why_left_alone(name))
        return ND_NO_SIGN;
    if (!nd_has_conv1d_name(name)) return ND_LINEAR;
    if (!nd_name_ends_in(name, attention)) return ND_EITHER;
    const nd_key perceptron = {name, strlen(name) - strlen(attention), "mlp.c_fc.weight"};
    if (!nd_checkpoint_find(checkpoint, perceptron)) return ND_EITHER;
    return shape->dims[1] == 3 * shape->dims[0] ? ND_CONV1D : ND_LINEAR;
}
