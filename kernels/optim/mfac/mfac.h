/* M-FAC: products with the inverse of F = damp I + G^T G / m, for a window G of m gradients. They
 * come from a Cholesky factorization of the small matrix A = m damp I + G G^T, in f64.
 * See tensor.h for what holds of all steps. */
#pragma once

#include "kernels/optim/tensor.h"
#include "kernels/sparse/sparse.h"

ND_BEGIN_C

/* m gradients of pattern.count elements, of which the first live are there. The others are not
 * read, and count as zero. */
typedef struct {
    int64_t m, live;
    bool sparse;
    nd_pattern pattern; /* of a dense window, only count is read */
    nd_dtype dtype;     /* of values: f32, or if sparse also bf16 */
    void *values;       /* [m, count], or if sparse [m, entries] */
    uint16_t *indices;  /* [m, entries], in ascending order within a block */
} nd_window;

typedef struct {
    double lr, weight_decay, damp;
} nd_mfac_hyper;

/* The parameters that share a window, one after another. They have the same hyperparameters and the
 * same step t, which writes row (t - 1) mod m. */
typedef struct {
    const nd_step_tensor *tensors;
    size_t count;     /* above 0, but they may have no elements */
    int32_t number;   /* by which the verdict names it */
    nd_window window; /* live is min(t, m): the new row is among them */
    double *gram;     /* [m, m]: G G^T, both triangles of the live rows */
    void *error;      /* if sparse, [count] of the window's dtype */
} nd_mfac_group;

typedef struct {
    const nd_mfac_group *groups;
    size_t count; /* above 0 */
    /* It holds the finding on the gradients. The step adds a refusal if an A has no factor. */
    nd_step_verdict *verdict;
} nd_mfac_task;

/* Bytes of uncleared device memory that the step needs: about two rows, and two matrices like A. */
size_t nd_mfac_workspace(const nd_device *device, const nd_mfac_task *task);
nd_status nd_mfac_step(nd_stream *stream, const nd_mfac_task *task, void *workspace)
    __attribute__((nonnull));

/* y = F^-1 x for each of several vectors. */
typedef struct {
    nd_window window;
    double damp;
    int64_t vectors;
    const float *x; /* [vectors, count] */
    float *y;
    /* On the device. Unless count is 0, it is set to 0 or to the order of A's first leading minor
     * that failed, after which y means nothing. */
    int32_t *minor;
} nd_fisher_task;

size_t nd_fisher_workspace(const nd_device *device, const nd_fisher_task *task);
nd_status nd_fisher_solve(nd_stream *stream, const nd_fisher_task *task, void *workspace)
    __attribute__((nonnull));

ND_END_C
