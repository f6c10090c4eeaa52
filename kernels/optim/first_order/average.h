/* The mean of several workers' gradients, for all of a step's tensors at once:
 *
 *   mean = (((g[0] + g[1]) + g[2]) + ...) / workers
 *
 * Each gradient is first made f32, every sum and the division round to f32, and a gradient that is
 * left out is +0. So both back ends, and any program that does the same, get the same bits. */
#pragma once

#include "kernels/optim/tensor.h"

/* Tensors are cut into chunks of so many elements, numbered through the whole task. */
enum { ND_AVERAGE_CHUNK = 4096 };

/* Where a sum starts: adding to it changes nothing, not even the sign of a zero. */
#define ND_EMPTY_SUM (-0.0f)

typedef struct {
    const void *data; /* NULL if the worker left it out */
    nd_dtype dtype;   /* any float type */
} nd_term;

typedef struct {
    int64_t first_chunk, count;
    float *data; /* written whole */
} nd_mean;

typedef struct {
    int workers;
    int64_t count, chunks;
    const nd_mean *means; /* [count], on the device like the next */
    const nd_term *terms; /* [count][workers] */
} nd_average_task;

typedef struct {
    const nd_term *terms; /* [workers] */
    float *mean;
    int64_t start; /* in the tensor */
    int length;    /* above 0 */
} nd_average_chunk;

ND_MATH nd_average_chunk nd_find_average_chunk(const nd_average_task *task, int64_t index)
{
    const int64_t owner =
        nd_find_owner(&task->means->first_chunk, sizeof(nd_mean), task->count, index);
    const nd_mean mean = task->means[owner];
    const int64_t start = (index - mean.first_chunk) * ND_AVERAGE_CHUNK;
    const nd_average_chunk chunk = {task->terms + owner * task->workers, mean.data, start,
                                    (int)ND_MIN(mean.count - start, (int64_t)ND_AVERAGE_CHUNK)};
    return chunk;
}
