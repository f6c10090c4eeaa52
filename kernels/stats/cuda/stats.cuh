#pragma once

#include "kernels/common/cuda/chunks.cuh"
#include "kernels/common/cuda/first_bad.cuh"
#include "kernels/stats/stats.h"

namespace nd::stats
{

nd_status quantiles(nd_stream *stream, const nd_quantiles_task *task);
nd_status count_bins(nd_stream *stream, const nd_bins_task *task);
nd_status histogram(nd_stream *stream, const nd_histogram_task *task);

} // namespace nd::stats
