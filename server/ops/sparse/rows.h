/* Block-sparse rows as ops take them: the arguments that give their pattern, and their indices. */
#pragma once

#include "kernels/sparse/sparse.h"
#include "server/engine/op.h"

/* Three rows of an op's arguments, in this order. */
enum { ND_TOPK_BLOCK, ND_DENSITY, ND_KEPT, ND_PATTERN_ARGUMENT_COUNT };
// clang-format off
#define ND_PATTERN_ARGUMENTS(block_absence) \
    {"topk_block", ND_ARGUMENT_INTEGER, .min = 1, .max = ND_MAX_TOPK_BLOCK, \
     .doc = "the length of the blocks that indices count in", .absence = (block_absence)}, \
    {"density", ND_ARGUMENT_REAL, {.real = 0.01}, .max = 1, \
     .doc = "a block of length b has ceil(b * density) entries"}, \
    {"k", ND_ARGUMENT_INTEGER, .min = 1, .max = ND_MAX_TOPK_BLOCK, \
     .doc = "instead of density: a block has k entries, or one for each element if it is shorter", \
     .absence = ND_INFERRED}
// clang-format on

/* Checks that a tensor is [..., d], and gives d. */
nd_status nd_vector_length(const char *name, const nd_shape *shape, int64_t *out);
nd_status nd_pattern_from_arguments(const nd_scalar *arguments, int64_t count, nd_pattern *out);
/* Checks that an input has the shape wanted, which is [..., the pattern's entries]. */
nd_status nd_check_row_shape(const nd_frame *frame, int input, const nd_shape *wanted,
                             const nd_pattern *pattern);

/* Copies whole rows of indices, of any integer dtype, to task->indices, and checks that each is
 * within its block. i16 is read as unsigned, which is how state files hold indices. The task must
 * last as long as the check. */
nd_status nd_take_indices(nd_scratch *scratch, const nd_tensor *given, const nd_sparse_task *task);

/* The rest read the task's pattern, rows and indices, which are within their blocks. */

/* Waits for the sparse kernels' check. *out is the entry that it finds, or -1. */
nd_status nd_find_bad_entry(nd_scratch *scratch, const nd_sparse_task *task, bool ascending,
                            int64_t *out);
/* Checks that no index repeats within its block. */
nd_status nd_check_repeats(nd_scratch *scratch, const nd_sparse_task *task, const nd_tensor *given);
/* Waits, and puts each block's entries in ascending order of index if they are not. The indices are
 * rewritten, and values is replaced by a copy. A repeated index is refused. */
nd_status nd_sort_entries(nd_scratch *scratch, const nd_sparse_task *task, const nd_tensor *given,
                          nd_value *values);
