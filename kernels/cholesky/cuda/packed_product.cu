/* The table's product: product.cu's, for packed matrices. */
#include "kernels/cholesky/cuda/stages.cuh"

namespace nd::cholesky
{
namespace
{

/* Matrices that are rows by columns once transposed as asked. A single column is described as a
 * transposed row, so that only one of its strides is 1. */
view operand(const void *data, nd_dtype dtype, int64_t rows, int64_t columns, bool transposed)
{
    const bool by_columns = columns == 1 || (transposed && rows > 1);
    return by_columns ? packed(data, dtype, columns, rows).transposed()
                      : packed(data, dtype, rows, columns);
}

} // namespace

size_t product_workspace(const nd_device *)
{
    return blocked_workspace;
}

nd_status subtract_packed_product(nd_stream *stream, const nd_product_task *task, void *workspace)
{
    const nd_product_task &t = *task;
    if (t.batch == 0 || t.rows == 0 || t.columns == 0 || t.depth == 0) return nd_ok();
    cublasHandle_t blas;
    ND_TRY(nd_cuda_blas(stream, workspace, blocked_workspace, &blas));
    return subtract_product(stream->device, blas,
                            {operand(t.c, t.dtype, t.rows, t.columns, false),
                             operand(t.a, t.dtype, t.rows, t.depth, t.transpose_a),
                             operand(t.b, t.dtype, t.depth, t.columns, t.transpose_b), t.batch,
                             t.rows, t.columns, t.depth});
}

} // namespace nd::cholesky
