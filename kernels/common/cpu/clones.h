/* A function, and all that it calls, compiled once for each of several kinds of x86-64. */
#pragma once

#include <stdint.h> /* Any header of the C library says whether that is glibc. */

/* The loader picks the copy that the processor can run. That happens before the thread sanitizer
 * is ready, clang cannot both flatten and clone, and instrumented copies are slow to compile. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) &&                            \
    !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
#define ND_CLONED_FOR(...) __attribute__((flatten, target_clones(__VA_ARGS__, "default")))
#else
#define ND_CLONED_FOR(...)
#endif

/* For each level that has wider vectors or fused multiply-adds. */
#if __GNUC__ >= 12
#define ND_PER_LEVEL ND_CLONED_FOR("arch=x86-64-v4", "arch=x86-64-v3")
#else
#define ND_PER_LEVEL ND_CLONED_FOR("avx512f", "avx2")
#endif
