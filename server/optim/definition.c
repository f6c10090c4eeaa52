#include "server/optim/definition.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/core/memory.h"
#include "server/core/names.h"

/* What an optimizer and each of its groups are charged, with their text in a listing or a save. */
#define OPTIMIZER_RECORD_BYTES (8 * ND_KIB)
#define GROUP_RECORD_BYTES (sizeof(nd_group_definition) + ND_KIB)

/* ---- Reading ---- */

static const cJSON *member_named(const cJSON *object, const char *key)
{
    const cJSON *member = nd_json_member(object, key);
    return cJSON_IsNull(member) ? NULL : member;
}

static nd_status read_keys(const cJSON *json, nd_scalar *settings, nd_hypers *hypers)
{
    const char *own_keys[3 + ND_SETTING_COUNT + 1] = {"algorithm", "params", "groups"};
    for (int id = 0; id < ND_SETTING_COUNT; id++)
        own_keys[3 + id] = nd_setting_arguments[id].name;
    for (const cJSON *member = json->child; member; member = member->next) {
        const char *key = member->string;
        const int id = nd_argument_find(nd_setting_arguments, key);
        if (id >= 0)
            ND_TRY(nd_argument_from_json(&nd_setting_arguments[id], member, &settings[id]));
        else if (strcmp(key, "algorithm") && strcmp(key, "params") && strcmp(key, "groups"))
            ND_TRY(nd_hypers_read(hypers, key, member, NULL, own_keys));
    }
    return nd_ok();
}

static nd_status settle_settings(const nd_scalar *given, nd_definition *out)
{
    const nd_algorithm_row *algorithm = out->algorithm;
    for (int id = 0; id < ND_SETTING_COUNT; id++) {
        if (given[id].given && !algorithm->settings[id].given)
            return nd_algorithm_refuse(algorithm, nd_setting_arguments[id].name);
        out->settings[id] = given[id].given ? given[id] : algorithm->settings[id];
    }
    const char *reason = algorithm->family->why_not_8bit;
    if (!reason || out->settings[ND_SET_STATE].choice == ND_STATE_FP32) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s has no 8-bit state: %s", algorithm->name, reason);
}

static nd_status read_settings(const cJSON *json, nd_definition *out)
{
    nd_scalar settings[ND_SETTING_COUNT] = {0};
    nd_hypers hypers = {0};
    ND_TRY(read_keys(json, settings, &hypers));
    const cJSON *algorithm = member_named(json, "algorithm");
    if (!cJSON_IsString(algorithm))
        return nd_fail(ND_BAD_ARGUMENT, "algorithm must be given, as a name like \"adamw\"");
    ND_TRY(nd_algorithm_find(algorithm->valuestring, &out->algorithm));
    ND_TRY(settle_settings(settings, out));
    out->shared = nd_hypers_default(out->algorithm);
    return nd_hypers_override(&out->shared, out->algorithm, &hypers);
}

static nd_status read_names(const cJSON *names, nd_definition *out)
{
    nd_shape empty;
    const bool is_empty_list = names && !nd_json_shape(names, &empty).code && empty.rank == 0;
    if (is_empty_list) return nd_ok(); /* torch allows a group of none */
    if (!names || !cJSON_IsArray(names) || nd_json_is_bulk(names))
        return nd_fail(ND_BAD_ARGUMENT, "params must be a list of buffer names");

    for (const cJSON *name = names->child; name; name = name->next) {
        if (!cJSON_IsString(name))
            return nd_fail(ND_BAD_ARGUMENT, "params must hold names, not %s", nd_json_kind(name));
        ND_TRY(nd_check_buffer_name(name->valuestring));
        ND_TRY(nd_charge_add(&out->record, nd_record_bytes(name->valuestring)));
        nd_member *member = &out->members[out->member_count++];
        *member = (nd_member){strdup(name->valuestring), out->group_count};
        if (!member->name) return nd_no_host_memory();
    }
    return nd_ok();
}

/* Without has_groups, group is the definition itself, whose hyperparameters have been read. */
static nd_status read_group(const cJSON *group, nd_definition *out)
{
    nd_hypers given = {0};
    if (out->has_groups) ND_TRY(nd_hypers_read_group(&given, group, "params"));
    nd_group_definition *made = &out->groups[out->group_count];
    *made = (nd_group_definition){.hypers = out->shared, .first = out->member_count};
    snprintf(made->name, sizeof made->name, ND_GROUP_PREFIX "%zu", out->group_count);
    ND_TRY(nd_hypers_override(&made->hypers, out->algorithm, &given));
    ND_TRY(nd_hypers_settle(&made->hypers, out->algorithm, &made->settled));
    ND_TRY(read_names(member_named(group, "params"), out));
    made->end = out->member_count;
    out->group_count++;
    return nd_ok();
}

