/* optimizer define, show, ls, rm, export and import. */
#include <inttypes.h>

#include "clients/cli/commands.h"

typedef struct {
    numd_definition *definition;
    size_t count;
} gathering;

static bool ends_with(const char *text, const char *end)
{
    const size_t length = strlen(text);
    return length >= strlen(end) && !strcmp(text + length - strlen(end), end);
}

static void gather_param(void *context, const char *name, const numd_tensor *description)
{
    gathering *found = context;
    if (ends_with(name, ".grad") || !nd_dtype_is_float((nd_dtype)description->dtype)) return;
    numd_definition_param(found->definition, name);
    found->count++;
}

static nd_status add_params_under(const nd_invocation *run, numd_definition *definition,
                                  const char *prefix)
{
    gathering found = {definition};
    ND_TRY(nd_outcome(numd_list(run->client, prefix, gather_param, &found)));
    if (found.count) return nd_ok();
    return nd_fail(ND_NOT_FOUND, "no buffer of floats has a name that starts with \"%s\"", prefix);
}

static nd_status add_word(const nd_invocation *run, numd_definition *definition, const char *word)
{
    if (*word == '@') {
        numd_definition_param(definition, word + 1);
    } else if (!strcmp(word, "+")) {
        numd_definition_group(definition);
    } else if (strchr(word, '=')) {
        const nd_pair pair = nd_pair_split(word);
        numd_definition_text(definition, pair.key, pair.value);
    } else if (ends_with(word, "/")) {
        return add_params_under(run, definition, word);
    } else {
        numd_definition_param(definition, word);
    }
    return nd_ok();
}

/* Tells where the optimizer stands, and closes it. */
static nd_status report(const nd_invocation *run, numd_optimizer *optimizer, nd_status st)
{
    if (!st.code)
        printf("%s is at step %" PRId64 "\n", run->operands[0], numd_optimizer_steps(optimizer));
    numd_optimizer_close(optimizer);
    return st;
}

nd_status nd_command_optimizer_define(const nd_invocation *run)
{
    numd_definition *definition;
    numd_optimizer *optimizer = NULL;
    nd_status st = nd_outcome(numd_definition_new(run->operands[1], &definition));
    for (int i = 2; !st.code && i < run->operand_count; i++)
        st = add_word(run, definition, run->operands[i]);
    if (!st.code)
        st = nd_outcome(
            numd_optimizer_define(run->client, run->operands[0], definition, &optimizer));
    numd_definition_free(definition);
    return report(run, optimizer, st);
}

nd_status nd_command_optimizer_import(const nd_invocation *run)
{
    numd_optimizer *optimizer;
    const unsigned flags = run->options->paged ? NUMD_IMPORT_PAGED : 0;
    const nd_status st = nd_outcome(
        numd_optimizer_import(run->client, run->operands[0], run->operands[1], flags, &optimizer));
    return report(run, optimizer, st);
}

static nd_status with_optimizer(const nd_invocation *run, const char *name,
                                numd_status (*act)(const nd_invocation *, numd_optimizer *))
{
    numd_optimizer *optimizer;
    numd_status status = numd_optimizer_attach(run->client, name, &optimizer);
    if (!status) status = act(run, optimizer);
    const nd_status st = nd_outcome(status);
    numd_optimizer_close(optimizer);
    return st;
}

static numd_status show(const nd_invocation *run, numd_optimizer *optimizer)
{
    (void)run;
    return numd_optimizer_describe(optimizer, nd_print_fact, NULL);
}

nd_status nd_command_optimizer_show(const nd_invocation *run)
{
    return with_optimizer(run, run->operands[0], show);
}

static numd_status save(const nd_invocation *run, numd_optimizer *optimizer)
{
    const unsigned flags = run->options->params ? NUMD_EXPORT_PARAMS : 0;
    return numd_optimizer_export(optimizer, run->operands[1], flags);
}

nd_status nd_command_optimizer_export(const nd_invocation *run)
{
    return with_optimizer(run, run->operands[0], save);
}

static numd_status discard(const nd_invocation *run, numd_optimizer *optimizer)
{
    (void)run;
    return numd_optimizer_delete(optimizer);
}

nd_status nd_command_optimizer_remove(const nd_invocation *run)
{
    for (int i = 0; i < run->operand_count; i++)
        ND_TRY(with_optimizer(run, run->operands[i], discard));
    return nd_ok();
}

static void print_row(void *context, const char *name, const char *algorithm, int64_t steps)
{
    (void)context;
    printf("%-24s  %-11s  step %" PRId64 "\n", name, algorithm, steps);
}

nd_status nd_command_optimizer_list(const nd_invocation *run)
{
    return nd_outcome(numd_optimizer_list(run->client, print_row, NULL));
}
