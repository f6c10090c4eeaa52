/* The ways in which the tiled variant multiplies: each says how a finished tile of the factor is
 * packed for reuse, and how two packed tiles are multiplied, as left * right^T.
 *
 * A packed tile is laid out as the tensor cores take their operands, so it goes to shared memory by
 * a plain copy, and from there to a warp's registers 512 bytes an instruction. Left and right
 * operands have the same layout, and the tiles of one row, end to end, are one stream. */
#pragma once

#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/common/cuda/ptx.cuh"

namespace nd::cholesky
{

constexpr int tile_order = 64;
constexpr int band_rows = 16, tile_bands = tile_order / band_rows;

/* A warp's sums for Bands bands of a tile, in the tensor cores' layout. */
template <typename T, int Bands>
struct sums {
    T at[Bands][tile_order / 8][4];

    /* Calls visit(row, column, sum) for each of this lane's. */
    template <typename Visit>
    __device__ __forceinline__ void each(Visit visit)
    {
        const int lane = threadIdx.x % warp_size;
#pragma unroll
        for (int band = 0; band < Bands; band++)
#pragma unroll
            for (int group = 0; group < tile_order / 8; group++)
#pragma unroll
                for (int e = 0; e < 4; e++)
                    visit(band_rows * band + lane / 4 + 8 * (e / 2),
                          8 * group + 2 * (lane % 4) + e % 2, at[band][group][e]);
    }
};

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

/* ---- What the tensor cores take ----
 *
 * A format covers `depth` columns of a band with `parts` packets a lane. A lane has the rows
 * lane / 4 and lane / 4 + 8, and a quarter of the columns; which quarter does not matter, as long
 * as both operands agree. pack writes the warp's packets of a band, and load reads one of them
 * from shared memory. multiply adds the left bands times one right band, half of it at a time. */

__device__ __forceinline__ void multiply_halves(float (&sum)[4], uint4 left, uint4 right, int half)
{
    ptx::multiply_add<ND_F16>(sum, left, {half ? right.z : right.x, half ? right.w : right.y});
}

__device__ __forceinline__ void multiply_doubles(double (&sum)[4], uint4 left, uint4 right,
                                                 int half)
{
    double a[2], b[2];
    memcpy(a, &left, sizeof a);
    memcpy(b, &right, sizeof b);
    ptx::multiply_add(sum, a, b[half]);
}

/* One fp16 part keeps 11 bits of each element; a second, of what the first left over, makes 22. */
template <int Parts>
struct halves {
    using real = float;
    static constexpr int depth = 16, parts = Parts;
    static constexpr bool scaled = true;
    /* A scaled diagonal element of A is under 2^28, and the products can be off by 2^-10 or 2^-20
     * of that. A pivot whose scaled root is no more than this might have had either sign. */
    static constexpr float doubtful_root = Parts == 1 ? 0x1p9f : 0x1p4f;

    /* element(half, k) is this lane's k-th of its upper or lower row. In memory, a packet's four
     * words lie a warp's worth apart. */
    template <typename Element>
    __device__ __forceinline__ static void pack(uint4 *band, Element element)
    {
        __half2 *const words = reinterpret_cast<__half2 *>(band) + threadIdx.x % warp_size;
#pragma unroll
        for (int word = 0; word < 4; word++) {
            float2 rest{element(word % 2, word / 2 * 2), element(word % 2, word / 2 * 2 + 1)};
#pragma unroll
            for (int part = 0; part < parts; part++) {
                const __half2 rounded = __float22half2_rn(rest);
                words[(4 * part + word) * warp_size] = rounded;
                rest = {rest.x - __low2float(rounded), rest.y - __high2float(rounded)};
            }
        }
    }

    /* A right operand needs each row's two words in adjacent registers, and a left one does not. */
    __device__ __forceinline__ static uint4 load(const uint4 *packets, bool right)
    {
        const int lane = threadIdx.x % warp_size, place = lane / 8;
        const int word = right ? place / 2 + place % 2 * 2 : place;
        return ptx::ldmatrix(packets + 8 * word + lane % 8);
    }

    template <int Bands>
    __device__ __forceinline__ static void multiply(sums<float, Bands> &sum, int right_band,
                                                    const uint4 (&left)[Bands][parts],
                                                    const uint4 (&right)[parts])
    {
        const auto each = [&](auto visit) {
#pragma unroll
            for (int i = 0; i < 2 * Bands; i++)
                visit(i / 2, i % 2, sum.at[i / 2][2 * right_band + i % 2]);
        };
        if constexpr (parts == 1) {
            each([&](int band, int half, float(&to)[4]) {
                multiply_halves(to, left[band][0], right[0], half);
            });
        } else {
            /* Tensor cores truncate as they add, and over a long sum that bias would undo the
             * second part. So they sum 16 columns, small terms first, and the rest is rounded.
             * Each round is of independent products, which hides their latency. */
            float terms[Bands][2][4] = {};
#pragma unroll
            for (int round = 0; round < 3; round++)
                each([&](int band, int half, float(&)[4]) {
                    multiply_halves(terms[band][half], left[band][round == 0], right[round == 1],
                                    half);
                });
            each([&](int band, int half, float(&to)[4]) {
#pragma unroll
                for (int e = 0; e < 4; e++)
                    to[e] += terms[band][half][e];
            });
        }
    }
};

/* f64 tensor cores round like any other f64 multiply-add. */
struct doubles {
    using real = double;
    static constexpr int depth = 4, parts = 1;
    static constexpr bool scaled = false;

