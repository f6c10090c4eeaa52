/* M-FAC, dense and sparse: each group keeps one window for its parameters end to end, and the
 * products of the window's rows with one another. */
#include <stdlib.h>

#include "server/optim/step_context.h"
#include "server/optim/window.h"

enum { GRAM = ND_WINDOW_ARRAYS };

// clang-format off
static const nd_algorithm_row algorithms[] = {
    {"mfac", "Preconditions by a window of gradients; weights decay before the step.",
     &nd_mfac_family, {ND_WINDOW_SETTINGS(1024)}},
    {"sparse_mfac", "M-FAC with a window of sparse gradients; weights decay before the step.",
     &nd_mfac_family, {ND_WINDOW_SETTINGS(1024), ND_SPARSE_SETTINGS(25344),
                       [ND_SET_STATE_DTYPE] = {true, .choice = ND_CHOSE_F32}}},
    {0},
};

static const nd_hyper_row hypers[] = {
    {ND_LR, offsetof(nd_mfac_hyper, lr), {ND_REAL(1e-3), ND_REAL(1e-3)}},
    {ND_WEIGHT_DECAY, offsetof(nd_mfac_hyper, weight_decay), {ND_OFF, ND_OFF}},
    {{"damp", ND_AMOUNT, .min = FLT_MIN, .doc = "added to the Fisher matrix's diagonal"},
     offsetof(nd_mfac_hyper, damp), {ND_REAL(1e-6), ND_REAL(1e-6)}},
    {{0}},
};
// clang-format on

static nd_dtype dtype_of(const nd_state *group)
{
    return group->settings[ND_SET_STATE_DTYPE].choice == ND_CHOSE_BF16 ? ND_BF16 : ND_F32;
}

static unsigned parameter_uses(const nd_state *parameter, const nd_settled *hyper)
{
    (void)parameter, (void)hyper;
    return 0;
}

/* Without elements there is nothing to solve for. */
static unsigned group_uses(const nd_state *group, const nd_settled *hyper)
{
    (void)hyper;
    const unsigned dense = 1u << ND_WINDOW_VALUES | 1u << GRAM;
    const unsigned sparse = dense | 1u << ND_WINDOW_INDICES | 1u << ND_WINDOW_ERROR;
    if (!group->count) return 0;
    return nd_window_is_sparse(group) ? sparse : dense;
}

static nd_array_form form_of(const nd_state *group, int array)
{
    const int64_t m = nd_window_length(group);
    switch (array) {
    case GRAM: return (nd_array_form){"gram", {ND_F64, {2, {m, m}}}};
    case ND_WINDOW_ERROR: return (nd_array_form){"error", {dtype_of(group), group->spec.shape}};
    default: return nd_window_form(group, array, dtype_of(group));
    }
}

/* A group that joins late has rows of zeros for the steps that it missed. Those count as written,
 * so they need sound indices: those that a selection from the error, which is all zeros, gives. */
static nd_status start(const nd_state *group, int array, nd_scratch *scratch)
{
    nd_stream *stream = scratch->stream;
    ND_TRY(nd_stream_fill(stream, nd_state_data(group, array), 0, group->arrays[array]->bytes));
    if (array != ND_WINDOW_ERROR || !group->steps) return nd_ok();

    char *indices = nd_state_data(group, ND_WINDOW_INDICES);
    const nd_sparse_task first_row = {.pattern = nd_window_pattern(group),
                                      .rows = 1,
                                      .dense_dtype = dtype_of(group),
                                      .value_dtype = dtype_of(group),
                                      .dense = nd_state_data(group, array),
                                      .indices = (uint16_t *)indices,
                                      .values = nd_state_data(group, ND_WINDOW_VALUES)};
    ND_TRY(nd_sparse_for(scratch->device)->select(stream, &first_row));
    const uint64_t bytes = group->arrays[ND_WINDOW_INDICES]->bytes;
    for (uint64_t done = bytes / nd_window_length(group); done < bytes; done *= 2)
        ND_TRY(nd_stream_copy(stream, indices + done, indices, ND_MIN(done, bytes - done)));
    return nd_ok();
}

static nd_mfac_group describe(const nd_state *group, const nd_step_tensor *first)
{
    const int64_t m = nd_window_length(group);
    return (nd_mfac_group){.tensors = first,
                           .number = (int32_t)group->group,
                           .window = {.m = m,
                                      .live = ND_MIN(first->step, m),
                                      .sparse = nd_window_is_sparse(group),
                                      .pattern = nd_window_pattern(group),
                                      .dtype = dtype_of(group),
                                      .values = nd_state_data(group, ND_WINDOW_VALUES),
                                      .indices = nd_state_data(group, ND_WINDOW_INDICES)},
                           .gram = nd_state_data(group, GRAM),
                           .error = nd_state_data(group, ND_WINDOW_ERROR)};
}

static nd_status enqueue_groups(nd_step_context *context, nd_mfac_group *groups)
{
    ND_TRY(nd_enqueue_verdict(context));
    nd_mfac_task task = {groups, .verdict = context->task.verdict};
    for (size_t i = 0; i < context->task.count; i++) {
        const nd_state *group = context->states[i]->of_group;
        if (!group->count) continue;
        if (i == 0 || group != context->states[i - 1]->of_group)
            groups[task.count++] = describe(group, &context->task.tensors[i]);
        groups[task.count - 1].count++;
    }
    if (!task.count) return nd_ok();

    nd_scratch *scratch = context->scratch;
    nd_block *workspace;
    ND_TRY(nd_scratch_block(scratch, nd_mfac_workspace(scratch->device, &task), &workspace));
    if (context->is_rehearsal) return nd_ok();
    return nd_mfac_step(scratch->stream, &task, workspace->data);
}

static nd_status enqueue(nd_step_context *context)
{
    nd_mfac_group *groups = calloc(context->task.count, sizeof *groups);
    const nd_status st = groups ? enqueue_groups(context, groups) : nd_no_host_memory();
    free(groups);
    return st;
}

static nd_status finish(const nd_step_context *context, const nd_step_verdict *verdict)
{
    nd_status st =
        nd_fail(ND_NOT_POSITIVE_DEFINITE,
                "the window of group %d cannot be factored at a damp of %g, so nothing was "
                "changed; its gradients are nearly dependent%s: raise damp",
                verdict->group, context->hypers[verdict->group].mfac.damp,
                context->task.check ? " or huge" : ", huge or not finite");
    nd_status_add_detail(&st, "index", verdict->group);
    nd_status_add_detail(&st, "minor", verdict->minor);
    nd_status_add_detail(&st, "failed", 1);
    return st;
}

const nd_family nd_mfac_family = {
    .algorithms = algorithms,
    .hypers = hypers,
    .parameters = &(const nd_state_layout){parameter_uses, .validate = nd_window_validate},
    .groups = &(const nd_state_layout){group_uses, form_of, nd_window_validate, .start = start},
    .why_not_8bit = "it keeps gradients, not running averages; sparse_mfac has a smaller window, "
                    "and a state_dtype of bf16",
    .enqueue = enqueue,
    .finish = finish,
};
