/* The algorithms that an optimizer can have, and their hyperparameters, as tables. */
#pragma once

#include "kernels/optim/first_order/algorithm.h"
#include "server/optim/setting.h"

typedef enum {
    ND_LR,
    ND_BETAS,
    ND_EPS,
    ND_WEIGHT_DECAY,
    ND_MOMENTUM,
    ND_DAMPENING,
    ND_NESTEROV,
    ND_AMSGRAD,
    ND_DECOUPLED_WEIGHT_DECAY,
    ND_ALPHA,
    ND_CENTERED,
    ND_LR_DECAY,
    ND_INITIAL_ACCUMULATOR,
    ND_T_ALPHA,
    ND_T_BETA3,
    ND_DAMP,
    ND_MAXIMIZE,
    ND_SKIP_ZEROS,
    ND_MAX_UNORM,
    ND_PERCENTILE_CLIPPING,
    ND_HYPER_COUNT
} nd_hyper_id;

/* Every algorithm's together, since a step is read before its optimizer is known. Ends with a row
 * that has no name. */
extern const nd_argument nd_hyper_arguments[ND_HYPER_COUNT + 1];

/* Values for some of them: those that are marked as given. */
typedef struct {
    nd_scalar at[ND_HYPER_COUNT];
} nd_hypers;

typedef struct nd_family nd_family;

typedef struct {
    const char *name;
    const char *doc;
    const nd_family *family;
    nd_algorithm id; /* within the first-order family */
    /* Of both, it has exactly those that are given. */
    nd_scalar settings[ND_SETTING_COUNT];
    nd_hypers defaults;
    unsigned required; /* a bit for each hyperparameter whose default does not count */
} nd_algorithm_row;

nd_status nd_algorithm_find(const char *name, const nd_algorithm_row **out);
/* Appends the whole table as a JSON list. */
void nd_algorithms_describe(nd_text *out);
/* The failure for a key that only other algorithms have. */
nd_status nd_algorithm_refuse(const nd_algorithm_row *algorithm, const char *key);

/* The algorithm's defaults, without those that are required. */
nd_hypers nd_hypers_default(const nd_algorithm_row *algorithm);
/* Replaces values by those that are given in changes. One that the algorithm lacks is refused. */
nd_status nd_hypers_override(nd_hypers *values, const nd_algorithm_row *algorithm,
                             const nd_hypers *changes);
/* Checks the values against one another, and puts them as the kernels take them. */
nd_status nd_hypers_settle(const nd_hypers *values, const nd_algorithm_row *algorithm,
                           nd_hyper *out);
/* The name of the first whose values differ, or NULL. */
const char *nd_hypers_differ(const nd_hypers *a, const nd_hypers *b);
/* Appends `, "name": value` for each that is given. */
void nd_hypers_print(const nd_hypers *values, nd_text *out);

/* Reads a member of a JSON object that should be a hyperparameter. If it is none, the error
 * suggests the nearest of them or of others, which end with NULL. */
nd_status nd_hypers_read_json(nd_hypers *values, const cJSON *member, const char *const *others);
nd_status nd_hypers_read_text(nd_hypers *values, const char *key, const char *text,
                              const char *const *others);
