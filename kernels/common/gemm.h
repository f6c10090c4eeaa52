/* Matrix products by the back end's BLAS library, for every kernel family that needs one.
 *
 * Pointers are the stream's device's, and sizes are above 0. Work is queued and not waited for. */
#pragma once

#include "common/dtype.h"
#include "kernels/device/device.h"

ND_BEGIN_C

/* A matrix within a larger one, which may be the first of a batch. Its rows are pitch elements
 * apart, or with by_columns its columns are. Nothing writes through a view of an input. */
typedef struct {
    nd_dtype dtype;
    bool by_columns;
    int pitch;
    void *data;
    int64_t stride; /* elements from one matrix to the next */
} nd_view;

/* Row-major matrices, one after another. */
static inline nd_view nd_view_packed(nd_dtype dtype, const void *data, int64_t rows,
                                     int64_t columns)
{
    const nd_view view = {dtype, false, (int)columns, (void *)data, rows * columns};
    return view;
}

/* The view that starts at that element of that matrix. */
static inline nd_view nd_view_from(nd_view view, int64_t matrix, int64_t row, int64_t column)
{
    const int64_t offset = view.by_columns ? column * view.pitch + row : row * view.pitch + column;
    view.data = (char *)view.data + (matrix * view.stride + offset) * nd_dtype_size(view.dtype);
    return view;
}

static inline nd_view nd_view_transposed(nd_view view)
{
    view.by_columns = !view.by_columns;
    return view;
}

/* The kind of a product fixes its dtypes, its precision and its workspace. The CPU has only the
 * first. For the others, the caller keeps each product as short as one launch should be. */
typedef enum {
    ND_GEMM_SUBTRACT, /* c -= a b, all in f32 or all in f64, of any size */
    ND_GEMM_LINEAR,   /* c = a b, for one matrix of f32, f16 or bf16, with sums in f32 */
    ND_GEMM_INT8,     /* c = a b, from i8 to i32 */
} nd_gemm_kind;

typedef struct {
    nd_gemm_kind kind;
    nd_view c, a, b; /* c overlaps neither of the others */
    /* c is rows by columns and a is rows by depth. No size but batch passes INT_MAX. */
    int64_t batch, rows, columns, depth;
    /* A subtraction whose b is a's transpose may need only the lower triangle of c. What lies above
     * the diagonal may then change or not. */
    bool lower;
    bool adds; /* makes ND_GEMM_LINEAR c += a b */
} nd_gemm_task;

/* Bytes of a card's workspace. cuBLAS chooses its kernels by them, so they can change results. */
static inline size_t nd_cublas_workspace(nd_gemm_kind kind)
{
    return (kind == ND_GEMM_SUBTRACT ? 8 : 32) * ND_MIB;
}

static inline size_t nd_gemm_workspace(const nd_device *device, nd_gemm_kind kind)
{
    return device->backend == ND_BACKEND_CUDA ? nd_cublas_workspace(kind) : 0;
}

nd_status nd_gemm_cpu(nd_stream *stream, const nd_gemm_task *task);
nd_status nd_gemm_cuda(nd_stream *stream, const nd_gemm_task *task, void *workspace);
nd_status nd_gemm_warm_up_cuda(nd_stream *stream, nd_gemm_kind kind);

static inline nd_status nd_gemm(nd_stream *stream, const nd_gemm_task *task, void *workspace)
{
    (void)workspace; /* which a build without CUDA does not use */
    return ND_FOR_BACKEND(stream->device, nd_gemm_cpu(stream, task),
                          nd_gemm_cuda(stream, task, workspace));
}

/* cuBLAS picks a kernel by size, alignment and orientation, and loads it at first use, which can
 * stall every stream. This runs a spread of products to move that to start-up, and waits. */
static inline nd_status nd_gemm_warm_up(nd_stream *stream, nd_gemm_kind kind)
{
    (void)kind;
    return ND_FOR_BACKEND(stream->device, nd_ok(), nd_gemm_warm_up_cuda(stream, kind));
}

ND_END_C
