#pragma once

/* Compiles a function, and all that it calls, once for each level of x86-64 that has wider vectors
 * or fused multiply-adds. The loader picks a copy, which is too early for the sanitizers. */
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12 && !defined(__clang__) &&          \
    !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
#define ND_PER_LEVEL                                                                               \
    __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define ND_PER_LEVEL
#endif
