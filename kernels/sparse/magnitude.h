/* The order in which top-k selection ranks values, for both back ends. */
#pragma once

#include "common/element.h"

/* Orders magnitudes as integers that are not negative. Every NaN has the same key, the largest. */
ND_MATH int32_t nd_magnitude_key(float value)
{
    const int32_t bits = (int32_t)(nd_f32_bits(value) & 0x7fffffff);
    return ND_MIN(bits, 0x7f800001);
}
