/* The wide update, which applies a finished panel to everything on its right. It works in squares
 * of 2 by 2 tiles, which read half as much from L2 for the same arithmetic as single tiles do. */
#pragma once

#include "kernels/cholesky/cuda/tiled/sums.cuh"

namespace nd::cholesky::wide
{

constexpr int consumers = 2 * tile_strips, threads = (consumers + 1) * warp_size;

/* A chunk of each of a square's two rows, and then of its two columns. */
using stage = chunk[4];

template <typename Product>
using ring = pipeline<typename Product::copy, stage, Product::wide_bytes / sizeof(stage)>;

/* The row of a triangle that holds this place, counted row by row. */
__device__ inline int triangle_row(int place)
{
    const int row = static_cast<int>(sqrtf(2.0f * static_cast<float>(place) + 1));
    return row * (row + 1) / 2 > place ? row - 1 : row;
}

/* Squares are numbered down the columns of a few rows at a time. Those that run together then make
 * a compact patch, whose operands stay in L2. */
struct square {
    static constexpr int patch_rows = 12;

    int matrix, row, column; /* of the first tile */

    __device__ square(const attempt &task, int64_t number)
    {
        const int side = (task.tiles - task.panel_end + 1) / 2, each = side * (side + 1) / 2;
        matrix = static_cast<int>(number / each);
        int place = static_cast<int>(number % each);
        const int top = triangle_row(place) / patch_rows * patch_rows;
        const int height = min(patch_rows, side - top);
        place -= top * (top + 1) / 2;
        if (place < top * height) {
            row = top + place % height;
            column = place / height;
        } else {
            place -= top * height;
            const int within = triangle_row(place);
            row = top + within;
            column = top + place - within * (within + 1) / 2;
        }
        row = task.panel_end + 2 * row;
        column = task.panel_end + 2 * column;
    }
};

template <typename Product>
__device__ void fetch(const attempt &task, square own, int chunks, ring<Product> &operands)
{
    using Format = typename Product::format;
    const uint4 *streams[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        streams[i] = task.packed_row<Format>(
            own.matrix, min((i < 2 ? own.row : own.column) + i % 2, task.tiles - 1));
    for (int next = 0; next < chunks; next++) {
        operands.fill([&](stage &to, auto copy) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                copy(to[i], streams[i] + next * chunk_packets, chunk_packets);
        });
    }
}

/* An atomic is not waited for, and each element gets only one in a launch, so the order is fixed.
 * In f32 it flushes subnormals, which only scaled sums can spare. */
template <typename Format, typename T>
__device__ __forceinline__ void add_to(T *element, T term)
{
    if constexpr (Format::scaled || std::is_same_v<T, double>)
        atomicAdd(element, term);
    else
        *element += term;
}

/* A panel is summed by itself and then added, or rounding error would grow with n. In f32, the
 * first one starts from A instead, which rounds more finely wherever little of A is left. */
template <typename Product>
__device__ void update(const attempt &task, square own, int chunks, ring<Product> &operands)
{
    using Format = typename Product::format;
    using T = typename Format::real;
    const int warp = warp_index();
    const corner band{own.matrix, own.row * tile_order + warp * band_rows, own.column * tile_order};

    sums<Format, 2 * tile_strips> sum{};
    const auto store = [&] {
        sum.template each_in<true>(band_view<T>::of(task.factor, band), task, band,
                                   [](T &element, T x) { element = x; });
    };
    constexpr bool starts_from_a = std::is_same_v<T, float>;
    if (task.panel_begin == 0) {
        typename decltype(sum)::scales scales;
        scales.fetch(task, band, task.diagonal_of<T>(own.matrix, band.top + lane() % band_rows));
        sum.template each_in<false>(band_view<T>::of(task.a, band), task, band,
                                    [](T element, T &x) { x = element; });
        sum.start_from_elements(scales);
        if constexpr (!starts_from_a) {
            __syncwarp(); /* The factor may be A. */
            store();
            sum = {};
        }
    }
    for (int next = 0; next < chunks; next++)
        operands.template drain<Product::reads_like_copies>([&](const stage &from) {
            Product::accumulate(sum, from[warp / tile_strips], from[2]);
        });
    if (starts_from_a && task.panel_begin == 0) return store();
    sum.template each_in<true>(band_view<T>::of(task.factor, band), task, band,
                               [](T &element, T x) { add_to<Format>(&element, x); });
}

/* Mapping: a block to a processor, which takes every gridDim.x-th square. Eight warps sum a band
 *          each in registers. A ninth fetches their operands, and runs ahead into the next square.
 * Traffic: each square is read and written once, and four packed rows are read for it from L2.
 * Bound:   the tensor cores.
 * Order:   a square's sums run left to right in one block, so the grid changes no bit. */
template <typename Product>
__global__ void __launch_bounds__(threads, 1)
    wide_kernel(const __grid_constant__ attempt task, int64_t first, int64_t end)
{
    if (!task.is_wanted(task.batch)) return;
    ring<Product> operands(*dynamic_shared<typename ring<Product>::memory>(), consumers);
    const int chunks = (task.panel_end - task.panel_begin) * tile_chunks<typename Product::format>;
    for (int64_t number = first + blockIdx.x; number < end; number += gridDim.x) {
        const square own(task, number);
        if (!task.is_wanted(own.matrix) || task.verdicts[own.matrix]) continue;
        if (warp_index() == consumers)
            fetch<Product>(task, own, chunks, operands);
        else
            update<Product>(task, own, chunks, operands);
    }
}

template <typename Product>
nd_status run(nd_stream *stream, const attempt &task, int64_t first, int64_t count)
{
    const launch_shape shape{static_cast<unsigned>(ND_MIN(count, stream->device->processors)),
                             threads, sizeof(typename ring<Product>::memory)};
    return launch<wide_kernel<Product>, Product::capability>(stream, shape, task, first,
                                                             first + count);
}

} // namespace nd::cholesky::wide
