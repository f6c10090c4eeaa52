/* What slab.c and tickets.c share. All that can change here is guarded by the memory's slab_lock.
 */
#pragma once

#include "server/core/slab.h"

/* Tiny parts share the smallest slabs there are, so that one which is kept holds on to little.
 * Small ones share others, each twice the last up to a limit, so that a small model costs little
 * and a large one few descriptors. A large part has a slab to itself. */
typedef enum { ND_TINY, ND_SMALL, ND_LARGE } nd_size_class;

typedef struct nd_slab nd_slab;
typedef struct nd_ticket nd_ticket;

struct nd_part {
    nd_slab *slab;
    uint64_t offset, bytes;
    size_t holders; /* its buffer, and each ticket whose lease has not ended */
    bool deleted;   /* its buffer has gone */
    nd_charge record;
    LIST_ENTRY(nd_part) link;
};

struct nd_slab {
    nd_heap *heap;
    nd_shared shared;
    nd_id id;
    uint64_t number;
    nd_size_class size_class;
    nd_charge memory, descriptor;

    LIST_HEAD(, nd_part) parts; /* from the highest offset down, so a fresh slab fills quickly */
    size_t buffers;
    uint64_t too_large; /* no gap has so many bytes */
    bool retired;
    nd_ticket *tickets, *leased; /* those that are unused, and those that leases have taken over */
    LIST_ENTRY(nd_slab) of_heap, of_all;
};

static inline void nd_slabs_lock(nd_memory *memory)
{
    pthread_mutex_lock(&memory->slab_lock);
}

static inline void nd_slabs_unlock(nd_memory *memory)
{
    pthread_mutex_unlock(&memory->slab_lock);
}

/* Needs the lock held. With its last holder, the part's place can be carved again. */
void nd_part_let_go(nd_part *part);
/* Needs the lock held. Tells the slab's leases that there is nothing left to hold. */
void nd_slab_end_leases(const nd_slab *slab);
/* Frees a list of tickets, whose parts stay held. Accepts NULL. */
void nd_tickets_free(nd_ticket *newest);
