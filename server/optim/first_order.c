/* SGD, Adam and their kin: up to three state arrays, each with an element for each of the
 * parameter's, in f32 or in 8 bits. */
#include <stdio.h>

#include "kernels/common/workspace.h"
#include "kernels/elementwise/elementwise.h"
#include "server/optim/step_context.h"

// clang-format off
#define USUAL &nd_first_order_family, {ND_USUAL_SETTINGS(true)}
static const nd_algorithm_row algorithms[] = {
    [ND_SGD] = {"sgd", "Gradient descent, with momentum if asked; L2 weight decay.", USUAL},
    [ND_ADAM] = {"adam", "Adam; L2 weight decay unless decoupled.", USUAL},
    [ND_ADAMW] = {"adamw", "Adam; weights decay before the step.", USUAL},
    [ND_RMSPROP] = {"rmsprop", "RMSprop; L2 weight decay.", USUAL},
    [ND_ADAGRAD] = {"adagrad", "Adagrad; L2 weight decay.", USUAL},
    [ND_LION] = {"lion", "Steps by the sign of the momentum; weights decay before the step.",
                 USUAL},
    [ND_LAMB] = {"lamb", "Adam under max_unorm; weights decay after the step.", USUAL},
    [ND_LARS] = {"lars", "Momentum under max_unorm; L2 weight decay.", USUAL},
    [ND_ADEMAMIX] = {"ademamix", "Adam with a second, slow average; weights decay after the step.",
                     USUAL},
    {0},
};

#define FIELD(name) offsetof(nd_first_order_hyper, name)
#define KEY(name, ...) {#name, __VA_ARGS__}, FIELD(name)
#define STEPS ND_ARGUMENT_INTEGER, .max = 0x1p53
#define EACH(sgd, adam, adamw, rmsprop, adagrad, lion, lamb, lars, ademamix) \
    {ND_REAL(sgd), ND_REAL(adam), ND_REAL(adamw), ND_REAL(rmsprop), ND_REAL(adagrad), \
     ND_REAL(lion), ND_REAL(lamb), ND_REAL(lars), ND_REAL(ademamix)}
