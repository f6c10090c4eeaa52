/* The passes of minmax.h over one tile, by one thread block. A thread takes an octet at a time,
 * whose codes are one word, and each warp has a stretch of the tile to itself.
 *
 * Values come from a function (i, count) that gives the octet at i, counted from the tile's start.
 * count is from 1 to 8, and what lies beyond it is ignored. */
#pragma once

#include "kernels/common/cuda/octet.cuh"
#include "kernels/common/cuda/ptx.cuh"
#include "kernels/optim/microadam/minmax.h"
#include "kernels/sparse/cuda/team.cuh"

namespace nd::microadam
{

using namespace nd::sparse;

constexpr int tile_threads = 128, tiles_per_processor = 8;

/* No card holds 2^31 tiles. */
inline launch_shape block_each(int64_t tiles, int threads = tile_threads, size_t shared_bytes = 0)
{
    return {static_cast<unsigned>(tiles), static_cast<unsigned>(threads), shared_bytes};
}

/* Calls visit(i, count) with a whole warp each time, so count may be 0 or less. */
template <int Threads = tile_threads, typename Visit>
__device__ void for_each_octet(int length, Visit visit)
{
    constexpr int each = ND_TILE / (Threads / warp_size), stride = warp_size * octet_size;
    static_assert(ND_TILE % (Threads * octet_size) == 0);
    const int from = static_cast<int>(threadIdx.x / warp_size) * each;
#pragma unroll 1
    for (int start = from; start < ND_MIN(from + each, length); start += stride) {
        const int i = start + lane() * octet_size;
        visit(i, ND_MIN(length - i, octet_size));
    }
}

/* Of element j's code, in a word or a byte. */
__device__ constexpr int shift_of(int j)
{
    return 4 * (j ^ 1);
}

__device__ inline bool in_one_block(nd_ruler ruler, int block, int i, int count)
{
    return i + count <= nd_block_start(ruler, block + 1);
}

__device__ inline octet rounded(nd_dtype dtype, octet values)
{
    if (dtype == ND_BF16)
        for (float &value : values.at)
            value = nd_round_to_bf16(value);
    else if (dtype == ND_F16)
        for (float &value : values.at)
            value = __half2float(__float2half_rn(value));
    return values;
}

__device__ inline octet operator+(octet left, const octet &right)
{
    for (int j = 0; j < octet_size; j++)
        left.at[j] += right.at[j];
    return left;
}

/* Something that takes a division to work out for a block, kept while a thread stays in it. */
template <typename T>
struct held_for_block {
    int from = 0, to = 0;
    T value{};

    template <typename Make>
    __device__ void move_to(nd_ruler ruler, int i, Make make)
    {
        if (from <= i && i < to) return;
        const int block = nd_block_at(ruler, i);
        from = nd_block_start(ruler, block);
        to = from + ruler.period;
        value = make(block);
    }
};

/* Codes from a start that is a multiple of 8. Only scaled rounds what they stand for. */
struct decoder {
    nd_ruler ruler;
    const uint8_t *codes;
    const uint16_t *lo, *hi;
    mutable held_for_block<nd_levels> held;

    __device__ decoder(const nd_minmax4 &from, int64_t start)
        : ruler(nd_ruler_from(from.block, start)), codes(from.codes + start / 2),
          lo(from.lo + ruler.first), hi(from.hi + ruler.first)
    {
    }

    __device__ nd_levels levels(int block) const
    {
        return nd_levels_between(nd_bf16_to_f32(__ldca(lo + block)),
                                 nd_bf16_to_f32(__ldca(hi + block)));
    }

    __device__ float at(int i) const
    {
        const uint32_t byte = __ldca(codes + (i >> 1));
        return nd_value_of(levels(nd_block_at(ruler, i)), byte >> shift_of(i & 1) & ND_TOP_CODE);
    }

    __device__ octet load(int i, int count) const
    {
        const bool whole = count == octet_size;
        const uint32_t word =
            whole ? __ldca(reinterpret_cast<const uint32_t *>(codes + (i >> 1))) : 0;
        held.move_to(ruler, i, [&](int block) { return levels(block); });
        if (!whole || i + octet_size > held.to)
            return collect(count, [&](int j) { return at(i + j); });
        /* nd_value_of, with one instruction to pick a code and make a float of it. */
        const uint32_t halves[] = {word >> 4 & 0x0f0f0f0f, word & 0x0f0f0f0f};
        octet out;
        for (int j = 0; j < octet_size; j++) {
            const uint32_t bits = __byte_perm(halves[j % 2], nd_f32_bits(0x1p23f), 0x7440 + j / 2);
            out.at[j] = fmaf(nd_f32_from_bits(bits) - 0x1p23f, held.value.step, held.value.lo);
        }
        return out;
    }

    __device__ octet scaled(int i, int count, float factor, nd_dtype dtype) const
    {
        octet out = load(i, count);
        for (float &value : out.at)
            value *= factor;
        return rounded(dtype, out);
    }
};

/* The least and the most of some values of one block. */
struct extremes {
    int block;
    float least = INFINITY, most = -INFINITY;

