/* The formats in which finished parts of a factor are packed for reuse, and how a warp multiplies
 * in each, as left * right^T.
 *
 * A tile is 64 by 64. A band is 16 of its rows, a strip is 16 of its columns, and a fragment is
 * where the two cross. Packed rows come in groups of 8, which lie a pitch apart; within a group,
 * the rows' first packets come first. That is how the tensor cores take both operands, so packed
 * rows go to shared memory by a plain copy. */
#pragma once

#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/common/cuda/ptx.cuh"

namespace nd::cholesky
{

constexpr int tile_order = 64, strip_width = 16, tile_strips = tile_order / strip_width;
constexpr int band_rows = strip_width, group_rows = 8;

/* A lane's part of a fragment. With g = lane / 4 and t = lane % 4, element [h][e] is in row
 * g + 8 (e / 2) and column 8 h + 2 t + e % 2. */
template <typename T>
using fragment = T[2][4];

/* No element of a factor's row exceeds the root of that row's diagonal in A. This is the power of
 * two that brings that bound to just under 2^14, high in fp16's range, whatever A's own range. */
__device__ inline float row_scale(float diagonal)
{
    const int root_exponent = ((__float_as_int(diagonal) >> 23 & 0xff) - 125) >> 1;
    return __int_as_float((127 + 14 - root_exponent) << 23);
}

__device__ inline float undo_scale(float power_of_two)
{
    return __int_as_float((254 << 23) - __float_as_int(power_of_two));
}

/* In each format below, pack turns one row of a strip into row_packets packets, and place says
 * where each goes in the row's group. A strip is multiplied in so many `steps` of its packets. load
 * reads a step of one band from shared memory as a left or a right operand, and multiply adds the
 * product of two; both are for a whole warp. `cost` is about the time that one of an H100's
 * processors takes over a product of two tiles, in quarters of a microsecond. */

/* One fp16 part keeps 11 bits of each element; a second, of what the first left over, makes 22. */
template <int Parts>
struct halves {
    using real = float;
    static constexpr int parts = Parts, row_packets = 2 * parts, steps = 1, cost = parts;
    static constexpr bool scaled = true;
    /* A scaled diagonal element of A is under 2^28, and the products can be off by 2^-10 or 2^-20
     * of that. A pivot whose scaled root is no more than this might have had either sign. */
    static constexpr float doubtful_root = Parts == 1 ? 0x1p9f : 0x1p4f;

    struct operand {
        uint4 part[parts];
    };

    __device__ static int place(int row, int packet)
    {
        return group_rows * packet + row;
    }

    __device__ __forceinline__ static void pack(uint4 (&out)[row_packets],
                                                const float (&row)[strip_width])
    {
        __half2 words[parts][strip_width / 2];
#pragma unroll
        for (int word = 0; word < strip_width / 2; word++) {
            float2 rest{row[2 * word], row[2 * word + 1]};
#pragma unroll
            for (int part = 0; part < parts; part++) {
                const __half2 rounded = words[part][word] = __float22half2_rn(rest);
                rest = {rest.x - __low2float(rounded), rest.y - __high2float(rounded)};
            }
        }
        memcpy(out, words, sizeof out);
    }

    /* A right operand needs each row's two words in adjacent registers, and a left one does not. */
    __device__ __forceinline__ static operand load(const uint4 *band, int pitch, bool right)
    {
        const int word = lane() / group_rows;
        const int group = right ? word / 2 : word % 2, half = right ? word % 2 : word / 2;
        operand loaded;
#pragma unroll
        for (int part = 0; part < parts; part++)
            loaded.part[part] =
                ptx::ldmatrix(band + group * pitch + place(lane() % group_rows, 2 * part + half));
        return loaded;
    }

