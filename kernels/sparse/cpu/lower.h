#pragma once

#include <stdbool.h>
#include <stdint.h>

/* For pieces of work that share a minimum. */
static inline void nd_lower_atomically(uint64_t *least, uint64_t value)
{
    uint64_t seen = __atomic_load_n(least, __ATOMIC_RELAXED);
    while (value < seen && !__atomic_compare_exchange_n(least, &seen, value, true, __ATOMIC_RELAXED,
                                                        __ATOMIC_RELAXED))
        continue;
}
