#include "server/optim/hyper.h"

#include <float.h>
#include <string.h>

#include "server/optim/family.h"

/* The kernels compute in f32, where anything larger is infinite. */
#define AMOUNT ND_ARGUMENT_REAL, .max = FLT_MAX
#define STEPS ND_ARGUMENT_INTEGER, .max = 0x1p53

// clang-format off
const nd_argument nd_hyper_arguments[ND_HYPER_COUNT + 1] = {
    [ND_LR] = {"lr", AMOUNT, .doc = "learning rate"},
    [ND_BETAS] = {"betas", ND_ARGUMENT_REALS, .max = 1,
                  .doc = "decay rates of the running averages, each below 1"},
    [ND_EPS] = {"eps", AMOUNT, .doc = "added to the denominator"},
    [ND_WEIGHT_DECAY] = {"weight_decay", AMOUNT, .doc = "applied as the algorithm says"},
    [ND_MOMENTUM] = {"momentum", AMOUNT, .doc = "0 keeps no momentum buffer"},
    [ND_DAMPENING] = {"dampening", AMOUNT, .doc = "the buffer takes 1 - dampening of the gradient"},
    [ND_NESTEROV] = {"nesterov", ND_ARGUMENT_BOOL, .doc = "needs momentum and no dampening"},
    [ND_AMSGRAD] = {"amsgrad", ND_ARGUMENT_BOOL, .doc = "divide by the largest second moment yet"},
    [ND_DECOUPLED_WEIGHT_DECAY] = {"decoupled_weight_decay", ND_ARGUMENT_BOOL,
        .doc = "decay the weights before the step, rather than through the gradient"},
    [ND_ALPHA] = {"alpha", AMOUNT,
                  .doc = "rmsprop's decay rate; ademamix's slow average's weight; the share of "
                         "microadam's error that a step applies"},
    [ND_CENTERED] = {"centered", ND_ARGUMENT_BOOL, .doc = "divide by the gradient's deviation"},
    [ND_LR_DECAY] = {"lr_decay", AMOUNT, .doc = "step t has lr / (1 + (t - 1) lr_decay)"},
    [ND_INITIAL_ACCUMULATOR] = {"initial_accumulator_value", AMOUNT,
                                .doc = "what the sum of squares starts at"},
    [ND_T_ALPHA] = {"t_alpha", STEPS, .doc = "steps over which alpha warms up"},
    [ND_T_BETA3] = {"t_beta3", STEPS, .doc = "steps over which the third beta warms up"},
    [ND_DAMP] = {"damp", AMOUNT, .min = FLT_MIN, .doc = "added to the Fisher matrix's diagonal"},
    [ND_MAXIMIZE] = {"maximize", ND_ARGUMENT_BOOL, .doc = "climb the gradient"},
    [ND_SKIP_ZEROS] = {"skip_zeros", ND_ARGUMENT_BOOL,
                       .doc = "leave alone the elements whose gradient is 0"},
    [ND_MAX_UNORM] = {"max_unorm", AMOUNT,
                      .doc = "cap the direction's norm at this times the parameter's; 0 is off"},
    [ND_PERCENTILE_CLIPPING] = {"percentile_clipping", ND_ARGUMENT_INTEGER, .max = 100,
        .doc = "clip each gradient at this percentile of its last 100 norms; 100 is off"},
};

#define REAL(value) {true, .real = (value)}
#define WHOLE(value) {true, .integer = (value)}
#define BETAS(n, ...) {true, .list = {n, {__VA_ARGS__}}}
#define OFF {true}
#define ON {true, .flag = true}
#define SHARED(lr, weight_decay, max_unorm) \
    [ND_LR] = REAL(lr), [ND_WEIGHT_DECAY] = REAL(weight_decay), [ND_MAX_UNORM] = REAL(max_unorm), \
    [ND_MAXIMIZE] = OFF, [ND_SKIP_ZEROS] = OFF, [ND_PERCENTILE_CLIPPING] = WHOLE(100)
