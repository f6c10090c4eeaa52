/* Vectorized code on the CPU: clones for each kind of processor, and loops over short runs. */
#pragma once

#include "common/element.h" /* Its headers of the C library also say whether that is glibc. */

/* Compiles a function, and all that it calls, once for each of several kinds of x86-64. The loader
 * picks the copy that the processor can run. That happens before the thread sanitizer is ready,
 * clang cannot both flatten and clone, and instrumented copies are slow to compile. */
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

/* Elements from start on as f32: where they lie if that is their type, and otherwise in room. */
static inline const float *nd_widen(nd_dtype dtype, const void *array, int64_t start, int length,
                                    float *restrict room)
{
    switch (dtype) {
    case ND_F32: return (const float *)array + start;
    case ND_F16:
        for (int i = 0; i < length; i++)
            room[i] = nd_f16_to_f32(((const uint16_t *)array)[start + i]);
        return room;
    case ND_BF16:
        for (int i = 0; i < length; i++)
            room[i] = nd_bf16_to_f32(((const uint16_t *)array)[start + i]);
        return room;
    default:
        for (int i = 0; i < length; i++)
            room[i] = (float)((const double *)array)[start + i];
        return room;
    }
}

/* The same, but always in room. */
static inline void nd_copy_widened(nd_dtype dtype, const void *array, int64_t start, int length,
                                   float *room)
{
    const float *values = nd_widen(dtype, array, start, length, room);
    if (dtype == ND_F32) memcpy(room, values, length * sizeof *room);
}

/* The other way, to an array of f32, f16 or bf16. */
static inline void nd_narrow(nd_dtype dtype, void *array, int64_t start, int length,
                             const float *restrict values)
{
    if (dtype == ND_F32)
        memcpy((float *)array + start, values, length * sizeof *values);
    else if (dtype == ND_F16)
        for (int i = 0; i < length; i++)
            ((uint16_t *)array)[start + i] = nd_f16_from_f32(values[i]);
    else
        for (int i = 0; i < length; i++)
            ((uint16_t *)array)[start + i] = nd_bf16_from_f32(values[i]);
}

enum { ND_SUM_LANES = 32 };

/* A sum in lanes of its own, so that its order does not depend on the processor's vectors. */
typedef struct {
    double lanes[ND_SUM_LANES];
} nd_squares;

static inline void nd_add_squares(nd_squares *sum, const float *values, int length, float scale)
{
    for (; length >= ND_SUM_LANES; length -= ND_SUM_LANES, values += ND_SUM_LANES) {
#pragma omp simd
        for (int i = 0; i < ND_SUM_LANES; i++) {
            const double value = values[i] * scale;
            sum->lanes[i] += value * value;
        }
    }
    for (int i = 0; i < length; i++) {
        const double value = values[i] * scale;
        sum->lanes[i] += value * value;
    }
}

static inline double nd_total(const nd_squares *sum)
{
    double total = 0;
    for (int i = 0; i < ND_SUM_LANES; i++)
        total += sum->lanes[i];
    return total;
}

/* NaN is passed over. Magnitudes order as their bits do, and a maximum of integers vectorizes. */
static inline float nd_absmax(const float *values, int length)
{
    int32_t most = 0;
    for (int i = 0; i < length; i++) {
        const float size = fabsf(values[i]);
        const int32_t bits = (int32_t)nd_f32_bits(size > 0 ? size : 0);
        most = ND_MAX(most, bits);
    }
    return nd_f32_from_bits(most);
}
