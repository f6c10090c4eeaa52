/* Reading, writing and converting single elements of any dtype, in C and in CUDA.
 * Arrays must be aligned to their element size. */
#pragma once

#include <math.h>
#include <string.h>

#include "common/dtype.h"

ND_MATH uint32_t nd_f32_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

ND_MATH float nd_f32_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

ND_MATH float nd_bf16_to_f32(uint16_t half)
{
    return nd_f32_from_bits((uint32_t)half << 16);
}

/* To nearest, ties to even, here and below. */
ND_MATH uint16_t nd_bf16_from_f32(float value)
{
    const uint32_t bits = nd_f32_bits(value);
    const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (uint16_t)(isnan(value) ? 0x7fc0 : rounded);
}

ND_MATH float nd_f16_to_f32(uint16_t half)
{
    /* Moved into f32's fields, a finite value is 2^112 too small, subnormals included. */
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = (uint32_t)(half & 0x7fff) << 13;
    const uint32_t finite = nd_f32_bits(nd_f32_from_bits(rest) * 0x1p112f);
    return nd_f32_from_bits(sign | ((half & 0x7c00) == 0x7c00 ? rest | 0x7f800000 : finite));
}

ND_MATH uint16_t nd_f16_from_f32(float value)
{
    const uint32_t sign = nd_f32_bits(value) >> 16 & 0x8000, bits = nd_f32_bits(value) & 0x7fffffff;
    const float size = nd_f32_from_bits(bits);
    const uint32_t normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    /* Beside 0.5, f32's spacing is f16's smallest, so the addition does the rounding. */
    const uint32_t subnormal = nd_f32_bits(size + 0.5f) - nd_f32_bits(0.5f);
    const uint32_t finite = size < 0x1p-14f ? subnormal : normal;
    return (uint16_t)(sign | (isnan(size) ? 0x7e00 : size >= 65520.0f ? 0x7c00 : finite));
}

/* dtype is f32, f16 or bf16. */
ND_MATH float nd_round_to(nd_dtype dtype, float value)
{
    if (dtype == ND_BF16) return nd_bf16_to_f32(nd_bf16_from_f32(value));
    return dtype == ND_F16 ? nd_f16_to_f32(nd_f16_from_f32(value)) : value;
}

/* Of any float type. */
ND_MATH float nd_load_f32(nd_dtype dtype, const void *array, int64_t i)
{
    if (dtype == ND_F32) return ((const float *)array)[i];
    if (dtype == ND_F64) return (float)((const double *)array)[i];
    const uint16_t half = ((const uint16_t *)array)[i];
    return dtype == ND_BF16 ? nd_bf16_to_f32(half) : nd_f16_to_f32(half);
}

/* dtype is f32, f16 or bf16. */
ND_MATH void nd_store_f32(nd_dtype dtype, void *array, int64_t i, float value)
{
    if (dtype == ND_F32)
        ((float *)array)[i] = value;
    else
        ((uint16_t *)array)[i] =
            dtype == ND_BF16 ? nd_bf16_from_f32(value) : nd_f16_from_f32(value);
}

/* Rounds to odd, after which rounding on to 16 bits gives what a single rounding would. */
ND_MATH float nd_f32_toward_odd(double value)
{
    const float nearest = (float)value;
    if (!isfinite(nearest) || (double)nearest == value) return nearest;
    const uint32_t truncated = nd_f32_bits(nearest) - (fabs((double)nearest) > fabs(value));
    return nd_f32_from_bits(truncated | 1);
}

/* dtype must not be a float type. */
ND_MATH int64_t nd_load_integer(nd_dtype dtype, const void *array, int64_t i)
{
    switch (dtype) {
    case ND_I64: return ((const int64_t *)array)[i];
    case ND_I32: return ((const int32_t *)array)[i];
    case ND_I16: return ((const int16_t *)array)[i];
    case ND_I8: return ((const int8_t *)array)[i];
    case ND_U8: return ((const uint8_t *)array)[i];
    default: return ((const uint8_t *)array)[i] != 0;
    }
}

ND_MATH double nd_load_real(nd_dtype dtype, const void *array, int64_t i)
{
    switch (dtype) {
    case ND_F64: return ((const double *)array)[i];
    case ND_F32: return ((const float *)array)[i];
    case ND_F16: return nd_f16_to_f32(((const uint16_t *)array)[i]);
    case ND_BF16: return nd_bf16_to_f32(((const uint16_t *)array)[i]);
    default: return (double)nd_load_integer(dtype, array, i);
    }
}

/* dtype must not be a float type. False if value is outside its range; something is stored
 * all the same. */
ND_MATH bool nd_store_integer(nd_dtype dtype, void *array, int64_t i, int64_t value)
{
    switch (dtype) {
    case ND_I64: ((int64_t *)array)[i] = value; break;
    case ND_I32: ((int32_t *)array)[i] = (int32_t)value; break;
    case ND_I16: ((int16_t *)array)[i] = (int16_t)value; break;
    default: ((uint8_t *)array)[i] = (uint8_t)value; break;
    }
    return nd_load_integer(dtype, array, i) == value;
}

/* False if more than rounding was lost: a finite value overflowed, or an integer type cannot
 * hold it exactly. Something is stored all the same. */
ND_MATH bool nd_store_real(nd_dtype dtype, void *array, int64_t i, double value)
{
    switch (dtype) {
    case ND_F64: ((double *)array)[i] = value; return true;
    case ND_F32: ((float *)array)[i] = (float)value; break;
    case ND_F16: ((uint16_t *)array)[i] = nd_f16_from_f32(nd_f32_toward_odd(value)); break;
    case ND_BF16: ((uint16_t *)array)[i] = nd_bf16_from_f32(nd_f32_toward_odd(value)); break;
    default: {
        const bool whole = value >= -0x1p63 && value < 0x1p63 && value == trunc(value);
        return nd_store_integer(dtype, array, i, whole ? (int64_t)value : 0) && whole;
    }
    }
    return !isfinite(value) || isfinite(nd_load_real(dtype, array, i));
}

/* Like nd_f32_toward_odd, for an integer on its way through a double to a narrower float. */
ND_MATH double nd_f64_toward_odd(int64_t value)
{
    const int64_t exact = (int64_t)1 << 53, dropped = 0x7ff;
    if ((-exact <= value && value <= exact) || !(value & dropped)) return (double)value;
    return (double)((value & ~dropped) | (dropped + 1));
}

/* Converts element i, with nd_store_real's verdict. */
ND_MATH bool nd_cast_element(nd_dtype to, void *dst, nd_dtype from, const void *src, int64_t i)
{
    if (from == ND_I64 && to != ND_F64 && nd_dtype_is_float(to))
        return nd_store_real(to, dst, i, nd_f64_toward_odd(nd_load_integer(from, src, i)));
    if (nd_dtype_is_float(to) || nd_dtype_is_float(from))
        return nd_store_real(to, dst, i, nd_load_real(from, src, i));
    return nd_store_integer(to, dst, i, nd_load_integer(from, src, i));
}
