#include "server/optim/hyper.h"

#include <string.h>

static const nd_family *const families[] = {&nd_first_order_family, &nd_microadam_family,
                                            &nd_mfac_family, NULL};

const nd_algorithm_row *nd_algorithm_at(size_t index)
{
    for (const nd_family *const *family = families; *family; family++)
        for (const nd_algorithm_row *row = (*family)->algorithms; row->name; row++)
            if (index-- == 0) return row;
    return NULL;
}

static const nd_hyper_row *first_row_named(const char *key)
{
    for (const nd_family *const *family = families; *family; family++)
        for (const nd_hyper_row *row = (*family)->hypers; row->argument.name; row++)
            if (!strcmp(key, row->argument.name)) return row;
    return NULL;
}

const nd_argument *nd_hyper_at(size_t index)
{
    for (const nd_family *const *family = families; *family; family++)
        for (const nd_hyper_row *row = (*family)->hypers; row->argument.name; row++)
            if (first_row_named(row->argument.name) == row && index-- == 0) return &row->argument;
    return NULL;
}

nd_status nd_algorithm_find(const char *name, const nd_algorithm_row **out)
{
    nd_nearest nearest = {.wanted = name};
    for (size_t i = 0; (*out = nd_algorithm_at(i)); i++) {
        if (!strcmp(name, (*out)->name)) return nd_ok();
        nd_nearest_offer(&nearest, (*out)->name);
    }
    return nd_nearest_refuse(&nearest, ND_BAD_ARGUMENT, "algorithm");
}

void nd_algorithms_describe(nd_text *out)
{
    const nd_algorithm_row *algorithm;
    nd_text_print(out, "[");
    for (size_t i = 0; (algorithm = nd_algorithm_at(i)); i++) {
        nd_text_item(out, "{\"name\": \"%s\", \"doc\": \"%s\", \"hyperparameters\": [",
                     algorithm->name, algorithm->doc);
        const nd_hypers usual = nd_hypers_default(algorithm);
        for (int k = 0; k < usual.count; k++) {
            const nd_scalar *value = &usual.at[k].value;
            nd_argument_describe(&usual.at[k].row->argument, value->given ? value : NULL, out);
        }
        nd_text_print(out, "], \"settings\": [");
        for (int id = 0; id < ND_SETTING_COUNT; id++)
            if (algorithm->settings[id].given)
                nd_argument_describe(&nd_setting_arguments[id], &algorithm->settings[id], out);
        nd_text_print(out, "]}");
    }
    nd_text_print(out, "]");
}

nd_status nd_algorithm_refuse(const nd_algorithm_row *algorithm, const char *key)
{
    const nd_hypers usual = nd_hypers_default(algorithm);
    nd_nearest nearest = {.wanted = key};
    for (int i = 0; i < usual.count; i++)
        nd_nearest_offer(&nearest, usual.at[i].row->argument.name);
    nd_status st = nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "key");
    nd_status_locate(&st, "for %s", algorithm->name);
    return st;
}

nd_hypers nd_hypers_default(const nd_algorithm_row *algorithm)
{
    const int id = nd_algorithm_id(algorithm);
    nd_hypers values = {0};
    for (const nd_hyper_row *row = algorithm->family->hypers; row->argument.name; row++) {
        if (!row->defaults[id].given) continue;
        values.at[values.count].row = row;
        values.at[values.count++].value =
            row->required >> id & 1 ? (nd_scalar){0} : row->defaults[id];
    }
    return values;
}

/* values->count if it is not there. */
static int place_of(const nd_hypers *values, const char *key)
{
    int i = 0;
    while (i < values->count && strcmp(key, values->at[i].row->argument.name))
        i++;
    return i;
}

nd_status nd_hypers_override(nd_hypers *values, const nd_algorithm_row *algorithm,
                             const nd_hypers *changes)
{
    for (int i = 0; i < changes->count; i++) {
        const char *key = changes->at[i].row->argument.name;
        const int place = place_of(values, key);
        if (place == values->count) return nd_algorithm_refuse(algorithm, key);
        values->at[place].value = changes->at[i].value;
    }
    return nd_ok();
}

