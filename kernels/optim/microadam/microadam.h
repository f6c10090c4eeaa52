/* MicroAdam: Adam's moments rebuilt at each step from a window of sparse gradients, with what the
 * sparsity left out fed back through four-bit codes.
 *
 * See tensor.h for what holds of all steps. Codes, ranges and the window are the same bits on every
 * back end. */
#pragma once

#include "kernels/optim/tensor.h"
#include "kernels/sparse/sparse.h"

ND_BEGIN_C

/* count values as four-bit codes, spread evenly over the range of each block of them. Even
 * elements are in the high half of a byte, and a spare half is 0. All zeros stands for zeros. */
typedef struct {
    int64_t count, block; /* block is above 0, and may be odd */
    uint8_t *codes;       /* [ceil(count / 2)] */
    uint16_t *lo, *hi;    /* bf16, [ceil(count / block)] */
} nd_minmax4;

typedef struct {
    double lr, betas[2], eps, weight_decay, alpha;
} nd_microadam_hyper;

/* A tensor's error is an nd_minmax4, of which these follow the codes. Its window's bf16 values and
 * their indices are [window, entries] of nd_pattern_of_density, in ascending order within a block.
 * Step t writes row (t - 1) mod window, and no row is read before it has been written. */
enum { ND_ERROR_LO = ND_WINDOW_ARRAYS, ND_ERROR_HI, ND_MICROADAM_ARRAYS };

/* The arithmetic's type is bf16 for a bf16 parameter without a master, and otherwise f32. */
typedef struct {
    const nd_step_tensor *tensors;
    size_t count; /* above 0 */
    int64_t window;
    int topk_block;
    double density;
    const nd_step_verdict *verdict; /* on the gradients */
} nd_microadam_task;

typedef struct {
    /* Bytes of uncleared device memory that step needs; small beside the tensors. */
    size_t (*workspace)(const nd_device *device, const nd_microadam_task *task);
    /* The number of launches does not grow with the number of tensors. Unless the device has
     * faulted, a failure has written nothing. */
    nd_status (*step)(nd_stream *stream, const nd_microadam_task *task, void *workspace);

    /* x and y are f32, f16 or bf16. *first_bad is lowered to the index of the first element of x
     * that is NaN or beyond bf16's finite range; the codes then mean nothing. */
    size_t (*encode_workspace)(const nd_device *device, const nd_minmax4 *to);
    nd_status (*encode)(nd_stream *stream, nd_dtype dtype, const void *x, const nd_minmax4 *to,
                        uint64_t *first_bad, void *workspace);
    /* y = the decoded values times alpha, plus addend unless that is NULL; rounded to dtype after
     * the product and after the sum. addend may be y. */
    nd_status (*decode)(nd_stream *stream, const nd_minmax4 *from, float alpha, nd_dtype dtype,
                        const void *addend, void *y);
} nd_microadam_kernels;

extern const nd_microadam_kernels nd_microadam_cpu, nd_microadam_cuda;

static inline const nd_microadam_kernels *nd_microadam_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_microadam_cpu, &nd_microadam_cuda);
}

ND_END_C
