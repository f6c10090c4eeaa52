#include "server/core/block.h"

#include <stdlib.h>
#include <string.h>

static nd_status allocate(nd_block *block, nd_placement placement)
{
    if (block->bytes == 0) return nd_ok();
    nd_memory *memory = block->heap->memory;
    if (placement == ND_PASSING && block->bytes <= ND_SLOT_BYTES) {
        block->data = nd_memory_take_slot(memory);
        block->in_slot = block->data != NULL;
        if (block->in_slot) return nd_ok();
    }
    return memory->device->alloc(memory->device, block->bytes, &block->data);
}

nd_status nd_block_new(nd_heap *heap, uint64_t bytes, nd_placement placement, nd_block **out)
{
    ND_TRY(nd_account_charge(&heap->account, bytes));
    nd_status st;
    nd_block *block = malloc(sizeof *block);
    if (block) {
        *block = (nd_block){
            .bytes = bytes,
            .heap = heap,
            .holders = 1,
            /* Or a few overlapping downloads could keep a writer out for as long as they last. */
            .moving = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
        };
        st = allocate(block, placement);
    } else {
        st = nd_no_host_memory();
    }
    if (st.code) {
        free(block);
        nd_account_refund(&heap->account, bytes);
        return st;
    }
    *out = block;
    return st;
}

nd_block *nd_block_hold(nd_block *block)
{
    atomic_fetch_add(&block->holders, 1);
    return block;
}

void nd_block_drop(nd_block *block)
{
    if (!block || atomic_fetch_sub(&block->holders, 1) > 1) return;
    nd_memory *memory = block->heap->memory;
    if (block->in_slot)
        nd_memory_give_slot(memory, block->data);
    else if (block->data)
        memory->device->free(memory->device, block->data);
    nd_account_refund(&block->heap->account, block->bytes);
    pthread_rwlock_destroy(&block->moving);
    free(block);
}

bool nd_block_on_host(const nd_block *block)
{
    return block->in_slot || block->heap->memory->device->backend == ND_BACKEND_CPU;
}

nd_status nd_block_unshare(nd_block **block, nd_stream *stream)
{
    /* Only the client's turn hands out a buffer's block, so a count of one cannot rise meanwhile.
     */
    nd_block *theirs = *block, *mine;
    if (atomic_load(&theirs->holders) == 1) return nd_ok();

    ND_TRY(nd_block_new(theirs->heap, theirs->bytes, ND_RESIDENT, &mine));
    nd_status st = nd_stream_copy(stream, mine->data, theirs->data, theirs->bytes);
    if (!st.code) st = nd_stream_wait(stream);
    if (st.code) {
        nd_block_drop(mine);
        return st;
    }
    void *copy = mine->data;
    pthread_rwlock_wrlock(&theirs->moving);
    mine->data = theirs->data;
    theirs->data = copy;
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
    if (nd_block_on_host(block)) {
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
