/* The arithmetic of four-bit codes, for both back ends. It is exact, so whatever includes it is
 * compiled without contraction into fused multiply-adds.
 *
 * A vector is worked on in tiles, whatever its blocks, so that no byte of codes has two writers.
 * Encoding takes three passes: tiles widen their blocks' ranges in the workspace, then write codes,
 * and only then replace lo and hi, which the values being encoded may be decoded from. */
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#endif

#include "kernels/common/keys.h"
#include "kernels/optim/microadam/microadam.h"

enum { ND_TILE = 8192, ND_TOP_CODE = 15 };

#define ND_BF16_MAX 0x1.fep127f

typedef struct {
    int64_t start;
    int length;
} nd_stretch;

ND_MATH nd_stretch nd_tile_of(int64_t count, int64_t tile)
{
    const nd_stretch stretch = {tile * ND_TILE, (int)ND_MIN(count - tile * ND_TILE, ND_TILE)};
    return stretch;
}

/* Finds blocks in 32 bits: the element i places after some start, for i below twice
 * ND_MAX_TOPK_BLOCK, is in block first + (i + phase) / period. */
typedef struct {
    int64_t first;
    int phase, period;
    float inverse; /* of period */
} nd_ruler;

ND_MATH nd_ruler nd_ruler_from(int64_t block, int64_t start)
{
    const int64_t first = start / block, left = block - (start - first * block);
    const int64_t period = ND_MIN(block, 2 * ND_MAX_TOPK_BLOCK);
    const nd_ruler ruler = {first, (int)(period - ND_MIN(left, period)), (int)period,
                            1 / (float)period};
    return ruler;
}

/* Counted from the first. Quicker than dividing, and exact: the half keeps the quotient a relative
 * 2^-19 from any whole number, which is far more than the rounding. */
ND_MATH int nd_block_at(nd_ruler ruler, int i)
{
    return (int)(((float)(i + ruler.phase) + 0.5f) * ruler.inverse);
}

/* Negative for a block that began before the start. */
ND_MATH int nd_block_start(nd_ruler ruler, int block)
{
    return block * ruler.period - ruler.phase;
}

ND_MATH int64_t nd_minmax4_blocks(const nd_minmax4 *codes)
{
    return codes->count ? (codes->count - 1) / codes->block + 1 : 0;
}

ND_MATH bool nd_fits_bf16(float value)
{
    return fabsf(value) <= ND_BF16_MAX;
}

/* One instruction on a GPU. */
ND_MATH float nd_round_to_bf16(float value)
{
#ifdef __CUDA_ARCH__
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(0, value);
    uint32_t bits;
    memcpy(&bits, &pair, sizeof bits);
    return nd_f32_from_bits(bits);
#else
    return nd_round_to(ND_BF16, value);
#endif
}

/* Even in a file that is compiled to divide approximately. */
ND_MATH float nd_divide(float dividend, float divisor)
{
#ifdef __CUDA_ARCH__
    return __fdiv_rn(dividend, divisor);
#else
    return dividend / divisor;
#endif
}

/* NaN stays. */
ND_MATH float nd_saturate(float value)
{
    return fabsf(value) > ND_BF16_MAX ? copysignf(ND_BF16_MAX, value) : value;
}

/* What is encoded for a value: never NaN or -0, so a minimum is the same bits in any order. */
ND_MATH float nd_codable(float value)
{
    return fabsf(value) > 0 ? value : 0.0f;
}

/* The keys of lo and of -hi, both of them bf16. So a range widens by taking two minimums, and is
 * empty when all its bits are set. */
typedef struct {
    uint32_t lo, minus_hi;
} nd_range;

enum { ND_EMPTY_RANGE_BYTE = 0xff };

ND_MATH float nd_bf16_floor(float value)
{
    const uint32_t bits = nd_f32_bits(value);
    return nd_f32_from_bits((bits + (bits >> 31 ? 0xffff : 0)) & 0xffff0000);
}

/* Always finite. */
ND_MATH nd_range nd_range_around(float least, float most)
{
    const nd_range range = {nd_key_of(nd_bf16_floor(nd_saturate(least))),
                            nd_key_of(nd_bf16_floor(nd_saturate(-most)))};
    return range;
}

ND_MATH void nd_store_range(const nd_minmax4 *to, int64_t block, nd_range range)
{
    to->lo[block] = (uint16_t)(nd_f32_bits(nd_value_of_key(range.lo)) >> 16);
    to->hi[block] = (uint16_t)(nd_f32_bits(-nd_value_of_key(range.minus_hi)) >> 16);
}

/* The sixteen values that a block's codes stand for. Where hi - lo would overflow, differences are
 * taken between halves: shrink is then 0.5, and otherwise 1. */
typedef struct {
    float lo, step, shrink;
} nd_levels;

ND_MATH nd_levels nd_levels_between(float lo, float hi)
{
    const bool wide = hi - lo == INFINITY;
    const float shrink = wide ? 0.5f : 1.0f;
    const float part = nd_divide(hi * shrink - lo * shrink, ND_TOP_CODE);
    const nd_levels levels = {lo, wide ? 2 * part : part, shrink};
    return levels;
}

ND_MATH nd_levels nd_levels_of_range(nd_range range)
{
    return nd_levels_between(nd_value_of_key(range.lo), -nd_value_of_key(range.minus_hi));
}

ND_MATH nd_levels nd_levels_of_block(const nd_minmax4 *from, int64_t block)
{
    return nd_levels_between(nd_bf16_to_f32(from->lo[block]), nd_bf16_to_f32(from->hi[block]));
}

/* Offsets below a quarter of a step all get code 0. Raising them to that keeps 0 out of the
 * division, which a GPU does slowly, and so does a step of 1 where all values are equal. */
ND_MATH uint32_t nd_code_of(nd_levels levels, float value)
{
    const float step = levels.step > 0 ? levels.step * levels.shrink : 1;
    const float offset = fmaf(value, levels.shrink, -levels.lo * levels.shrink);
    const float place = nd_divide(ND_MAX(offset, step * 0.25f), step) + 0.5f;
    return (uint32_t)(int)ND_MIN(place, (float)ND_TOP_CODE);
}

ND_MATH float nd_value_of(nd_levels levels, uint32_t code)
{
    /* The code as a float, without the conversion that a GPU does at an eighth of the rate. */
    const float steps = nd_f32_from_bits(nd_f32_bits(0x1p23f) | code) - 0x1p23f;
    return fmaf(steps, levels.step, levels.lo);
}

/* The last of the three passes, for every stride-th of the blocks that start in a tile. */
ND_MATH void nd_commit_ranges(const nd_minmax4 *to, const nd_range *ranges, nd_stretch tile,
                              int first, int stride)
{
    const nd_ruler ruler = nd_ruler_from(to->block, tile.start);
    const int last = nd_block_at(ruler, tile.length - 1);
    for (int k = first + (ruler.first * to->block < tile.start); k <= last; k += stride)
        nd_store_range(to, ruler.first + k, ranges[ruler.first + k]);
}