#define ALL(value) {value, value, value, value, value, value, value, value, value}
#define ADAMS(...) [ND_ADAM] = __VA_ARGS__, [ND_ADAMW] = __VA_ARGS__, [ND_LAMB] = __VA_ARGS__
static const nd_hyper_row hypers[] = {
    {ND_LR, FIELD(lr), EACH(1e-3, 1e-3, 1e-3, 1e-2, 1e-2, 1e-4, 1e-3, 0, 1e-3), 1 << ND_LARS},
    {ND_BETAS, FIELD(betas), {ADAMS(ND_LIST(2, 0.9, 0.999)), [ND_LION] = ND_LIST(2, 0.9, 0.99),
                              [ND_ADEMAMIX] = ND_LIST(3, 0.9, 0.999, 0.9999)}},
    {ND_EPS, FIELD(eps), {ADAMS(ND_REAL(1e-8)), [ND_RMSPROP] = ND_REAL(1e-8),
                          [ND_ADAGRAD] = ND_REAL(1e-10), [ND_ADEMAMIX] = ND_REAL(1e-8)}},
    {ND_WEIGHT_DECAY, FIELD(weight_decay), EACH(0, 0, 1e-2, 0, 0, 0, 0, 0, 1e-2)},
    {KEY(momentum, ND_AMOUNT, .doc = "0 keeps no momentum buffer"),
     {[ND_SGD] = ND_OFF, [ND_RMSPROP] = ND_OFF, [ND_LARS] = ND_OFF}, 1 << ND_LARS},
    {KEY(dampening, ND_AMOUNT, .doc = "the buffer takes 1 - dampening of the gradient"),
     {[ND_SGD] = ND_OFF, [ND_LARS] = ND_OFF}},
    {KEY(nesterov, ND_ARGUMENT_BOOL, .doc = "needs momentum and no dampening"),
     {[ND_SGD] = ND_OFF, [ND_LARS] = ND_OFF}},
    {KEY(amsgrad, ND_ARGUMENT_BOOL, .doc = "divide by the largest second moment yet"),
     {ADAMS(ND_OFF)}},
    {KEY(decoupled_weight_decay, ND_ARGUMENT_BOOL,
         .doc = "decay the weights before the step, rather than through the gradient"),
     {[ND_ADAM] = ND_OFF, [ND_ADAMW] = {true, .flag = true}}},
    {ND_ALPHA, FIELD(alpha), {[ND_RMSPROP] = ND_REAL(0.99), [ND_ADEMAMIX] = ND_REAL(5)}},
    {KEY(centered, ND_ARGUMENT_BOOL, .doc = "divide by the gradient's deviation"),
     {[ND_RMSPROP] = ND_OFF}},
    {KEY(lr_decay, ND_AMOUNT, .doc = "step t has lr / (1 + (t - 1) lr_decay)"),
     {[ND_ADAGRAD] = ND_OFF}},
    {KEY(initial_accumulator_value, ND_AMOUNT, .doc = "what the sum of squares starts at"),
     {[ND_ADAGRAD] = ND_OFF}, .fixed = true},
    {KEY(t_alpha, STEPS, .doc = "steps over which alpha warms up"), {[ND_ADEMAMIX] = ND_OFF}},
    {KEY(t_beta3, STEPS, .doc = "steps over which the third beta warms up"),
     {[ND_ADEMAMIX] = ND_OFF}},
    {KEY(maximize, ND_ARGUMENT_BOOL, .doc = "climb the gradient"), ALL(ND_OFF)},
    {KEY(skip_zeros, ND_ARGUMENT_BOOL, .doc = "leave alone the elements whose gradient is 0"),
     ALL(ND_OFF)},
    {KEY(max_unorm, ND_AMOUNT,
         .doc = "cap the direction's norm at this times the parameter's; 0 is off"),
     EACH(0, 0, 0, 0, 0, 0, 1, 0.02, 0)},
    {KEY(percentile_clipping, ND_ARGUMENT_INTEGER, .max = 100,
         .doc = "clip each gradient at this percentile of its last 100 norms; 100 is off"),
     ALL(ND_WHOLE(100))},
    {{0}},
};
// clang-format on

static const nd_state_array *arrays_of(const nd_state *state)
{
    return nd_state_arrays_of(nd_algorithm_id(state->algorithm));
}

static unsigned with_scales(const nd_state *state, unsigned arrays)
{
    return state->kind == ND_STATE_FP32 ? arrays : arrays | arrays << ND_SCALES;
}

static unsigned uses(const nd_state *state, const nd_settled *hyper)
{
    unsigned arrays =
        hyper ? nd_state_arrays_in_use(nd_algorithm_id(state->algorithm), &hyper->first_order) : 0;
    for (int i = 0; !hyper && i < ND_MAX_STATE_ARRAYS; i++)
        if (arrays_of(state)[i].name) arrays |= 1u << i;
    const bool history = !hyper || hyper->first_order.percentile_clipping < 100;
    return with_scales(state, arrays) | (unsigned)history << ND_HISTORY;
}

static nd_array_form form_of(const nd_state *state, int array)
{
    if (array == ND_HISTORY)
        return (nd_array_form){"grad_norm_history", {ND_F32, {1, {ND_HISTORY_LENGTH}}}};

    const nd_state_kind kind = state->kind;
    const bool scales = array >= ND_SCALES;
    const int64_t blocks = nd_ceil_div(state->count, ND_STATE_BLOCK);
    nd_array_form form = {.spec = {kind == ND_STATE_FP32 ? ND_F32 : ND_U8, state->spec.shape}};
    if (scales) form.spec = (nd_spec){ND_F32, {1, {kind == ND_STATE_STATIC8 ? 1 : blocks}}};
    snprintf(form.name, sizeof form.name, "%s%s",
             arrays_of(state)[array % ND_MAX_STATE_ARRAYS].name, scales ? ".absmax" : "");
    return form;
}

