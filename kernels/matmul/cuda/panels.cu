/* A linear layer by cuBLAS, for a dense weight or for many rows.
 *
 * Mapping: the weight is taken in panels of whole outputs, a four-bit one being decoded into the
 *          workspace first, and x in as many rows as make a short launch. A bias is written to y
 *          beforehand, so cuBLAS adds it in f32 and y is rounded once.
 * Traffic: beyond the product's own, a decoded weight is written once and read once.
 * Bound:   the tensor cores, from some hundreds of rows; memory below that. */
#include <climits>

#include "kernels/common/gemm.h"
#include "kernels/matmul/cuda/variants.cuh"

namespace nd::matmul
{
namespace
{

constexpr int64_t decoded_bytes = 128 * ND_MIB;
/* Of any matrix in one launch. */
constexpr int64_t most_elements = int64_t{1} << 28, longest_side = int64_t{1} << 20;
/* Decoding starts at a multiple of this, where codes and scales are both aligned to 16 bytes. */
constexpr int64_t decoding_granule = 4 << ND_MOST_BLOCK_SHIFT;

/* A power of two up to room, which keeps parts aligned; or all, if that is less. */
int64_t part_of(int64_t all, int64_t room)
{
    room = std::clamp(room, int64_t{1}, longest_side);
    return all <= room ? all : int64_t{1} << (63 - __builtin_clzll(room));
}

int64_t panel_outputs(const nd_linear_task &task)
{
    const int64_t elements = task.dense ? most_elements : decoded_bytes / nd_dtype_size(task.dtype);
    return part_of(task.outputs, elements / task.depth);
}

int64_t rows_at_once(const nd_device *device, const nd_linear_task &task, int64_t outputs)
{
    const int64_t products = int64_t{device->processors} << (task.dtype == ND_F32 ? 28 : 32);
    return part_of(task.rows, std::min(products / (outputs * task.depth),
                                       most_elements / std::max(outputs, task.depth)));
}

/* *out is the weight from element begin to end, as the task's dtype. */
nd_status open_panel(nd_stream *stream, const nd_linear_task &task, int64_t begin, int64_t end,
                     char *decoded, const void **out)
{
    const size_t size = nd_dtype_size(task.dtype);
    if (task.dense) {
        *out = static_cast<const char *>(task.dense) + begin * size;
        return nd_ok();
    }
    const int64_t first = begin - begin % decoding_granule;
    const nd_quantized part = nd_quantized_part(task.packed, first, end - first);
    *out = decoded + (begin - first) * size;
    return nd_quant_for(stream->device)->decode(stream, &part, task.dtype, decoded);
}

} // namespace

/* The depth is never cut, since y could not carry f32 sums from one part to the next. */
bool panels_can(const nd_linear_task &task)
{
    return task.depth <= longest_side && task.outputs <= INT_MAX;
}

/* cuBLAS's part comes first, and then a decoded panel. */
size_t panels_workspace(const nd_linear_task &task)
{
    const int64_t decoded = task.dense ? 0 : panel_outputs(task) * task.depth + decoding_granule;
    return nd_cublas_workspace(ND_GEMM_LINEAR) + decoded * nd_dtype_size(task.dtype);
}

nd_status run_panels(nd_stream *stream, const nd_linear_task &task, void *workspace)
{
    char *const decoded = static_cast<char *>(workspace) + nd_cublas_workspace(ND_GEMM_LINEAR);
    const int64_t outputs = panel_outputs(task), rows = rows_at_once(stream->device, task, outputs);
    const nd_view x = nd_view_packed(task.dtype, task.x, task.rows, task.depth);
    const nd_view y = nd_view_packed(task.dtype, task.y, task.rows, task.outputs);
    if (task.bias) ND_TRY(join(stream, task, nullptr, 0));

    return for_chunks(task.outputs, outputs, [&](int64_t n, int64_t width) {
        const void *panel;
        ND_TRY(open_panel(stream, task, n * task.depth, (n + width) * task.depth, decoded, &panel));
        const nd_view weight =
            nd_view_transposed(nd_view_packed(task.dtype, panel, width, task.depth));
        return for_chunks(task.rows, rows, [&](int64_t m, int64_t height) {
            const nd_view out = nd_view_from(y, 0, m, n), in = nd_view_from(x, 0, m, 0);
            nd_gemm_task part{ND_GEMM_LINEAR, out, in, weight, 1, height, width, task.depth};
            part.adds = task.bias;
            return nd_gemm(stream, &part, workspace);
        });
    });
}

} // namespace nd::matmul
