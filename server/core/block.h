/* A block is a counted reference to memory that is charged to one client.
 *
 * A block with several holders does not change. Holders outside the client's turn (downloads, job
 * results) read it only through an nd_reader, because a task that wants to write in place moves
 * their bytes elsewhere: see nd_block_unshare. */
#pragma once

#include "common/shape.h"
#include "server/core/slab.h"

typedef enum {
    ND_RESIDENT, /* on the device */
    ND_PINNED,   /* in a pinned cell, for a small tensor that is gone by the end of its request */
    ND_PAGED,    /* in pinned host memory, charged to the host's budget */
    ND_HOST,   /* in ordinary host memory, charged to the host's budget, which no kernel can use */
    ND_HOSTED, /* in ordinary host memory, for a host call; charged to the quota and the host's
                  budget */
    ND_MAPPABLE, /* in a slab, which is what is charged */
    ND_STAGED,   /* in a staging area that its request has taken, which is what is charged */
    ND_ENCLOSED, /* a few bytes of the daemon's own, inside the block, and charged to nobody */
} nd_placement;

typedef struct {
    uint64_t bytes;
    nd_heap *heap;
    bool on_host; /* the host may read and write data directly */
    atomic_uint holders;
    unsigned stills; /* those of the holders that hold it still; under the memory's lock */

    pthread_rwlock_t moving; /* readers hold it while they use the rest */
    void *data;              /* may be NULL if there are no bytes */
    nd_placement placement;
    nd_part *part; /* of a slab, if it is mappable */
} nd_block;

/* Memory in a staging area that kernels may write. */
typedef struct {
    char *data;
    uint64_t bytes;
} nd_room;

/* A smaller tensor is copied to or from a staging area, even one that kernels can use in place. */
#define ND_LEAST_IN_AREA (128 * ND_KIB)

/* A contiguous view of a block. A buffer's tensor is always the whole of its block, since copy on
 * write counts a block's holders; other views last for one request. */
typedef struct {
    nd_spec spec;
    nd_block *block;
    uint64_t offset; /* in bytes */
} nd_tensor;

/* NULL for a tensor that has no block, such as an optional input that was left out. */
static inline void *nd_tensor_data(const nd_tensor *tensor)
{
    char *data = tensor->block ? tensor->block->data : NULL;
    return data ? data + tensor->offset : NULL;
}

/* RESIDENT, PAGED, HOST, HOSTED or PINNED, which becomes RESIDENT without a cell. Not cleared: it
 * holds an earlier owner's bytes, so its maker fills it whole or drops it. */
nd_status nd_block_new(nd_heap *heap, uint64_t bytes, nd_placement placement, nd_block **out);
/* In the client's turn, with its stream. plan may be NULL. */
nd_status nd_block_new_mappable(nd_heap *heap, nd_stream *stream, uint64_t bytes,
                                const nd_slab_plan *plan, nd_block **out);
/* Gives a hosted block that one thread is using new memory, RESIDENT or PINNED, under the same
 * charge to the quota. The caller fills that from *old, which it then ends with nd_cpu_memory_free.
 */
nd_status nd_block_unhost(nd_block *block, nd_placement placement, void **old);
/* Borrows memory of the device's, which the caller's process can write to at any time. */
nd_status nd_block_in_area(nd_heap *heap, void *data, uint64_t bytes, nd_block **out);
/* A copy of a small value, for a reply to send. */
nd_status nd_block_of_value(nd_heap *heap, const void *value, size_t bytes, nd_block **out);
nd_block *nd_block_hold(nd_block *block);
/* The last holder frees it, and no device work may be using it then. Accepts NULL. */
void nd_block_drop(nd_block *block);

/* A hold for a copy that will soon be done. A writer waits for its end, rather than take the memory
 * for a copy of its own. The second accepts NULL. */
nd_block *nd_block_hold_still(nd_block *block);
void nd_block_let_go(nd_block *block);

static inline bool nd_block_is_shared(const nd_block *block)
{
    return block->holders > 1;
}

/* Makes the caller the only holder of *block's memory, at the same address, so that it can be
 * written in place. Other holders are left with a copy, which is charged like any block. */
nd_status nd_block_unshare(nd_block **block, nd_stream *stream);

/* For a task's own small values. Both wait for the stream, before the copy and after it. */
nd_status nd_block_fetch(const nd_block *block, nd_stream *stream, uint64_t offset, void *dst,
                         size_t bytes);
nd_status nd_block_send(nd_block *block, nd_stream *stream, uint64_t offset, const void *src,
                        size_t bytes);

/* Blocks that are held together and dropped together. Start it at {0}. */
typedef struct {
    nd_block **blocks;
    size_t count, capacity;
} nd_holdings;

/* Takes over the caller's hold on block, even if it fails. */
nd_status nd_holdings_add(nd_holdings *holdings, nd_block *block);
/* Drops all but the first count. With 0 it is as new, and owns nothing. */
void nd_holdings_trim(nd_holdings *holdings, size_t count);
