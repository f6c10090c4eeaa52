/* What the CUDA kernels of this folder share. A linear layer takes one of three variants: fused (a
 * four-bit weight on the tensor cores), panels (cuBLAS) or plain (any shape). */
#pragma once

#include <algorithm>

#include "kernels/common/cuda/chunks.cuh"
#include "kernels/common/cuda/dtype.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/matmul/matmul.h"

namespace nd::matmul
{

/* How many items make a short launch, if each makes at most so many loads. */
inline int64_t per_launch(int64_t loads)
{
    constexpr int64_t loads_per_launch = int64_t{1} << 31, overhead = 16;
    return nd_ceil_div(loads_per_launch, loads + overhead);
}

/* ---- Tiles ----
 *
 * A thread block takes a tile of y and a slice of the depth. With several slices, each leaves its
 * f32 sums in the workspace, and a second launch adds them in order. */

struct tile_shape {
    int rows, outputs;
    int step;          /* of depth */
    int per_processor; /* blocks that run at once */
    int step_cost = 1; /* beside the variant's other shapes */
};

struct tile_shapes {
    int count;
    tile_shape at[5];
};

struct tile {
    int64_t row, output, slice, begin, end;
};

struct tiling {
    nd_linear_task task;
    tile_shape shape;
    int64_t row_tiles, output_tiles, slices, slice_depth;
    float *partials; /* [slices, rows, outputs] */
    int64_t first_block;

    /* Tiles that share weights are neighbours, and so find them in the L2 cache. */
    __device__ tile own_tile() const
    {
        const int64_t block = first_block + blockIdx.x, rest = block / row_tiles;
        const int64_t slice = rest % slices, begin = slice * slice_depth;
        return {block % row_tiles * shape.rows, rest / slices * shape.outputs, slice, begin,
                min(begin + slice_depth, task.depth)};
    }

    /* row and output count from the tile's corner, and may be outside y. */
    __device__ void emit(const tile &own, int row, int output, float sum) const
    {
        const int64_t m = own.row + row, n = own.output + output;
        if (m >= task.rows || n >= task.outputs) return;
        if (slices == 1)
            nd_linear_finish(&task, m, n, sum);
        else
            partials[(own.slice * task.rows + m) * task.outputs + n] = sum;
    }
};

/* Sets y to the bias, if any, plus the sum of the slices, of which there may be none. */
nd_status join(nd_stream *stream, const nd_linear_task &task, const float *partials,
               int64_t slices);

/* Runs Kernel on every tile and slice, in short launches, and joins the slices. */
template <auto Kernel, typename... Arguments>
nd_status run_tiles(nd_stream *stream, tiling plan, unsigned threads, size_t shared_bytes,
                    Arguments... arguments)
{
    constexpr int64_t steps_per_launch = 2048; /* of a block and those that follow in its place */
    const int64_t steps = nd_ceil_div(plan.slice_depth, plan.shape.step);
    const int64_t most = nd_ceil_div(steps_per_launch, steps + 1) * plan.shape.per_processor *
                         stream->device->processors;
    const int64_t blocks = plan.row_tiles * plan.output_tiles * plan.slices;
    ND_TRY(for_chunks(blocks, most, [&](int64_t first, unsigned count) {
        plan.first_block = first;
        return launch<Kernel>(stream, {count, threads, shared_bytes}, plan, arguments...);
    }));
    return plan.slices == 1 ? nd_ok() : join(stream, plan.task, plan.partials, plan.slices);
}

/* ---- The variants, all for a depth above 0 ---- */

bool fused_can(const nd_linear_task &task);
tile_shapes fused_shapes(const nd_device *device);
nd_status run_fused(nd_stream *stream, const tiling &plan);

tile_shape plain_shape();
nd_status run_plain(nd_stream *stream, const tiling &plan);

bool panels_can(const nd_linear_task &task);
size_t panels_workspace(const nd_linear_task &task);
nd_status run_panels(nd_stream *stream, const nd_linear_task &task, void *workspace);

/* ---- Sparse times dense, as in the table ---- */

nd_status take_triples(nd_stream *stream, const nd_triples_task *task);
size_t spmm_workspace(const nd_spmm_task *task);
nd_status spmm(nd_stream *stream, const nd_spmm_task *task, void *workspace);

} // namespace nd::matmul