static nd_status read_groups(const cJSON *json, nd_definition *out)
{
    const cJSON *groups = member_named(json, "groups");
    out->has_groups = groups != NULL;
    if (out->has_groups == (member_named(json, "params") != NULL))
        return nd_fail(ND_BAD_ARGUMENT, "give either params or groups");
    if (groups && (!cJSON_IsArray(groups) || nd_json_is_bulk(groups)))
        return nd_fail(ND_BAD_ARGUMENT, "groups must be a list of objects, each with params");

    const cJSON *first = groups ? groups->child : json;
    size_t group_count = 0, name_count = 0;
    for (const cJSON *group = first; group; group = group->next) {
        group_count++;
        name_count += (size_t)cJSON_GetArraySize(member_named(group, "params"));
    }
    if (group_count > ND_MAX_GROUPS)
        return nd_fail(ND_TOO_LARGE, "an optimizer may have at most %d groups", ND_MAX_GROUPS);
    ND_TRY(nd_charge_add(&out->record, OPTIMIZER_RECORD_BYTES + group_count * GROUP_RECORD_BYTES));
    out->groups = calloc(group_count + 1, sizeof *out->groups);
    out->members = calloc(name_count + 1, sizeof *out->members);
    out->by_name = calloc(name_count + 1, sizeof(nd_member *));
    if (!out->groups || !out->members || !out->by_name) return nd_no_host_memory();

    for (const cJSON *group = first; group; group = group->next) {
        nd_status st = read_group(group, out);
        if (groups) nd_status_locate(&st, "group %zu", out->group_count);
        if (st.code) return st;
    }
    return nd_ok();
}

static int compare_members(const void *a, const void *b)
{
    return strcmp((*(nd_member *const *)a)->name, (*(nd_member *const *)b)->name);
}

/* A state file names a parameter's arrays P:ARRAY, which must not be another parameter's name. */
static nd_status check_unambiguous(const nd_definition *definition, const char *name)
{
    char owner[ND_MAX_BUFFER_NAME + 1];
    const char *colon = strrchr(name, ':');
    if (!colon) return nd_ok();
    memcpy(owner, name, colon - name);
    owner[colon - name] = '\0';
    if (nd_definition_find(definition, owner) < 0) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "the parameter \"%.150s\" would pass for state of \"%.150s\"",
                   name, owner);
}

static nd_status index_members(nd_definition *out)
{
    const size_t count = out->member_count;
    if (count == 0) return nd_fail(ND_BAD_ARGUMENT, "an optimizer needs at least one parameter");
    for (size_t i = 0; i < count; i++)
        out->by_name[i] = &out->members[i];
    qsort(out->by_name, count, sizeof(nd_member *), compare_members);
    for (size_t i = 0; i < count; i++) {
        if (i > 0 && !compare_members(&out->by_name[i - 1], &out->by_name[i]))
            return nd_fail(ND_BAD_ARGUMENT,
                           "the parameter \"%s\" is listed twice; list tied weights once",
                           out->by_name[i]->name);
        ND_TRY(check_unambiguous(out, out->by_name[i]->name));
    }
    return nd_ok();
}

nd_status nd_definition_read(const cJSON *json, nd_account *records, nd_definition *out)
{
    *out = (nd_definition){.record = {records}};
    if (!cJSON_IsObject(json))
        return nd_fail(ND_BAD_REQUEST, "an optimizer's definition is a JSON object, like "
                                       "{\"algorithm\": \"adamw\", \"params\": [\"w\"]}");
    ND_TRY(read_settings(json, out));
    ND_TRY(read_groups(json, out));
    return index_members(out);
}

nd_status nd_definition_regroup(const nd_definition *old, const cJSON *json, nd_definition *out)
{
    *out = (nd_definition){old->algorithm, .shared = old->shared, .record = {old->record.account}};
    memcpy(out->settings, old->settings, sizeof out->settings);
    if (!cJSON_IsObject(json) || cJSON_GetArraySize(json) != 1 || !member_named(json, "groups"))
        return nd_fail(ND_BAD_REQUEST,
                       "the body is a JSON object with groups and no other key, like "
                       "{\"groups\": [{\"params\": [\"w\"]}, {\"params\": [\"v\"]}]}");
    ND_TRY(read_groups(json, out));
    return index_members(out);
}

void nd_definition_free(nd_definition *definition)
{
    for (size_t i = 0; i < definition->member_count; i++)
        free(definition->members[i].name);
    free(definition->members);
    free(definition->by_name);
    free(definition->groups);
    nd_charge_refund(&definition->record);
    *definition = (nd_definition){0};
}

/* ---- Comparing ---- */

ptrdiff_t nd_definition_find(const nd_definition *definition, const char *name)
{
    const nd_member *wanted = &(nd_member){.name = (char *)name};
    nd_member **found = bsearch(&wanted, definition->by_name, definition->member_count,
                                sizeof(nd_member *), compare_members);
    return found ? *found - definition->members : -1;
}