#define SGD_OWN [ND_MOMENTUM] = OFF, [ND_DAMPENING] = OFF, [ND_NESTEROV] = OFF
#define ADAM_OWN [ND_BETAS] = BETAS(2, 0.9, 0.999), [ND_EPS] = REAL(1e-8), [ND_AMSGRAD] = OFF
#define MFAC_OWN [ND_LR] = REAL(1e-3), [ND_WEIGHT_DECAY] = OFF, [ND_DAMP] = REAL(1e-6)

#define STORAGE(master) \
    [ND_SET_STATE] = {true, .choice = ND_STATE_FP32}, [ND_SET_MASTER] = {true, .flag = (master)}, \
    [ND_SET_PAGED] = OFF, [ND_SET_MIN_8BIT_SIZE] = WHOLE(4096), \
    [ND_SET_WORKERS] = WHOLE(1), [ND_SET_TIMEOUT] = REAL(300)
#define FIRST_ORDER(id) &nd_first_order_family, id, {STORAGE(true)}
#define WINDOW(m) STORAGE(false), [ND_SET_M] = WHOLE(m)
#define SPARSE(block) [ND_SET_DENSITY] = REAL(0.01), [ND_SET_TOPK_BLOCK] = WHOLE(block)

static const nd_algorithm_row algorithms[] = {
    {"sgd", "Gradient descent, with momentum if asked; L2 weight decay.", FIRST_ORDER(ND_SGD),
     {{SHARED(1e-3, 0, 0), SGD_OWN}}},
    {"adam", "Adam; L2 weight decay unless decoupled.", FIRST_ORDER(ND_ADAM),
     {{SHARED(1e-3, 0, 0), ADAM_OWN, [ND_DECOUPLED_WEIGHT_DECAY] = OFF}}},
    {"adamw", "Adam; weights decay before the step.", FIRST_ORDER(ND_ADAMW),
     {{SHARED(1e-3, 1e-2, 0), ADAM_OWN, [ND_DECOUPLED_WEIGHT_DECAY] = ON}}},
    {"rmsprop", "RMSprop; L2 weight decay.", FIRST_ORDER(ND_RMSPROP),
     {{SHARED(1e-2, 0, 0), [ND_ALPHA] = REAL(0.99), [ND_EPS] = REAL(1e-8), [ND_MOMENTUM] = OFF,
       [ND_CENTERED] = OFF}}},
    {"adagrad", "Adagrad; L2 weight decay.", FIRST_ORDER(ND_ADAGRAD),
     {{SHARED(1e-2, 0, 0), [ND_EPS] = REAL(1e-10), [ND_LR_DECAY] = OFF,
       [ND_INITIAL_ACCUMULATOR] = OFF}}},
    {"lion", "Steps by the sign of the momentum; weights decay before the step.",
     FIRST_ORDER(ND_LION),
     {{SHARED(1e-4, 0, 0), [ND_BETAS] = BETAS(2, 0.9, 0.99)}}},
    {"lamb", "Adam under max_unorm; weights decay after the step.", FIRST_ORDER(ND_LAMB),
     {{SHARED(1e-3, 0, 1), ADAM_OWN}}},
    {"lars", "Momentum under max_unorm; L2 weight decay.", FIRST_ORDER(ND_LARS),
     {{SHARED(0, 0, 0.02), SGD_OWN}}, .required = 1 << ND_LR | 1 << ND_MOMENTUM},
    {"ademamix", "Adam with a second, slow average; weights decay after the step.",
     FIRST_ORDER(ND_ADEMAMIX),
     {{SHARED(1e-3, 1e-2, 0), [ND_BETAS] = BETAS(3, 0.9, 0.999, 0.9999), [ND_EPS] = REAL(1e-8),
       [ND_ALPHA] = REAL(5), [ND_T_ALPHA] = OFF, [ND_T_BETA3] = OFF}}},
    {"microadam", "Adam from a window of sparse gradients; weights decay before the step.",
     &nd_microadam_family,
     .settings = {WINDOW(10), SPARSE(29056), [ND_SET_QUANT_BLOCK] = WHOLE(100000)},
     {{[ND_LR] = OFF, [ND_BETAS] = BETAS(2, 0.9, 0.999), [ND_EPS] = REAL(1e-8),
       [ND_WEIGHT_DECAY] = OFF, [ND_ALPHA] = OFF}}, .required = 1 << ND_LR},
    {"mfac", "Preconditions by a window of gradients; weights decay before the step.",
     &nd_mfac_family, .settings = {WINDOW(1024)}, {{MFAC_OWN}}},
    {"sparse_mfac", "M-FAC with a window of sparse gradients; weights decay before the step.",
     &nd_mfac_family,
     .settings = {WINDOW(1024), SPARSE(25344),
                  [ND_SET_STATE_DTYPE] = {true, .choice = ND_CHOSE_F32}},
     {{MFAC_OWN}}},
};
// clang-format on

