/* One optimizer step over many tensors, in place.
 *
 * The task and its tensors are host memory. The arrays that they point to are the stream's
 * device's, aligned to 256 bytes, and overlap nothing that is written; state and gradients may be
 * pinned host memory that the device addresses. A gradient is never written. The same task gives
 * the same bits, wherever its arrays lie and whatever else is running. */
#pragma once

#include "common/dtype.h"
#include "kernels/device/device.h"
#include "kernels/optim/first_order/algorithm.h"
#include "kernels/optim/tensor.h"

ND_BEGIN_C

typedef struct {
    int64_t count; /* of elements; may be 0, and then the arrays may be NULL */
    int64_t step;  /* this tensor's own number for this step, from 1 */
    const nd_hyper *hyper;

    nd_dtype dtype; /* f32, f16 or bf16 */
    void *param;
    /* NULL, or the f32 values that a 16-bit param is the rounding of. An element of param that is
     * not that rounding has been written by someone, and replaces its master first. */
    float *master;

    nd_dtype grad_dtype; /* any float type */
    const void *grad;

    /* Only the arrays in nd_state_arrays_in_use are touched. */
    nd_state_kind kind;
    void *arrays[ND_MAX_STATE_ARRAYS];
    float *absmax[ND_MAX_STATE_ARRAYS];
    bool first_momentum; /* a from_gradient array has never been stepped, and holds zeros */

    float *history;     /* [ND_HISTORY_LENGTH], used with percentile clipping */
    bool first_history; /* it has never been stepped */
} nd_step_tensor;

typedef struct {
    nd_algorithm algorithm;
    const nd_step_tensor *tensors;
    size_t count;      /* above 0 */
    double grad_scale; /* gradients are divided by it */
    double clip_norm;  /* then scaled by min(1, clip_norm / (grad_norm + 1e-6)); 0 is off */
    bool check;
} nd_step_task;

typedef struct {
    /* Over all the gradients, after grad_scale. Only with check or clip_norm. */
    double grad_norm;
    /* With check, the first tensor that has a gradient that is NaN or infinite in f32 after
     * grad_scale; nothing at all has been written then. Otherwise -1. */
    int64_t non_finite;
} nd_step_verdict;

typedef nd_status nd_first_order_pass(nd_stream *stream, const nd_step_task *task, void *workspace,
                                      nd_step_verdict *out);

typedef struct {
    /* Bytes of uncleared device memory that either pass needs; small beside the tensors. */
    size_t (*workspace)(const nd_device *device, const nd_step_task *task);
    /* Returns once the step is over. The number of launches does not grow with the number of
     * tensors. Unless the device has faulted, a failure has written nothing. */
    nd_first_order_pass *step;
    /* The verdict that step would give, for optimizers with kernels of their own. It writes only
     * the workspace. The task has check or clip_norm, and tensors from nd_tensor_to_measure. */
    nd_first_order_pass *measure;
} nd_first_order_kernels;

nd_step_tensor nd_tensor_to_measure(const nd_target *target);
/* What step would multiply the gradients by. grad_norm is not used without clip_norm. */
nd_grad_factors nd_grad_factors_of(double grad_scale, double clip_norm, double grad_norm);

extern const nd_first_order_kernels nd_first_order_cpu, nd_first_order_cuda;

static inline const nd_first_order_kernels *nd_first_order_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_first_order_cpu, &nd_first_order_cuda);
}

ND_END_C
