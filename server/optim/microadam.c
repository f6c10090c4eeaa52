/* MicroAdam: each parameter keeps a window of sparse gradients, and what they left out as four-bit
 * codes. */
#include "server/optim/step_context.h"
#include "server/optim/window.h"

// clang-format off
static const nd_algorithm_row algorithms[] = {
    {"microadam", "Adam from a window of sparse gradients; weights decay before the step.",
     &nd_microadam_family,
     {ND_WINDOW_SETTINGS(10), ND_SPARSE_SETTINGS(29056), [ND_SET_QUANT_BLOCK] = ND_WHOLE(100000)}},
    {0},
};

static const nd_hyper_row hypers[] = {
    {ND_LR, offsetof(nd_microadam_hyper, lr), {ND_OFF}, .required = 1},
    {ND_BETAS, offsetof(nd_microadam_hyper, betas), {ND_LIST(2, 0.9, 0.999)}},
    {ND_EPS, offsetof(nd_microadam_hyper, eps), {ND_REAL(1e-8)}},
    {ND_WEIGHT_DECAY, offsetof(nd_microadam_hyper, weight_decay), {ND_OFF}},
    {ND_ALPHA, offsetof(nd_microadam_hyper, alpha), {ND_OFF}},
    {{0}},
};
// clang-format on

static unsigned uses(const nd_state *state, const nd_settled *hyper)
{
    (void)state, (void)hyper;
    return (1u << ND_MICROADAM_ARRAYS) - 1;
}

static nd_array_form form_of(const nd_state *state, int array)
{
    const int64_t block = state->settings[ND_SET_QUANT_BLOCK].integer;
    const nd_spec codes = {ND_U8, {1, {nd_ceil_div(state->count, 2)}}};
    const nd_spec ends = {ND_BF16, {1, {nd_ceil_div(state->count, block)}}};
    switch (array) {
    case ND_WINDOW_ERROR: return (nd_array_form){"error", codes};
    case ND_ERROR_LO: return (nd_array_form){"error.lo", ends};
    case ND_ERROR_HI: return (nd_array_form){"error.hi", ends};
    default: return nd_window_form(state, array, ND_BF16);
    }
}

static const char *contradiction(int algorithm, const nd_settled *hyper)
{
    (void)algorithm;
    return hyper->microadam.alpha >= 1 ? "microadam's alpha must be below 1" : NULL;
}

static nd_status enqueue(nd_step_context *context)
{
    /* The error adds gradients up, and a range of it that overflowed f32 would stay NaN for good.
     * Below this, millions of the largest gradients fit. */
    context->task.largest_norm = 0x1p100;
    ND_TRY(nd_enqueue_verdict(context));

    const nd_scalar *settings = context->states[0]->settings;
    const nd_microadam_task task = {.tensors = context->task.tensors,
                                    .count = context->task.count,
                                    .window = settings[ND_SET_M].integer,
                                    .topk_block = (int)settings[ND_SET_TOPK_BLOCK].integer,
                                    .density = settings[ND_SET_DENSITY].real,
                                    .verdict = context->task.verdict};
    nd_scratch *scratch = context->scratch;
    const nd_microadam_kernels *kernels = nd_microadam_for(scratch->device);
    nd_block *workspace;
    ND_TRY(nd_scratch_block(scratch, kernels->workspace(scratch->device, &task), &workspace));
    if (context->is_rehearsal) return nd_ok();
    return kernels->step(scratch->stream, &task, workspace->data);
}

static nd_status finish(const nd_step_context *context, const nd_step_verdict *verdict)
{
    return nd_fail(ND_NON_FINITE_GRADIENT,
                   "the gradients' norm is %.3g, and above %.3g microadam's error could overflow, "
                   "so nothing was changed",
                   verdict->grad_norm * verdict->factors.clip, context->task.largest_norm);
}

const nd_family nd_microadam_family = {
    .algorithms = algorithms,
    .hypers = hypers,
    .parameters = &(const nd_state_layout){uses, form_of, nd_window_validate},
    .why_not_8bit = "its error has four bits already, and its window is sparse",
    .contradiction = contradiction,
    .enqueue = enqueue,
    .finish = finish,
};
