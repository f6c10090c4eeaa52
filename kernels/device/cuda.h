/* The CUDA side of a stream, for kernel launchers. Nothing above kernels/ includes this. */
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include "kernels/device/device.h"

ND_BEGIN_C

/* Also makes the stream's card the calling thread's current one. */
cudaStream_t nd_cuda_stream(nd_stream *stream);

/* Call this before each launch. It fails if the stream is cancelled. While that can happen, it also
 * keeps the host at most 32 launches ahead of the card, so that little is left to run by then. It
 * waits only after that many launches since the last wait or mark, and 16 are then still queued. */
nd_status nd_cuda_pace(nd_stream *stream);

/* The stream's own cuBLAS handle, made at first use. It works in the given memory (aligned to
 * 256 bytes) until the next call, so what cuBLAS needs is charged like any other workspace. */
nd_status nd_cuda_blas(nd_stream *stream, void *workspace, size_t bytes, cublasHandle_t *out);

/* Words a failure as "<doing>: <cause>", and notes one that has poisoned the context. */
nd_status nd_cuda_check(cudaError_t error, const char *doing);
nd_status nd_cublas_check(cublasStatus_t error, const char *doing);

/* Loads every kernel that nd::launch names, so that no request pays for that. */
nd_status nd_cuda_load_kernels(const nd_device *device);

ND_END_C
