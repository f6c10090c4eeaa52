/* cuBLAS picks a kernel by size, alignment and orientation, and loads it at first use, which can
 * stall every stream. Rehearsing a spread of products moves that to start-up. */
#pragma once

#include "kernels/device/cuda.h"

namespace nd
{

/* Calls products(blas, zeros) with so many bytes of zeros, a multiple of 256, and waits. */
template <typename Products>
nd_status rehearse(nd_stream *stream, size_t bytes, size_t blas_bytes, Products products)
{
    nd_device *const device = stream->device;
    void *memory;
    ND_TRY(device->alloc(device, bytes + blas_bytes, &memory));
    char *const zeros = static_cast<char *>(memory);
    cublasHandle_t blas = nullptr;
    nd_status st = nd_stream_fill(stream, zeros, 0, bytes);
    if (!st.code) st = nd_cuda_blas(stream, zeros + bytes, blas_bytes, &blas);
    if (!st.code) st = products(blas, zeros);
    const nd_status waited = nd_stream_wait(stream);
    device->free(device, memory);
    return st.code ? st : waited;
}

} // namespace nd