/* Codes and their scales come together or not at all. */
static nd_status validate(const nd_state *state, int64_t steps, nd_scratch *scratch)
{
    (void)steps, (void)scratch;
    const unsigned has = nd_state_has(state);
    const unsigned arrays = (has | has >> ND_SCALES) & ((1u << ND_MAX_STATE_ARRAYS) - 1);
    return nd_state_require(state, with_scales(state, arrays));
}

static unsigned starts_blank(const nd_state *state)
{
    unsigned arrays = 0;
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++)
        if (arrays_of(state)[i].from_gradient) arrays |= 1u << i;
    return with_scales(state, arrays) | 1u << ND_HISTORY;
}

/* In 8 bits, a value everywhere is the code of one under that scale. */
static nd_status start(const nd_state *state, int array, nd_scratch *scratch)
{
    const nd_block *block = state->arrays[array];
    const float value =
        array == ND_HISTORY ? 0 : (float)state->hyper->first_order.initial_accumulator_value;
    if (array < ND_SCALES && state->kind != ND_STATE_FP32) {
        const uint8_t zero =
            arrays_of(state)[array].is_unsigned ? ND_UNSIGNED_CODE_OF_ZERO : ND_SIGNED_CODE_OF_ZERO;
        return nd_stream_fill(scratch->stream, block->data, value > 0 ? ND_CODE_OF_ONE : zero,
                              block->bytes);
    }
    return nd_elementwise_for(scratch->device)
        ->fill(scratch->stream, block->data, nd_f32_fill_word(value), (int64_t)block->bytes);
}

static const char *contradiction(int algorithm, const nd_settled *hyper)
{
    const nd_first_order_hyper *h = &hyper->first_order;
    if (h->nesterov && (h->momentum == 0 || h->dampening != 0))
        return "nesterov needs momentum above 0 and no dampening";
    if (algorithm == ND_LARS && h->momentum == 0) return "lars needs momentum above 0";
    if (algorithm == ND_RMSPROP && h->alpha > 1) return "rmsprop's alpha must be at most 1";
    if (h->t_beta3 > 0 && (h->betas[0] == 0 || h->betas[0] > h->betas[2]))
        return "t_beta3 needs a first beta above 0 and no larger than the third";
    return NULL;
}

/* The verdict shares a block with the workspace, since each allocation shows in a short step. */
static nd_status take_verdict(nd_step_context *context, size_t workspace_bytes, void **workspace)
{
    nd_block *block;
    ND_TRY(nd_scratch_block(context->scratch, 256 + workspace_bytes, &block));
    nd_workspace room = {block->data};
    context->task.verdict = ND_TAKE(&room, nd_step_verdict, 1);
    *workspace = ND_TAKE(&room, char, (int64_t)workspace_bytes);
    return nd_ok();
}

static nd_status enqueue_task(nd_step_context *context)
{
    const nd_device *device = context->scratch->device;
    const nd_first_order_kernels *kernels = nd_first_order_for(device);
    void *workspace;
    ND_TRY(take_verdict(context, kernels->workspace(device, &context->task), &workspace));
    if (context->is_rehearsal) return nd_ok();
    return kernels->step(context->scratch->stream, &context->task, workspace);
}

nd_status nd_enqueue_verdict(nd_step_context *context)
{
    nd_step_task *task = &context->task;
    task->only_measures = true;
    if (task->check || task->clip_norm > 0) return enqueue_task(context);
    const nd_step_verdict unseen = {{(float)(1 / task->grad_scale), 1}, .non_finite = -1};
    ND_TRY(take_verdict(context, 0, &(void *){NULL}));
    /* A copy from pageable memory has read its source by the time it returns. */
    return nd_stream_copy(context->scratch->stream, task->verdict, &unseen, sizeof unseen);
}

static nd_status enqueue(nd_step_context *context)
{
    context->task.algorithm = nd_algorithm_id(context->states[0]->algorithm);
    return enqueue_task(context);
}

const nd_family nd_first_order_family = {
    .algorithms = algorithms,
    .hypers = hypers,
    .parameters = &(const nd_state_layout){uses, form_of, validate, starts_blank, start},
    .contradiction = contradiction,
    .enqueue = enqueue,
};
