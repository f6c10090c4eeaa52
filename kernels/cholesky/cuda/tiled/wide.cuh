/* The wide update, which applies a finished panel to everything on its right. It works in squares
 * of 2 by 2 tiles, which read half as much from L2 for the same arithmetic as single tiles do. */
#pragma once

#include "kernels/cholesky/cuda/tiled/sums.cuh"

namespace nd::cholesky::wide
{

#ifndef ND_END
#define ND_END 2
#endif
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

/* Asks L2 for one of 32 parts of a square's sums so far. */
template <typename T>
__device__ void prefetch(const attempt &task, square own, int part)
{
    constexpr int side = 2 * tile_order, lines = side / 32, line_lanes = warp_size / lines;
    const bool by_rows = task.factor.column_stride == 1;
    const int line = lines * part + lane() / line_lanes;
    const corner first{own.matrix, own.row * tile_order + (by_rows ? line : 0),
                       own.column * tile_order + (by_rows ? 0 : line)};
    const int length = min(side, task.n - (by_rows ? first.left : first.top));
    if (max(first.top, first.left) < task.n)
        ptx::prefetch(first.in<T>(task.factor), length * int{sizeof(T)}, lane() % line_lanes,
                      line_lanes);
}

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
#if ND_END == 2
        if (task.panel_begin > 0 && chunks - next <= 32)
            prefetch<typename Format::real>(task, own, chunks - next - 1);
#endif
    }
}

/* Calls two(elements, sum, next sum) for a warp's sums where memory allows that, and otherwise
 * one(element, sum) for each that the lower triangle holds. */
template <typename Sums, typename Two, typename One>
__device__ __forceinline__ void each_in_memory(Sums &sum, const view &matrices, int n, corner where,
                                               Two two, One one)
{
    using T = typename Sums::T;
    T *const origin = where.in<T>(matrices);
    const int down = static_cast<int>(matrices.row_stride);
    const int across = static_cast<int>(matrices.column_stride);
    const int rows = n - where.top, lead = where.top - where.left;
    if (across == 1 && n % 2 == 0 && rows >= band_rows && lead >= 2 * tile_order) {
        sum.each_pair([&](int row, int column, T &x, T &y) {
            two(*reinterpret_cast<pair<T> *>(origin + row * down + column), x, y);
        });
    } else {
        sum.each_pair([&](int row, int column, T &x, T &y) {
            T *const element = origin + (row * down + column * across);
            if (row < rows && column <= row + lead) one(element[0], x);
            if (row < rows && column < row + lead) one(element[across], y);
        });
    }
}

template <typename Product>
__device__ void update(const attempt &task, square own, int chunks, ring<Product> &operands)
{
    using band_sums = sums<typename Product::format, 2 * tile_strips>;
    using T = typename band_sums::T;
    const int warp = warp_index();
    const corner band{own.matrix, own.row * tile_order + warp * band_rows, own.column * tile_order};
    band_sums sum{};
    if (task.panel_begin == 0 || !ND_END) {
        const typename band_sums::scales scales(task, band);
        each_in_memory(
            sum, task.source(), task.n, band,
            [](pair<T> from, T &x, T &y) { x = from.x, y = from.y; },
            [](T from, T &x) { x = from; });
        if (task.panel_begin == 0) sum.start_from_elements(scales);
    }
    for (int next = 0; next < chunks; next++)
        operands.template drain<Product::reads_like_copies>([&](const stage &from) {
            Product::accumulate(sum, from[warp / tile_strips], from[2]);
        });
    /* Later panels are summed by themselves, or rounding error would grow with n. */
    if (task.panel_begin > 0 && ND_END)
        each_in_memory(
            sum, task.factor, task.n, band,
            [](pair<T> from, T &x, T &y) { x += from.x, y += from.y; },
            [](T from, T &x) { x += from; });
    each_in_memory(
        sum, task.factor, task.n, band,
        [](pair<T> &to, T x, T y) {
            to = {x, y};
        },
        [](T &to, T x) { to = x; });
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
    constexpr size_t bytes = sizeof(typename ring<Product>::memory);
    const auto blocks = static_cast<unsigned>(ND_MIN(count, stream->device->processors));
    return launch<wide_kernel<Product>, Product::capability>(stream, {blocks, threads, bytes}, task,
                                                             first, first + count);
}

} // namespace nd::cholesky::wide
