/* One step of SGD, Adam or their kin over many tensors, in place; and what any optimizer's step
 * does to its gradients first. See tensor.h for what holds of all steps. */
#pragma once

#include "kernels/device/device.h"
#include "kernels/optim/first_order/algorithm.h"
#include "kernels/optim/first_order/average.h"

ND_BEGIN_C

typedef struct {
    nd_algorithm algorithm;
    const nd_step_tensor *tensors; /* only the arrays that their hyperparameters use are touched */
    size_t count;                  /* above 0 */
    double grad_scale;             /* gradients are divided by it */
    double clip_norm;    /* then scaled by min(1, clip_norm / (grad_norm + 1e-6)); 0 is off */
    bool check;          /* refuses a gradient that is not finite after grad_scale */
    double largest_norm; /* with check, refuses a clipped norm above this too; 0 is off */
    /* For optimizers with kernels of their own: only the gradients are read, and only the verdict
     * and the workspace are written. It needs check or clip_norm. */
    bool only_measures;
    nd_step_verdict *verdict; /* written with check, clip_norm or percentile clipping */
} nd_step_task;

typedef struct {
    /* Bytes of uncleared device memory that step needs; small beside the tensors. */
    size_t (*workspace)(const nd_device *device, const nd_step_task *task);
    /* The number of launches does not grow with the number of tensors. Unless the device has
     * faulted, a failure has written nothing. */
    nd_status (*step)(nd_stream *stream, const nd_step_task *task, void *workspace);
    nd_status (*average)(nd_stream *stream, const nd_average_task *task);
} nd_first_order_kernels;

extern const nd_first_order_kernels nd_first_order_cpu, nd_first_order_cuda;

static inline const nd_first_order_kernels *nd_first_order_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_first_order_cpu, &nd_first_order_cuda);
}

ND_END_C
