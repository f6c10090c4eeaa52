/* Memory that other processes can map. A slab belongs to one client, is charged whole, and is
 * carved into parts, one for each buffer. It goes when the last of its buffers does.
 *
 * A process may go on using a part after its buffer has been deleted. So each ticket keeps its part
 * from being carved again: until the lease that took the ticket over ends, or else for as long as
 * the slab lasts. Thread-safe. */
#pragma once

#include "server/core/memory.h"
#include "server/core/names.h"

typedef struct nd_part nd_part;

/* The slab that a restored part goes into. Parts that shared a slab do so again, and those alone,
 * so they take no more room than they did, and are freed apart as they would have been. */
typedef struct {
    uint64_t number;
    uint64_t bytes; /* the sum of nd_part_footprint over its parts */
} nd_slab_plan;

/* What a part of that size takes of a slab that it shares; 0 if it gets one to itself. */
uint64_t nd_part_footprint(uint64_t bytes);

/* Gives bytes that no other client has had, and that no process still maps. In the client's turn,
 * with its stream. plan may be NULL. */
nd_status nd_part_carve(nd_heap *heap, nd_stream *stream, uint64_t bytes, const nd_slab_plan *plan,
                        nd_part **out);
/* Gives zeros in a slab of their own, which can be leased whatever its size. It needs no turn. The
 * memory is that of the stream's device: with a stream of nd_serial_cpu it is the host's on any
 * back end, and is charged to the host's budget. */
nd_status nd_part_carve_alone(nd_heap *heap, nd_stream *stream, uint64_t bytes, nd_part **out);
/* False if a lease has taken over each ticket that was issued for the part, and has ended. */
bool nd_part_may_be_mapped(const nd_part *part);
void *nd_part_data(const nd_part *part);
/* Tells its slab from the client's others. */
uint64_t nd_part_slab_number(const nd_part *part);
/* Releases the hold of the part's buffer, which has gone. */
void nd_part_drop(nd_part *part);

#define ND_TICKET_LENGTH 48

typedef struct {
    char ticket[ND_TICKET_LENGTH + 1]; /* a secret, good for one use within a minute */
    nd_id slab;
    uint64_t slab_bytes, offset;
} nd_mapping;

/* Issues a ticket with which a process can map the part's slab. */
nd_status nd_part_issue_ticket(nd_part *part, nd_mapping *out);
/* Voids the tickets of an emptied client's slabs, which downloads can keep alive, and carves no
 * more from them. Needs the client's turn. */
void nd_slab_retire_all(nd_heap *heap);

/* A lease is a connection that a process keeps open for as long as it maps parts of one slab.
 * Leases are told apart by address. */
typedef struct {
    int socket; /* borrowed; it is shut down if the slab goes first, which tells both sides */
    nd_id slab; /* empty until it has taken over a ticket */
} nd_lease;

/* Uses the ticket up. A lease, unless that is NULL, takes the ticket over if its slab is shared.
 * Unless descriptor is NULL it gets the slab's, which the caller closes. */
nd_status nd_slab_redeem(nd_memory *memory, const char *ticket, nd_lease *lease, int *descriptor);
void nd_lease_end(nd_memory *memory, const nd_lease *lease);