    template <typename Element>
    __device__ __forceinline__ static void pack(uint4 *band, Element element)
    {
        reinterpret_cast<double2 *>(band)[threadIdx.x % warp_size] = {element(0, 0), element(1, 0)};
    }

    __device__ __forceinline__ static uint4 load(const uint4 *packets, bool)
    {
        return packets[threadIdx.x % warp_size];
    }

    template <int Bands>
    __device__ __forceinline__ static void multiply(sums<double, Bands> &sum, int right_band,
                                                    const uint4 (&left)[Bands][parts],
                                                    const uint4 (&right)[parts])
    {
#pragma unroll
        for (int i = 0; i < 2 * Bands; i++)
            multiply_doubles(sum.at[i / 2][2 * right_band + i % 2], left[i / 2][0], right[0],
                             i % 2);
    }
};

/* ---- The products ----
 *
 * pack is for a warp, and packs Bands bands from first_band; element(row, column) reads the tile.
 * accumulate is for a warp too, and multiplies those bands of left by the whole of right, both
 * in shared memory. first_row_of says which rows a packet of a tile is for. */

template <typename Format>
struct tensor_product {
    using format = Format;
    using real = typename Format::real;
    static constexpr bool scaled = Format::scaled;
    static constexpr int parts = Format::parts, slices = tile_order / Format::depth;
    static constexpr int band_packets = parts * warp_size;
    static constexpr int slice_packets = tile_bands * band_packets;
    static constexpr int tile_packets = slices * slice_packets;

    template <int Bands, typename Element>
    __device__ __forceinline__ static void pack(uint4 *tile, int first_band, Element element)
    {
        const int lane = threadIdx.x % warp_size;
#pragma unroll 1
        for (int slice = 0; slice < slices; slice++) {
#pragma unroll
            for (int b = 0, band = first_band; b < Bands; b++, band++)
                Format::pack(
                    tile + slice * slice_packets + band * band_packets, [&](int half, int k) {
                        return element(band_rows * band + lane / 4 + 8 * half,
                                       Format::depth * slice + Format::depth / 4 * (lane % 4) + k);
                    });
        }
    }

    template <int Slices = slices, int Bands>
    __device__ __forceinline__ static void accumulate(sums<real, Bands> &sum, const uint4 *left,
                                                      int first_band, const uint4 *right)
    {
#pragma unroll 2
        for (int slice = 0; slice < Slices; slice++) {
            uint4 lefts[Bands][parts];
#pragma unroll
            for (int band = 0; band < Bands; band++)
                load(lefts[band], left, slice, first_band + band, false);
#pragma unroll
            for (int band = 0; band < tile_bands; band++) {
                uint4 rights[parts];
                load(rights, right, slice, band, true);
                Format::multiply(sum, band, lefts, rights);
            }
        }
    }

    __device__ __forceinline__ static void load(uint4 (&out)[parts], const uint4 *tile, int slice,
                                                int band, bool right)
    {
#pragma unroll
        for (int part = 0; part < parts; part++)
            out[part] = Format::load(
                tile + slice * slice_packets + band * band_packets + part * warp_size, right);
    }

    __device__ static int first_row_of(int packet)
    {
        return packet / band_packets % tile_bands * band_rows;
    }
};

using half_product = tensor_product<halves<1>>;
using split_product = tensor_product<halves<2>>;
using double_product = tensor_product<doubles>;

/* Ordinary f32 arithmetic, which has the last word on whether a matrix fails. A packet is four
 * columns of one row. */
struct plain_product {
    using real = float;
    static constexpr bool scaled = false;
    static constexpr int slices = tile_order / 4, tile_packets = slices * tile_order;

    __device__ static int first_row_of(int packet)
    {
        return packet % tile_order;
    }

    template <int Bands, typename Element>
    __device__ __forceinline__ static void pack(uint4 *tile, int first_band, Element element)
    {
        static_assert(Bands * band_rows == warp_size, "a lane packs a row");
        const int row = band_rows * first_band + threadIdx.x % warp_size;
        for (int slice = 0, k = 0; slice < slices; slice++, k += 4)
            reinterpret_cast<float4 *>(tile)[slice * tile_order + row] = {
                element(row, k), element(row, k + 1), element(row, k + 2), element(row, k + 3)};
    }

    template <int Bands>
    __device__ __forceinline__ static void accumulate(sums<float, Bands> &sum, const uint4 *left,
                                                      int first_band, const uint4 *right)
    {
        const float4 *lefts = reinterpret_cast<const float4 *>(left) + band_rows * first_band;
        const float4 *rights = reinterpret_cast<const float4 *>(right);
        sums<float, Bands> term = {}; /* rounding error grows with the length of one sum */
#pragma unroll 1
        for (int slice = 0; slice < slices; slice++, lefts += tile_order, rights += tile_order)
            term.each([&](int row, int column, float &value) {
                const float4 a = lefts[row], b = rights[column];
                value = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, value))));
            });
#pragma unroll
        for (int i = 0; i < Bands * 32; i++)
            sum.at[i / 32][i / 4 % 8][i % 4] += term.at[i / 32][i / 4 % 8][i % 4];
    }
};

} // namespace nd::cholesky
