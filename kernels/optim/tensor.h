/* A parameter and its gradient, as the optimizers that keep a window of past gradients take them.
 *
 * The arrays are the device's, aligned to 256 bytes, and overlap nothing that is written. Another
 * process may be writing param and grad meanwhile; that can spoil the result, but never memory. */
#pragma once

#include "common/dtype.h"

typedef struct {
    int64_t count;  /* of elements; may be 0, and then the arrays may be NULL */
    nd_dtype dtype; /* f32, f16 or bf16 */
    void *param;
    /* NULL, or the f32 values that a 16-bit param is the rounding of. An element of param that is
     * not that rounding has been written by someone, and replaces its master before it is moved. */
    float *master;
    nd_dtype grad_dtype; /* any float type */
    const void *grad;
} nd_target;

/* A gradient counts as f32(grad) * unscale * clip, multiplied in that order. */
typedef struct {
    float unscale, clip;
} nd_grad_factors;
