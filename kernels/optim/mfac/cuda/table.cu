/* The CUDA back end's table, and the small passes around A.
 *
 * Mapping: a warp adds up the panels of one product; a thread writes one element of a matrix.
 * Traffic: 8 bytes for each panel of each row, and 16 for each element of A's lower triangle. A
 *          row and an error that are kept are read and written once.
 * Bound:   latency; none of them takes long beside the factorization or a reading of the window. */
#include "kernels/optim/mfac/cuda/passes.cuh"

namespace nd::mfac
{
namespace
{

__global__ void total_kernel(nd_mfac_products task, int64_t panels, const double *partials)
{
    const int64_t live = task.window.live;
    const int lane = threadIdx.x % warp_size;
    for (int64_t product = grid_index() / warp_size; product < task.vectors * live;
         product += grid_stride() / warp_size) {
        double sum = 0;
#pragma unroll 8
        for (int64_t panel = lane; panel < panels; panel += warp_size)
            sum += partials[product * panels + panel];
        sum = sum_over_warp(sum);
        if (lane == 0) task.products[product / live * task.pitch + product % live] = sum;
    }
}

__global__ void form_kernel(nd_mfac_system system)
{
    for (int64_t i = grid_index(); i < system.live * system.live; i += grid_stride()) {
        const int64_t row = i / system.live, column = i % system.live;
        if (column <= row) nd_mfac_form_at(&system, row, column);
    }
}

__global__ void damp_kernel(double *a, int64_t live, double shift)
{
    for (int64_t row = grid_index(); row < live; row += grid_stride())
        nd_mfac_damp_at(a, live, shift, row);
}

__global__ void judge_kernel(nd_step_verdict *verdict, int32_t group, const int32_t *minor)
{
    nd_mfac_judge(verdict, group, *minor);
}

/* The first threads also take a byte each of what is left after the last whole word. */
template <typename Word>
__global__ void keep_kernel(const nd_step_verdict *verdict, char *__restrict__ to,
                            const char *__restrict__ from, int64_t bytes)
{
    if (verdict->refused) return;
    constexpr int64_t size = sizeof(Word);
    for (int64_t i = grid_index(); i < bytes / size; i += grid_stride())
        reinterpret_cast<Word *>(to)[i] = reinterpret_cast<const Word *>(from)[i];
    if (const int64_t i = bytes / size * size + grid_index(); i < bytes) to[i] = from[i];
}

size_t scratch_bytes(const nd_device *, const nd_window *window, int64_t vectors)
{
    return nd_mfac_partial_count(window, vectors) * sizeof(double);
}

nd_status multiply(nd_stream *stream, const nd_mfac_products *task, void *scratch)
{
    const nd_window &window = task->window;
    if (window.live == 0) return nd_ok();
    auto *const partials = static_cast<double *>(scratch);
    ND_TRY((window.sparse ? multiply_sparse : multiply_dense)(stream, *task, partials));
    return launch<total_kernel>(stream, strided(stream, task->vectors * window.live * warp_size),
                                *task, nd_mfac_panels(&window), partials);
}

nd_status combine(nd_stream *stream, const nd_mfac_combination *task, void *)
{
    return (task->window.sparse ? combine_sparse : combine_dense)(stream, *task);
}

nd_status form(nd_stream *stream, const nd_mfac_system *system)
{
    return launch<form_kernel>(stream, strided(stream, system->live * system->live), *system);
}

nd_status record(nd_stream *stream, const nd_mfac_system *system)
{
    return launch_items<nd_mfac_record_at>(stream, system->live, system->live, *system);
}

nd_status damp(nd_stream *stream, double *a, int64_t live, double shift)
{
    return launch<damp_kernel>(stream, strided(stream, live), a, live, shift);
}

nd_status judge(nd_stream *stream, nd_step_verdict *verdict, int32_t group, const int32_t *minor)
{
    return launch<judge_kernel>(stream, {1, 1}, verdict, group, minor);
}

/* A row of the window may start at any of its elements, which have two bytes or four. */
nd_status keep(nd_stream *stream, const nd_step_verdict *verdict, void *to, const void *from,
               size_t bytes)
{
    const auto in_words = [&](auto word) {
        return launch<keep_kernel<decltype(word)>>(stream, strided(stream, bytes / sizeof word),
                                                   verdict, static_cast<char *>(to),
                                                   static_cast<const char *>(from), bytes);
    };
    const auto address = reinterpret_cast<uintptr_t>(to);
    if (address % sizeof(uint4) == 0) return in_words(uint4{});
    return address % sizeof(uint32_t) == 0 ? in_words(uint32_t{}) : in_words(uint16_t{});
}

} // namespace
} // namespace nd::mfac

using namespace nd::mfac;
const nd_mfac_passes nd_mfac_cuda = {scratch_bytes, multiply, combine, gather, form,
                                     damp,          judge,    keep,    record, descend};