/* Every list of hyperparameters holds decay rates. */
static nd_status settle_list(const nd_hyper_row *row, const nd_scalar *value,
                             const nd_algorithm_row *algorithm, double *out)
{
    const int count = row->defaults[nd_algorithm_id(algorithm)].list.count;
    if (value->list.count != count)
        return nd_fail(ND_BAD_ARGUMENT, "%s takes %d %s, not %d", algorithm->name, count,
                       row->argument.name, value->list.count);
    for (int i = 0; i < count; i++) {
        out[i] = value->list.reals[i];
        if (out[i] == 1) return nd_fail(ND_BAD_ARGUMENT, "%s must be below 1", row->argument.name);
    }
    return nd_ok();
}

nd_status nd_hypers_settle(const nd_hypers *values, const nd_algorithm_row *algorithm,
                           nd_settled *out)
{
    memset(out, 0, sizeof *out);
    for (int i = 0; i < values->count; i++) {
        const nd_hyper_row *row = values->at[i].row;
        const nd_scalar *value = &values->at[i].value;
        void *field = (char *)out + row->offset;
        if (!value->given)
            return nd_fail(ND_BAD_ARGUMENT, "%s has no default for %s; give one", algorithm->name,
                           row->argument.name);
        switch (row->argument.kind) {
        case ND_ARGUMENT_BOOL: *(bool *)field = value->flag; break;
        case ND_ARGUMENT_INTEGER: *(int64_t *)field = value->integer; break;
        case ND_ARGUMENT_REAL: *(double *)field = value->real; break;
        default: ND_TRY(settle_list(row, value, algorithm, field));
        }
    }
    if (!algorithm->family->contradiction) return nd_ok();
    const char *fault = algorithm->family->contradiction(nd_algorithm_id(algorithm), out);
    return fault ? nd_fail(ND_BAD_ARGUMENT, "%s", fault) : nd_ok();
}

const char *nd_hypers_differ(const nd_hypers *a, const nd_hypers *b, bool only_fixed)
{
    for (int i = 0; i < a->count; i++) {
        const nd_hyper_row *row = a->at[i].row;
        if (only_fixed && !row->fixed) continue;
        if (!nd_setting_equal(row->argument.kind, &a->at[i].value, &b->at[i].value))
            return row->argument.name;
    }
    return NULL;
}

void nd_hypers_print(const nd_hypers *values, nd_text *out)
{
    for (int i = 0; i < values->count; i++)
        nd_setting_print(&values->at[i].row->argument, &values->at[i].value, out);
}

static nd_status refuse_key(const char *key, const char *const *others)
{
    if (nd_argument_find(nd_setting_arguments, key) >= 0)
        return nd_fail(ND_BAD_REQUEST,
                       "%s is set for the whole optimizer, beside algorithm in its definition, and "
                       "not for a group or a step",
                       key);
    nd_nearest nearest = {.wanted = key};
    for (size_t i = 0; nd_hyper_at(i); i++)
        nd_nearest_offer(&nearest, nd_hyper_at(i)->name);
    for (; *others; others++)
        nd_nearest_offer(&nearest, *others);
    return nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "key");
}

nd_status nd_hypers_read(nd_hypers *values, const char *key, const cJSON *node, const char *text,
                         const char *const *others)
{
    const nd_hyper_row *row = first_row_named(key);
    if (!row) return refuse_key(key, others);
    const int place = place_of(values, key);
    if (place == ND_MAX_HYPERS)
        return nd_fail(ND_BAD_REQUEST, "no algorithm has all of these hyperparameters");
    nd_scalar *value = &values->at[place].value;
    ND_TRY(node ? nd_argument_from_json(&row->argument, node, value)
                : nd_argument_from_text(&row->argument, text, value));
    values->at[place].row = row;
    if (value->given && place == values->count) values->count++;
    return nd_ok();
}

nd_status nd_hypers_read_group(nd_hypers *values, const cJSON *group, const char *other)
{
    const char *const others[] = {other, NULL};
    if (!cJSON_IsObject(group))
        return nd_fail(ND_BAD_ARGUMENT, "it must be an object, not %s", nd_json_kind(group));
    for (const cJSON *member = group->child; member; member = member->next)
        if (!other || strcmp(member->string, other))
            ND_TRY(nd_hypers_read(values, member->string, member, NULL, others));
    return nd_ok();
}