static const char *first_missing(const nd_definition *from, const nd_definition *in)
{
    for (size_t i = 0; i < from->member_count; i++)
        if (nd_definition_find(in, from->members[i].name) < 0) return from->members[i].name;
    return NULL;
}

ptrdiff_t nd_definition_find_group(const nd_definition *definition, size_t group,
                                   const nd_definition *other)
{
    const size_t first = definition->groups[group].first, end = definition->groups[group].end;
    const ptrdiff_t at =
        first < end ? nd_definition_find(other, definition->members[first].name) : -1;
    if (at < 0) return -1;
    const nd_group_definition *found = &other->groups[other->members[at].group];
    if (found->end - found->first != end - first) return -1;
    for (size_t i = 0; i < end - first; i++)
        if (strcmp(definition->members[first + i].name, other->members[found->first + i].name))
            return -1;
    return found - other->groups;
}

const char *nd_definition_first_moved(const nd_definition *a, const nd_definition *b)
{
    for (size_t i = 0; i < a->member_count; i++)
        if (i == b->member_count || a->members[i].group != b->members[i].group ||
            strcmp(a->members[i].name, b->members[i].name))
            return a->members[i].name;
    return NULL;
}

nd_status nd_definition_check_growth(const nd_definition *kept, const nd_definition *wanted,
                                     bool whole_groups)
{
    const char *name = first_missing(kept, wanted);
    if (name)
        return nd_fail(
            ND_CONFLICT,
            "the groups leave out \"%.200s\"; list the optimizer's parameters as well as "
            "the new ones",
            name);
    for (size_t group = 0; whole_groups && group < kept->group_count; group++)
        if (kept->groups[group].first < kept->groups[group].end &&
            nd_definition_find_group(kept, group, wanted) < 0)
            return nd_fail(ND_CONFLICT,
                           "the window of group %zu has begun, so its parameters and their order "
                           "cannot change; put new parameters in groups of their own",
                           group);
    return nd_ok();
}

static nd_status find_misfit(const nd_definition *kept, const nd_definition *wanted)
{
    if (kept->algorithm != wanted->algorithm)
        return nd_fail(ND_CONFLICT, "its algorithm is %s, not %s", kept->algorithm->name,
                       wanted->algorithm->name);
    ND_TRY(nd_settings_check_fit(kept->settings, wanted->settings));

    const char *name = first_missing(kept, wanted);
    if (name) return nd_fail(ND_CONFLICT, "it also has the parameter \"%s\"", name);
    if ((name = first_missing(wanted, kept)))
        return nd_fail(ND_CONFLICT,
                       "it has no parameter \"%.200s\"; to add parameters and keep its state, use "
                       "PUT /v1/optimizers/NAME/groups, or add_group in Python",
                       name);
    if (!kept->algorithm->family->groups) return nd_ok();

    if (kept->group_count != wanted->group_count)
        return nd_fail(ND_CONFLICT, "it keeps state for %zu groups, not %zu", kept->group_count,
                       wanted->group_count);
    name = nd_definition_first_moved(kept, wanted);
    if (!name) return nd_ok();
    return nd_fail(ND_CONFLICT,
                   "its state depends on the groups and their order, in which \"%.200s\" has moved",
                   name);
}

nd_status nd_definition_check_fit(const nd_definition *kept, const nd_definition *wanted)
{
    const nd_status misfit = find_misfit(kept, wanted);
    if (!misfit.code) return misfit;
    return nd_fail(ND_CONFLICT,
                   "an optimizer of this name exists, and %s; to start anew, delete it",
                   misfit.message);
}

/* ---- Printing ---- */

void nd_definition_print_params(const nd_definition *definition, size_t first, size_t end,
                                nd_text *out)
{
    nd_text_item(out, "\"params\": [");
    for (size_t i = first; i < end; i++)
        nd_text_string(out, definition->members[i].name);
    nd_text_print(out, "]");
}

void nd_definition_print(const nd_definition *definition, nd_text *out)
{
    nd_text_member(out, "algorithm", definition->algorithm->name);
    for (int id = 0; id < ND_SETTING_COUNT; id++)
        nd_setting_print(&nd_setting_arguments[id], &definition->settings[id], out);
    nd_hypers_print(&definition->shared, out);
    if (!definition->has_groups) {
        nd_definition_print_params(definition, 0, definition->member_count, out);
        return;
    }
    nd_text_item(out, "\"groups\": [");
    for (size_t i = 0; i < definition->group_count; i++) {
        const nd_group_definition *group = &definition->groups[i];
        nd_text_item(out, "{");
        nd_definition_print_params(definition, group->first, group->end, out);
        nd_hypers_print(&group->hypers, out);
        nd_text_print(out, "}");
    }
    nd_text_print(out, "]");
}
