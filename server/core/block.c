#include "server/core/block.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/device/cpu_memory.h"

static bool is_on_host(const nd_heap *heap, nd_placement placement)
{
    return placement == ND_HOSTED || heap->memory->device->backend == ND_BACKEND_CPU;
}

static nd_block *make_block(nd_heap *heap, uint64_t bytes, nd_placement placement)
{
    nd_block *block = malloc(sizeof *block + (placement == ND_ENCLOSED ? bytes : 0));
    if (!block) return NULL;
    *block = (nd_block){
        .bytes = bytes,
        .heap = heap,
        .on_host = is_on_host(heap, placement),
        .holders = 1,
        /* Or a few overlapping downloads could keep a writer out for as long as they last. */
        .moving = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
        .placement = placement,
    };
    return block;
}

static nd_status charge(nd_heap *heap, nd_placement placement, uint64_t bytes)
{
    if (placement == ND_PAGED) return nd_memory_charge_paged(heap->memory, &heap->host, bytes);
    ND_TRY(nd_account_charge(placement == ND_HOST ? &heap->host : &heap->account, bytes));
    if (placement != ND_HOSTED) return nd_ok();
    const nd_status st = nd_account_charge(&heap->host, bytes);
    if (st.code) nd_account_refund(&heap->account, bytes);
    return st;
}

static void refund(nd_heap *heap, nd_placement placement, uint64_t bytes)
{
    if (placement == ND_PAGED)
        nd_memory_refund_paged(heap->memory, &heap->host, bytes);
    else
        nd_account_refund(placement == ND_HOST ? &heap->host : &heap->account, bytes);
    if (placement == ND_HOSTED) nd_account_refund(&heap->host, bytes);
}

static nd_status allocate(nd_block *block)
{
    nd_memory *memory = block->heap->memory;
    if (block->placement == ND_PINNED) {
        block->data = block->bytes <= ND_CELL_BYTES ? nd_memory_take_cell(memory) : NULL;
        block->on_host |= block->data != NULL;
        if (block->data) return nd_ok();
        block->placement = ND_RESIDENT;
    }
    if (block->bytes == 0) return nd_ok();
    if (block->placement == ND_HOST) {
        block->on_host = true;
        return (block->data = malloc(block->bytes)) ? nd_ok() : nd_no_host_memory();
    }
    if (block->placement == ND_HOSTED) return nd_cpu_memory_alloc(block->bytes, &block->data);
    nd_device *device = memory->device;
    if (block->placement == ND_PAGED)
        return device->alloc_paged(device, block->bytes, &block->data);
    /* Other processes can fill the card before --memory is reached. */
    nd_status st;
    do
        st = device->alloc(device, block->bytes, &block->data);
    while (st.code == ND_OUT_OF_MEMORY && nd_account_reclaim(&memory->total));
    return st;
}

nd_status nd_block_new(nd_heap *heap, uint64_t bytes, nd_placement placement, nd_block **out)
{
    ND_TRY(charge(heap, placement, bytes));
    nd_block *block = make_block(heap, bytes, placement);
    const nd_status st = block ? allocate(block) : nd_no_host_memory();
    if (st.code) {
        free(block);
        refund(heap, placement, bytes);
        return st;
    }
    *out = block;
    return st;
}

nd_status nd_block_new_mappable(nd_heap *heap, nd_stream *stream, uint64_t bytes,
                                const nd_slab_plan *plan, nd_block **out)
{
    nd_block *block = make_block(heap, bytes, ND_MAPPABLE);
    if (!block) return nd_no_host_memory();
    const nd_status st = nd_part_carve(heap, stream, bytes, plan, &block->part);
    if (st.code) {
        free(block);
        return st;
    }
    block->data = nd_part_data(block->part);
    *out = block;
    return st;
}

nd_status nd_block_unhost(nd_block *block, nd_placement placement, void **old)
{
    nd_block moved = {block->bytes, block->heap, is_on_host(block->heap, placement),
                      .placement = placement};
    ND_TRY(allocate(&moved));
    *old = block->data;
    block->data = moved.data, block->placement = moved.placement, block->on_host = moved.on_host;
    nd_account_refund(&block->heap->host, block->bytes);
    return nd_ok();
}

nd_status nd_block_in_area(nd_heap *heap, void *data, uint64_t bytes, nd_block **out)
{
    nd_block *block = *out = make_block(heap, bytes, ND_STAGED);
    if (!block) return nd_no_host_memory();
    block->data = data;
    return nd_ok();
}

nd_status nd_block_of_value(nd_heap *heap, const void *value, size_t bytes, nd_block **out)
{
    nd_block *block = *out = make_block(heap, bytes, ND_ENCLOSED);
    if (!block) return nd_no_host_memory();
    block->data = memcpy(block + 1, value, bytes);
    block->on_host = true;
    return nd_ok();
}

nd_block *nd_block_hold(nd_block *block)
{
    atomic_fetch_add(&block->holders, 1);
    return block;
}

