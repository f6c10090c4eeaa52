/* How the optimizers that keep a window read a gradient and move a weight, for both back ends. */
#pragma once

#include "kernels/optim/tensor.h"

ND_MATH float nd_gradient_at(const nd_step_tensor *tensor, nd_grad_factors factors, int64_t i)
{
    return nd_load_f32(tensor->grad_dtype, tensor->grad, i) * factors.unscale * factors.clip;
}

typedef struct {
    float keep, rate;
} nd_descent;

ND_MATH nd_descent nd_descent_of(double lr, double weight_decay)
{
    const nd_descent descent = {(float)(1 - lr * weight_decay), (float)lr};
    return descent;
}

/* The weight decays and then moves, and is rounded to dtype after each. */
ND_MATH float nd_descend(nd_descent descent, nd_dtype dtype, float weight, float update)
{
    const float decayed = nd_round_to(dtype, weight * descent.keep);
    return nd_round_to(dtype, fmaf(-descent.rate, update, decayed));
}

ND_MATH void nd_descend_at(const nd_step_tensor *tensor, nd_descent descent, int64_t i,
                           float update)
{
    float weight = nd_load_f32(tensor->dtype, tensor->param, i);
    if (tensor->master) {
        const float master = tensor->master[i];
        const bool current = nd_round_to(tensor->dtype, master) == weight;
        weight = tensor->master[i] = nd_descend(descent, ND_F32, current ? master : weight, update);
    } else {
        weight = nd_descend(descent, tensor->dtype, weight, update);
    }
    nd_store_f32(tensor->dtype, tensor->param, i, weight);
}
