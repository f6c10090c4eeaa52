#pragma once

#include "kernels/parts/cuda/first_bad.cuh"
#include "kernels/parts/cuda/shares.cuh"
#include "kernels/tools/tools.h"

namespace nd::tools
{

nd_status quantiles(nd_stream *stream, const nd_quantiles_task *task);
nd_status count_bins(nd_stream *stream, const nd_bins_task *task);
nd_status histogram(nd_stream *stream, const nd_histogram_task *task);

} // namespace nd::tools
