#include "tests/unit/optim/reference.h"

#include <float.h>
#include <inttypes.h>

#include "common/element.h"
#include "tests/unit/optim/coding.h"

/* A few roundings of f32. */
#define NOISE 1e-6

enum { DIRECTION = ND_MAX_STATE_ARRAYS, RESULTS };

/* An element's new arrays and its direction, each with how far f32 may be from it. */
typedef struct {
    double weight; /* before the step */
    bool still;
    double value[RESULTS], slack[RESULTS];
} outcome;

typedef struct {
    nd_algorithm algorithm;
    const nd_first_order_hyper *hyper;
    double t;
    bool coded;
    double gnorm_scale, cap, history[ND_HISTORY_LENGTH];
    outcome *elements;
} forecast;

static double adam_direction(const forecast *f, double g, double *x)
{
    const nd_first_order_hyper *h = f->hyper;
    const double beta1 = h->betas[0], beta2 = h->betas[1];
    x[0] = beta1 * x[0] + (1 - beta1) * g;
    double v = x[1] = beta2 * x[1] + (1 - beta2) * g * g;
    double top = x[0] / (1 - pow(beta1, f->t));
    if (h->amsgrad) v = x[2] = x[2] > v ? x[2] : v;
    if (f->algorithm == ND_ADEMAMIX) {
        const double part = h->t_beta3 ? fmin(1, f->t / (double)h->t_beta3) : 1;
        const double fast = log(beta1), slow = log(h->betas[2]);
        const double beta3 = exp(fast * slow / ((1 - part) * slow + part * fast));
        x[2] = beta3 * x[2] + (1 - beta3) * g;
        top += h->alpha * (h->t_alpha ? fmin(1, f->t / (double)h->t_alpha) : 1) * x[2];
    }
    return top / (sqrt(v / (1 - pow(beta2, f->t))) + h->eps);
}

static double rmsprop_direction(const forecast *f, double g, double *x)
{
    const nd_first_order_hyper *h = f->hyper;
    double v = x[0] = h->alpha * x[0] + (1 - h->alpha) * g * g;
    if (h->centered) {
        x[1] = h->alpha * x[1] + (1 - h->alpha) * g;
        v -= x[1] * x[1];
        if (f->coded) v = fmax(v, fmax(x[0], x[1] * x[1]) / 4);
    }
    const double u = g / (sqrt(v) + h->eps);
    return h->momentum > 0 ? x[2] = h->momentum * x[2] + u : u;
}

/* Advances the arrays in x. */
static double direction(const forecast *f, double g, double *x)
{
    const nd_first_order_hyper *h = f->hyper;
    switch (f->algorithm) {
    case ND_SGD:
    case ND_LARS:
        if (h->momentum == 0) return g;
        x[0] = f->t == 1 ? g : h->momentum * x[0] + (1 - h->dampening) * g;
        return h->nesterov ? g + h->momentum * x[0] : x[0];
    case ND_RMSPROP: return rmsprop_direction(f, g, x);
    case ND_ADAGRAD:
        x[0] += g * g;
        return g / (sqrt(x[0]) + h->eps) / (1 + (f->t - 1) * h->lr_decay);
    case ND_LION: {
        const double lead = h->betas[0] * x[0] + (1 - h->betas[0]) * g;
        x[0] = h->betas[1] * x[0] + (1 - h->betas[1]) * g;
        return isnan(lead) ? lead : (lead > 0) - (lead < 0);
    }
    default: return adam_direction(f, g, x);
    }
}

static bool decays_before(const forecast *f)
{
    return f->algorithm == ND_ADAMW || f->algorithm == ND_LION;
}

static bool decays_after(const forecast *f)
{
    return f->algorithm == ND_LAMB || f->algorithm == ND_ADEMAMIX;
}

static bool is_adam_like(const forecast *f)
{
    return f->algorithm == ND_ADAM || f->algorithm == ND_ADAMW || decays_after(f);
}

/* The array of the second moment, or -1. */
static int array_of_square(const forecast *f)
{
    return is_adam_like(f) ? 1 : f->algorithm == ND_RMSPROP || f->algorithm == ND_ADAGRAD ? 0 : -1;
}

static array_coding coding_of(const forecast *f, int which, double scale)
{
    const bool is_square = which == array_of_square(f) || (which == 2 && f->hyper->amsgrad);
    const bool is_slow = which == (f->algorithm == ND_ADEMAMIX ? 2 : f->hyper->centered ? 1 : -1);
    return (array_coding){.is_square = is_square,
                          .is_mean = is_slow || (which == 0 && is_adam_like(f)),
                          .is_slow = is_slow,
                          .unsigned_book = is_square && is_adam_like(f),
                          .step = (int64_t)f->t,
                          .scale = scale};
}

static int64_t block_size(const tensor *t)
{
    return t->layout.kind == ND_STATE_STATIC8 ? t->layout.count : ND_STATE_BLOCK;
}

static double rounded(nd_dtype dtype, double value)
{
    double cell;
    nd_store_real(dtype, &cell, 0, value);
    return nd_load_real(dtype, &cell, 0);
}

