/* The entries of the CUDA table, and what they share. */
#pragma once

#include "kernels/common/cuda/chunks.cuh"
#include "kernels/common/cuda/octet.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/int8/rules.h"
#include "kernels/int8/tiles.h"

namespace nd::int8
{

nd_status quantize(nd_stream *stream, const nd_int8_quantization *task);
nd_status take_out_columns(nd_stream *stream, const nd_int8_marked *task);
nd_status count_triples(nd_stream *stream, const nd_int8_triples *task);
nd_status fill_triples(nd_stream *stream, const nd_int8_triples *task);
size_t product_workspace(const nd_int8_product *task);
[[gnu::nonnull]] nd_status multiply(nd_stream *stream, const nd_int8_product *task,
                                    void *workspace);
nd_status dequantize(nd_stream *stream, const nd_int8_result *result, nd_dtype dtype,
                     const void *sums);
nd_status move(nd_stream *stream, const nd_int8_move *task);

/* ---- Launches ---- */

/* For kernels that memory bounds: about a millisecond's worth. */
constexpr int64_t elements_per_launch = int64_t{1} << 28;

/* Launches Kernel(task, first, count) for chunks of the items, which have so many elements each. A
 * warp takes item first + warp_index(), if that index is below count. */
template <auto Kernel, typename Task>
nd_status launch_warps(nd_stream *stream, int64_t items, int64_t elements, const Task &task)
{
    constexpr int warps = 4;
    return for_chunks(items, elements_per_launch / elements, [&](int64_t first, int64_t count) {
        const auto blocks = static_cast<unsigned>(nd_ceil_div(count, warps));
        return launch<Kernel>(stream, {blocks, warps * warp_size}, task, first, count);
    });
}

__device__ inline int64_t warp_index()
{
    return grid_index() / warp_size;
}

/* ---- Panels: the part of a result that one launch makes ---- */

constexpr int tile_side = 128; /* of a thread block's part, for cuBLAS too as a rule */
constexpr int64_t panel_side = 4096, panel_area = panel_side * panel_side;

struct panel {
    int64_t batch, row, column;
    nd_int8_extent extent;
};

/* The largest panel of at most area elements, counting whole tiles. */
inline nd_int8_extent largest_panel(nd_int8_extent whole, int64_t area)
{
    const auto beside = [&](int64_t side) {
        return ND_MAX(area / nd_round_up(side, tile_side) / tile_side, 1) * tile_side;
    };
    const int64_t columns = ND_MIN(whole.columns, beside(ND_MIN(whole.rows, panel_side)));
    const int64_t rows = ND_MIN(whole.rows, beside(columns));
    const int64_t batches = area / nd_round_up(rows, tile_side) / nd_round_up(columns, tile_side);
    return {ND_MIN(whole.batches, ND_MAX(batches, 1)), rows, columns};
}

template <typename Launch>
nd_status for_panels(nd_int8_extent whole, nd_int8_extent largest, Launch launch)
{
    return for_chunks(whole.batches, largest.batches, [&](int64_t batch, int64_t batches) {
        return for_chunks(whole.rows, largest.rows, [&](int64_t row, int64_t rows) {
            return for_chunks(whole.columns, largest.columns, [&](int64_t column, int64_t columns) {
                return launch(panel{batch, row, column, {batches, rows, columns}});
            });
        });
    });
}

/* Row-major matrices within a larger array; distances are in elements. */
template <typename T>
struct matrices {
    T *data;
    int64_t pitch, stride;

    __host__ __device__ matrices from(int64_t batch, int64_t row, int64_t column) const
    {
        return {data + batch * stride + row * pitch + column, pitch, stride};
    }
};

/* Writes a panel of a result of floats or of integers. The sums start at the panel's corner. */
nd_status finish(nd_stream *stream, const nd_int8_result &result, const panel &part,
                 matrices<const int32_t> sums);

} // namespace nd::int8
