/* How a step is laid out, for both back ends.
 *
 * Tensors are cut into chunks, numbered through the whole task. Up to three passes go over them:
 *
 *   measure  sums each chunk's squared gradients, for check, clip_norm and percentile clipping.
 *            The sums give the verdict, and then each tensor's clipping.
 *   dry run  tries the step without writing it, on tensors with max_unorm or static 8-bit state.
 *            Their norms and extremes settle the rate and the new scales.
 *   apply    takes the step.
 *
 * Sums are f64, which no square of an f32 overflows, and are added in an order that the task alone
 * fixes. Only the workspace is written before the verdict is. */
#pragma once

#include <stdalign.h>

#include "kernels/optim/first_order/codes.h"
#include "kernels/optim/first_order/first_order.h"

ND_BEGIN_C

/* A tensor with all that the passes need to know of it, since a device cannot follow hyper. */
typedef struct {
    int64_t first_chunk, chunks;
    nd_step_tensor tensor; /* arrays not in use are NULL, and so is a history not in use */
    alignas(16) nd_coefficients coefficients; /* so that a kernel reads them four at a time */
    nd_coding coding;
    double max_unorm;
    int percentile;
    bool has_dry_run, is_unsigned[ND_MAX_STATE_ARRAYS];

    /* What the passes find. */
    double grad_squares;                   /* after grad_scale */
    float old_absmax[ND_MAX_STATE_ARRAYS]; /* of static state, once new ones have replaced them */
} nd_step_entry;

/* What the dry run finds in some elements. */
typedef struct {
    double weight_squares, direction_squares;
    float absmax[ND_MAX_STATE_ARRAYS];
    uint32_t smallness; /* the greatest among the squares */
} nd_dry_run;

typedef struct {
    nd_rule rule;
    bool measures, has_dry_runs, has_codes;
    bool check;
    float unscale;
    double clip_norm, largest_norm;
    nd_step_verdict *verdict;
    int64_t count, chunks, chunk_size;

    /* In the workspace. */
    size_t bytes;
    nd_dynamic_book *books; /* room for nd_dynamic_books, if has_codes */
    nd_step_entry *entries; /* [count] */
    double *grad_squares;   /* [chunks], if measures */
    nd_dry_run *findings;   /* [chunks], with a dry run */
} nd_plan;

/* chunk_size is a multiple of ND_STATE_BLOCK. Touches no workspace, which may be NULL. */
nd_plan nd_plan_step(const nd_step_task *task, int64_t chunk_size, void *workspace);
/* The entry of tensor index, given that of the one before it, or NULL for the first. */
nd_step_entry nd_plan_entry(const nd_step_task *task, const nd_plan *plan, int64_t index,
                            const nd_step_entry *previous);

typedef struct {
    const nd_step_entry *entry;
    int64_t start; /* in the tensor */
    int length;    /* above 0 */
} nd_chunk;

/* chunk_size is the plan's. Given as a constant, it takes none of a kernel's registers. */
ND_MATH nd_chunk nd_find_chunk(const nd_plan *plan, int64_t chunk_size, int64_t index)
{
    const nd_step_entry *entry = plan->entries;
    entry += nd_find_owner(&entry->first_chunk, sizeof *entry, plan->count, index);
    const int64_t start = (index - entry->first_chunk) * chunk_size;
    const nd_chunk chunk = {entry, start, (int)ND_MIN(entry->tensor.count - start, chunk_size)};
    return chunk;
}

ND_END_C