static void destroy(nd_block *block)
{
    nd_memory *memory = block->heap->memory;
    if (block->placement == ND_MAPPABLE) {
        nd_part_drop(block->part);
    } else if (block->placement != ND_ENCLOSED && block->placement != ND_STAGED) {
        if (block->placement == ND_PINNED)
            nd_memory_give_cell(memory, block->data);
        else if (block->placement == ND_HOST)
            free(block->data);
        else if (block->placement == ND_HOSTED)
            nd_cpu_memory_free(block->data);
        else if (block->data)
            memory->device->free(memory->device, block->data);
        refund(block->heap, block->placement, block->bytes);
    }
    pthread_rwlock_destroy(&block->moving);
    free(block);
}

void nd_block_drop(nd_block *block)
{
    if (block && atomic_fetch_sub(&block->holders, 1) == 1) destroy(block);
}

nd_block *nd_block_hold_still(nd_block *block)
{
    nd_memory *memory = block->heap->memory;
    pthread_mutex_lock(&memory->lock);
    block->stills++;
    pthread_mutex_unlock(&memory->lock);
    return nd_block_hold(block);
}

void nd_block_let_go(nd_block *block)
{
    if (!block) return;
    /* Both counts fall under the lock, so that a writer who wakes finds the block unshared. */
    nd_memory *memory = block->heap->memory;
    pthread_mutex_lock(&memory->lock);
    block->stills--;
    const bool last = atomic_fetch_sub(&block->holders, 1) == 1;
    pthread_cond_broadcast(&memory->let_go);
    pthread_mutex_unlock(&memory->lock);
    if (last) destroy(block);
}

static void await_stills(const nd_block *block)
{
    nd_memory *memory = block->heap->memory;
    pthread_mutex_lock(&memory->lock);
    while (block->stills)
        pthread_cond_wait(&memory->let_go, &memory->lock);
    pthread_mutex_unlock(&memory->lock);
}

static void swap_memory(nd_block *a, nd_block *b)
{
    void *data = a->data;
    nd_part *part = a->part;
    const nd_placement placement = a->placement;
    a->data = b->data, a->part = b->part, a->placement = b->placement;
    b->data = data, b->part = part, b->placement = placement;
}

nd_status nd_block_unshare(nd_block **block, nd_stream *stream)
{
    /* Only the client's turn hands out a buffer's block, so a count of one cannot rise meanwhile.
     */
    nd_block *theirs = *block, *mine;
    if (nd_block_is_shared(theirs)) await_stills(theirs);
    if (!nd_block_is_shared(theirs)) return nd_ok();

    const nd_placement aside = theirs->placement == ND_PAGED ? ND_PAGED : ND_RESIDENT;
    nd_status st = nd_block_new(theirs->heap, theirs->bytes, aside, &mine);
    if (st.code) {
        nd_status_locate(&st, "a download or job still needs the old contents, which takes a copy");
        return st;
    }
    st = nd_stream_copy(stream, mine->data, theirs->data, theirs->bytes);
    if (!st.code) st = nd_stream_wait(stream);
    if (st.code) {
        nd_block_drop(mine);
        return st;
    }
    pthread_rwlock_wrlock(&theirs->moving);
    swap_memory(mine, theirs);
    pthread_rwlock_unlock(&theirs->moving);

    nd_block_drop(theirs);
    *block = mine;
    return st;
}

static nd_status copy_now(const nd_block *block, nd_stream *stream, void *dst, const void *src,
                          size_t bytes)
{
    /* A copy to or from ordinary memory would wait inside the driver, holding up other threads. */
    ND_TRY(nd_stream_wait(stream));
    if (block->on_host) {
        memcpy(dst, src, bytes);
        return nd_ok();
    }
    ND_TRY(nd_stream_copy(stream, dst, src, bytes));
    return nd_stream_wait(stream);
}

nd_status nd_block_fetch(const nd_block *block, nd_stream *stream, uint64_t offset, void *dst,
                         size_t bytes)
{
    return bytes ? copy_now(block, stream, dst, (char *)block->data + offset, bytes) : nd_ok();
}

nd_status nd_block_send(nd_block *block, nd_stream *stream, uint64_t offset, const void *src,
                        size_t bytes)
{
    return bytes ? copy_now(block, stream, (char *)block->data + offset, src, bytes) : nd_ok();
}

nd_status nd_holdings_add(nd_holdings *holdings, nd_block *block)
{
    if (holdings->count == holdings->capacity) {
        const size_t capacity = ND_MAX(2 * holdings->capacity, 8);
        nd_block **grown = reallocarray(holdings->blocks, capacity, sizeof(nd_block *));
        if (!grown) {
            nd_block_drop(block);
            return nd_no_host_memory();
        }
        holdings->blocks = grown;
        holdings->capacity = capacity;
    }
    holdings->blocks[holdings->count++] = block;
    return nd_ok();
}

void nd_holdings_trim(nd_holdings *holdings, size_t count)
{
    while (holdings->count > count)
        nd_block_drop(holdings->blocks[--holdings->count]);
    if (count > 0) return;
    free(holdings->blocks);
    *holdings = (nd_holdings){0};
}
