#include "kernels/device/cuda_memory.h"

#include <math.h>

#include "common/clock.h"
#include "common/parse.h"

/* Freed memory stays in the pool, so that repeated calls do not regrow it: up to an eighth of the
 * card while it is in demand, and this little after a lull, for the sake of other processes. */
#define LULL_SECONDS 10
#define KEPT_AFTER_LULL (256 * ND_MIB)

#define LARGEST_RECENT (256 * ND_MIB)
#define RECENT_SECONDS 1.0

static void *take_recent(nd_cuda_memory *memory, size_t bytes)
{
    void *found = NULL;
    pthread_mutex_lock(&memory->recent_lock);
    for (size_t i = 0; i < ND_COUNT(memory->recent) && !found; i++) {
        nd_recent_block *block = &memory->recent[i];
        if (!block->idle || block->bytes != bytes) continue;
        *block = (nd_recent_block){found = block->data, bytes, nd_now()};
    }
    pthread_mutex_unlock(&memory->recent_lock);
    return found;
}

/* The new block takes the place of the one that has gone untouched for longest. */
static void note_recent(nd_cuda_memory *memory, void *data, size_t bytes)
{
    pthread_mutex_lock(&memory->recent_lock);
    nd_recent_block *oldest = memory->recent;
    for (size_t i = 1; i < ND_COUNT(memory->recent); i++)
        if (memory->recent[i].touched_at < oldest->touched_at) oldest = &memory->recent[i];
    if (oldest->idle) cudaFreeAsync(oldest->data, memory->pool_stream);
    *oldest = (nd_recent_block){data, bytes, nd_now()};
    pthread_mutex_unlock(&memory->recent_lock);
}

static bool keep_recent(nd_cuda_memory *memory, const void *data)
{
    bool kept = false;
    pthread_mutex_lock(&memory->recent_lock);
    for (size_t i = 0; i < ND_COUNT(memory->recent) && !kept; i++) {
        nd_recent_block *block = &memory->recent[i];
        if (block->data == data)
            *block = (nd_recent_block){block->data, block->bytes, nd_now(), kept = true};
    }
    pthread_mutex_unlock(&memory->recent_lock);
    return kept;
}

/* Hands the pool the blocks that have been idle since before then. */
static void free_recent(nd_cuda_memory *memory, double then)
{
    pthread_mutex_lock(&memory->recent_lock);
    for (size_t i = 0; i < ND_COUNT(memory->recent); i++) {
        nd_recent_block *block = &memory->recent[i];
        if (!block->idle || block->touched_at >= then) continue;
        cudaFreeAsync(block->data, memory->pool_stream);
        *block = (nd_recent_block){0};
    }
    pthread_mutex_unlock(&memory->recent_lock);
}

static void trim_pool(nd_cuda_memory *memory, cudaMemPool_t pool, uint64_t spare)
{
    if (!pool) return;
    uint64_t used = 0, reserved = 0;
    cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used);
    cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &reserved);
    if (reserved <= used + spare) return;
    cudaStreamSynchronize(memory->pool_stream);
    cudaMemPoolTrimTo(pool, used + spare);
}

void nd_cuda_memory_release(nd_cuda_memory *memory)
{
    free_recent(memory, INFINITY);
    trim_pool(memory, memory->pool, 0);
}

void nd_cuda_memory_tidy(nd_cuda_memory *memory, uint64_t capacity)
{
    free_recent(memory, nd_now() - RECENT_SECONDS);
    const bool lull = nd_now() - memory->last_large_alloc > LULL_SECONDS;
    trim_pool(memory, memory->pool, lull ? KEPT_AFTER_LULL : capacity / 8);
    trim_pool(memory, memory->paged_pool, KEPT_AFTER_LULL);
}

static cudaError_t draw(nd_cuda_memory *memory, cudaMemPool_t pool, size_t bytes, void **out)
{
    const cudaError_t error = cudaMallocFromPoolAsync(out, bytes, pool, memory->pool_stream);
    return error == cudaSuccess ? cudaStreamSynchronize(memory->pool_stream) : error;
}

