#include "kernels/optim/first_order/plan.h"

#include "kernels/common/workspace.h"

enum { NO_PERCENTILE = 100 };

static const nd_first_order_hyper *hyper_of(const nd_step_task *task, const nd_step_tensor *tensor)
{
    static const nd_first_order_hyper plain = {.percentile_clipping = NO_PERCENTILE};
    return task->only_measures ? &plain : tensor->hyper;
}

static nd_rule rule_of(nd_algorithm algorithm)
{
    switch (algorithm) {
    case ND_SGD:
    case ND_LARS: return ND_RULE_MOMENTUM;
    case ND_RMSPROP: return ND_RULE_RMSPROP;
    case ND_ADAGRAD: return ND_RULE_ADAGRAD;
    case ND_LION: return ND_RULE_LION;
    case ND_ADEMAMIX: return ND_RULE_ADEMAMIX;
    default: return ND_RULE_ADAM;
    }
}

static nd_blend blend(double keep, double mix)
{
    return (nd_blend){(float)keep, (float)mix};
}

static nd_blend average(double beta)
{
    return blend(beta, 1 - beta);
}

/* How far step is through a warm-up of that length, from 0 to 1. */
static double progress(int64_t step, int64_t length)
{
    return step < length ? (double)step / (double)length : 1;
}

/* The slow mean's half-life grows evenly from the fast one's to its own. */
static double slow_beta(const nd_first_order_hyper *h, int64_t step)
{
    const double x = progress(step, h->t_beta3);
    return x == 1 ? h->betas[2] : exp(1 / ((1 - x) / log(h->betas[0]) + x / log(h->betas[2])));
}

static void set_moments(nd_coefficients *c, const nd_first_order_hyper *h, int64_t step)
{
    c->blends[0] = average(h->betas[0]);
    c->blends[1] = average(h->betas[1]);
    c->unbias_mean = (float)(1 / (1 - pow(h->betas[0], (double)step)));
    c->unbias_root = (float)(1 / sqrt(1 - pow(h->betas[1], (double)step)));
}

static void set_rule(nd_coefficients *c, nd_rule rule, const nd_first_order_hyper *h,
                     const nd_step_tensor *tensor)
{
    switch (rule) {
    case ND_RULE_MOMENTUM: {
        const bool damped = h->momentum > 0 && !(tensor->blank & 1);
        c->blends[0] = blend(h->momentum, damped ? 1 - h->dampening : 1);
        break;
    }
    case ND_RULE_ADAM: set_moments(c, h, tensor->step); break;
    case ND_RULE_RMSPROP:
        c->blends[0] = average(h->alpha);
        if (h->centered) c->blends[1] = c->blends[0];
        c->blends[2] = blend(h->momentum, 1);
        break;
    case ND_RULE_ADAGRAD:
        c->gain = (float)(1 / (1 + (double)(tensor->step - 1) * h->lr_decay));
        break;
    case ND_RULE_LION:
        c->blends[0] = average(h->betas[1]);
        c->blends[1] = average(h->betas[0]);
        break;
    case ND_RULE_ADEMAMIX:
        set_moments(c, h, tensor->step);
        c->blends[2] = average(slow_beta(h, tensor->step));
        c->gain = (float)(h->alpha * progress(tensor->step, h->t_alpha));
        break;
    }
}

static void set_decay(nd_coefficients *c, nd_algorithm algorithm, const nd_first_order_hyper *h)
{
    const float keep = (float)(1 - h->lr * h->weight_decay);
    if (h->decoupled_weight_decay || algorithm == ND_LION)
        c->keep_before = keep;
    else if (algorithm == ND_LAMB || algorithm == ND_ADEMAMIX)
        c->keep_after = keep;
    else
        c->l2 = (float)h->weight_decay;
}

