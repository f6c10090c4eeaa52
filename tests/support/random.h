/* A seeded generator (SplitMix64), so that a failing case comes back on every run. */
#pragma once

#include <math.h>
#include <stdint.h>

typedef struct {
    uint64_t state;
} test_random;

static inline uint64_t random_bits(test_random *random)
{
    uint64_t z = random->state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

static inline uint64_t random_below(test_random *random, uint64_t bound)
{
    return random_bits(random) % bound;
}

/* In (0, 1). */
static inline double random_uniform(test_random *random)
{
    return ((double)(random_bits(random) >> 12) + 0.5) * 0x1p-52;
}

static inline double random_normal(test_random *random)
{
    const double radius = sqrt(-2 * log(random_uniform(random)));
    return radius * cos(2 * M_PI * random_uniform(random));
}
