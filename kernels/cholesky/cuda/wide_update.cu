/* The deep products of a huge matrix, in squares of four tiles, which read half as much from L2 for
 * the same arithmetic as the flow's single tiles do. */
#include <cuda_pipeline_primitives.h>

#include "kernels/cholesky/cuda/tiled.cuh"

namespace nd::cholesky
{
namespace
{

constexpr int warps = 4, threads = warps * warp_size, blocks_per_processor = 2;
constexpr int stages = 3, chunk_packets = 512; /* of one row of tiles, in one stage */

struct shared_tile {
    uint4 chunks[stages][warps][chunk_packets]; /* two left rows, then two right ones */
    float scales[warps][tile_order];
};
static_assert(sizeof(shared_tile) <= 99 * ND_KIB,
              "the least shared memory that a supported card has");

/* One tile of a view, which may hang over the matrix's edge or straddle its diagonal. */
template <typename T>
struct tile_view {
    T *origin;
    int row_stride, column_stride, rows;
    int lead; /* how far the diagonal is to the right of the tile's corner */

    __device__ tile_view(const view &matrices, int matrix, int n, int row, int column)
        : origin(&matrices.at<T>(matrix, int64_t{row} * tile_order, int64_t{column} * tile_order)),
          row_stride(static_cast<int>(matrices.row_stride)),
          column_stride(static_cast<int>(matrices.column_stride)),
          rows(min(tile_order, n - row * tile_order)), lead((row - column) * tile_order)
    {
    }

    __device__ bool holds(int row, int column) const
    {
        return row < rows && column <= row + lead;
    }

    __device__ T &operator()(int row, int column) const
    {
        return origin[row * row_stride + column * column_stride];
    }
};

/* Mapping: a warp sums one tile in registers, and streams one of the block's four packed rows
 *          through shared memory. Adjacent blocks run along a row of squares, and share it in L2.
 * Traffic: each square is read and written once; four packed rows are read for it.
 * Bound:   the tensor cores for a split product, L2 for a single one. */
template <typename Product>
__global__ void __launch_bounds__(threads, blocks_per_processor)
    wide_kernel(const __grid_constant__ attempt task, int begin, int across, int64_t first_block)
{
    shared_tile &shared = *dynamic_shared<shared_tile>();
    const int down = (task.tiles - begin + 1) / 2;
    const int64_t block = first_block + blockIdx.x;
    const int matrix = static_cast<int>(block / across / down);
    const int top = begin + 2 * static_cast<int>(block / across % down);
    const int side = begin + 2 * static_cast<int>(block % across);
    if (side > top || !task.is_wanted(matrix) || task.verdicts[matrix]) return;

    const int warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
    const int streamed = min((warp < 2 ? top : side) + warp % 2, task.tiles - 1);
    const uint4 *const stream = task.packed_row<Product>(matrix, streamed) + lane;
    const int chunks = begin * (Product::tile_packets / chunk_packets);
    const auto fetch = [&](int chunk) {
        if (chunk < chunks) {
#pragma unroll
            for (int at = 0; at < chunk_packets; at += warp_size)
                __pipeline_memcpy_async(&shared.chunks[chunk % stages][warp][at + lane],
                                        stream + chunk * chunk_packets + at, sizeof(uint4));
        }
        __pipeline_commit();
    };
    for (int chunk = 0; chunk < stages - 1; chunk++)
        fetch(chunk);
    for (int r = lane; r < tile_order; r += warp_size)
        shared.scales[warp][r] = task.scale_of(matrix, streamed * tile_order + r);
    __syncthreads();

    /* A tile past the edge or above the diagonal holds nothing, and its warp sums rubbish. */
    const int left = warp / 2, right = 2 + warp % 2, row = top + left, column = side + warp % 2;
    const tile_view<float> source(task.a, matrix, task.n, row, column);
    sums<float, tile_bands> sum;
    sum.each([&](int r, int c, float &value) {
        value = source.holds(r, c) ? -source(r, c) : 0;
        value = value * shared.scales[left][r] * shared.scales[right][c];
    });
    for (int chunk = 0; chunk < chunks; chunk++) {
        __pipeline_wait_prior(stages - 2);
        __syncthreads();
        fetch(chunk + stages - 1);
        const auto &rows = shared.chunks[chunk % stages];
        Product::template accumulate<chunk_packets / Product::slice_packets>(sum, rows[left], 0,
                                                                             rows[right]);
    }
    const tile_view<float> out(task.factor, matrix, task.n, row, column);
    sum.each([&](int r, int c, float value) {
        value = value * undo_scale(shared.scales[left][r]) * undo_scale(shared.scales[right][c]);
        if (out.holds(r, c)) out(r, c) = 0 - value;
    });
}

} // namespace

template <typename Product>
nd_status update_wide(nd_stream *stream, const attempt &task, int begin, int end)
{
    /* A launch is whole waves of blocks, about as long together as one this many tiles deep. */
    constexpr int launch_depth = 1280 / Product::parts;
    const int64_t wave = int64_t{stream->device->processors} * blocks_per_processor;
    const int64_t slice = wave * std::max(launch_depth / begin, 1);
    const int across = (end - begin + 1) / 2;
    const int64_t blocks = int64_t{task.batch} * across * ((task.tiles - begin + 1) / 2);
    return launch_blocks<wide_kernel<Product>>(
        stream, {blocks, slice, threads, sizeof(shared_tile)}, task, begin, across);
}

template nd_status update_wide<half_product>(nd_stream *, const attempt &, int, int);
template nd_status update_wide<split_product>(nd_stream *, const attempt &, int, int);

} // namespace nd::cholesky
