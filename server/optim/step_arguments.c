#include "server/optim/step_arguments.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>

#include "server/optim/definition.h"

static const nd_argument options[ND_STEP_OPTIONS + 1] = {
    [ND_STEP_NUMBER] = {"step", ND_ARGUMENT_INTEGER, .max = 0x1p63},
    [ND_GRAD_SCALE] = {"grad_scale", ND_ARGUMENT_REAL, {.real = 1}, .min = FLT_MIN, .max = FLT_MAX},
    [ND_CLIP_NORM] = {"clip_norm", ND_ARGUMENT_REAL, .max = FLT_MAX},
    [ND_CHECK] = {"check", ND_ARGUMENT_BOOL, {.flag = true}},
    [ND_RETURN] = {"return", ND_ARGUMENT_CHOICE, .choices = (const char *const[]){"params", NULL}},
    [ND_WORKER] = {"worker", ND_ARGUMENT_INTEGER, .max = ND_MAX_WORKERS - 1},
};

const nd_argument *const nd_return_argument = &options[ND_RETURN];
const nd_argument *const nd_worker_argument = &options[ND_WORKER];

static const char *const own_keys[] = {"grads", "groups", "step",   "grad_scale", "clip_norm",
                                       "check", "return", "worker", NULL};

void nd_step_arguments_open(nd_step_arguments *arguments, nd_account *host)
{
    *arguments = (nd_step_arguments){.host = {host}};
    for (int i = 0; i < ND_STEP_OPTIONS; i++)
        arguments->options[i] = options[i].fallback;
}

void nd_step_arguments_close(nd_step_arguments *arguments)
{
    nd_operands_free(&arguments->grads);
    free(arguments->groups);
    arguments->groups = NULL;
    nd_charge_refund(&arguments->host);
}

const char *nd_step_options_differ(const nd_step_arguments *a, const nd_step_arguments *b)
{
    for (int i = ND_GRAD_SCALE; i <= ND_CHECK; i++)
        if (!nd_setting_equal(options[i].kind, &a->options[i], &b->options[i]))
            return options[i].name;
    return NULL;
}

static nd_status set_groups(nd_step_arguments *arguments, const cJSON *groups)
{
    if (cJSON_IsNull(groups)) return nd_ok();
    if (arguments->groups) return nd_fail(ND_BAD_REQUEST, "groups is given twice");
    const int count = cJSON_IsArray(groups) ? cJSON_GetArraySize(groups) : 0;
    if (count == 0 || count > ND_MAX_GROUPS)
        return nd_fail(ND_BAD_ARGUMENT, "groups must be a list with an object for each group");
    ND_TRY(nd_charge_add(&arguments->host, count * sizeof *arguments->groups));
    arguments->groups = calloc(count, sizeof *arguments->groups);
    if (!arguments->groups) return nd_no_host_memory();

    for (const cJSON *group = groups->child; group; group = group->next) {
        nd_hypers *values = &arguments->groups[arguments->group_count];
        nd_status st = cJSON_IsNull(group) ? nd_ok() : nd_hypers_read_group(values, group, NULL);
        nd_status_locate(&st, "group %zu", arguments->group_count++);
        if (st.code) return st;
    }
    return nd_ok();
}

nd_status nd_step_set_json(nd_step_arguments *arguments, const cJSON *member)
{
    const int index = nd_argument_find(options, member->string);
    if (index >= 0)
        return nd_argument_from_json(&options[index], member, &arguments->options[index]);
    if (!strcmp(member->string, "groups")) return set_groups(arguments, member);
    return nd_hypers_read(&arguments->all_groups, member->string, member, NULL, own_keys);
}

nd_status nd_step_set_text(nd_step_arguments *arguments, const char *key, const char *value)
{
    const int index = nd_argument_find(options, key);
    if (index >= 0)
        return nd_argument_from_text(&options[index], value, &arguments->options[index]);
    if (!strcmp(key, "grads")) return nd_fail(ND_BAD_REQUEST, "grads belongs in the body");
    if (strcmp(key, "groups"))
        return nd_hypers_read(&arguments->all_groups, key, NULL, value, own_keys);

    nd_json json;
    nd_status st = nd_parse_json_text(value, &arguments->host, &json);
    nd_status_locate(&st, "groups");
    if (!st.code) st = set_groups(arguments, json.root);
    nd_json_free(&json);
    return st;
}
