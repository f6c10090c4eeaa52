/* Estimates quantiles as means, over chunks of the input, of the elements at fixed ranks; and finds
 * the true ranks of given values, which tell whether an estimate is good.
 *
 * Chunk c goes to partial sum c mod ND_MOST_PARTIALS. Each adds up its chunks in order, in f64, and
 * the partial sums are then added in order, so the result does not depend on who sorted what. */
#pragma once

#include "kernels/common/keys.h"

enum { ND_MOST_QUANTILES = 256, ND_QUANTILE_CHUNK = 4096, ND_MOST_PARTIALS = 1024 };

typedef struct {
    nd_dtype dtype; /* f32, f16 or bf16 */
    int64_t count;  /* above 0. Elements past the last whole chunk are only checked. */
    const void *x;
    int wanted;
    uint16_t ranks[ND_MOST_QUANTILES]; /* in a sorted chunk */
    double *partials;                  /* [nd_partial_count, wanted], not cleared */
    float *quantiles;                  /* [wanted] */
    uint64_t *first_bad;               /* lowered to the first element that is not finite */
} nd_quantiles_task;

ND_MATH int nd_chunk_length(int64_t count)
{
    return (int)ND_MIN(count, (int64_t)ND_QUANTILE_CHUNK);
}

ND_MATH int64_t nd_chunk_count(int64_t count)
{
    return ND_MAX(count / ND_QUANTILE_CHUNK, 1);
}

ND_MATH int nd_partial_count(int64_t count)
{
    return (int)ND_MIN(nd_chunk_count(count), (int64_t)ND_MOST_PARTIALS);
}

ND_MATH void nd_finish_quantile(const nd_quantiles_task *task, int i)
{
    double sum = 0;
    for (int partial = 0; partial < nd_partial_count(task->count); partial++)
        sum += task->partials[partial * task->wanted + i];
    task->quantiles[i] = (float)(sum / (double)nd_chunk_count(task->count));
}

/* An element's bin is that of the first pivot above its key. The last bin is for the rest. */
enum { ND_BINS = ND_MOST_QUANTILES + 1 };

typedef struct {
    nd_dtype dtype; /* f32, f16 or bf16 */
    int64_t count;
    const void *x;
    uint32_t pivots[ND_MOST_QUANTILES]; /* keys, ascending */
    uint64_t *bins;                     /* [ND_BINS], each raised by its number of elements */
} nd_bins_task;

ND_MATH int nd_bin_of(const uint32_t *pivots, float value)
{
    const uint32_t key = nd_key_of(value);
    int bin = 0;
    for (int stride = ND_MOST_QUANTILES / 2; stride; stride /= 2)
        bin += (pivots[bin + stride - 1] <= key) * stride;
    return bin + (pivots[bin] <= key);
}
