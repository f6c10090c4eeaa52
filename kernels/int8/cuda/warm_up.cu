#include "kernels/common/cuda/rehearsal.cuh"
#include "kernels/int8/cuda/stages.cuh"

namespace nd::int8
{
namespace
{

constexpr size_t operand_bytes = panel_area, sum_bytes = panel_area * sizeof(int32_t);

/* The values do not matter: both operands are the same zeros. */
nd_status rehearse_one(cublasHandle_t blas, nd_int8_extent extent, int64_t depth, char *memory)
{
    const auto [batches, rows, columns] = extent;
    if (batches * ND_MAX(rows * columns, ND_MAX(rows, columns) * depth) > panel_area)
        return nd_ok();
    const auto *zeros = reinterpret_cast<const int8_t *>(memory);
    return blas_product(blas, extent, depth, dense(zeros, {batches, rows, depth}),
                        dense(zeros, {batches, columns, depth}),
                        dense(reinterpret_cast<int32_t *>(memory + operand_bytes), extent));
}

/* A size that cuBLAS refuses says nothing about the others, so they are still tried. */
nd_status rehearse_all(cublasHandle_t blas, char *memory)
{
    nd_status first = nd_ok();
    for (const int64_t batches : {1, 16})
        for (const int64_t rows : {1, 16, 45, 256, 1024, 4096})
            for (const int64_t columns : {8, 256, 1024, 4096})
                for (const int64_t depth : {16, 1024, 4096}) {
                    const nd_status st =
                        rehearse_one(blas, {batches, rows, columns}, depth, memory);
                    if (!first.code) first = st;
                }
    return first;
}

} // namespace

nd_status warm_up(nd_stream *stream)
{
    return rehearse(stream, operand_bytes + sum_bytes, blas_workspace, rehearse_all);
}

} // namespace nd::int8
