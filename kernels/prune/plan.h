/* How blocks of one length are cut into ranges and panels. The task decides, never the load. */
#pragma once

#include "kernels/cholesky/cholesky.h"
#include "kernels/prune/inverse.h"

/* With G a block's m gradients, there are two ways to its inverse, and the smaller matrix wins:
 *   direct:   m F = m damp I + G^T G, which has no cancellation;
 *   Woodbury: A = m damp I + G G^T = L L^T and W = L^-1 G, so F^-1 = (I - W^T W) / damp.
 * The Gram product runs over G's other side, its depth. A block that is too deep for the budget
 * is a range by itself, and comes in several panels. */
typedef struct {
    const nd_inverse_task *task;
    int64_t first_block, blocks, length;
    bool direct;
    int64_t order, depth;
    int64_t range_blocks, panel_depth;

    /* For one range, in the task's dtype. */
    void *panel, *solved;     /* G and W */
    void *gram, *factor;      /* the first is free again once the second is made */
    void *x, *reduced, *dual; /* a panel's part of a vector; and two vectors of the order */
    int32_t *info;
    void *workspace; /* for Cholesky's kernels and for nd_gemm */
    size_t bytes;    /* of all these */
} nd_inverse_plan;

/* Plans the whole blocks, and then the short one if there is one. Returns how many plans that
 * makes. They share memory, which may be NULL. */
int nd_inverse_make_plans(const nd_device *device, const nd_inverse_task *task, void *memory,
                          nd_inverse_plan plans[2]);

static inline nd_matrices nd_inverse_matrices(const nd_inverse_plan *plan, int64_t blocks)
{
    return (nd_matrices){plan->task->dtype, blocks, plan->order};
}

/* What a range asks of Cholesky's kernels. */
nd_factor_task nd_inverse_factoring(const nd_inverse_plan *plan, int64_t blocks);
/* solved = L^-1 panel */
nd_solve_task nd_inverse_whitening(const nd_inverse_plan *plan, int64_t blocks, int64_t columns);
/* dual = (L L^T)^-1 reduced */
nd_solve_task nd_inverse_dual_solve(const nd_inverse_plan *plan, int64_t blocks);
