/* Products on cuBLAS's int8 tensor-core kernels.
 * Mapping: an operand that those cannot take is first copied, transposed and padded. The result is
 *          then made a panel at a time: its sums go to the workspace and finish takes them from
 *          there, unless they are the result and can go straight into it.
 * Traffic: beside the product's own, 8 bytes for each sum that passes through the workspace.
 * Bound:   the tensor cores; with few rows, reading b. */
#include "kernels/common/gemm.h"
#include "kernels/common/workspace.h"
#include "kernels/int8/cuda/stages.cuh"

namespace nd::int8
{
namespace
{

/* Multiply-adds in a panel, for launches of a few milliseconds at most. Any number of columns may
 * turn out to hold outliers, and those are multiplied without tensor cores. */
constexpr int64_t most_products = int64_t{1} << 40, most_with_outliers = int64_t{1} << 36;
/* With few rows it is reading b that takes the time, and this many bytes of it. */
constexpr int64_t most_operand_bytes = int64_t{1} << 32;

/* The tensor-core kernels need lines of whole, aligned 16-byte vectors, and columns in fours.
 * Eights also let finish read whole octets. */
constexpr int depth_multiple = 16, column_multiple = 8;

bool is_aligned(const void *memory)
{
    return reinterpret_cast<uintptr_t>(memory) % 16 == 0;
}

/* An operand as cuBLAS reads it. */
struct operand {
    nd_int8_move copy; /* of no batches if the original will do */
    nd_view lines;

    operand(const nd_int8_operand &given, nd_int8_extent extent, int line_multiple,
            nd_workspace *workspace)
    {
        if (given.shared) extent.batches = 1;
        const nd_int8_storage from{given.layout, extent.rows, extent.columns};
        const nd_int8_storage to{ND_ROW, nd_round_up(extent.rows, line_multiple),
                                 nd_round_up(ND_MAX(extent.columns, 1), depth_multiple)};
        const bool serves = from.layout == ND_ROW && from.rows == to.rows &&
                            from.columns == to.columns && is_aligned(given.data);
        if (serves) extent.batches = 0;
        int8_t *const room = ND_TAKE(workspace, int8_t, extent.batches * to.rows * to.columns);
        copy = {extent, ND_I8, given.data, room, from, to};
        lines = nd_view_packed(ND_I8, serves ? given.data : room, to.rows, to.columns);
        if (given.shared) lines.stride = 0;
    }
};

/* Batches that share b, and whose rows follow on in a and in the scales, are one tall matrix. */
nd_int8_product stacked(nd_int8_product task)
{
    nd_int8_extent &extent = task.result.extent;
    const nd_int8_vector &scale = task.result.row_scale;
    if (task.b.shared && task.a.layout == ND_ROW && (!scale.data || scale.stride))
        extent = {1, extent.batches * extent.rows, extent.columns};
    return task;
}

struct plan {
    nd_int8_product task;
    nd_workspace workspace;
    nd_int8_extent whole;
    operand a, b;
    nd_int8_extent largest{};
    bool direct; /* cuBLAS writes the result itself */
    int32_t *sums = nullptr;
    void *blas_memory = nullptr;

    plan(const nd_int8_product &given, void *memory)
        : task(stacked(given)), workspace{static_cast<char *>(memory)}, whole(task.result.extent),
          a(task.a, {whole.batches, whole.rows, task.depth}, 1, &workspace),
          b(task.b, {whole.batches, whole.columns, task.depth}, column_multiple, &workspace),
          direct(task.result.dtype == ND_I32 && whole.columns % column_multiple == 0 &&
                 whole.columns <= INT32_MAX && is_aligned(task.result.data))
    {
        const int64_t thinnest = ND_MIN(ND_MIN(whole.rows, whole.columns), panel_side);
        const int64_t products =
            ND_MIN(task.result.outliers.list ? most_with_outliers : most_products,
                   most_operand_bytes * nd_round_up(thinnest, tile_side));
        largest = largest_panel(whole, ND_MIN(products / a.lines.pitch, panel_area));
        if (!direct) sums = ND_TAKE(&workspace, int32_t, nd_int8_elements(padded(largest)));
        blas_memory = ND_TAKE(&workspace, char, nd_cublas_workspace(ND_GEMM_INT8));
    }

    static nd_int8_extent padded(nd_int8_extent extent)
    {
        return {extent.batches, extent.rows, nd_round_up(extent.columns, column_multiple)};
    }

    nd_status make(nd_stream *stream, const panel &part) const
    {
        const auto [batches, rows, columns] = padded(part.extent);
        const nd_view result = nd_view_packed(ND_I32, task.result.data, whole.rows, whole.columns);
        const nd_view c = direct ? nd_view_from(result, part.batch, part.row, part.column)
                                 : nd_view_packed(ND_I32, sums, rows, columns);
        const nd_view left = nd_view_from(a.lines, part.batch, part.row, 0);
        const nd_view right = nd_view_from(b.lines, part.batch, part.column, 0);
        const nd_gemm_task product{ND_GEMM_INT8, c,    left,    nd_view_transposed(right),
                                   batches,      rows, columns, left.pitch};
        ND_TRY(nd_gemm(stream, &product, blas_memory));
        return direct ? nd_ok() : finish(stream, task.result, part, {sums, c.pitch, c.stride});
    }
};

} // namespace

size_t product_workspace(const nd_int8_product *task)
{
    return plan(*task, nullptr).workspace.bytes;
}

nd_status multiply(nd_stream *stream, const nd_int8_product *task, void *workspace)
{
    const plan work(*task, workspace);
    ND_TRY(move(stream, &work.a.copy));
    ND_TRY(move(stream, &work.b.copy));
    return for_panels(work.whole, work.largest,
                      [&](const panel &part) { return work.make(stream, part); });
}

} // namespace nd::int8
