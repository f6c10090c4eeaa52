/* What a step does to one element, for both back ends. All of it is f32, whatever the types of the
 * arrays, and it chooses between values rather than branches, so that loops over it vectorize. */
#pragma once

#include <float.h>

#include "common/element.h"
#include "kernels/optim/first_order/algorithm.h"

/* Algorithms that differ only in their weight decay and their defaults share a rule. */
typedef enum {
    ND_RULE_MOMENTUM,
    ND_RULE_ADAM,
    ND_RULE_RMSPROP,
    ND_RULE_ADAGRAD,
    ND_RULE_LION,
    ND_RULE_ADEMAMIX,
} nd_rule;

/* What a state array holds, which decides how it is kept in 8 bits. A mean is divided by the root
 * of a square; a momentum is not. */
typedef enum { ND_ROLE_MOMENTUM, ND_ROLE_MEAN, ND_ROLE_SLOW_MEAN, ND_ROLE_SQUARE } nd_role;

ND_MATH nd_role nd_role_of(nd_rule rule, int array)
{
    switch (rule) {
    case ND_RULE_ADAM: return array == 0 ? ND_ROLE_MEAN : ND_ROLE_SQUARE;
    case ND_RULE_ADEMAMIX:
        return array == 0 ? ND_ROLE_MEAN : array == 1 ? ND_ROLE_SQUARE : ND_ROLE_SLOW_MEAN;
    case ND_RULE_RMSPROP:
        return array == 0 ? ND_ROLE_SQUARE : array == 1 ? ND_ROLE_SLOW_MEAN : ND_ROLE_MOMENTUM;
    case ND_RULE_ADAGRAD: return array == 0 ? ND_ROLE_SQUARE : ND_ROLE_MOMENTUM;
    default: return ND_ROLE_MOMENTUM;
    }
}

ND_MATH bool nd_is_mean(nd_role role)
{
    return role == ND_ROLE_MEAN || role == ND_ROLE_SLOW_MEAN;
}

/* The array of the square, or second moment, if the rule has one. */
ND_MATH int nd_array_of_square(nd_rule rule)
{
    return nd_role_of(rule, 0) == ND_ROLE_SQUARE ? 0 : 1;
}

ND_MATH bool nd_has_square(nd_rule rule)
{
    return nd_role_of(rule, nd_array_of_square(rule)) == ND_ROLE_SQUARE;
}

/* A running average: x becomes keep * x + mix * sample. */
typedef struct {
    float keep, mix;
} nd_blend;

/* One tensor's scalars for one step, worked out in f64. */
typedef struct {
    float unscale; /* 1 / grad_scale, negated to maximize */
    float clip;    /* from clip_norm and percentile clipping */
    float rate;    /* lr, times max_unorm's factor */
    /* The three kinds of weight decay. Those not in use are 0, 1 and 1. */
    float l2, keep_before, keep_after;

    nd_blend blends[ND_MAX_STATE_ARRAYS]; /* for each array; lion's second is for its direction */
    float unbias_mean, unbias_root, eps;
    float gain; /* of ademamix's slow mean, and of adagrad's direction */

    float skipped_grad; /* 0 with skip_zeros, and otherwise NaN, which equals nothing */
    bool nesterov;
} nd_coefficients;

/* The arrays of nd_state_arrays_of. Those not in use come in as 0, and what goes out is dropped. */
typedef struct {
    float at[ND_MAX_STATE_ARRAYS];
} nd_element_state;

ND_MATH float nd_blended(nd_blend blend, float average, float sample)
{
    return blend.keep * average + blend.mix * sample;
}

/* In this order the product overflows only if the result does. */
ND_MATH float nd_blended_square(nd_blend blend, float average, float sample)
{
    return blend.keep * average + blend.mix * sample * sample;
}

/* Each rule advances the state by the gradient g and returns the direction. */

ND_MATH float nd_momentum_rule(const nd_coefficients *c, float g, nd_element_state *s)
{
    const float b = s->at[0] = nd_blended(c->blends[0], s->at[0], g);
    return c->nesterov ? g + c->blends[0].keep * b : b;
}

ND_MATH void nd_advance_moments(const nd_coefficients *c, float g, nd_element_state *s)
{
    s->at[0] = nd_blended(c->blends[0], s->at[0], g);
    s->at[1] = nd_blended_square(c->blends[1], s->at[1], g);
}

ND_MATH float nd_over_root(const nd_coefficients *c, float mean, float square)
{
    return mean / (sqrtf(square) * c->unbias_root + c->eps);
}

/* Without amsgrad the maximum so far is 0, so the new one is v. */
ND_MATH float nd_adam_rule(const nd_coefficients *c, float g, nd_element_state *s)
{
    nd_advance_moments(c, g, s);
    s->at[2] = s->at[2] > s->at[1] ? s->at[2] : s->at[1];
    return nd_over_root(c, s->at[0] * c->unbias_mean, s->at[2]);
}