nd_status nd_algorithm_find(const char *name, const nd_algorithm_row **out)
{
    nd_nearest nearest = {.wanted = name};
    for (size_t i = 0; i < ND_COUNT(algorithms); i++) {
        *out = &algorithms[i];
        if (!strcmp(name, algorithms[i].name)) return nd_ok();
        nd_nearest_offer(&nearest, algorithms[i].name);
    }
    return nd_nearest_refuse(&nearest, ND_BAD_ARGUMENT, "algorithm");
}

/* Appends a list of the rows that are given in had, which the first always is. */
static void describe_rows(const nd_argument *rows, const nd_scalar *had, unsigned required,
                          nd_text *out)
{
    for (int id = 0; rows[id].name; id++) {
        if (!had[id].given) continue;
        nd_text_print(out, id ? ", " : "[");
        nd_argument_describe(&rows[id], required >> id & 1 ? NULL : &had[id], out);
    }
    nd_text_print(out, "]");
}

void nd_algorithms_describe(nd_text *out)
{
    for (size_t i = 0; i < ND_COUNT(algorithms); i++) {
        const nd_algorithm_row *algorithm = &algorithms[i];
        nd_text_print(out,
                      "%s{\"name\": \"%s\", \"doc\": \"%s\", \"hyperparameters\": ", i ? ", " : "[",
                      algorithm->name, algorithm->doc);
        describe_rows(nd_hyper_arguments, algorithm->defaults.at, algorithm->required, out);
        nd_text_print(out, ", \"settings\": ");
        describe_rows(nd_setting_arguments, algorithm->settings, 0, out);
        nd_text_print(out, "}");
    }
    nd_text_print(out, "]");
}

nd_status nd_algorithm_refuse(const nd_algorithm_row *algorithm, const char *key)
{
    nd_nearest nearest = {.wanted = key};
    for (int id = 0; id < ND_HYPER_COUNT; id++)
        if (algorithm->defaults.at[id].given)
            nd_nearest_offer(&nearest, nd_hyper_arguments[id].name);
    nd_status st = nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "key");
    nd_status_locate(&st, "for %s", algorithm->name);
    return st;
}

nd_hypers nd_hypers_default(const nd_algorithm_row *algorithm)
{
    nd_hypers values = algorithm->defaults;
    for (int id = 0; id < ND_HYPER_COUNT; id++)
        if (algorithm->required >> id & 1) values.at[id].given = false;
    return values;
}

nd_status nd_hypers_override(nd_hypers *values, const nd_algorithm_row *algorithm,
                             const nd_hypers *changes)
{
    for (int id = 0; id < ND_HYPER_COUNT; id++) {
        if (!changes->at[id].given) continue;
        if (!algorithm->defaults.at[id].given)
            return nd_algorithm_refuse(algorithm, nd_hyper_arguments[id].name);
        values->at[id] = changes->at[id];
    }
    return nd_ok();
}

static const char *contradiction(const nd_algorithm_row *algorithm, const nd_hyper *h)
{
    if (h->betas[0] == 1 || h->betas[1] == 1 || h->betas[2] == 1) return "betas must be below 1";
    return algorithm->family->contradiction ? algorithm->family->contradiction(algorithm, h) : NULL;
}

