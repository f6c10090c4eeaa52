/* Block-sparse rows as ops take them: the arguments that give their pattern, and their indices. */
#pragma once

#include "server/engine/argument.h"
#include "server/engine/validate.h"

/* Three rows of an op's arguments, in this order. */
enum { ND_TOPK_BLOCK, ND_DENSITY, ND_KEPT, ND_PATTERN_ARGUMENT_COUNT };
// clang-format off
#define ND_PATTERN_ARGUMENTS(block_absence) \
    {"topk_block", ND_ARGUMENT_INTEGER, .min = 1, .max = ND_MAX_TOPK_BLOCK, \
     .doc = "the length of the blocks that indices count in", .absence = (block_absence)}, \
    {"density", ND_ARGUMENT_REAL, {.real = 0.01}, .max = 1, \
     .doc = "a block of length b has ceil(b * density) slots"}, \
    {"k", ND_ARGUMENT_INTEGER, .min = 1, .max = ND_MAX_TOPK_BLOCK, \
     .doc = "instead of density: a block has k slots, or one for each element if it is shorter", \
     .absence = ND_INFERRED}
// clang-format on

/* Checks that a tensor is [..., d], and gives d. */
nd_status nd_vector_length(const char *name, const nd_shape *shape, int64_t *out);
nd_status nd_pattern_from_arguments(const nd_scalar *arguments, int64_t count, nd_pattern *out);
/* Checks that an input has the shape wanted, which is [..., the pattern's slots]. */
nd_status nd_check_row_shape(const char *name, const nd_value *value, const nd_shape *wanted,
                             const nd_pattern *pattern);

/* Waits for the sparse kernels' check. *out is the slot that it finds, or -1. */
nd_status nd_find_bad_slot(nd_scratch *scratch, const nd_sparse_task *task, bool ascending,
                           int64_t *out);

/* These read the task's pattern, rows and indices, which nd_indices_narrow has passed. */
nd_status nd_refuse_repeats(nd_scratch *scratch, const nd_sparse_task *task,
                            const nd_tensor *given);
/* Puts each block's slots in ascending order of index, if they are not. The indices are rewritten,
 * and values is replaced by a copy. A repeated index is refused. */
nd_status nd_sort_slots(nd_scratch *scratch, const nd_sparse_task *task, const nd_tensor *given,
                        nd_value *values);
