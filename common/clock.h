#pragma once

#include <time.h>

/* Seconds on a clock that never steps back. */
static inline double nd_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* A time from nd_now, as a deadline for a wait on CLOCK_MONOTONIC. */
static inline struct timespec nd_deadline(double when)
{
    struct timespec deadline;
    deadline.tv_sec = (time_t)when;
    deadline.tv_nsec = (long)((when - (double)deadline.tv_sec) * 1e9);
    return deadline;
}