nd_status nd_hypers_settle(const nd_hypers *values, const nd_algorithm_row *algorithm,
                           nd_hyper *out)
{
    const nd_scalar *at = values->at, *usual = algorithm->defaults.at;
    for (int id = 0; id < ND_HYPER_COUNT; id++)
        if (usual[id].given && !at[id].given)
            return nd_fail(ND_BAD_ARGUMENT, "%s has no default for %s; give one", algorithm->name,
                           nd_hyper_arguments[id].name);
    if (at[ND_BETAS].list.count != usual[ND_BETAS].list.count)
        return nd_fail(ND_BAD_ARGUMENT, "%s takes %d betas, not %d", algorithm->name,
                       usual[ND_BETAS].list.count, at[ND_BETAS].list.count);

    *out = (nd_hyper){.lr = at[ND_LR].real,
                      .eps = at[ND_EPS].real,
                      .weight_decay = at[ND_WEIGHT_DECAY].real,
                      .momentum = at[ND_MOMENTUM].real,
                      .dampening = at[ND_DAMPENING].real,
                      .alpha = at[ND_ALPHA].real,
                      .lr_decay = at[ND_LR_DECAY].real,
                      .t_alpha = at[ND_T_ALPHA].integer,
                      .t_beta3 = at[ND_T_BETA3].integer,
                      .nesterov = at[ND_NESTEROV].flag,
                      .amsgrad = at[ND_AMSGRAD].flag,
                      .centered = at[ND_CENTERED].flag,
                      .damp = at[ND_DAMP].real,
                      .maximize = at[ND_MAXIMIZE].flag,
                      .skip_zeros = at[ND_SKIP_ZEROS].flag,
                      .max_unorm = at[ND_MAX_UNORM].real,
                      .percentile_clipping = (int)at[ND_PERCENTILE_CLIPPING].integer};
    if (at[ND_DECOUPLED_WEIGHT_DECAY].given)
        out->decay = at[ND_DECOUPLED_WEIGHT_DECAY].flag ? ND_DECAY_DECOUPLED : ND_DECAY_L2;
    for (int i = 0; i < at[ND_BETAS].list.count; i++)
        out->betas[i] = at[ND_BETAS].list.reals[i];
    const char *fault = contradiction(algorithm, out);
    return fault ? nd_fail(ND_BAD_ARGUMENT, "%s", fault) : nd_ok();
}

const char *nd_hypers_differ(const nd_hypers *a, const nd_hypers *b)
{
    for (int id = 0; id < ND_HYPER_COUNT; id++)
        if (!nd_setting_equal(nd_hyper_arguments[id].kind, &a->at[id], &b->at[id]))
            return nd_hyper_arguments[id].name;
    return NULL;
}

void nd_hypers_print(const nd_hypers *values, nd_text *out)
{
    for (int id = 0; id < ND_HYPER_COUNT; id++) {
        if (!values->at[id].given) continue;
        nd_text_print(out, ", \"%s\": ", nd_hyper_arguments[id].name);
        nd_argument_print(&nd_hyper_arguments[id], &values->at[id], out);
    }
}

static nd_status refuse_key(const char *key, const char *const *others)
{
    if (nd_argument_find(nd_setting_arguments, key) >= 0)
        return nd_fail(ND_BAD_REQUEST,
                       "%s is set for the whole optimizer, beside algorithm in its definition, and "
                       "not for a group or a step",
                       key);
    nd_nearest nearest = {.wanted = key};
    for (int id = 0; id < ND_HYPER_COUNT; id++)
        nd_nearest_offer(&nearest, nd_hyper_arguments[id].name);
    for (; *others; others++)
        nd_nearest_offer(&nearest, *others);
    return nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "key");
}

nd_status nd_hypers_read_json(nd_hypers *values, const cJSON *member, const char *const *others)
{
    const int id = nd_argument_find(nd_hyper_arguments, member->string);
    if (id < 0) return refuse_key(member->string, others);
    return nd_argument_from_json(&nd_hyper_arguments[id], member, &values->at[id]);
}

nd_status nd_hypers_read_text(nd_hypers *values, const char *key, const char *text,
                              const char *const *others)
{
    const int id = nd_argument_find(nd_hyper_arguments, key);
    if (id < 0) return refuse_key(key, others);
    return nd_argument_from_text(&nd_hyper_arguments[id], text, &values->at[id]);
}
