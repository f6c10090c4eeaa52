#include "kernels/optim/microadam/plan.h"

#include "kernels/common/workspace.h"

static nd_pattern pattern_of(const nd_microadam_task *task, int64_t count)
{
    return nd_pattern_of_density(count, task->topk_block, task->density);
}

static void count_pieces(int64_t pieces[ND_CUT_COUNT], const nd_pattern *pattern)
{
    pieces[ND_BY_TILE] += nd_ceil_div(pattern->count, ND_TILE);
    pieces[ND_BY_TOPK_BLOCK] += nd_pattern_blocks(pattern);
}

nd_microadam_plan nd_microadam_plan_of(const nd_microadam_task *task, void *workspace)
{
    nd_microadam_plan plan = {.count = (int64_t)task->count, .verdict = task->verdict};
    int64_t ranges = 0;
    for (const nd_step_tensor *t = task->tensors; t < task->tensors + task->count; t++) {
        const nd_pattern pattern = pattern_of(task, t->count);
        count_pieces(plan.pieces, &pattern);
        ranges += nd_minmax4_blocks(&(nd_minmax4){t->count, t->quant_block});
        if (pattern.count >= plan.largest.count) plan.largest = pattern;
        plan.fades |= (float)((const nd_microadam_hyper *)t->hyper)->alpha > 0;
    }
    nd_workspace room = {workspace};
    plan.records = ND_TAKE(&room, nd_microadam_record, plan.count);
    plan.ranges = ND_TAKE(&room, nd_range, ranges);
    plan.range_bytes = ranges * sizeof *plan.ranges;
    plan.bytes = room.bytes;
    return plan;
}

static double bias_correction(double beta, int64_t step)
{
    return (1 - beta) / (1 - pow(beta, (double)step));
}

nd_microadam_record nd_microadam_record_of(const nd_microadam_task *task,
                                           const nd_microadam_plan *plan, int64_t i,
                                           const nd_microadam_record *previous)
{
    const nd_step_tensor *t = &task->tensors[i];
    const nd_microadam_hyper *h = t->hyper;
    const nd_pattern pattern = pattern_of(task, t->count);
    nd_microadam_record record = {
        .tensor = *t,
        .arithmetic = t->dtype == ND_BF16 && !t->master ? ND_BF16 : ND_F32,
        .error = {t->count, t->quant_block, t->arrays[ND_WINDOW_ERROR], t->arrays[ND_ERROR_LO],
                  t->arrays[ND_ERROR_HI]},
        .ranges = previous ? previous->ranges + nd_minmax4_blocks(&previous->error) : plan->ranges,
        .pattern = pattern,
        .entries = nd_pattern_entries(&pattern),
        .newest_row = (t->step - 1) % task->window,
        .live_rows = ND_MIN(t->step, task->window),
        .indices = t->arrays[ND_WINDOW_INDICES],
        .values = t->arrays[ND_WINDOW_VALUES],
        .newest_weights = {bias_correction(h->betas[0], t->step),
                           bias_correction(h->betas[1], t->step)},
        .betas = {h->betas[0], h->betas[1]},
        .descent = nd_descent_of(h->lr, h->weight_decay),
        .eps = (float)h->eps,
        .alpha = (float)h->alpha,
        .fade = (float)(1 - h->alpha)};
    if (previous) {
        memcpy(record.first, previous->first, sizeof record.first);
        count_pieces(record.first, &previous->pattern);
    }
    return record;
}

size_t nd_microadam_workspace(const nd_device *device, const nd_microadam_task *task)
{
    (void)device;
    return nd_microadam_plan_of(task, NULL).bytes;
}

size_t nd_minmax4_workspace(const nd_device *device, const nd_minmax4 *to)
{
    (void)device;
    return nd_minmax4_blocks(to) * sizeof(nd_range);
}
