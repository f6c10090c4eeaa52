/* An atomic minimum for the CPU back end. */
#pragma once

#include <stdbool.h>

/* For pieces of work that share a minimum, of any integer type. */
#define ND_LOWER_ATOMICALLY(least, value)                                                          \
    do {                                                                                           \
        __typeof__(*(least)) offered_ = (value), seen_ = __atomic_load_n(least, __ATOMIC_RELAXED); \
        while (offered_ < seen_ &&                                                                 \
               !__atomic_compare_exchange_n(least, &seen_, offered_, true, __ATOMIC_RELAXED,       \
                                            __ATOMIC_RELAXED))                                     \
            continue;                                                                              \
    } while (0)
