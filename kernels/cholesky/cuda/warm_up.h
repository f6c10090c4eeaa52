#pragma once

#include "kernels/device/device.h"

ND_BEGIN_C

/* Makes the stream's cuBLAS handle and has cuBLAS load the kernels that usual sizes need. Waits. */
nd_status nd_cholesky_cuda_warm_up(nd_stream *stream);

ND_END_C
