/* Four-bit codes for a stretch of a vector, in loops that the compiler vectorizes. */
#pragma once

#include "kernels/common/cpu/vectors.h"
#include "kernels/device/thread_pool.h"
#include "kernels/optim/microadam/minmax.h"

/* The part of a stretch that lies in one block. */
typedef struct {
    nd_ruler ruler;
    int length;
    int64_t block;
    int from, to;
} nd_part;

static inline nd_part nd_next_part(nd_part part)
{
    part.block++;
    part.from = part.to;
    part.to = nd_block_start(part.ruler, (int)(part.block - part.ruler.first) + 1);
    part.to = ND_MIN(part.to, part.length);
    return part;
}

static inline nd_part nd_first_part(const nd_minmax4 *codes, nd_stretch stretch)
{
    const nd_ruler ruler = nd_ruler_from(codes->block, stretch.start);
    return nd_next_part((nd_part){ruler, stretch.length, ruler.first - 1});
}

static inline void nd_round_all(nd_dtype dtype, float *values, int length)
{
    if (dtype == ND_BF16)
        for (int i = 0; i < length; i++)
            values[i] = nd_round_to(ND_BF16, values[i]);
    else if (dtype == ND_F16)
        for (int i = 0; i < length; i++)
            values[i] = nd_round_to(ND_F16, values[i]);
}

/* The stretch may start anywhere, and is at most a tile long. */
static inline void nd_decode_stretch(const nd_minmax4 *from, nd_stretch stretch, float factor,
                                     nd_dtype dtype, float *restrict values)
{
    uint8_t unpacked[ND_TILE + 2];
    const uint8_t *bytes = from->codes + stretch.start / 2, *codes = unpacked + stretch.start % 2;
    for (int64_t i = 0; 2 * i < stretch.start % 2 + stretch.length; i++) {
        unpacked[2 * i] = bytes[i] >> 4;
        unpacked[2 * i + 1] = bytes[i] & ND_TOP_CODE;
    }
    for (nd_part part = nd_first_part(from, stretch); part.from < part.to;
         part = nd_next_part(part)) {
        const nd_levels levels = nd_levels_of_block(from, part.block);
        for (int i = part.from; i < part.to; i++)
            values[i] = nd_value_of(levels, codes[i]) * factor;
    }
    nd_round_all(dtype, values, stretch.length);
}

static inline void nd_widen_ranges(const nd_minmax4 *to, nd_range *ranges, nd_stretch tile,
                                   const float *values)
{
    for (nd_part part = nd_first_part(to, tile); part.from < part.to; part = nd_next_part(part)) {
        uint32_t least = UINT32_MAX, most = 0;
        for (int i = part.from; i < part.to; i++) {
            const uint32_t key = nd_key_of(nd_codable(values[i]));
            least = ND_MIN(least, key);
            most = ND_MAX(most, key);
        }
        const nd_range range = nd_range_around(nd_value_of_key(least), nd_value_of_key(most));
        if (part.from > 0 && part.to < tile.length) { /* no other tile has any of this block */
            ranges[part.block] = range;
        } else {
            ND_LOWER_ATOMICALLY(&ranges[part.block].lo, range.lo);
            ND_LOWER_ATOMICALLY(&ranges[part.block].minus_hi, range.minus_hi);
        }
    }
}

static inline void nd_write_codes(const nd_minmax4 *to, const nd_range *ranges, nd_stretch tile,
                                  const float *values)
{
    /* As wide as the values, so that blocks of a few vectors' length are vectorized too. */
    uint32_t codes[ND_TILE + 1];
    memset(codes, 0, (tile.length + 1) * sizeof *codes);
    for (nd_part part = nd_first_part(to, tile); part.from < part.to; part = nd_next_part(part)) {
        const nd_levels levels = nd_levels_of_range(ranges[part.block]);
        for (int i = part.from; i < part.to; i++)
            codes[i] = nd_code_of(levels, nd_codable(values[i]));
    }
    uint8_t *bytes = to->codes + tile.start / 2;
    for (int64_t i = 0; 2 * i < tile.length; i++)
        bytes[i] = (uint8_t)(codes[2 * i] << 4 | codes[2 * i + 1]);
}
