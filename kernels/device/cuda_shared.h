/* Device memory that other processes can map: cuda.c's part that needs the driver's own API. */
#pragma once

#include "kernels/device/device.h"

/* Once, before the others. Gives the size that such memory comes in multiples of, or 0 if the card
 * or its driver has no such memory; the others must then not be called. */
size_t nd_cuda_shared_open(int ordinal);

/* The calling thread must have the card current. The memory is not cleared. */
nd_status nd_cuda_shared_alloc(size_t bytes, nd_shared *out);
void nd_cuda_shared_free(const nd_shared *shared);
nd_status nd_cuda_shared_export(const nd_shared *shared, int *descriptor);
