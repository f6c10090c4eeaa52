/* Statistics of a tensor: quantiles, histograms, and the percentile that gradients are clipped to.
 *
 * Pointers are the stream's device's, and aligned to 256 bytes. Work is queued and not waited for.
 * The same task gives the same bits on both back ends. */
#pragma once

#include "kernels/device/device.h"
#include "kernels/stats/histogram.h"
#include "kernels/stats/quantiles.h"

ND_BEGIN_C

typedef struct {
    nd_status (*quantiles)(nd_stream *stream, const nd_quantiles_task *task);
    nd_status (*count_bins)(nd_stream *stream, const nd_bins_task *task);
    nd_status (*histogram)(nd_stream *stream, const nd_histogram_task *task);
} nd_stats_kernels;

extern const nd_stats_kernels nd_stats_cpu, nd_stats_cuda;

static inline const nd_stats_kernels *nd_stats_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_stats_cpu, &nd_stats_cuda);
}

typedef struct {
    float factor, clip;
} nd_clipping;

/* An optimizer's percentile clipping, on the host. history is [ND_HISTORY_LENGTH] and gains this
 * step's norm; at step 1 it is only written. */
nd_clipping nd_clip_by_history(float *history, int64_t step, int percentile, double grad_norm);

ND_END_C
