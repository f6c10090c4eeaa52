#include "kernels/cholesky/cpu/spread.h"

#include <omp.h>

/* In nanoseconds: the least work that repays waking a team, and one thread's helping of it. */
#define TEAM_COST 1e6
#define HELPING_COST 20e3

void nd_spread(const nd_device *device, int64_t count, double cost, nd_piece *piece,
               const void *job)
{
    if (count < 2 || (double)count * cost < TEAM_COST || omp_in_parallel()) {
        for (int64_t i = 0; i < count; i++)
            piece(job, i);
        return;
    }
    /* The team is always whole, because OpenMP ends and restarts threads when its size changes. */
#pragma omp parallel for num_threads(device->processors)                                           \
    schedule(dynamic, 1 + (int)(HELPING_COST / (1 + cost)))
    for (int64_t i = 0; i < count; i++)
        piece(job, i);
}
