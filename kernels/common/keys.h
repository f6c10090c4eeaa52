/* Floats as integers that order as they do. Maxima of integers vectorize and have atomics. */
#pragma once

#include "common/element.h"

/* Keys sort as their values do. */
ND_MATH uint32_t nd_key_of(float value)
{
    const uint32_t bits = nd_f32_bits(value);
    return bits ^ (-(bits >> 31) | 0x80000000);
}

ND_MATH float nd_value_of_key(uint32_t key)
{
    return nd_f32_from_bits(key ^ (-(~key >> 31) | 0x80000000));
}

/* Magnitudes order as their bits do, with infinity and then NaN on top. So one maximum of integers
 * gives a block's absmax and tells whether all of it is finite. */
ND_MATH int32_t nd_size_bits(float x)
{
    return (int32_t)(nd_f32_bits(x) & 0x7fffffff);
}

/* The order of top-k selection, in which every NaN has the same key, the largest. */
ND_MATH int32_t nd_magnitude_key(float value)
{
    const int32_t bits = nd_size_bits(value);
    return ND_MIN(bits, 0x7f800001);
}
