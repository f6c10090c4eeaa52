/* The kinds of model that transformers is known to load and run in four bits. */
#pragma once

#include "clients/cli/checkpoint/document.h"

/* Each list has a space between its words. */
typedef struct {
    const char *model_types;
    /* Patterns for how the names end of the layers that are quantized. transformers must build
     * each as a plain Linear or Conv1D, never read its weight itself, and not rename it. */
    const char *linear;
    /* The linear layers that some class of the kind puts after the blocks. A checkpoint may lack
     * them, as it lacks a tied head, or a task's head that is yet to be trained. */
    const char *heads;
    bool conv1d;
    const char *unless; /* a switch of the config under which the model reads the weights itself */
} nd_kind;

/* NULL if it has none, and so is not a config of transformers. */
const char *nd_model_type(const cJSON *config);
/* NULL if the kind is not known. */
const nd_kind *nd_kind_of(const cJSON *config);
bool nd_kind_quantizes(const nd_kind *kind, const char *tensor_name);

/* A layer's name in the base model, which is the name less a prefix such as "transformer.". */
const char *nd_base_name(const char *name);

typedef struct {
    char text[64];
} nd_word;

/* Takes the first word off *list. False if there is none. */
bool nd_next_word(const char **list, nd_word *out);
