/* Small definitions that every layer uses, in C and in CUDA. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "numd keeps tensors in the wire's byte order, so it needs a little-endian host"
#endif

#ifdef __cplusplus
#define ND_BEGIN_C extern "C" {
#define ND_END_C }
#else
#define ND_BEGIN_C
#define ND_END_C
#endif

/* Arithmetic that is written once and compiled for both back ends. */
#ifdef __CUDACC__
#define ND_MATH static inline __host__ __device__
#else
#define ND_MATH static inline
#endif

#define ND_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define ND_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define ND_MIN(a, b) ((a) < (b) ? (a) : (b))
#define ND_MAX(a, b) ((a) > (b) ? (a) : (b))

#define ND_KIB ((uint64_t)1 << 10)
#define ND_MIB ((uint64_t)1 << 20)
#define ND_GIB ((uint64_t)1 << 30)

ND_MATH int64_t nd_ceil_div(int64_t value, int64_t step)
{
    return (value + step - 1) / step;
}

ND_MATH int64_t nd_round_up(int64_t value, int64_t step)
{
    return nd_ceil_div(value, step) * step;
}