static outcome before_step(const forecast *f, const tensor *t, int64_t i)
{
    outcome o = {.weight = get(t, PARAM, i)};
    if (t->layout.master && rounded(t->layout.dtype, get(t, MASTER, i)) == o.weight)
        o.weight = get(t, MASTER, i);
    for (int s = 0; s < ND_MAX_STATE_ARRAYS; s++) {
        const double stored = get(t, STATE + s, i);
        const double scale = f->coded ? get(t, ABSMAX + s, i / block_size(t)) : 0;
        o.value[s] = f->coded ? value_of_code(coding_of(f, s, scale), (int)stored) : stored;
    }
    return o;
}

/* The slack is what a gradient nudged either way would change, so it grows where terms cancel. */
static outcome foresee_element(const forecast *f, const tensor *t, int64_t i)
{
    outcome old = before_step(f, t, i);
    const double supplied = (float)get(t, GRAD, i), g = supplied * f->gnorm_scale;
    if (f->coded && !isfinite(g)) return (outcome){old.weight, true};
    outcome o = old;
    if ((o.still = f->hyper->skip_zeros && supplied == 0)) {
        for (int s = 0; s < ND_MAX_STATE_ARRAYS; s++)
            o.slack[s] = f->coded * NOISE * fabs(o.value[s]);
        return o;
    }
    const int square = array_of_square(f);
    for (int s = 0; f->coded && square >= 0 && s < ND_MAX_STATE_ARRAYS; s++)
        if (coding_of(f, s, 0).is_mean && old.value[square] == 0) o.value[s] = old.value[s] = 0;
    const double l2 = decays_before(f) || decays_after(f) ? 0 : f->hyper->weight_decay * o.weight;
    o.value[DIRECTION] = direction(f, g + l2, o.value);
    for (int side = -1; side <= 1; side += 2) {
        outcome near = old;
        near.value[DIRECTION] =
            direction(f, g + l2 + side * NOISE * (fabs(g) + fabs(l2)), near.value);
        for (int k = 0; k < RESULTS; k++) {
            const double rounding = NOISE * (fabs(o.value[k]) + fabs(old.value[k])) + FLT_MIN;
            o.slack[k] = fmax(o.slack[k], fabs(near.value[k] - o.value[k]) + rounding);
        }
    }
    return o;
}

static double squared_gradient(const tensor *t)
{
    double sum = 0;
    for (int64_t i = 0; i < t->layout.count; i++)
        sum += get(t, GRAD, i) * get(t, GRAD, i);
    return sum;
}

