/* What all clients' memory has in common: the device, the two budgets, and the pinned host memory
 * that data passes through. Pinned memory is reused and never freed while the daemon runs, because
 * freeing it stops the whole device. Thread-safe. */
#pragma once

#include <pthread.h>
#include <string.h>
#include <sys/queue.h>

#include "kernels/device/device.h"
#include "server/core/account.h"
#include "server/core/limits.h"

/* A pinned cell is pinned memory that kernels use in place. For a small call that saves the copies
 * in and out, each of which takes as long as the kernel. */
#define ND_CELL_BYTES (16 * ND_KIB)
#define ND_CELL_COUNT 256

/* A bounce buffer carries one transfer: one half is filled while the other is being copied. The
 * halves are small enough to stay in the processor's cache. */
#define ND_BOUNCE_HALF (512 * ND_KIB)

/* Transfers share a few streams, so that clients' streams keep the hardware queues to themselves.
 */
#define ND_COPY_STREAMS 4

typedef struct nd_bounce {
    char *bytes; /* two halves */
    nd_event *copied[2];
    nd_stream *stream; /* borrowed */
    struct nd_bounce *next;
} nd_bounce;

typedef struct {
    nd_device *device;
    nd_account total; /* the parent of every client's account */
    nd_account host;  /* the parent of every client's share of the host's memory */
    nd_account paged; /* charged beside host, so that requests always have some of that left */
    /* Both are set before any request. Images are charged only to the host's accounts. */
    nd_reclaimer area_reclaimer, image_reclaimer;
    nd_account descriptors; /* that slabs keep open */

    nd_stream *copy_streams[ND_COPY_STREAMS];
    atomic_uint next_copy_stream;
    char *cells;

    pthread_mutex_t slab_lock;
    LIST_HEAD(, nd_slab) slabs; /* every client's */

    pthread_mutex_t area_freeing; /* taken before the next, by whoever frees an area */
    _Atomic uint64_t areas_freed;
    pthread_mutex_t area_lock;
    LIST_HEAD(, nd_area) areas; /* every client's */

    _Atomic uint64_t freed_by_last_trim; /* host's refunded, as it was then */
    double next_trim;                    /* for nd_memory_tidy alone */

    pthread_mutex_t lock; /* guards the rest */
    nd_bounce *idle_bounces;
    void *idle_cells[ND_CELL_COUNT];
    size_t idle_cell_count;
    pthread_cond_t let_go; /* of a block that was held still */
} nd_memory;

/* Where a client's memory comes from and what it is charged to. It outlives that memory. */
typedef struct {
    nd_memory *memory;
    nd_account account;
    nd_account host;            /* its share of the host's budget */
    nd_account records;         /* the part of that share which describes what it holds */
    LIST_HEAD(, nd_slab) slabs; /* guarded by the memory's slab_lock */
    uint64_t last_slab_number;
} nd_heap;

/* Borrows device. Call nd_memory_close whatever the outcome, once everything has been given back.
 */
nd_status nd_memory_open(nd_memory *memory, nd_device *device, const nd_limits *limits);
void nd_memory_close(nd_memory *memory);
/* Gives freed memory back to the system. One thread calls this now and then. */
void nd_memory_tidy(nd_memory *memory);
/* Gives the host's memory back if much of it has been freed. Each request calls this at its end. */
void nd_memory_trim(nd_memory *memory);

/* What the record of a tensor of that name is charged. Beside the daemon's own bookkeeping, this
 * covers the tensor's part in a listing or a save, so a full client can still do both. */
static inline uint64_t nd_record_bytes(const char *name)
{
    return ND_KIB + 4 * strlen(name);
}

/* Makes a heap for the few bytes of a check, so that state which fills every limit can still be
 * validated. */
static inline nd_heap nd_heap_unlimited(nd_memory *memory)
{
    return (nd_heap){.memory = memory, .account = {.limit = UINT64_MAX}};
}

/* Paged state and images are charged both to an account of the host's, and to the room for them. */
nd_status nd_memory_charge_paged(nd_memory *memory, nd_account *host, uint64_t bytes);
void nd_memory_refund_paged(nd_memory *memory, nd_account *host, uint64_t bytes);
uint64_t nd_heap_paged_room(const nd_heap *heap);

/* Returns NULL if no pinned cell is idle. The CPU back end has none, and needs none. */
void *nd_memory_take_cell(nd_memory *memory);
void nd_memory_give_cell(nd_memory *memory, void *cell);

/* Gives the streams that transfers share, in turn. The CPU back end has none. */
nd_stream *nd_memory_copy_stream(nd_memory *memory);

/* The pool grows rather than wait, up to one bounce buffer for each connection. */
nd_status nd_memory_take_bounce(nd_memory *memory, nd_bounce **out);
/* All copies through the bounce buffer must have finished. Accepts NULL. */
void nd_memory_give_bounce(nd_memory *memory, nd_bounce *bounce);
