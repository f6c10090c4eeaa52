/* Block-sparse rows: choosing them by magnitude, and moving values between them and dense vectors.
 *
 * Pointers are the stream's device's, and aligned to their element size. Sizes may be 0. Work is
 * queued and not waited for. Values are f32, f16 or bf16, and are rounded once on their way. */
#pragma once

#include <math.h>

#include "common/dtype.h"
#include "kernels/device/device.h"

ND_BEGIN_C

enum { ND_MAX_TOPK_BLOCK = 65536 };

/* A vector of count elements is cut into blocks, of which the last may be short. A row has kept
 * entries for each whole block and kept_last for a short one, block after block. An entry is a
 * value and a uint16_t index within its block. */
typedef struct {
    int64_t count;
    int block;     /* from 1 to ND_MAX_TOPK_BLOCK */
    int kept;      /* from 1 to block */
    int kept_last; /* at most kept and the short block's length; 0 only if there is none */
} nd_pattern;

/* Keeps the ceiling of density, which is in (0, 1], times each block's length. */
ND_MATH nd_pattern nd_pattern_of_density(int64_t count, int block, double density)
{
    const nd_pattern pattern = {count, block, (int)ceil(block * density),
                                (int)ceil((double)(count % block) * density)};
    return pattern;
}

/* Keeps so many of each block, or all that it has. kept is above 0. */
ND_MATH nd_pattern nd_pattern_of_count(int64_t count, int block, int64_t kept)
{
    const nd_pattern pattern = {count, block, (int)ND_MIN(kept, block),
                                (int)ND_MIN(kept, count % block)};
    return pattern;
}

ND_MATH int64_t nd_pattern_blocks(const nd_pattern *pattern)
{
    return nd_ceil_div(pattern->count, pattern->block);
}

ND_MATH int64_t nd_pattern_entries(const nd_pattern *pattern)
{
    return pattern->count / pattern->block * pattern->kept + pattern->kept_last;
}

/* One block of a pattern. */
typedef struct {
    int64_t start, first_entry;
    int length, kept;
} nd_span;

ND_MATH nd_span nd_pattern_span(const nd_pattern *pattern, int64_t block)
{
    const int64_t start = block * pattern->block;
    const int length = (int)ND_MIN(pattern->count - start, pattern->block);
    const nd_span span = {start, block * pattern->kept, length,
                          length == pattern->block ? pattern->kept : pattern->kept_last};
    return span;
}

/* dense is [rows, count]; indices and values are [rows, entries]. */
typedef struct {
    nd_pattern pattern;
    int64_t rows;
    nd_dtype dense_dtype, value_dtype;
    void *dense;
    uint16_t *indices;
    void *values;
} nd_sparse_task;

typedef struct {
    /* Writes indices and values: each block's largest magnitudes, in ascending order of index. Of
     * equal magnitudes the lower index wins, and NaN is the largest. Every entry is written, with
     * an index in its block, even if another process writes dense meanwhile. */
    nd_status (*select)(nd_stream *stream, const nd_sparse_task *task);

    /* An index outside its block gathers 0, and is passed over by the other two. */
    nd_status (*gather)(nd_stream *stream, const nd_sparse_task *task);
    nd_status (*scatter)(nd_stream *stream, const nd_sparse_task *task);
    nd_status (*zero)(nd_stream *stream, const nd_sparse_task *task); /* reads no values */

    /* Lowers *first_bad to the first entry, counted through all rows, whose index is outside its
     * block or repeats an earlier one of that block. With ascending, one that is below its
     * predecessor is bad too. Reads only pattern, rows and indices. */
    nd_status (*check)(nd_stream *stream, const nd_sparse_task *task, bool ascending,
                       uint64_t *first_bad);
} nd_sparse_kernels;

extern const nd_sparse_kernels nd_sparse_cpu, nd_sparse_cuda;

static inline const nd_sparse_kernels *nd_sparse_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_sparse_cpu, &nd_sparse_cuda);
}

/* The CPU's select for one block, which MicroAdam shares: writes the indices of the kept largest
 * magnitudes. kept is from 1 to length. Nobody may write values meanwhile. */
void nd_find_largest(const float *values, int length, int kept, uint16_t *indices);

ND_END_C
