/* The passes of minmax.h over one tile, by one thread block. A thread takes an octet at a time,
 * whose codes are one word, and each warp has a stretch of the tile to itself.
 *
 * Values come from a function (i, count) that gives the octet at i, counted from the tile's start.
 * count is from 1 to 8, and what lies beyond it is ignored. */
#pragma once

#include "kernels/microadam/minmax.h"
#include "kernels/parts/cuda/octet.cuh"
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

/* Codes from a start that is a multiple of 8. Only scaled rounds what they stand for. */
struct decoder {
    nd_ruler ruler;
    const uint8_t *codes;
    const uint16_t *lo, *hi;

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
        const int block = nd_block_at(ruler, i);
        if (count < octet_size || !in_one_block(ruler, block, i, count))
            return collect(count, [&](int j) { return at(i + j); });
        const uint32_t word = __ldca(reinterpret_cast<const uint32_t *>(codes + (i >> 1)));
        const nd_levels of_block = levels(block);
        octet out;
        for (int j = 0; j < octet_size; j++)
            out.at[j] = nd_value_of(of_block, word >> shift_of(j) & ND_TOP_CODE);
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
        const unsigned fellows = __match_any_sync(whole_warp, block);
        for (int distance = 1; distance < warp_size; distance *= 2) {
            const float low = __shfl_down_sync(whole_warp, least, distance);
            const float high = __shfl_down_sync(whole_warp, most, distance);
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
        if (__any_sync(whole_warp, block != held.block)) {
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

/* values_at may decode the very codes that are replaced: a word is read and written by one thread.
 */
template <typename Values>
__device__ void write_codes(nd_ruler ruler, const nd_range *all_ranges, uint8_t *codes, int length,
                            Values values_at)
{
    const uint2 *ranges = reinterpret_cast<const uint2 *>(all_ranges + ruler.first);
    for_each_octet(length, [&](int i, int count) {
        if (count <= 0) return;
        int block = nd_block_at(ruler, i);
        uint2 range = __ldca(ranges + block);
        const octet values = values_at(i, count);
        uint32_t word = 0;
        /* The octet is coded whole for each block that it touches, later ones overwriting. */
        for (int from = 0;;) {
            const nd_levels levels = nd_levels_of_range({range.x, range.y});
            uint32_t coded = 0;
            for (int j = 0; j < octet_size; j++)
                coded |= nd_code_of(levels, nd_codable(values.at[j])) << 4 * (octet_size - 1 - j);
            word ^= (word ^ coded) & ~0u >> 4 * from;
            from = nd_block_start(ruler, ++block) - i;
            if (from >= count) break;
            range = __ldca(ranges + block);
        }
        word = __byte_perm(word & ~0u << 4 * (octet_size - count), 0, 0x0123);
        if (count == octet_size)
            return __stcs(reinterpret_cast<uint32_t *>(codes + (i >> 1)), word);
#pragma unroll 1
        for (int k = 0; 2 * k < count; k++)
            codes[(i >> 1) + k] = static_cast<uint8_t>(word >> 8 * k);
    });
}

} // namespace nd::microadam