nd_status nd_cuda_memory_alloc(nd_cuda_memory *memory, size_t bytes, void **out)
{
    if (bytes >= KEPT_AFTER_LULL / 16) memory->last_large_alloc = nd_now();
    if ((*out = take_recent(memory, bytes))) return nd_ok();
    cudaError_t error =
        memory->pool ? draw(memory, memory->pool, bytes, out) : cudaMalloc(out, bytes);
    if (error == cudaErrorMemoryAllocation && memory->pool) {
        /* What the pool has kept may be in pieces of the wrong sizes. */
        cudaGetLastError();
        nd_cuda_memory_release(memory);
        error = draw(memory, memory->pool, bytes, out);
    }
    if (error == cudaSuccess && memory->pool && bytes <= LARGEST_RECENT)
        note_recent(memory, *out, bytes);
    nd_status st = nd_cuda_check(error, "allocating GPU memory");
    if (st.code == ND_OUT_OF_MEMORY)
        nd_status_word(&st, "the GPU has no room for %s more", nd_size_show(bytes).text);
    return st;
}

nd_status nd_cuda_memory_alloc_paged(nd_cuda_memory *memory, size_t bytes, void **out)
{
    return nd_cuda_check(memory->paged_pool ? draw(memory, memory->paged_pool, bytes, out)
                                            : cudaHostAlloc(out, bytes, cudaHostAllocMapped),
                         "pinning host memory");
}

static bool is_on_host(const void *block)
{
    struct cudaPointerAttributes attributes;
    return cudaPointerGetAttributes(&attributes, block) == cudaSuccess &&
           attributes.type == cudaMemoryTypeHost;
}

void nd_cuda_memory_free(nd_cuda_memory *memory, void *block)
{
    if (!block || keep_recent(memory, block)) return;
    if (!memory->paged_pool && is_on_host(block))
        nd_cuda_check(cudaFreeHost(block), "freeing pinned memory");
    else
        nd_cuda_check(memory->pool ? cudaFreeAsync(block, memory->pool_stream) : cudaFree(block),
                      "freeing GPU memory");
}

static nd_status make_pool(nd_cuda_memory *memory, int ordinal)
{
    const struct cudaMemPoolProps properties = {
        .allocType = cudaMemAllocationTypePinned,
        .location = {.type = cudaMemLocationTypeDevice, .id = ordinal},
    };
    ND_TRY(nd_cuda_check(cudaMemPoolCreate(&memory->pool, &properties), "making the memory pool"));
    /* The threshold counts memory in use too, so it cannot say how much to spare; tidying does. */
    uint64_t kept = UINT64_MAX;
    ND_TRY(
        nd_cuda_check(cudaMemPoolSetAttribute(memory->pool, cudaMemPoolAttrReleaseThreshold, &kept),
                      "sizing the memory pool"));
    return nd_cuda_check(cudaStreamCreateWithFlags(&memory->pool_stream, cudaStreamNonBlocking),
                         "making a stream");
}

/* A pool, because freeing any other kind of pinned memory stops the whole device. */
static void make_paged_pool(nd_cuda_memory *memory, int ordinal)
{
#if CUDART_VERSION >= 12020
    int node = 0;
    cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, ordinal);
    const struct cudaMemPoolProps properties = {
        .allocType = cudaMemAllocationTypePinned,
        .location = {.type = cudaMemLocationTypeHostNuma, .id = ND_MAX(node, 0)},
    };
    const struct cudaMemAccessDesc access = {{.type = cudaMemLocationTypeDevice, .id = ordinal},
                                             cudaMemAccessFlagsProtReadWrite};
    uint64_t kept = UINT64_MAX;
    cudaMemPool_t pool;
    if (cudaMemPoolCreate(&pool, &properties) == cudaSuccess) {
        cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept);
        if (cudaMemPoolSetAccess(pool, &access, 1) == cudaSuccess)
            memory->paged_pool = pool;
        else
            cudaMemPoolDestroy(pool);
    }
    cudaGetLastError();
#else
    (void)memory, (void)ordinal;
#endif
}

nd_status nd_cuda_memory_open(nd_cuda_memory *memory, int ordinal)
{
    int has_pools = 0;
    pthread_mutex_init(&memory->recent_lock, NULL);
    ND_TRY(
        nd_cuda_check(cudaDeviceGetAttribute(&has_pools, cudaDevAttrMemoryPoolsSupported, ordinal),
                      "asking about memory pools"));
    if (!has_pools) return nd_ok();
    ND_TRY(make_pool(memory, ordinal));
    make_paged_pool(memory, ordinal);
    return nd_ok();
}

void nd_cuda_memory_close(nd_cuda_memory *memory)
{
    if (memory->pool_stream) {
        free_recent(memory, INFINITY);
        cudaStreamSynchronize(memory->pool_stream);
        cudaStreamDestroy(memory->pool_stream);
    }
    if (memory->pool) cudaMemPoolDestroy(memory->pool);
    if (memory->paged_pool) cudaMemPoolDestroy(memory->paged_pool);
}
