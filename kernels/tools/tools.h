/* Small tools beside the quantizers: statistics of a tensor, and elementwise arithmetic.
 *
 * Pointers are the stream's device's, and aligned to 256 bytes. Work is queued and not waited for.
 * The same task gives the same bits on both back ends. */
#pragma once

#include "kernels/device/device.h"
#include "kernels/tools/histogram.h"
#include "kernels/tools/quantiles.h"

ND_BEGIN_C

typedef struct {
    nd_dtype dtype; /* of all three: f32, f16 or bf16 */
    int64_t count;
    const void *a, *b;
    void *product; /* overlaps neither */
} nd_multiply_task;

ND_MATH void nd_multiply_element(nd_dtype dtype, const void *a, const void *b, void *product,
                                 int64_t i)
{
    nd_store_f32(dtype, product, i, nd_load_f32(dtype, a, i) * nd_load_f32(dtype, b, i));
}

typedef struct {
    nd_status (*quantiles)(nd_stream *stream, const nd_quantiles_task *task);
    nd_status (*count_bins)(nd_stream *stream, const nd_bins_task *task);
    nd_status (*histogram)(nd_stream *stream, const nd_histogram_task *task);
    /* Repeats the 8 bytes of word. The last repeat may be cut short. */
    nd_status (*fill)(nd_stream *stream, void *dst, uint64_t word, int64_t bytes);
    /* dst[i] = i, rounded to dtype. */
    nd_status (*arange)(nd_stream *stream, nd_dtype dtype, void *dst, int64_t count);
    nd_status (*multiply)(nd_stream *stream, const nd_multiply_task *task);
} nd_tool_kernels;

extern const nd_tool_kernels nd_tools_cpu, nd_tools_cuda;

static inline const nd_tool_kernels *nd_tools_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_tools_cpu, &nd_tools_cuda);
}

typedef struct {
    float factor, clip;
} nd_clipping;

/* An optimizer's percentile clipping, on the host. history is [ND_HISTORY_LENGTH] and gains this
 * step's norm; at step 1 it is only written. */
nd_clipping nd_clip_by_history(float *history, int64_t step, int percentile, double grad_norm);

ND_END_C
