/* Finding algorithms and hyperparameters in the families' tables, and lists of values for those. */
#pragma once

#include "server/optim/family.h"

/* Either those that a request gives, or one for each that an algorithm has, in its rows' order. */
typedef struct {
    int count;
    struct {
        const nd_hyper_row *row;
        nd_scalar value;
    } at[ND_MAX_HYPERS];
} nd_hypers;

/* These count through every family's algorithms, and their hyperparameters with each name once.
 * Both give NULL past the end. */
const nd_algorithm_row *nd_algorithm_at(size_t index);
const nd_argument *nd_hyper_at(size_t index);

nd_status nd_algorithm_find(const char *name, const nd_algorithm_row **out);
/* Appends them all as a JSON list. */
void nd_algorithms_describe(nd_text *out);
/* The failure for a key that only other algorithms have. */
nd_status nd_algorithm_refuse(const nd_algorithm_row *algorithm, const char *key);

/* The values of those that are required are not marked as given. */
nd_hypers nd_hypers_default(const nd_algorithm_row *algorithm);
/* Replaces the algorithm's values by those in changes. One that it lacks is refused. */
nd_status nd_hypers_override(nd_hypers *values, const nd_algorithm_row *algorithm,
                             const nd_hypers *changes);
/* Checks the values against one another, and puts them as the kernels take them. */
nd_status nd_hypers_settle(const nd_hypers *values, const nd_algorithm_row *algorithm,
                           nd_settled *out);
/* The name of the first on which two lists of one algorithm differ, or NULL. */
const char *nd_hypers_differ(const nd_hypers *a, const nd_hypers *b, bool only_fixed);
/* Adds a JSON member for each that is given. */
void nd_hypers_print(const nd_hypers *values, nd_text *out);

/* Adds to a request's list from node, or if that is NULL from text. If the key is no
 * hyperparameter, the error suggests the nearest of them or of others, which end with NULL. */
nd_status nd_hypers_read(nd_hypers *values, const char *key, const cJSON *node, const char *text,
                         const char *const *others);
/* Reads a group's object, but for the key other, which may be NULL. */
nd_status nd_hypers_read_group(nd_hypers *values, const cJSON *group, const char *other);
