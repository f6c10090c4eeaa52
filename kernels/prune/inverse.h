/* The inverse of a window's damped Fisher matrix, F = damp I + G^T G / m, taken as block diagonal.
 *
 * Nothing is kept between calls: each factors the blocks anew, a range of them at a time, in a
 * workspace that does not grow with the window. Work is queued and not waited for. */
#pragma once

#include "kernels/prune/window.h"

typedef enum {
    ND_INVERSE_DIAGONAL, /* of the inverse */
    ND_INVERSE_SOLVE,    /* x becomes F^-1 x */
    ND_INVERSE_TERMS,    /* F^-1 = I / damp - sum of V_i V_i^T / q_i */
} nd_inverse_goal;

typedef struct {
    nd_inverse_goal goal;
    nd_gradients window;
    double damp;
    nd_dtype dtype; /* of the arithmetic: f32 or f64 */
    /* Fails a block that is solved by subtraction, if rounding swallows its damping: a vector that
     * the gradients span would come back as noise. The diagonal shows its own losses. */
    bool needs_damping;
    /* Bytes for the arrays of one range. The matrices of a single block may take more. */
    int64_t budget;
    float *x;     /* [size]: the diagonal, or the vector */
    float *v, *q; /* [m, size] and [m, blocks] */
    /* Lowered if rounding or overflow spoils a result: to its element, unless it is a term. */
    uint64_t *first_bad;
} nd_inverse_task;

/* Reads none of the task's pointers. */
size_t nd_inverse_workspace(const nd_device *device, const nd_inverse_task *task);
nd_status nd_inverse_run(nd_stream *stream, const nd_inverse_task *task, void *workspace);
