/* nd_gemm by cuBLAS, and its warm-up. */
#include <algorithm>
#include <initializer_list>

#include "kernels/common/gemm.h"
#include "kernels/device/cuda.h"

namespace
{

/* ---- One call ---- */

cudaDataType type_of(const nd_view &view)
{
    switch (view.dtype) {
    case ND_F64: return CUDA_R_64F;
    case ND_F32: return CUDA_R_32F;
    case ND_F16: return CUDA_R_16F;
    case ND_BF16: return CUDA_R_16BF;
    case ND_I8: return CUDA_R_8I;
    default: return CUDA_R_32I;
    }
}

/* cuBLAS is column-major, so to it a row-major view is a transposed one. */
cublasOperation_t operation(const nd_view &view)
{
    return view.by_columns ? CUBLAS_OP_N : CUBLAS_OP_T;
}

/* Sum is the type that sums are taken in. */
template <typename Sum>
cublasStatus_t call_gemm(cublasHandle_t blas, nd_gemm_task task, cublasComputeType_t compute)
{
    nd_view &a = task.a, &b = task.b, &c = task.c;
    if (!c.by_columns) { /* cuBLAS is asked for the transpose of c. */
        const nd_view left = nd_view_transposed(b);
        b = nd_view_transposed(a);
        a = left;
        std::swap(task.rows, task.columns);
    }
    const bool subtracts = task.kind == ND_GEMM_SUBTRACT;
    const Sum alpha = subtracts ? -1 : 1, beta = subtracts || task.adds ? 1 : 0;
    const int m = static_cast<int>(task.rows), n = static_cast<int>(task.columns),
              k = static_cast<int>(task.depth);
    if (task.kind == ND_GEMM_LINEAR)
        return cublasGemmEx(blas, operation(a), operation(b), m, n, k, &alpha, a.data, type_of(a),
                            a.pitch, b.data, type_of(b), b.pitch, &beta, c.data, type_of(c),
                            c.pitch, compute, CUBLAS_GEMM_DEFAULT);
    return cublasGemmStridedBatchedEx(blas, operation(a), operation(b), m, n, k, &alpha, a.data,
                                      type_of(a), a.pitch, a.stride, b.data, type_of(b), b.pitch,
                                      b.stride, &beta, c.data, type_of(c), c.pitch, c.stride,
                                      static_cast<int>(task.batch), compute, CUBLAS_GEMM_DEFAULT);
}

/* f32 is pedantic, so that no environment variable can turn it into TF32, and partial sums never
 * have 16 bits. */
cublasStatus_t call_in_mode(cublasHandle_t blas, const nd_gemm_task &task)
{
    switch (task.c.dtype) {
    case ND_I32: return call_gemm<int32_t>(blas, task, CUBLAS_COMPUTE_32I);
    case ND_F64: return call_gemm<double>(blas, task, CUBLAS_COMPUTE_64F);
    case ND_F32:
        cublasSetMathMode(blas, CUBLAS_PEDANTIC_MATH);
        return call_gemm<float>(blas, task, CUBLAS_COMPUTE_32F_PEDANTIC);
    default:
        cublasSetMathMode(blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
        return call_gemm<float>(blas, task, CUBLAS_COMPUTE_32F);
    }
}

nd_status call(nd_stream *stream, cublasHandle_t blas, const nd_gemm_task &task)
{
    ND_TRY(nd_cuda_pace(stream));
    const cublasStatus_t result = call_in_mode(blas, task);
    cublasSetMathMode(blas, CUBLAS_DEFAULT_MATH);
    return nd_cublas_check(result, "multiplying matrices");
}

/* ---- Subtractions of any size ---- */

constexpr int64_t most_matrices = 32768; /* cuBLAS lays the batch along a grid's short side */
constexpr int64_t most_depth = 2048;     /* rounding error grows with the length of one sum */
constexpr double most_work = 4e8;        /* multiply-adds a processor: about two milliseconds */
constexpr int64_t tile_side = 128;

using dimension = int64_t nd_gemm_task::*;

/* The size to halve before the product is one short launch, or null. */
dimension oversized(const nd_device *device, const nd_gemm_task &task)
{
    /* A thin product is bound by memory, and takes as long as one this wide. */
    const auto cost = [](int64_t size) { return static_cast<double>(std::max<int64_t>(size, 32)); };
    const double work =
        static_cast<double>(task.batch * task.depth) * cost(task.rows) * cost(task.columns);
    const int slowness = task.c.dtype == ND_F64 ? device->f64_slowness : 1;
    if (task.depth > most_depth) return &nd_gemm_task::depth;
    if (task.batch <= most_matrices && work * slowness <= most_work * device->processors)
        return nullptr;
    if (task.batch > 1) return &nd_gemm_task::batch;
    return task.rows > task.columns ? &nd_gemm_task::rows : &nd_gemm_task::columns;
}

nd_status subtract(nd_stream *stream, cublasHandle_t blas, const nd_gemm_task &task)
{
    const dimension size = oversized(stream->device, task);
    if (!size) return call(stream, blas, task);

    const int64_t half = task.*size / 2, step = half > tile_side ? tile_side : 1;
    nd_gemm_task head = task, tail = task, skip{};
    head.*size = skip.*size = nd_round_up(half, step);
    tail.*size -= skip.*size;
    tail.c = nd_view_from(task.c, skip.batch, skip.rows, skip.columns);
    tail.a = nd_view_from(task.a, skip.batch, skip.rows, skip.depth);
    tail.b = nd_view_from(task.b, skip.batch, skip.depth, skip.columns);
    ND_TRY(subtract(stream, blas, head));
    return subtract(stream, blas, tail);
}

/* A pitch of 1 means a vector. cuBLAS gets it as one line, rather than many of one element. */
nd_view as_one_line(const nd_view &view, int64_t rows, int64_t columns)
{
    if (view.pitch != 1) return view;
    return {view.dtype, columns == 1, static_cast<int>(rows * columns), view.data, view.stride};
}

/* ---- Warming up ---- */

using sizes = std::initializer_list<int64_t>;

/* Runs products whose values do not matter: a and b are the same zeros, and c is more of them. */
struct warm_up {
    nd_stream *stream;
    nd_gemm_kind kind;
    int64_t most_elements; /* of one operand */
    char *zeros, *results, *workspace;
    nd_status first_failure;

    void every_size(nd_dtype dtype, sizes batches, sizes heights, sizes widths, sizes depths)
    {
        for (const int64_t batch : batches)
            for (const int64_t rows : heights)
                for (const int64_t columns : widths)
                    for (const int64_t depth : depths)
                        if (batch * std::max({rows * columns, rows * depth, depth * columns}) <=
                            most_elements)
                            every_form(dtype, {kind, {}, {}, {}, batch, rows, columns, depth});
    }

    /* These are the orientations that the kernel families use. */
    void every_form(nd_dtype dtype, nd_gemm_task task)
    {
        if (kind == ND_GEMM_SUBTRACT) {
            for (const bool by_rows : {false, true}) {
                run(dtype, task, by_rows, by_rows, by_rows);
                run(dtype, task, by_rows, !by_rows, by_rows);
                run(dtype, task, by_rows, by_rows, !by_rows);
            }
        } else {
            run(dtype, task, true, true, false);
            task.adds = true;
            if (kind == ND_GEMM_LINEAR) run(dtype, task, true, true, false);
        }
    }

    /* A size that cuBLAS refuses says nothing about the others, so they are still tried. */
    void run(nd_dtype dtype, nd_gemm_task task, bool c_by_rows, bool a_by_rows, bool b_by_rows)
    {
        const auto view = [&](char *data, int64_t rows, int64_t columns, bool by_rows) {
            return by_rows ? nd_view_packed(dtype, data, rows, columns)
                           : nd_view_transposed(nd_view_packed(dtype, data, columns, rows));
        };
        task.c = view(results, task.rows, task.columns, c_by_rows);
        task.a = view(zeros, task.rows, task.depth, a_by_rows);
        task.b = view(zeros, task.depth, task.columns, b_by_rows);
        if (dtype == ND_I8) task.c.dtype = ND_I32;
        const nd_status st = nd_gemm_cuda(stream, &task, workspace);
        if (!first_failure.code) first_failure = st;
    }
};

} // namespace

nd_status nd_gemm_cuda(nd_stream *stream, const nd_gemm_task *task, void *workspace)
{
    cublasHandle_t blas;
    ND_TRY(nd_cuda_blas(stream, workspace, nd_cublas_workspace(task->kind), &blas));
    if (task->kind != ND_GEMM_SUBTRACT) return call(stream, blas, *task);
    nd_gemm_task whole = *task;
    whole.c = as_one_line(task->c, task->rows, task->columns);
    whole.a = as_one_line(task->a, task->rows, task->depth);
    whole.b = as_one_line(task->b, task->depth, task->columns);
    return subtract(stream, blas, whole);
}

nd_status nd_gemm_warm_up_cuda(nd_stream *stream, nd_gemm_kind kind)
{
    const bool subtracts = kind == ND_GEMM_SUBTRACT;
    const int64_t elements = int64_t{1} << (subtracts ? 22 : 24);
    const size_t result_bytes = elements * (subtracts ? sizeof(double) : sizeof(float));
    const size_t input_bytes = kind == ND_GEMM_INT8 ? elements : result_bytes,
                 bytes = input_bytes + result_bytes;
    nd_device *const device = stream->device;
    void *memory;
    ND_TRY(device->alloc(device, bytes + nd_cublas_workspace(kind), &memory));
    char *const zeros = static_cast<char *>(memory);
    warm_up products{stream,
                     kind,
                     elements,
                     zeros,
                     zeros + input_bytes,
                     zeros + bytes,
                     nd_stream_fill(stream, zeros, 0, bytes)};
    if (subtracts)
        for (const nd_dtype dtype : {ND_F32, ND_F64})
            products.every_size(dtype, {1, 8, 64}, {45, 128, 512, 2048, 8192},
                                {1, 8, 64, 256, 2048}, {128, 1024});
    else if (kind == ND_GEMM_LINEAR)
        for (const nd_dtype dtype : {ND_F16, ND_BF16, ND_F32})
            products.every_size(dtype, {1}, {1, 8, 32, 128, 512, 2048}, {45, 1024, 4096},
                                {333, 1024, 4096});
    else
        products.every_size(ND_I8, {1, 16}, {1, 16, 45, 256, 1024, 4096}, {8, 256, 1024, 4096},
                            {16, 1024, 4096});
    const nd_status waited = nd_stream_wait(stream);
    device->free(device, memory);
    return products.first_failure.code ? products.first_failure : waited;
}