static nd_coefficients coefficients_of(const nd_step_task *task, const nd_step_tensor *tensor)
{
    const nd_first_order_hyper *h = hyper_of(task, tensor);
    nd_coefficients c = {.unscale = (float)((h->maximize ? -1 : 1) / task->grad_scale),
                         .clip = 1,
                         .rate = (float)h->lr,
                         .keep_before = 1,
                         .keep_after = 1,
                         .unbias_root = 1,
                         .eps = (float)h->eps,
                         .nesterov = h->nesterov,
                         .skipped_grad = h->skip_zeros ? 0 : NAN};
    set_decay(&c, task->algorithm, h);
    set_rule(&c, rule_of(task->algorithm), h, tensor);
    return c;
}

static bool needs_dry_run(const nd_step_task *task, const nd_step_tensor *tensor)
{
    const nd_first_order_hyper *h = hyper_of(task, tensor);
    const bool has_static_scales =
        tensor->kind == ND_STATE_STATIC8 && nd_state_arrays_in_use(task->algorithm, h);
    return !task->only_measures && tensor->count && (has_static_scales || h->max_unorm > 0);
}

static bool same_coefficients(const nd_step_tensor *a, const nd_step_tensor *b)
{
    return a->hyper == b->hyper && a->step == b->step && a->blank == b->blank;
}

nd_step_entry nd_plan_entry(const nd_step_task *task, const nd_plan *plan, int64_t index,
                            const nd_step_entry *previous)
{
    const nd_step_tensor *tensor = &task->tensors[index];
    const nd_first_order_hyper *h = hyper_of(task, tensor);
    const bool as_before = previous && same_coefficients(&previous->tensor, tensor);
    nd_step_entry entry = {.first_chunk = previous ? previous->first_chunk + previous->chunks : 0,
                           .chunks = nd_ceil_div(tensor->count, plan->chunk_size),
                           .tensor = *tensor,
                           .coefficients =
                               as_before ? previous->coefficients : coefficients_of(task, tensor),
                           .max_unorm = h->max_unorm,
                           .percentile = (int)h->percentile_clipping,
                           .has_dry_run = needs_dry_run(task, tensor)};
    entry.coding = nd_coding_of(&entry.coefficients, tensor->step);

    const unsigned in_use = nd_state_arrays_in_use(task->algorithm, h);
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++) {
        entry.is_unsigned[i] = nd_state_arrays_of(task->algorithm)[i].is_unsigned;
        if (!(in_use >> i & 1)) entry.tensor.arrays[i] = NULL;
    }
    if (!in_use) entry.tensor.kind = ND_STATE_FP32;
    if (entry.percentile == NO_PERCENTILE) entry.tensor.arrays[ND_HISTORY] = NULL;
    return entry;
}

nd_plan nd_plan_step(const nd_step_task *task, int64_t chunk_size, void *workspace)
{
    nd_plan plan = {.rule = rule_of(task->algorithm),
                    .measures = task->check || task->clip_norm > 0,
                    .check = task->check,
                    .unscale = (float)(1 / task->grad_scale),
                    .clip_norm = task->clip_norm,
                    .largest_norm = task->largest_norm,
                    .verdict = task->verdict,
                    .count = (int64_t)task->count,
                    .chunk_size = chunk_size};
    for (size_t i = 0; i < task->count; i++) {
        const nd_step_tensor *tensor = &task->tensors[i];
        plan.chunks += nd_ceil_div(tensor->count, chunk_size);
        plan.measures |= hyper_of(task, tensor)->percentile_clipping != NO_PERCENTILE;
        plan.has_dry_runs |= needs_dry_run(task, tensor);
        plan.has_codes |= tensor->kind != ND_STATE_FP32;
    }
    nd_workspace room = {workspace};
    plan.books = ND_TAKE(&room, nd_dynamic_book, plan.has_codes ? 2 : 0);
    plan.entries = ND_TAKE(&room, nd_step_entry, plan.count);
    plan.grad_squares = ND_TAKE(&room, double, plan.measures ? plan.chunks : 0);
    plan.findings = ND_TAKE(&room, nd_dry_run, plan.has_dry_runs ? plan.chunks : 0);
    plan.bytes = room.bytes;
    return plan;
}
