/* The arithmetic of scales, for both back ends. It must be compiled without fused multiply-adds. */
#pragma once

#include <float.h>

#include "kernels/common/keys.h"
#include "kernels/quant/book.h"
#include "kernels/quant/quant.h"

ND_MATH bool nd_size_is_finite(int32_t size)
{
    return size < 0x7f800000;
}

/* A subnormal absmax may have no reciprocal, so its block counts as zeros. */
ND_MATH float nd_absmax_of(int32_t size)
{
    return size < 0x00800000 ? 0 : nd_f32_from_bits((uint32_t)size);
}

/* What a block's elements are multiplied by. Past 2^126 it is subnormal, and must not be flushed.
 */
ND_MATH float nd_inverse_absmax(float absmax)
{
    return absmax > 0 ? 1 / absmax : 0;
}

ND_MATH bool nd_is_blockwise(const nd_quantized *tensor)
{
    return tensor->absmax && tensor->block_shift != ND_ONE_BLOCK_SHIFT;
}

ND_MATH float nd_nested_absmax(const nd_nested *nested, int64_t i)
{
    return nd_quantized_element(&nested->centred, i) + *nested->offset;
}

/* The exact absmax fits dtype, so a code or two further down does too. */
ND_MATH void nd_cap_nested(const nd_nested *nested, nd_dtype dtype, int64_t i)
{
    uint8_t *code = &nested->centred.codes[i];
    while (*code && nd_round_to(dtype, nd_nested_absmax(nested, i)) > FLT_MAX)
        --*code;
}
