/* step NAME [FILE] [KEY=VALUE...] */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "clients/cli/commands.h"

typedef struct {
    const nd_invocation *run;
    const char *prefix;
    numd_optimizer *optimizer;
    numd_step *step;
    nd_tensor_list gradients; /* the step borrows their data */
} stepping;

typedef struct {
    char first[256];
    size_t count;
} param_names;

static bool has_file(const nd_invocation *run)
{
    return run->operand_count > 1 &&
           (!strchr(run->operands[1], '=') || access(run->operands[1], F_OK) == 0);
}

nd_status nd_command_step_check(const nd_invocation *run)
{
    return nd_check_pairs(run, 1 + has_file(run));
}

/* Text has no vectors, so a column or a row stands for one. */
static void flatten_to_fit(numd_tensor *gradient, const numd_tensor *param)
{
    if (gradient->rank != 2 || param->rank > 1) return;
    const int64_t rows = gradient->shape[0], columns = gradient->shape[1];
    if (ND_MIN(rows, columns) != 1 || rows * columns != (param->rank ? param->shape[0] : 1)) return;
    gradient->rank = param->rank;
    gradient->shape[0] = param->shape[0];
}

static void add_fitted(stepping *s, const char *param, numd_tensor gradient)
{
    numd_tensor description;
    /* If there is no such buffer, the step itself reports it. */
    if (!numd_describe(s->run->client, param, &description))
        flatten_to_fit(&gradient, &description);
    numd_step_tensor(s->step, param, &gradient);
}

static void note_param(void *context, const char *key, const char *value)
{
    param_names *names = context;
    if (!strncmp(key, "params.", 7) && names->count++ == 0)
        snprintf(names->first, sizeof names->first, "%s", value);
}

static nd_status add_unnamed(stepping *s, numd_tensor gradient)
{
    param_names names = {0};
    ND_TRY(nd_outcome(numd_optimizer_describe(s->optimizer, note_param, &names)));
    if (names.count != 1)
        return nd_fail(ND_BAD_ARGUMENT,
                       "%s is one unnamed tensor, but the optimizer has %zu parameters; say whose "
                       "gradient it is, as in %s=FILE",
                       s->run->operands[1], names.count, names.first);
    add_fitted(s, names.first, gradient);
    return nd_ok();
}

static nd_read_options gradient_reading(const stepping *s)
{
    nd_read_options reading = s->run->options->reading;
    reading.shape_is_checked = true;
    return reading;
}

static nd_status add_file(stepping *s)
{
    ND_TRY(nd_load_file(s->run, s->run->operands[1], gradient_reading(s), &s->gradients));
    const nd_named_tensor *items = s->gradients.items;
    if (s->gradients.count == 1 && !*items->name) return add_unnamed(s, items->tensor);

    nd_text name = {0};
    for (size_t i = 0; !name.failed && i < s->gradients.count; i++) {
        name.length = 0;
        nd_text_print(&name, "%s%s", s->prefix, items[i].name);
        if (!name.failed) numd_step_tensor(s->step, name.data, &items[i].tensor);
    }
    const nd_status st = nd_text_status(&name);
    nd_text_free(&name);
    return st;
}

static nd_status add_pair(stepping *s, const char *operand)
{
    const nd_pair pair = nd_pair_split(operand);
    if (*pair.value == '@') {
        numd_step_buffer(s->step, pair.key, pair.value + 1);
    } else if (nd_names_file(pair.value)) {
        numd_tensor gradient;
        ND_TRY(nd_load_input(s->run, pair.value, pair.key, gradient_reading(s), &gradient));
        ND_TRY(nd_tensor_list_add(&s->gradients, pair.key, gradient));
        add_fitted(s, pair.key, gradient);
    } else {
        numd_step_text(s->step, pair.key, pair.value);
    }
    return nd_ok();
}

static nd_status fill_in(stepping *s)
{
    const nd_invocation *run = s->run;
    const bool from_file = has_file(run);
    ND_TRY(nd_outcome(numd_optimizer_attach(run->client, run->operands[0], &s->optimizer)));
    ND_TRY(nd_outcome(numd_step_new(s->optimizer, &s->step)));
    if (from_file) ND_TRY(add_file(s));
    for (int i = 1 + from_file; i < run->operand_count; i++)
        ND_TRY(add_pair(s, run->operands[i]));
    if (run->options->output) numd_step_return_params(s->step);
    return nd_ok();
}

static void print_outcome(FILE *out, numd_step_outcome outcome)
{
    fprintf(out, "step %" PRId64 "%s", outcome.step, outcome.applied ? "" : " was applied already");
    if (!isnan(outcome.grad_norm)) fprintf(out, ", grad_norm %.7g", outcome.grad_norm);
    fputc('\n', out);
}

static nd_status deliver_params(const stepping *s, size_t count)
{
    nd_encoder_tensor *views = calloc(count, sizeof *views);
    if (!views) return nd_no_host_memory();
    const size_t stem = strlen(s->prefix);
    for (size_t i = 0; i < count; i++) {
        const char *name = numd_step_param_name(s->step, i);
        views[i] = nd_memory_tensor(strncmp(name, s->prefix, stem) ? name : name + stem,
                                    numd_step_param(s->step, name));
    }
    nd_status st = nd_deliver(s->run, views, count, NULL);
    nd_status_locate(&st, "the step has taken effect");
    free(views);
    return st;
}

static nd_status run_step(const stepping *s)
{
    numd_step_outcome outcome;
    ND_TRY(nd_outcome(numd_step_run(s->step, &outcome)));
    size_t count = 0;
    while (numd_step_param_name(s->step, count))
        count++;
    print_outcome(count && !s->run->options->output ? stderr : stdout, outcome);
    return count ? deliver_params(s, count) : nd_ok();
}

nd_status nd_command_step(const nd_invocation *run)
{
    stepping s = {run, run->options->prefix ? run->options->prefix : ""};
    nd_status st = fill_in(&s);
    if (!st.code) st = run_step(&s);
    numd_step_free(s.step);
    numd_optimizer_close(s.optimizer);
    nd_tensor_list_clear(&s.gradients);
    return st;
}
