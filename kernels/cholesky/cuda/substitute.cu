/* Forward and back substitution with triangles up to 128 by 128. It serves both the solves and the
 * panels of the blocked factorization, where it is stable and a product with an inverse is not. */
#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/cholesky/cuda/strip.cuh"

namespace nd::cholesky
{
namespace
{

/* How the right-hand sides, here called vectors, are shared out. A block takes either some of one
 * triangle's vectors, or all those of several triangles. */
struct split {
    int64_t triangles, vectors; /* vectors counts those of one triangle */
    int64_t blocks_per_triangle;
    int triangles_per_block, teams_per_triangle;
};

/* The offset in b and x of a triangle's vector, or -1 past its last. */
__device__ inline int64_t find_vector(const systems &task, const split &plan, int64_t triangle,
                                      int64_t vector)
{
    if (vector >= plan.vectors) return -1;
    if (plan.vectors == task.columns) return task.x.offset(triangle, 0, vector);
    return task.x.offset(vector / task.columns, 0, vector % task.columns);
}

/* Solves with triangles of order n <= Order; b and x have the same strides.
 * Mapping: a block keeps its triangles packed in shared memory. A team of 4 to 16 lanes holds Width
 *          vectors in registers and passes each unknown round by shuffle, so no sweep has a
 *          barrier.
 * Traffic: a block reads its triangles once; each vector is read once and written once.
 * Bound:   reading the triangles, for few vectors; shared-memory loads, one to Width
 *          multiply-adds, for many. */
template <typename Stored, typename T, int Order, int Width>
__global__ void __launch_bounds__(strip_threads, 2)
    substitute_kernel(systems task, split plan, int64_t first_block)
{
    Stored *const triangles = dynamic_shared<Stored>();
    const int64_t block = first_block + blockIdx.x;
    const int64_t first = block / plan.blocks_per_triangle * plan.triangles_per_block;
    const int count = static_cast<int>(ND_MIN(plan.triangles - first, plan.triangles_per_block));
    strip<T, Order, Width, Stored> own;
    own.lane = threadIdx.x % own.side;
    own.n = static_cast<int>(task.n);
    fetch_triangles<Stored, strip<T, Order, Width>::side>(triangles, task.lower, first, count,
                                                          own.n);

    const int team = threadIdx.x / own.side, held = team / plan.teams_per_triangle;
    const int64_t vector = block % plan.blocks_per_triangle * plan.teams_per_triangle * Width +
                           team % plan.teams_per_triangle;
    own.triangle = triangles + min(held, count - 1) * row_start(own.n);
    int64_t start[Width];
#pragma unroll
    for (int w = 0; w < Width; w++) {
        const int64_t next = vector + w * plan.teams_per_triangle;
        start[w] = held < count ? find_vector(task, plan, first + held, next) : -1;
    }
    const auto each_element = [&](const view &vectors, auto visit) {
#pragma unroll
        for (int i = 0; i < own.cells; i++) {
            const int r = own.lane + own.side * i;
            T *const row = &vectors.at<T>(0, r, 0);
#pragma unroll
            for (int w = 0; w < Width; w++)
                visit(own.cell[i][w], row + start[w], r < own.n && start[w] >= 0);
        }
    };

    each_element(task.b, [](T &cell, const T *element, bool real) { cell = real ? *element : 0; });
    __pipeline_wait_prior(0);
    __syncthreads();
    if (!warp_any(start[0] >= 0)) return;
    if (task.forward) own.template sweep<true>();
    if (task.backward) own.template sweep<false>();
    each_element(task.x, [](T cell, T *element, bool real) {
        if (real) *element = cell;
    });
}

template <typename Stored, typename T, int Order, int Width>
nd_status launch_substitute(nd_stream *stream, const systems &task, split plan)
{
    constexpr int64_t teams = strip<T, Order, Width>::teams;
    const int64_t teams_needed = nd_ceil_div(plan.vectors, Width);
    plan.teams_per_triangle = static_cast<int>(std::min(teams, teams_needed));
    plan.triangles_per_block =
        triangles_that_fit<Stored>(task.n, std::min(teams / teams_needed, plan.triangles));
    plan.blocks_per_triangle = nd_ceil_div(teams_needed, teams);

    const int64_t blocks =
        nd_ceil_div(plan.triangles, plan.triangles_per_block) * plan.blocks_per_triangle;
    const int64_t staged = staged_elements<Order>(task.n, plan.triangles_per_block);
    const long_grid grid{blocks, per_launch(stream, staged + teams * Width * Order), strip_threads,
                         staged * sizeof(Stored)};
    return launch_blocks<substitute_kernel<Stored, T, Order, Width>>(stream, grid, task, plan);
}

} // namespace

nd_status substitute(nd_stream *stream, const systems &task)
{
    const bool one_triangle = task.lower.matrix_stride == 0;
    const split plan =
        one_triangle ? split{1, task.batch * task.columns} : split{task.batch, task.columns};
    /* One vector a team finishes soonest, until there are enough to keep the card busy. */
    const bool few =
        plan.vectors < 4 || task.batch * task.columns <= 32 * stream->device->processors;
    return with_solve_dtypes(task.lower.dtype, task.x.dtype, [&](auto stored, auto real) {
        using Stored = decltype(stored);
        using T = decltype(real);
        return with_constant<8, 16, 32, 64, block_order>(task.n, [&](auto order) {
            constexpr int Order = decltype(order)::value;
            return few ? launch_substitute<Stored, T, Order, 1>(stream, task, plan)
                       : launch_substitute<Stored, T, Order, 4>(stream, task, plan);
        });
    });
}

} // namespace nd::cholesky
