/* The passes over a window on the card. A grid's second dimension is the panel. */
#pragma once

#include <algorithm>

#include "kernels/common/cuda/chunks.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/optim/mfac/passes.h"

namespace nd::mfac
{

/* These two write the products by panel, to [vectors, live, panels]. There is a live row. */
nd_status multiply_dense(nd_stream *stream, const nd_mfac_products &task, double *partials);
nd_status multiply_sparse(nd_stream *stream, const nd_mfac_products &task, double *partials);

nd_status combine_dense(nd_stream *stream, const nd_mfac_combination &task);
nd_status combine_sparse(nd_stream *stream, const nd_mfac_combination &task);

nd_status gather(nd_stream *stream, const nd_mfac_gathering *task);
nd_status descend(nd_stream *stream, const nd_mfac_descent *task);

/* Calls launch(first, count) for runs of panels that take a few milliseconds each. */
template <typename Launch>
nd_status for_panels(const nd_stream *stream, const nd_window &window, int64_t vectors,
                     Launch launch)
{
    constexpr int64_t entries_a_processor = 1 << 24, tallest_grid = 65535;
    const int64_t panels = nd_mfac_panels(&window);
    const nd_mfac_panel widest = nd_mfac_panel_at(&window, 0);
    const int64_t work = vectors * (window.live * widest.entries + widest.length) + 1;
    const int64_t most = std::clamp(entries_a_processor * stream->device->processors / work,
                                    int64_t{1}, tallest_grid);
    /* Runs of one length, since a short last one would leave the card half idle. */
    const int64_t run = panels ? nd_ceil_div(panels, nd_ceil_div(panels, most)) : 1;
    return for_chunks(panels, run, launch);
}

} // namespace nd::mfac
