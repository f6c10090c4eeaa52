/* What is decided between the passes of a step, for both back ends. See plan.h. */
#pragma once

#include "kernels/optim/first_order/plan.h"

/* The measure of some tensors' gradients. */
typedef struct {
    double squares;
    int64_t first_non_finite; /* INT64_MAX if there is none */
} nd_measure;

ND_MATH nd_measure nd_no_measure(void)
{
    const nd_measure none = {0, INT64_MAX};
    return none;
}

/* The sum cannot overflow, so it is finite exactly when all its terms are. */
ND_MATH nd_measure nd_measure_of(const nd_plan *plan, int64_t index)
{
    const double squares = plan->entries[index].grad_squares;
    const nd_measure measure = {squares, isfinite(squares) ? INT64_MAX : index};
    return measure;
}

ND_MATH nd_measure nd_join_measures(nd_measure a, nd_measure b)
{
    const nd_measure both = {a.squares + b.squares, ND_MIN(a.first_non_finite, b.first_non_finite)};
    return both;
}

/* As in torch, a norm that is NaN spreads. */
ND_MATH double nd_clip_to_norm(double clip_norm, double grad_norm)
{
    const double room = clip_norm / (grad_norm + 1e-6);
    return clip_norm == 0 || room > 1 ? 1 : room;
}

ND_MATH nd_step_verdict nd_verdict_on(const nd_plan *plan, nd_measure all)
{
    const double norm = sqrt(all.squares);
    const float clip = (float)nd_clip_to_norm(plan->clip_norm, norm);
    const bool non_finite = plan->check && all.first_non_finite != INT64_MAX;
    const bool huge = plan->check && plan->largest_norm > 0 && norm * clip > plan->largest_norm;
    const nd_step_verdict verdict = {
        {plan->unscale, clip}, non_finite || huge, norm, non_finite ? all.first_non_finite : -1};
    return verdict;
}

ND_MATH bool nd_is_refused(const nd_plan *plan)
{
    return plan->check && plan->verdict->refused;
}

ND_MATH float *nd_scales_of(const nd_step_tensor *tensor, int array)
{
    return (float *)tensor->arrays[ND_SCALES + array];
}

/* What sorting would put at that rank, with NaN last. Magnitudes sort as their bits do, so the
 * answer is the greatest pattern that has at most rank entries below it. */
ND_MATH float nd_history_at_rank(const float *history, int rank)
{
    uint32_t found = 0;
    for (uint32_t bit = 1u << 30; bit; bit >>= 1) {
        int below = 0;
        for (int i = 0; i < ND_HISTORY_LENGTH; i++)
            below += (nd_f32_bits(history[i]) & 0x7fffffff) < (found | bit);
        if (below <= rank) found |= bit;
    }
    return nd_f32_from_bits(found);
}

/* A norm of zero says nothing of how large gradients are, and as a limit would stop them all. So
 * the percentile is taken among the others. If there are none, it is zero. */
ND_MATH float nd_history_percentile(const float *history, int percentile)
{
    int zeros = 0;
    for (int i = 0; i < ND_HISTORY_LENGTH; i++)
        zeros += history[i] == 0;
    const int rank = zeros + percentile * (ND_HISTORY_LENGTH - zeros) / ND_HISTORY_LENGTH;
    return nd_history_at_rank(history, ND_MIN(rank, ND_HISTORY_LENGTH - 1));
}

/* Records the gradient as it was supplied, and returns its factor. */
ND_MATH double nd_clip_to_percentile(const nd_step_entry *entry)
{
    const nd_step_tensor *tensor = &entry->tensor;
    float *history = (float *)tensor->arrays[ND_HISTORY];
    const double unscale = entry->coefficients.unscale;
    const double squares = entry->grad_squares / (unscale * unscale);
    for (int i = 0; i < ND_HISTORY_LENGTH; i++)
        if ((tensor->blank >> ND_HISTORY & 1) || i == tensor->step % ND_HISTORY_LENGTH)
            history[i] = (float)squares;
    const float limit = nd_history_percentile(history, entry->percentile);
    return (float)squares > limit ? sqrt(limit / squares) : 1;
}

/* After a verdict that lets the step go on. */
ND_MATH void nd_set_clipping(const nd_plan *plan, nd_step_entry *entry)
{
    const double overall = nd_clip_to_norm(plan->clip_norm, plan->verdict->grad_norm);
    const double own = entry->tensor.arrays[ND_HISTORY] ? nd_clip_to_percentile(entry) : 1;
    entry->coefficients.clip = (float)(overall * own);
}

ND_MATH nd_dry_run nd_join_dry_runs(nd_dry_run a, nd_dry_run b)
{
    a.weight_squares += b.weight_squares;
    a.direction_squares += b.direction_squares;
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++)
        a.absmax[i] = nd_widen_absmax(a.absmax[i], b.absmax[i]);
    a.smallness = ND_MAX(a.smallness, b.smallness);
    return a;
}

/* Acts on the dry run of a whole tensor. */
ND_MATH void nd_settle_dry_run(nd_rule rule, nd_step_entry *entry, nd_dry_run all)
{
    const double allowed = entry->max_unorm * sqrt(all.weight_squares);
    const double wanted = sqrt(all.direction_squares);
    if (allowed > 0 && wanted > allowed)
        entry->coefficients.rate = (float)(entry->coefficients.rate * (allowed / wanted));

    if (entry->tensor.kind != ND_STATE_STATIC8) return;
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++) {
        if (!entry->tensor.arrays[i]) continue;
        float *scale = nd_scales_of(&entry->tensor, i);
        entry->old_absmax[i] = *scale;
        *scale = nd_choose_scale(&entry->coding, nd_role_of(rule, i), all.absmax[i], all.smallness);
    }
}

/* The scale that an array's codes were stored with, in the block that starts at that element. */
ND_MATH float nd_stored_absmax(const nd_step_entry *entry, int array, int64_t start, bool settled)
{
    const float *scales = nd_scales_of(&entry->tensor, array);
    if (entry->tensor.kind == ND_STATE_BLOCKWISE8) return scales[(uint64_t)start / ND_STATE_BLOCK];
    return settled ? entry->old_absmax[array] : *scales;
}
