/* The stages that table.cu puts together, and how they size their launches. All sizes are above 0.
 */
#pragma once

#include <algorithm>

#include "kernels/cholesky/cuda/view.cuh"
#include "kernels/common/cuda/chunks.cuh"
#include "kernels/common/cuda/dtype.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/common/gemm.h"

namespace nd::cholesky
{

constexpr int small_order = 36;    /* the largest matrix that part of a warp factors */
constexpr int block_order = 128;   /* the largest that a block solves with, or factors in f64 */
constexpr int block_order32 = 144; /* the largest that it factors in f32 */

/* Calls run(stored, real) with a value of a triangle's dtype and one of the dtype that it is solved
 * in, which is no narrower. */
template <typename Run>
nd_status with_solve_dtypes(nd_dtype stored, nd_dtype real, Run run)
{
    if (stored != real) return run(float{}, double{});
    return with_dtype<float, double>(real, [&](auto both) { return run(both, both); });
}

/* Calls run(real, order) with a value of the dtype, and the first of the orders that holds n. */
template <int... Orders, typename Run>
nd_status with_order(nd_dtype dtype, int64_t n, Run run)
{
    return with_dtype<float, double>(dtype, [&](auto real) {
        return with_constant<Orders...>(n, [&](auto order) { return run(real, order); });
    });
}

/* How many items, of so many elements each, make a launch of about a millisecond. */
inline int64_t per_launch(const nd_stream *stream, int64_t elements)
{
    return std::max<int64_t>((int64_t{stream->device->processors} << 20) / elements, 1);
}

/* The power of two, at most a warp, that shares out n items best. */
inline unsigned lanes_for(int64_t n)
{
    unsigned lanes = 1;
    while (lanes < warp_size && lanes < n)
        lanes *= 2;
    return lanes;
}

/* factor_small.cu: the whole task, for n up to small_order. */
nd_status factor_small(nd_stream *stream, const nd_factor_task &task);

/* factor_block.cu: the whole task, for n up to block_order or block_order32. */
nd_status factor_block(nd_stream *stream, const nd_factor_task &task);

/* substitute.cu: n up to block_order. Solves with L if forward, then with L^T if backward. */
struct systems {
    view lower, b, x; /* x may be b. Both may be f64 beside a triangle of f32. */
    int64_t batch, n, columns;
    bool forward, backward;
};
nd_status substitute(nd_stream *stream, const systems &task);

/* passes.cu: passes over whole matrices. */
nd_status widen_triangle(nd_stream *stream, const nd_matrices &matrices, const void *from,
                         void *to);
nd_status set_identity(nd_stream *stream, const nd_matrices &matrices, void *a);
nd_status mirror_upper(nd_stream *stream, const nd_matrices &matrices, void *a);

/* passes.cu: as in nd_cholesky_kernels. These two take empty sizes. */
nd_status logdet(nd_stream *stream, const nd_matrices *matrices, const void *factor, void *out);
nd_status shift_diagonal(nd_stream *stream, const nd_matrices *matrices, void *a, double scale,
                         double shift);

/* inspect.cu: as in nd_cholesky_kernels. */
nd_status inspect(nd_stream *stream, const nd_inspect_task *task);

/* probe.cu: round 0 up to its verdict, for n up to block_order, and any round's verdict. own has
 * the probe's factors, and one column to solve for as well, or none. */
nd_status start_small_probe(nd_stream *stream, const nd_probe_task &task, const systems &own);
nd_status judge_probe(nd_stream *stream, const nd_probe_task &task);

/* tiled/plan.cu: any n. An f32 factor must not be a itself, which later attempts read again. */
size_t tiled_workspace(const nd_device *device, const nd_matrices &matrices);
nd_status factor_tiled(nd_stream *stream, const nd_factor_task &task, void *workspace);

/* solve_flow.cu: any n. With a probe, it also takes round 0 up to its verdict; the task then has
 * the probe's factors and both sweeps, and may have no columns. */
size_t flow_solve_workspace(const systems &task, const nd_probe_task *probe);
nd_status solve_by_flow(nd_stream *stream, const systems &task, const nd_probe_task *probe,
                        void *workspace);

/* solve_blocked.cu: any n, in place. With lower_only, x starts as a lower triangle and only the
 * lower triangle of the solution is wanted. The task has one dtype, and the workspace is nd_gemm's.
 */
nd_status solve_blocked(nd_stream *stream, const systems &task, bool lower_only, void *workspace);

} // namespace nd::cholesky
