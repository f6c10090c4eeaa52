/* What a user says an optimizer is: its algorithm, its settings, and its groups of
 * parameters. A definition that has been read is consistent, but has met no buffer yet. */
#pragma once

#include "server/optim/hyper.h"

enum { ND_MAX_GROUPS = 16384 };

typedef struct {
    char *name;
    size_t group;
} nd_member;

/* A group's state is named by this and its number. No buffer's name starts with a slash. */
#define ND_GROUP_PREFIX "/group"

typedef struct {
    char name[sizeof ND_GROUP_PREFIX + 20];
    nd_hypers hypers; /* a value for each that the algorithm has */
    nd_settled settled;
    size_t first, end; /* its members */
} nd_group_definition;

typedef struct {
    const nd_algorithm_row *algorithm;
    nd_scalar settings[ND_SETTING_COUNT]; /* given are all the algorithm's */

    nd_hypers shared; /* as given beside the groups, or by default */
    bool has_groups;  /* otherwise there is one, made of "params" */
    nd_group_definition *groups;
    size_t group_count;

    nd_member *members; /* in the order given, so group by group */
    size_t member_count;
    nd_member **by_name;

    nd_charge record; /* for all of this, and for the optimizer that has it */
} nd_definition;

static inline int nd_definition_workers(const nd_definition *definition)
{
    return (int)definition->settings[ND_SET_WORKERS].integer;
}

/* Charges records, unless that is NULL. The caller ends *out with nd_definition_free, whatever the
 * outcome. */
nd_status nd_definition_read(const cJSON *json, nd_account *records, nd_definition *out);
/* The same for {"groups": [...]}, which takes the place of old's groups. */
nd_status nd_definition_regroup(const nd_definition *old, const cJSON *json, nd_definition *out);
/* Leaves it at {0}. */
void nd_definition_free(nd_definition *definition);

/* The index of the member of that name, or -1. */
ptrdiff_t nd_definition_find(const nd_definition *definition, const char *name);
/* The index of the group in other that has the same members in the same order, or -1. An empty
 * group matches none. */
ptrdiff_t nd_definition_find_group(const nd_definition *definition, size_t group,
                                   const nd_definition *other);
/* The first of a's members that b has in another place or group, or NULL. */
const char *nd_definition_first_moved(const nd_definition *a, const nd_definition *b);
/* conflict unless wanted has all of kept's parameters and, with whole_groups, all its groups. */
nd_status nd_definition_check_growth(const nd_definition *kept, const nd_definition *wanted,
                                     bool whole_groups);
/* conflict unless state kept under the one definition would fit the other. */
nd_status nd_definition_check_fit(const nd_definition *kept, const nd_definition *wanted);

/* Appends the members of a JSON object that nd_definition_read would take, without its braces. */
void nd_definition_print(const nd_definition *definition, nd_text *out);
/* Adds "params" to an open object, with the names of the members from first up to end. */
void nd_definition_print_params(const nd_definition *definition, size_t first, size_t end,
                                nd_text *out);
