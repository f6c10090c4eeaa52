/* A linear layer by cuBLAS, for a dense weight or for many rows.
 *
 * Mapping: the weight is taken in panels of whole outputs, a four-bit one being decoded into the
 *          workspace first, and x in as many rows as make a short launch. A bias is written to y
 *          beforehand, so cuBLAS adds it in f32 and y is rounded once.
 * Traffic: beyond the product's own, a decoded weight is written once and read once.
 * Bound:   the tensor cores, from some hundreds of rows; memory below that. */
#include <climits>

#include "kernels/common/cuda/rehearsal.cuh"
#include "kernels/common/workspace.h"
#include "kernels/matmul/cuda/variants.cuh"

namespace nd::matmul
{
namespace
{

constexpr int64_t blas_bytes = 32 * ND_MIB, decoded_bytes = 128 * ND_MIB;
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

struct places {
    char *blas, *decoded;
};

places lay_out(const nd_linear_task &task, nd_workspace *room)
{
    const int64_t decoded = task.dense ? 0 : panel_outputs(task) * task.depth + decoding_granule;
    const int64_t bytes = decoded * nd_dtype_size(task.dtype);
    return {ND_TAKE(room, char, blas_bytes), ND_TAKE(room, char, bytes)};
}

/* y = x * weight^T, or y += that. To cuBLAS, whose matrices are column-major, it is the transpose.
 */
struct product {
    nd_dtype dtype;
    int64_t rows, outputs, depth, y_pitch;
    const void *x, *weight;
    void *y;
    bool adds;
};

/* The mode forbids TF32, and partial sums in 16 bits. The handle has other users. */
nd_status multiply(cublasHandle_t blas, const product &task)
{
    const bool wide = task.dtype == ND_F32;
    const cudaDataType type = wide ? CUDA_R_32F : task.dtype == ND_F16 ? CUDA_R_16F : CUDA_R_16BF;
    const float one = 1, keep = task.adds ? 1 : 0;
    const int depth = static_cast<int>(task.depth);
    cublasSetMathMode(blas, wide ? CUBLAS_PEDANTIC_MATH
                                 : CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    const cublasStatus_t result =
        cublasGemmEx(blas, CUBLAS_OP_T, CUBLAS_OP_N, static_cast<int>(task.outputs),
                     static_cast<int>(task.rows), depth, &one, task.weight, type, depth, task.x,
                     type, depth, &keep, task.y, type, static_cast<int>(task.y_pitch),
                     wide ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    cublasSetMathMode(blas, CUBLAS_DEFAULT_MATH);
    return nd_cublas_check(result, "multiplying matrices");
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

/* ---- Start-up ---- */

constexpr int64_t rehearsal_side = 4096;
constexpr size_t rehearsal_bytes = rehearsal_side * rehearsal_side * sizeof(float); /* an operand */

/* Both operands are the same zeros. A size that cuBLAS refuses says nothing about the others. */
nd_status rehearse_all(cublasHandle_t blas, char *zeros)
{
    char *const y = zeros + rehearsal_bytes;
    nd_status first = nd_ok();
    for (const nd_dtype dtype : {ND_F16, ND_BF16, ND_F32})
        for (const int64_t rows : {1, 8, 32, 128, 512, 2048})
            for (const int64_t outputs : {int64_t{45}, int64_t{1024}, rehearsal_side})
                for (const int64_t depth : {int64_t{333}, int64_t{1024}, rehearsal_side})
                    for (const bool adds : {false, true}) {
                        const nd_status st = multiply(
                            blas, {dtype, rows, outputs, depth, outputs, zeros, zeros, y, adds});
                        if (!first.code) first = st;
                    }
    return first;
}

} // namespace

/* The depth is never cut, since y could not carry f32 sums from one part to the next. */
bool panels_can(const nd_linear_task &task)
{
    return task.depth <= longest_side && task.outputs <= INT_MAX;
}

size_t panels_workspace(const nd_linear_task &task)
{
    nd_workspace room{};
    lay_out(task, &room);
    return room.bytes;
}

nd_status run_panels(nd_stream *stream, const nd_linear_task &task, void *workspace)
{
    nd_workspace room{static_cast<char *>(workspace)};
    const places at = lay_out(task, &room);
    const int64_t outputs = panel_outputs(task), rows = rows_at_once(stream->device, task, outputs);
    const size_t size = nd_dtype_size(task.dtype);
    cublasHandle_t blas;
    ND_TRY(nd_cuda_blas(stream, at.blas, blas_bytes, &blas));
    if (task.bias) ND_TRY(join(stream, task, nullptr, 0));

    for (int64_t n = 0; n < task.outputs; n += outputs) {
        product part{task.dtype, 0, std::min(outputs, task.outputs - n), task.depth, task.outputs};
        part.adds = task.bias;
        ND_TRY(open_panel(stream, task, n * task.depth, (n + part.outputs) * task.depth, at.decoded,
                          &part.weight));
        for (int64_t m = 0; m < task.rows; m += rows) {
            part.rows = std::min(rows, task.rows - m);
            part.x = static_cast<const char *>(task.x) + m * task.depth * size;
            part.y = static_cast<char *>(task.y) + (m * task.outputs + n) * size;
            ND_TRY(multiply(blas, part));
        }
    }
    return nd_ok();
}

nd_status rehearse_panels(nd_stream *stream)
{
    return rehearse(stream, 2 * rehearsal_bytes, blas_bytes, rehearse_all);
}

} // namespace nd::matmul