    __device__ __forceinline__ static void multiply(fragment<float> &sum, const operand &left,
                                                    const operand &right)
    {
        const auto add = [](fragment<float> &to, uint4 a, uint4 b) {
            ptx::multiply_add<ND_F16>(to[0], a, {b.x, b.y});
            ptx::multiply_add<ND_F16>(to[1], a, {b.z, b.w});
        };
        if constexpr (parts == 1) {
            add(sum, left.part[0], right.part[0]);
        } else {
            /* Tensor cores truncate as they add, and over a long sum that bias would undo the
             * second part. So they sum few columns, small terms first, and the rest is rounded. */
            fragment<float> term = {};
            add(term, left.part[1], right.part[0]);
            add(term, left.part[0], right.part[1]);
            add(term, left.part[0], right.part[0]);
#pragma unroll
            for (int i = 0; i < 8; i++)
                sum[i / 4][i % 4] += term[i / 4][i % 4];
        }
    }
};

/* f64 tensor cores round like any other f64 multiply-add. */
struct doubles {
    using real = double;
    static constexpr int row_packets = 8, steps = 2, cost = 5;
    static constexpr bool scaled = false;

    struct operand {
        double2 group[2];
    };

    /* Rows change places so that the lanes that load together meet in no bank. */
    __device__ static int place(int row, int packet)
    {
        return group_rows * packet + (row ^ packet % 4 * 2);
    }

    __device__ __forceinline__ static void pack(uint4 (&out)[row_packets],
                                                const double (&row)[strip_width])
    {
        memcpy(out, row, sizeof out);
    }

    __device__ __forceinline__ static operand load(const uint4 *band, int pitch, bool right)
    {
        const auto *const own =
            reinterpret_cast<const double2 *>(band) + place(lane() / 4, lane() % 4);
        if (right) return {{own[0], own[pitch]}};
        /* A left operand's registers alternate between the groups. If these loads were merged, the
         * compiler would copy the operand into that order again for each product. */
        const volatile double2 *const apart = own;
        return {{{apart[0].x, apart[0].y}, {apart[pitch].x, apart[pitch].y}}};
    }

    __device__ __forceinline__ static void multiply(fragment<double> &sum, const operand &left,
                                                    const operand &right)
    {
        ptx::multiply_add(sum[0], left.group, right.group[0]);
        ptx::multiply_add(sum[1], left.group, right.group[1]);
    }
};

/* Ordinary f32 arithmetic, which has the last word on whether a matrix fails. */
struct floats {
    using real = float;
    static constexpr int row_packets = 4, steps = 1, cost = 8;
    static constexpr bool scaled = false;

    /* Too large for registers, so it stays where it is. */
    struct operand {
        const float4 *first_row;
        int pitch;
    };

    __device__ static int place(int row, int packet)
    {
        return group_rows * packet + row;
    }

    __device__ __forceinline__ static void pack(uint4 (&out)[row_packets],
                                                const float (&row)[strip_width])
    {
        memcpy(out, row, sizeof out);
    }

    __device__ __forceinline__ static operand load(const uint4 *band, int pitch, bool right)
    {
        return {reinterpret_cast<const float4 *>(band) + (right ? lane() % 4 * 2 : lane() / 4),
                pitch};
    }

    __device__ __forceinline__ static void multiply(fragment<float> &sum, const operand &left,
                                                    const operand &right)
    {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int half = i / 4, e = i % 4;
            float term = 0; /* Rounding error grows with the length of one sum. */
#pragma unroll
            for (int packet = 0; packet < row_packets; packet++) {
                const float4 a = left.first_row[e / 2 * left.pitch + place(0, packet)];
                const float4 b = right.first_row[half * right.pitch + place(e % 2, packet)];
                term = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, term))));
            }
            sum[half][e] += term;
        }
    }
};

/* A chunk is 128 bytes of each of a tile's rows, and is what a pipeline moves. The chunks of a row
 * of tiles, end to end, are one stream. */
constexpr int chunk_pitch = 8 * group_rows, chunk_packets = tile_order / group_rows * chunk_pitch;
using chunk = uint4[chunk_packets];

template <typename Format>
constexpr int strip_pitch = Format::row_packets *group_rows;
template <typename Format>
constexpr int chunk_strips = chunk_pitch / strip_pitch<Format>;
template <typename Format>
constexpr int tile_chunks = tile_strips / chunk_strips<Format>;

/* How far a band is from the first, among rows whose groups have this pitch. */
__device__ constexpr int band_offset(int band, int pitch)
{
    return band * (band_rows / group_rows) * pitch;
}

} // namespace nd::cholesky