ND_MATH float nd_ademamix_rule(const nd_coefficients *c, float g, nd_element_state *s)
{
    nd_advance_moments(c, g, s);
    s->at[2] = nd_blended(c->blends[2], s->at[2], g);
    return nd_over_root(c, s->at[0] * c->unbias_mean + c->gain * s->at[2], s->at[1]);
}

/* Uncentered, the mean's blend is all zeros. */
ND_MATH float nd_rmsprop_rule(const nd_coefficients *c, bool coded, float g, nd_element_state *s)
{
    const float v = s->at[0] = nd_blended_square(c->blends[0], s->at[0], g);
    const float mean = s->at[1] = nd_blended(c->blends[1], s->at[1], g);
    const float spread = v - mean * mean;
    /* Rounded to 8 bits each, the two cannot tell a spread below this from none, or from less; and
     * with none, the step would be g / eps. With this much, it is at most twice too long. */
    const float least = (spread < 0 ? mean * mean : v) / 4;
    const float scaled = nd_over_root(c, g, (coded & (spread < least)) ? least : spread);
    return s->at[2] = nd_blended(c->blends[2], s->at[2], scaled);
}

ND_MATH float nd_adagrad_rule(const nd_coefficients *c, float g, nd_element_state *s)
{
    s->at[0] += g * g;
    return nd_over_root(c, g, s->at[0]) * c->gain;
}

ND_MATH float nd_lion_rule(const nd_coefficients *c, float g, nd_element_state *s)
{
    const float ahead = nd_blended(c->blends[1], s->at[0], g);
    s->at[0] = nd_blended(c->blends[0], s->at[0], g);
    return fabsf(ahead) > 0 ? copysignf(1, ahead) : ahead;
}

ND_MATH float nd_follow_rule(nd_rule rule, const nd_coefficients *c, bool coded, float g,
                             nd_element_state *s)
{
    switch (rule) {
    case ND_RULE_MOMENTUM: return nd_momentum_rule(c, g, s);
    case ND_RULE_ADAM: return nd_adam_rule(c, g, s);
    case ND_RULE_RMSPROP: return nd_rmsprop_rule(c, coded, g, s);
    case ND_RULE_ADAGRAD: return nd_adagrad_rule(c, g, s);
    case ND_RULE_LION: return nd_lion_rule(c, g, s);
    default: return nd_ademamix_rule(c, g, s);
    }
}

typedef struct {
    float weight, direction;
    nd_element_state state;
} nd_stepped;

/* Divided by eps alone, a mean whose square was rounded to zero would throw the weight far away. So
 * such an element starts afresh. */
ND_MATH nd_element_state nd_without_orphaned_means(nd_rule rule, nd_element_state state)
{
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++)
        if (nd_is_mean(nd_role_of(rule, i)))
            state.at[i] = state.at[nd_array_of_square(rule)] == 0 ? 0 : state.at[i];
    return state;
}

/* coded says that the state is kept in 8 bits. There a non-finite gradient would spoil the scale
 * that its neighbours share, so its element stands still and forgets its state. A finite one whose
 * square overflows would too, so it is skipped; with f32 state its weight would not move either. */
ND_MATH nd_stepped nd_step_element(nd_rule rule, const nd_coefficients *c, bool coded, float grad,
                                   float weight, nd_element_state state)
{
    const float g = grad * c->unscale * c->clip;
    nd_element_state next = coded ? nd_without_orphaned_means(rule, state) : state;
    const float u = nd_follow_rule(rule, c, coded, c->l2 != 0 ? g + c->l2 * weight : g, &next);
    const float moved = (weight * c->keep_before - c->rate * u) * c->keep_after;

    const bool spoiled = coded & !(fabsf(g) <= FLT_MAX);
    const float square = nd_has_square(rule) ? next.at[nd_array_of_square(rule)] : 0;
    const bool overflows = coded & (square > FLT_MAX);
    const bool skipped = (grad == c->skipped_grad) | (overflows & !spoiled);

    nd_stepped out;
    out.weight = (skipped | spoiled) ? weight : moved;
    out.direction = (skipped | spoiled) ? 0 : u;
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++)
        out.state.at[i] = skipped ? state.at[i] : spoiled ? 0 : next.at[i];
    return out;
}

/* A 16-bit parameter's weight is its master, unless it is no longer the master's rounding. */
ND_MATH float nd_weight_of(float param, float master, float rounded_master)
{
    return nd_f32_bits(param) == nd_f32_bits(rounded_master) ? master : param;
}

/* The larger of absmax and |x|, unless x is NaN. */
ND_MATH float nd_widen_absmax(float absmax, float x)
{
    return fabsf(x) > absmax ? fabsf(x) : absmax;
}