    __device__ void include(float low, float high)
    {
        least = fminf(least, low);
        most = fmaxf(most, high);
    }

    __device__ void include(const octet &values, int from, int to)
    {
        for (int j = 0; j < octet_size; j++)
            if (from <= j && j < to) include(values.at[j], values.at[j]);
    }

    __device__ void publish(nd_range *ranges) const
    {
        if (least > most) return;
        const nd_range range = nd_range_around(least, most);
        __builtin_assume(__isGlobal(ranges));
        atomicMin(&ranges[block].lo, range.lo);
        atomicMin(&ranges[block].minus_hi, range.minus_hi);
    }

    /* Once for each block that the warp has. Blocks ascend with lanes. */
    __device__ void publish_as_warp(nd_range *ranges)
    {
        const unsigned fellows = warp_match(block);
        for (int distance = 1; distance < warp_size; distance *= 2) {
            const float low = warp_shuffle_down(least, distance);
            const float high = warp_shuffle_down(most, distance);
            if (fellows >> lane() >> distance & 1) include(low, high);
        }
        if (!count_below(fellows)) publish(ranges);
    }
};

/* A warp keeps its findings in registers until a lane comes to another block, so long blocks take
 * few atomics. */
template <typename Values>
__device__ void widen_ranges(nd_ruler ruler, nd_range *all_ranges, int length, Values values_at)
{
    nd_range *ranges = all_ranges + ruler.first;
    extremes held{0};
    bool holds = false;
    for_each_octet(length, [&](int i, int count) {
        const int block = nd_block_at(ruler, i);
        if (warp_any(block != held.block)) {
            if (holds) held.publish_as_warp(ranges);
            held = {block};
        }
        holds = true;
        if (count <= 0) return;
        octet values = values_at(i, count);
        for (float &value : values.at)
            value = nd_codable(value);
        if (count == octet_size && in_one_block(ruler, block, i, count))
            return held.include(values, 0, octet_size);
        for (int k = block, from = 0; from < count; k++) {
            const int to = ND_MIN(nd_block_start(ruler, k + 1) - i, count);
            extremes part{k};
            part.include(values, from, to);
            part.publish(ranges);
            from = to;
        }
    });
    held.publish_as_warp(ranges);
}

/* nd_code_of without a division for each value. A product with the rounded reciprocal, corrected
 * once by its remainder, is the rounded quotient (Brisebarre, Muller and Raina, 2004). That needs a
 * remainder that cannot underflow, so tiny steps are scaled up. */
struct coder {
    float scale, origin, step, inverse;

    __device__ static coder of(nd_levels levels)
    {
        const bool tiny = levels.step > 0 && levels.step < 0x1p-60f;
        const float scale = tiny ? 0x1p64f : levels.shrink, step = levels.step * scale;
        return {scale, -levels.lo * scale, step, step > 0 ? __frcp_rn(step) : 0};
    }

    __device__ uint32_t word_of(const octet &values) const
    {
        uint32_t word = 0;
        for (int j = 0; j < octet_size; j++) {
            const float offset = fmaf(nd_codable(values.at[j ^ 1]), scale, origin);
            const float rough = offset * inverse;
            const float place = fmaf(fmaf(-rough, step, offset), inverse, rough) + 0.5f;
            /* Rounding down to a multiple of 1 leaves the code in the lowest bits. */
            word = __funnelshift_r(word, nd_f32_bits(__fadd_rd(place, 0x1p23f)), 4);
        }
        return word;
    }
};

/* The bits of a word that hold the codes of its first count elements, for a count below 8. */
__device__ inline uint32_t first_codes(int count)
{
    const int whole_bytes = count / 2 * 8;
    return ((1u << whole_bytes) - 1) | (count % 2 ? 0xf0u << whole_bytes : 0);
}

/* values_at may decode the very codes that are replaced: a word is read and written by one thread.
 */
template <typename Values>
__device__ void write_codes(nd_ruler ruler, const nd_range *all_ranges, uint8_t *codes, int length,
                            Values values_at)
{
    const auto coder_of = [&](int block) {
        const uint2 range =
            __ldca(reinterpret_cast<const uint2 *>(all_ranges + ruler.first) + block);
        return coder::of(nd_levels_of_range({range.x, range.y}));
    };
    held_for_block<coder> held;
    for_each_octet(length, [&](int i, int count) {
        if (count <= 0) return;
        const octet values = values_at(i, count);
        /* The octet is coded whole for each block that it touches, later ones overwriting. */
        uint32_t word = 0, done = 0;
        for (int from = i;;) {
            held.move_to(ruler, from, coder_of);
            word = (word & done) | (held.value.word_of(values) & ~done);
            if (held.to >= i + count) break;
            from = held.to;
            done = first_codes(held.to - i);
        }
        if (count == octet_size)
            return __stcs(reinterpret_cast<uint32_t *>(codes + (i >> 1)), word);
        word &= first_codes(count);
#pragma unroll 1
        for (int k = 0; 2 * k < count; k++)
            codes[(i >> 1) + k] = static_cast<uint8_t>(word >> 8 * k);
    });
}

} // namespace nd::microadam
