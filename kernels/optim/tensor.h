/* What the kernels of every optimizer share: the tensors of a step, and its verdict.
 *
 * Tasks and their lists are host memory, and have been read by the time a step returns. Arrays are
 * the stream's device's, or pinned host memory that it addresses. They are aligned to 256 bytes and
 * overlap nothing that is written. Another process may be writing param and grad meanwhile; that
 * can spoil the result, but never memory. Steps are queued and not waited for. The same task gives
 * the same bits, wherever its arrays lie and whatever else is running. */
#pragma once

#include "common/element.h"

/* An element of 8-bit state is one byte, which first_order/codes.h explains. Each ND_STATE_BLOCK
 * elements have an f32 scale, named absmax, or with STATIC8 the whole array has one. */
typedef enum { ND_STATE_FP32, ND_STATE_BLOCKWISE8, ND_STATE_STATIC8 } nd_state_kind;

enum { ND_FAMILY_ARRAYS = 7 };
/* The first arrays of a family that keeps a window. A dense window has only values. */
enum { ND_WINDOW_VALUES, ND_WINDOW_INDICES, ND_WINDOW_ERROR, ND_WINDOW_ARRAYS };

/* A parameter with its gradient, which is never written, and its state. */
typedef struct {
    int64_t count;  /* of elements; may be 0, and then the arrays may be NULL */
    nd_dtype dtype; /* f32, f16 or bf16 */
    void *param;
    /* NULL, or the f32 values that a 16-bit param is the rounding of. An element of param that is
     * not that rounding has been written by someone, and replaces its master before it is moved. */
    float *master;
    nd_dtype grad_dtype; /* any float type */
    const void *grad;

    int64_t step;      /* this tensor's own number for this step, from 1 */
    const void *hyper; /* its family's struct, on the host */
    nd_state_kind kind;
    unsigned blank;      /* a bit for each array that this step sets rather than updates */
    int64_t quant_block; /* so many four-bit codes share a range */
    void *arrays[ND_FAMILY_ARRAYS]; /* as its family numbers them */
} nd_step_tensor;

/* A gradient counts as f32(grad) * unscale * clip, multiplied in that order. */
typedef struct {
    float unscale, clip;
} nd_grad_factors;

ND_MATH float nd_gradient_at(const nd_step_tensor *tensor, nd_grad_factors factors, int64_t i)
{
    return nd_load_f32(tensor->grad_dtype, tensor->grad, i) * factors.unscale * factors.clip;
}

/* How the optimizers that keep a window move a weight. */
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

/* It lies in the device's memory. Kernels that write weights or state come after all those that can
 * refuse, and do nothing after a refusal; so the host need only read it once the step is over. */
typedef struct {
    nd_grad_factors factors;
    int64_t refused;    /* 0 or 1; a bool would leave unwritten padding in what is copied back */
    double grad_norm;   /* over all the gradients, after grad_scale */
    int64_t non_finite; /* the first tensor whose gradient is NaN or infinite in f32, or -1 */
    /* The first M-FAC group that could not be factored, and its first leading minor that failed. */
    int32_t group, minor;
} nd_step_verdict;

/* Tensors are cut into pieces, numbered through a whole task. Of count records that are stride
 * bytes apart, this finds the last whose first piece is at or before that one, so never an empty
 * one. */
ND_MATH int64_t nd_find_owner(const int64_t *first, size_t stride, int64_t count, int64_t piece)
{
    int64_t low = 0, high = count;
    while (high - low > 1) {
        const int64_t middle = (low + high) >> 1;
        if (*(const int64_t *)((const char *)first + middle * stride) <= piece)
            low = middle;
        else
            high = middle;
    }
    return low;
}
