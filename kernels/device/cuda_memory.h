/* Where a card's blocks come from: stream-ordered pools, or plain allocations where the card has no
 * pools. Freeing a plain allocation waits for the whole device. The calling thread must have the
 * card current. */
#pragma once

#include <pthread.h>

#include "kernels/device/cuda.h"

/* A block that was allocated lately. Once freed, it waits here for a request of the same size. The
 * pool's own reuse takes several microseconds a block, which a small call would notice. */
typedef struct {
    void *data;
    size_t bytes;
    double touched_at;
    bool idle;
} nd_recent_block;

typedef struct {
    cudaMemPool_t pool;       /* NULL where the card has no pools, as a vGPU may not */
    cudaMemPool_t paged_pool; /* NULL then too, or where the toolkit or the driver is too old */
    /* Orders every allocation and free, and runs nothing else. Memory is freed only when idle, so
     * the pool can reuse it at once without making one client's stream wait for another's. */
    cudaStream_t pool_stream;
    _Atomic double last_large_alloc;
    pthread_mutex_t recent_lock;
    nd_recent_block recent[32];
} nd_cuda_memory;

/* memory starts as zeros, and is to be closed even if this fails. */
nd_status nd_cuda_memory_open(nd_cuda_memory *memory, int ordinal);
void nd_cuda_memory_close(nd_cuda_memory *memory);

/* These are the device's alloc, alloc_paged, free and tidy. capacity is the device's memory. */
nd_status nd_cuda_memory_alloc(nd_cuda_memory *memory, size_t bytes, void **out);
nd_status nd_cuda_memory_alloc_paged(nd_cuda_memory *memory, size_t bytes, void **out);
void nd_cuda_memory_free(nd_cuda_memory *memory, void *block);
void nd_cuda_memory_tidy(nd_cuda_memory *memory, uint64_t capacity);

/* Gives the card back all that the pool has kept for reuse. */
void nd_cuda_memory_release(nd_cuda_memory *memory);