static int ascending(const void *a, const void *b)
{
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double percentile_factor(forecast *f, const tensor *t)
{
    const double square = squared_gradient(t);
    double sorted[ND_HISTORY_LENGTH];
    for (int i = 0; i < ND_HISTORY_LENGTH; i++)
        sorted[i] = f->history[i] = f->t == 1 || i == fmod(f->t, 100) ? square : get(t, HISTORY, i);
    qsort(sorted, ND_HISTORY_LENGTH, sizeof *sorted, ascending);
    int first = 0;
    while (first < ND_HISTORY_LENGTH - 1 && sorted[first] == 0)
        first++;
    const double clip = sqrt(sorted[first + t->hyper.percentile_clipping * (100 - first) / 100]);
    return sqrt(square) > clip ? clip / sqrt(square) : 1;
}

static forecast foresee(const nd_step_task *task, const tensor *t, double grad_norm)
{
    forecast f = {task->algorithm, &t->hyper, (double)t->steps + 1,
                  t->layout.kind != ND_STATE_FP32};
    f.coded &= nd_state_arrays_in_use(f.algorithm, f.hyper) != 0;
    f.gnorm_scale = (t->hyper.maximize ? -1 : 1) / task->grad_scale;
    if (task->clip_norm > 0) f.gnorm_scale *= fmin(1, task->clip_norm / (grad_norm + 1e-6));
    if (t->hyper.percentile_clipping < 100) f.gnorm_scale *= percentile_factor(&f, t);

    f.elements = zeroed(t->layout.count, sizeof *f.elements);
    double weights = 0, directions = 0;
    for (int64_t i = 0; i < t->layout.count; i++) {
        const outcome o = f.elements[i] = foresee_element(&f, t, i);
        weights += o.weight * o.weight;
        directions += o.value[DIRECTION] * o.value[DIRECTION];
    }
    const bool capped = t->hyper.max_unorm > 0 && weights > 0 && directions > 0;
    f.cap = capped ? fmin(1, t->hyper.max_unorm * sqrt(weights / directions)) : 1;
    return f;
}

typedef struct {
    const char *name;
    const tensor *tensor;
    const forecast *forecast;
} comparison;

/* NaN passes only where the formulas themselves give nothing finite. */
static void expect_within(comparison c, int which, int64_t i, double least, double most)
{
    const double got = get(c.tensor, which, i);
    if (isfinite(least + most) ? least <= got && got <= most : !isfinite(got)) return;
    const layout l = c.tensor->layout;
    fail_msg("%s, step %g, %" PRId64 " of %s, %s gradient, kind %d: array %d at %" PRId64
             " is %.9g, not in [%.9g, %.9g]",
             c.name, c.forecast->t, l.count, nd_dtype_name(l.dtype), nd_dtype_name(l.grad_dtype),
             l.kind, which, i, got, least, most);
}

static void expect_near(comparison c, int which, int64_t i, double wanted, double slack)
{
    const nd_dtype dtype = c.tensor->arrays[which].dtype;
    expect_within(c, which, i, rounded(dtype, wanted - slack), rounded(dtype, wanted + slack));
}

static void compare_weight(comparison c, int64_t i)
{
    const forecast *f = c.forecast;
    const outcome *o = &f->elements[i];
    const double keep = 1 - f->hyper->lr * f->hyper->weight_decay, rate = f->hyper->lr * f->cap;
    const double moved = (o->weight * (decays_before(f) ? keep : 1) - rate * o->value[DIRECTION]) *
                         (decays_after(f) ? keep : 1);
    const double slack = rate * (2 * o->slack[DIRECTION] + NOISE) + NOISE / 4 * fabs(o->weight);
    const bool master = c.tensor->layout.master;
    expect_near(c, master ? MASTER : PARAM, i, o->still ? o->weight : moved, o->still ? 0 : slack);
    if (master) expect_near(c, PARAM, i, get(c.tensor, MASTER, i), 0);
}

/* The least positive square of a block, or the least that counts beside eps. */
static double least_square(const forecast *f, int64_t start, int64_t end)
{
    const int which = array_of_square(f);
    double least = INFINITY;
    if (which < 0) return least;
    for (int64_t i = start; i < end; i++)
        if (f->elements[i].value[which] > 0) least = fmin(least, f->elements[i].value[which]);
    const double bias = is_adam_like(f) ? 1 - pow(f->hyper->betas[1], f->t) : 1;
    return fmax(least, bias * pow(f->hyper->eps / 4, 2));
}

static void compare_block(comparison c, int which, int64_t start, int64_t end)
{
    const outcome *elements = c.forecast->elements;
    double least = 0, most = 0;
    for (int64_t i = start; i < end; i++) {
        least = fmax(least, fabs(elements[i].value[which]) - elements[i].slack[which]);
        most = fmax(most, fabs(elements[i].value[which]) + elements[i].slack[which]);
    }
    const int64_t block = start / block_size(c.tensor);
    const array_coding coding = coding_of(c.forecast, which, get(c.tensor, ABSMAX + which, block));
    /* A block on the border between two formats may take either. */
    const double square = least_square(c.forecast, start, end);
    const double low = scale_of_block(coding, square * (1 + 1e-3), least);
    const double high = scale_of_block(coding, square * (1 - 1e-3), most);
    if (low >= 0 && coding.scale >= 0)
        expect_within(c, ABSMAX + which, block, low, high >= 0 ? high : low * (1 + 1e-3));
    else if (coding.scale != low)
        expect_within(c, ABSMAX + which, block, high, high);
    for (int64_t i = start; i < end; i++) {
        const double x = elements[i].value[which], slack = x == 0 ? 0 : elements[i].slack[which];
        expect_within(c, STATE + which, i, code_of_value(coding, x - slack, i),
                      code_of_value(coding, x + slack, i));
    }
}

static void compare_array(comparison c, int which)
{
    const int64_t count = c.tensor->layout.count, size = block_size(c.tensor);
    const outcome *elements = c.forecast->elements;
    if (c.forecast->coded)
        for (int64_t start = 0; start < count; start += size)
            compare_block(c, which, start, ND_MIN(start + size, count));
    else
        for (int64_t i = 0; i < count; i++)
            expect_near(c, STATE + which, i, elements[i].value[which], elements[i].slack[which]);
}

static void compare(comparison c)
{
    const forecast *f = c.forecast;
    for (int64_t i = 0; i < c.tensor->layout.count; i++)
        compare_weight(c, i);
    for (int which = 0; which < ND_MAX_STATE_ARRAYS; which++)
        if (nd_state_arrays_in_use(f->algorithm, f->hyper) >> which & 1) compare_array(c, which);
    for (int i = 0; f->hyper->percentile_clipping < 100 && i < ND_HISTORY_LENGTH; i++)
        expect_near(c, HISTORY, i, f->history[i], NOISE * f->history[i]);
}

void step_and_compare(model *m, const char *name)
{
    const size_t count = m->task.count;
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += squared_gradient(&m->tensors[i]);
    const double grad_norm = sqrt(squares) / m->task.grad_scale;
    forecast *forecasts = zeroed((int64_t)count, sizeof *forecasts);
    for (size_t i = 0; i < count; i++)
        forecasts[i] = foresee(&m->task, &m->tensors[i], grad_norm);

    const nd_step_verdict verdict = model_step(m);
    assert_true(verdict.non_finite == -1);
    if (m->task.check || m->task.clip_norm > 0)
        assert_near(verdict.grad_norm, grad_norm, NOISE * grad_norm);
    for (size_t i = 0; i < count; i++) {
        compare((comparison){name, &m->tensors[i], &forecasts[i]});
        free(forecasts[i].elements);
    }
    free(forecasts);
}
