/* Memory that other processes can map. A slab belongs to one client, is charged whole, and is
 * carved from front to back. No part of it is ever used twice, so a process that still has an old
 * buffer mapped can harm nothing; the slab goes when the last of its parts does. Thread-safe. */
#pragma once

#include "server/core/memory.h"
#include "server/core/names.h"

typedef struct nd_slab nd_slab;

/* Gives bytes that no other client has had. In the client's turn, with its stream. */
nd_status nd_slab_carve(nd_heap *heap, nd_stream *stream, uint64_t bytes, nd_slab **out,
                        void **data);
/* Announces a part that is about to be carved. Those announced together take the least room that
 * they can, so they fit wherever they once did. In the client's turn. */
void nd_slab_expect(nd_heap *heap, uint64_t bytes);
/* Gives up one part. */
void nd_slab_drop(nd_slab *slab);

#define ND_TICKET_LENGTH 48

typedef struct {
    char ticket[ND_TICKET_LENGTH + 1]; /* a secret, good for one use within a minute */
    nd_id slab;
    uint64_t slab_bytes, offset;
} nd_mapping;

/* Invites a process to map the slab, for the part at data. */
nd_status nd_slab_invite(nd_slab *slab, const void *data, nd_mapping *out);
/* For slabs that downloads keep alive past their client's end: voids their tickets, and carves no
 * more from them. In the client's turn. */
void nd_slab_retire_all(nd_heap *heap);
/* Uses the ticket up. The caller closes the descriptor. */
nd_status nd_slab_redeem(nd_memory *memory, const char *ticket, int *descriptor);
