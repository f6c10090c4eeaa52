/* M-FAC: products with the inverse of F = damp I + G^T G / m, for a window G of m gradients. They
 * come from a Cholesky factorization of the small matrix A = m damp I + G G^T, in f64.
 *
 * Tasks and their lists are host memory; arrays are the stream's device's, or pinned host memory
 * that it addresses, aligned to 256 bytes. The same task gives the same bits, whatever else is
 * running. */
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

/* The parameters that share a window, one after another. */
typedef struct {
    const nd_target *targets;
    size_t count; /* above 0, but they may have no elements */
    int64_t step; /* from 1; it writes row (step - 1) mod m */
    double lr, weight_decay, damp;

    nd_window window; /* live is min(step, m): the new row is among them */
    double *gram;     /* [m, m]: G G^T, both triangles of the live rows */
    void *error;      /* if sparse, [count] of the window's dtype */
} nd_mfac_group;

typedef struct {
    const nd_mfac_group *groups;
    size_t count; /* above 0 */
    nd_grad_factors factors;
} nd_mfac_task;

/* Whether A could be factored: minor is 0, or the order of its first leading minor that failed. */
typedef struct {
    size_t group;
    int32_t minor;
} nd_mfac_verdict;

/* Bytes of uncleared device memory that the step needs: about two rows, and two matrices like A. */
size_t nd_mfac_workspace(const nd_device *device, const nd_mfac_task *task);
/* Waits for the verdict, and writes nothing but the workspace unless every group's A is factored.
 * The rest of the step may still be running on return. */
nd_status nd_mfac_step(nd_stream *stream, const nd_mfac_task *task, void *workspace,
                       nd_mfac_verdict *out) __attribute__((nonnull));

/* y = F^-1 x for each of several vectors. */
typedef struct {
    nd_window window;
    double damp;
    int64_t vectors;
    const float *x; /* [vectors, count] */
    float *y;
} nd_fisher_task;

size_t nd_fisher_workspace(const nd_device *device, const nd_fisher_task *task);
/* Waits for the verdict, but not for y. After a failed one, y means nothing. */
nd_status nd_fisher_solve(nd_stream *stream, const nd_fisher_task *task, void *workspace,
                          nd_mfac_verdict *out) __attribute__((nonnull));

ND_END_C
