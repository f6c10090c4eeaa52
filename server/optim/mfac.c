/* M-FAC, dense and sparse: each group keeps one window for its parameters end to end, and the
 * products of the window's rows with one another. */
#include "kernels/optim/mfac/mfac.h"

#include <stdlib.h>

#include "server/optim/family.h"
#include "server/optim/window.h"

enum { GRAM = ND_WINDOW_ARRAYS };

static nd_dtype dtype_of(const nd_state *group)
{
    const nd_scalar *setting = &group->definition->settings[ND_SET_STATE_DTYPE];
    return setting->given && setting->choice == ND_CHOSE_BF16 ? ND_BF16 : ND_F32;
}

static unsigned parameter_uses(const nd_state *parameter, const nd_hyper *hyper)
{
    (void)parameter, (void)hyper;
    return 0;
}

/* Without elements there is nothing to solve for. */
static unsigned group_uses(const nd_state *group, const nd_hyper *hyper)
{
    (void)hyper;
    const unsigned dense = 1u << ND_WINDOW_VALUES | 1u << GRAM;
    const unsigned sparse = dense | 1u << ND_WINDOW_INDICES | 1u << ND_WINDOW_ERROR;
    if (!group->count) return 0;
    return nd_window_is_sparse(group->definition) ? sparse : dense;
}

static nd_array_form form_of(const nd_state *group, int array)
{
    const int64_t m = nd_window_length(group->definition);
    switch (array) {
    case GRAM: return (nd_array_form){"gram", {ND_F64, {2, {m, m}}}};
    case ND_WINDOW_ERROR: return (nd_array_form){"error", {dtype_of(group), group->spec.shape}};
    default: return nd_window_form(group, array, dtype_of(group));
    }
}

/* Fills data up to total bytes with copies of its first so many. */
static nd_status repeat(nd_stream *stream, char *data, uint64_t filled, uint64_t total)
{
    for (; filled < total; filled *= 2)
        ND_TRY(nd_stream_copy(stream, data + filled, data, ND_MIN(filled, total - filled)));
    return nd_ok();
}

/* A group that joins late has rows of zeros for the steps that it missed. Those count as written,
 * so the indices of each block must ascend. */
static nd_status start(const nd_state *group, int array, nd_scratch *scratch)
{
    nd_block *block = group->arrays[array];
    if (array != ND_WINDOW_INDICES || !group->steps)
        return nd_stream_fill(scratch->stream, block->data, 0, block->bytes);

    const uint64_t row_bytes = block->bytes / nd_window_length(group->definition);
    const uint64_t kept = nd_window_pattern(group).kept;
    const uint64_t bytes = ND_MIN(kept * sizeof(uint16_t), row_bytes);
    uint16_t *indices = malloc(kept * sizeof *indices);
    if (!indices) return nd_no_host_memory();
    for (uint64_t i = 0; i < kept; i++)
        indices[i] = (uint16_t)i;
    const nd_status sent = nd_block_send(block, scratch->stream, 0, indices, bytes);
    free(indices);
    ND_TRY(sent);
    ND_TRY(repeat(scratch->stream, block->data, bytes, row_bytes));
    return repeat(scratch->stream, block->data, row_bytes, block->bytes);
}

/* No parameter or group ever misses a step. */
static nd_status validate(const nd_state *state, int64_t steps, nd_scratch *scratch)
{
    if (state->steps != steps) return nd_window_refuse_count(state, steps);
    return nd_window_validate(state, scratch);
}

static nd_mfac_group describe(const nd_step_context *context, size_t first, size_t end)
{
    const nd_state *group = &context->optimizer->groups[context->states[first]->group].state;
    const nd_hyper *hyper = &context->hypers[group->group];
    const int64_t m = nd_window_length(group->definition), step = group->steps + 1;
    return (nd_mfac_group){.targets = &context->targets[first],
                           .count = end - first,
                           .step = step,
                           .lr = hyper->lr,
                           .weight_decay = hyper->weight_decay,
                           .damp = hyper->damp,
                           .window = {.m = m,
                                      .live = ND_MIN(step, m),
                                      .sparse = nd_window_is_sparse(group->definition),
                                      .pattern = nd_window_pattern(group),
                                      .dtype = dtype_of(group),
                                      .values = nd_state_data(group, ND_WINDOW_VALUES),
                                      .indices = nd_state_data(group, ND_WINDOW_INDICES)},
                           .gram = nd_state_data(group, GRAM),
                           .error = nd_state_data(group, ND_WINDOW_ERROR)};
}

/* Returns how many groups have elements. */
static size_t describe_groups(const nd_step_context *context, nd_mfac_group *out)
{
    size_t count = 0;
    for (size_t first = 0, end = 0; first < context->count; first = end) {
        while (end < context->count && context->states[end]->group == context->states[first]->group)
            end++;
        const nd_mfac_group group = describe(context, first, end);
        if (group.window.pattern.count) out[count++] = group;
    }
    return count;
}

static nd_status refuse(const nd_step_context *context, const nd_mfac_group *failed, int32_t minor)
{
    const size_t group = context->states[failed->targets - context->targets]->group;
    nd_status st =
        nd_fail(ND_NOT_POSITIVE_DEFINITE,
                "the window of group %zu cannot be factored at a damp of %g, so nothing was "
                "changed; its gradients are nearly dependent%s: raise damp",
                group, failed->damp, context->check ? " or huge" : ", huge or not finite");
    nd_status_add_detail(&st, "index", (int64_t)group);
    nd_status_add_detail(&st, "minor", minor);
    nd_status_add_detail(&st, "failed", 1);
    return st;
}

static nd_status run(nd_step_context *context, nd_mfac_group *groups)
{
    nd_mfac_task task = {groups, describe_groups(context, groups)};
    ND_TRY(nd_measure_gradients(context, &task.factors));
    if (!task.count) return nd_ok();

    nd_scratch *scratch = context->scratch;
    nd_block *workspace;
    nd_mfac_verdict verdict;
    ND_TRY(nd_scratch_block(scratch, nd_mfac_workspace(scratch->device, &task), &workspace));
    ND_TRY(nd_mfac_step(scratch->stream, &task, workspace->data, &verdict));
    return verdict.minor ? refuse(context, &groups[verdict.group], verdict.minor) : nd_ok();
}

static nd_status step(nd_step_context *context)
{
    nd_mfac_group *groups = calloc(context->optimizer->definition.group_count, sizeof *groups);
    const nd_status st = groups ? run(context, groups) : nd_no_host_memory();
    free(groups);
    return st;
}

const nd_family nd_mfac_family = {
    .parameters = &(const nd_state_layout){parameter_uses, .validate = validate},
    .groups = &(const nd_state_layout){group_uses, form_of, validate, .start = start},
    .why_not_8bit = "it keeps gradients, not running averages; sparse_mfac has a smaller window, "
                    "and a state_dtype of bf16",
    .step = step,
};
