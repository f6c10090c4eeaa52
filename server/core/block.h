/* A block is a counted reference to memory that is charged to one client.
 *
 * A block with several holders does not change. Holders outside the client's turn (downloads, job
 * results) read it only through an nd_reader, because a task that wants to write in place moves
 * their bytes elsewhere: see nd_block_unshare. */
#pragma once

#include "common/shape.h"
#include "server/core/memory.h"

/* Where a client's blocks come from and what they are charged to. It outlives them. */
typedef struct {
    nd_memory *memory;
    nd_account account;
} nd_heap;

typedef enum {
    ND_RESIDENT, /* on the device */
    ND_PASSING,  /* gone by the end of the request, so a slot will do if it fits */
} nd_placement;

typedef struct {
    void *data; /* NULL if there are no bytes */
    uint64_t bytes;
    bool in_slot;
    nd_heap *heap;
    atomic_uint holders;
    pthread_rwlock_t moving; /* readers hold it while they use data */
} nd_block;

typedef struct {
    nd_spec spec;
    nd_block *block;
} nd_tensor;

/* Not cleared: it holds an earlier owner's bytes, so its maker fills it whole or drops it. */
nd_status nd_block_new(nd_heap *heap, uint64_t bytes, nd_placement placement, nd_block **out);
nd_block *nd_block_hold(nd_block *block);
/* The last holder frees it, and no device work may be using it then. Accepts NULL. */
void nd_block_drop(nd_block *block);

/* Whether the host may read and write data directly. */
bool nd_block_on_host(const nd_block *block);

/* Makes the caller the only holder of *block's memory, at the same address, so that it can be
 * written in place. Other holders are left with a copy, which is charged like any block. */
nd_status nd_block_unshare(nd_block **block, nd_stream *stream);

/* For a task's own small values. Both wait for the stream, before the copy and after it. */
nd_status nd_block_fetch(const nd_block *block, nd_stream *stream, uint64_t offset, void *dst,
                         size_t bytes);
nd_status nd_block_send(nd_block *block, nd_stream *stream, uint64_t offset, const void *src,
                        size_t bytes);
