#include "server/core/slab.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "common/clock.h"

/* Tiny parts share the smallest slabs there are, so that one which is kept holds on to little.
 * Small ones share others, each twice the last up to the largest, so that a small model costs
 * little and a large one few descriptors. A large part has a slab to itself. */
typedef enum { TINY, SMALL, LARGE } size_class;
#define LEAST_SMALL_PART (64 * ND_KIB)
#define LEAST_LARGE_PART (8 * ND_MIB)
#define LARGEST_SHARED_SLAB (32 * ND_MIB)
#define PART_ALIGNMENT 256

#define TICKET_SECONDS 60
#define TICKETS_PER_SLAB 4096 /* beyond that, the oldest lapses */

/* A ticket's text is its slab's id, then the secret. */
enum { ID_LENGTH = sizeof(nd_id) - 1, SECRET_LENGTH = ND_TICKET_LENGTH - ID_LENGTH };

typedef struct nd_slab nd_slab;

/* What can change, in these three, is guarded by the memory's slab_lock. */

struct nd_part {
    nd_slab *slab;
    uint64_t offset, bytes;
    size_t holders; /* its buffer, and each ticket whose lease has not ended */
    nd_charge record;
    LIST_ENTRY(nd_part) link;
};

typedef struct invitation {
    nd_part *part;
    char secret[SECRET_LENGTH];
    double lapses_at;
    const nd_lease *lease; /* once one has taken it over */
    nd_charge record;
    struct invitation *older;
} invitation;

struct nd_slab {
    nd_heap *heap;
    nd_shared shared;
    nd_id id;
    uint64_t number;
    size_class class;
    nd_charge memory, descriptor;

    LIST_HEAD(, nd_part) parts; /* from the highest offset down, so a fresh slab fills quickly */
    size_t buffers;
    uint64_t too_large; /* no gap has so many bytes */
    bool retired;
    invitation *tickets, *leased;
    LIST_ENTRY(nd_slab) of_heap, of_all;
};

static void lock(nd_memory *memory)
{
    pthread_mutex_lock(&memory->slab_lock);
}

static void unlock(nd_memory *memory)
{
    pthread_mutex_unlock(&memory->slab_lock);
}

static void free_part(nd_part *part)
{
    nd_charge_refund(&part->record);
    free(part);
}

static void free_tickets(invitation *newest)
{
    for (invitation *item = newest, *older; item; item = older) {
        older = item->older;
        nd_charge_refund(&item->record);
        free(item);
    }
}

/* ---- Slabs ---- */

static void free_slab(nd_slab *slab)
{
    nd_device *device = slab->heap->memory->device;
    if (slab->shared.data) device->free_shared(device, &slab->shared);
    for (nd_part *part = LIST_FIRST(&slab->parts), *next; part; part = next) {
        next = LIST_NEXT(part, link);
        free_part(part);
    }
    free_tickets(slab->tickets);
    free_tickets(slab->leased);
    nd_charge_refund(&slab->memory);
    nd_charge_refund(&slab->descriptor);
    free(slab);
}

static nd_status make_slab(nd_heap *heap, nd_stream *stream, uint64_t bytes, nd_slab **out)
{
    nd_device *device = stream->device;
    nd_slab *slab = malloc(sizeof *slab);
    if (!slab) return nd_no_host_memory();
    *slab = (nd_slab){.heap = heap,
                      .id = nd_id_new(),
                      .memory = {&heap->account},
                      .descriptor = {&heap->memory->descriptors},
                      .too_large = UINT64_MAX};
    bytes = nd_round_up((int64_t)bytes, (int64_t)device->shared_granule);
    nd_shared shared;
    nd_status st = nd_charge_add(&slab->memory, bytes);
    if (!st.code && device->backend == ND_BACKEND_CPU && nd_charge_add(&slab->descriptor, 1).code)
        st = nd_fail(ND_OUT_OF_MEMORY, "the daemon has no descriptor to spare for another slab of "
                                       "mappable memory; raise its limit on open files");
    if (!st.code) st = device->alloc_shared(stream, bytes, &shared);
    if (st.code) {
        free_slab(slab);
        return st;
    }
    slab->shared = shared;
    *out = slab;
    return st;
}

/* ---- Parts ---- */

static uint64_t aligned(uint64_t bytes)
{
    return nd_round_up((int64_t)ND_MAX(bytes, 1), PART_ALIGNMENT);
}

static size_class class_of(uint64_t bytes)
{
    return bytes < LEAST_SMALL_PART ? TINY : bytes < LEAST_LARGE_PART ? SMALL : LARGE;
}

uint64_t nd_part_footprint(uint64_t bytes)
{
    return class_of(aligned(bytes)) == LARGE ? 0 : aligned(bytes);
}

/* Puts the part into the highest gap that has room. Needs the lock held. */
static bool place(nd_slab *slab, nd_part *part)
{
    if (slab->retired || part->bytes >= slab->too_large) return false;
    nd_part *above = NULL, *below = LIST_FIRST(&slab->parts);
    for (;; above = below, below = LIST_NEXT(below, link)) {
        part->offset = below ? below->offset + below->bytes : 0;
        if ((above ? above->offset : slab->shared.bytes) - part->offset >= part->bytes) break;
        if (below) continue;
        slab->too_large = part->bytes;
        return false;
    }
    if (above)
        LIST_INSERT_AFTER(above, part, link);
    else
        LIST_INSERT_HEAD(&slab->parts, part, link);
    part->slab = slab;
    slab->buffers++;
    return true;
}

/* Tries the slab that is planned, or else those of that class. *largest gets the size of the
 * largest that had no room. */
static bool place_in_old_slab(nd_heap *heap, nd_part *part, size_class class,
                              const nd_slab_plan *plan, uint64_t *largest)
{
    if (class == LARGE) return false;
    nd_slab *slab;
    lock(heap->memory);
    LIST_FOREACH (slab, &heap->slabs, of_heap) {
        if (plan ? slab->number != plan->number || slab->class == LARGE : slab->class != class)
            continue;
        if (place(slab, part)) break;
        *largest = ND_MAX(*largest, slab->shared.bytes);
    }
    unlock(heap->memory);
    return slab != NULL;
}

static nd_status find_place(nd_heap *heap, nd_stream *stream, nd_part *part,
                            const nd_slab_plan *plan)
{
    const size_class class = class_of(part->bytes);
    uint64_t largest = 0;
    if (place_in_old_slab(heap, part, class, plan, &largest)) return nd_ok();

    nd_slab *slab;
    const uint64_t least = plan && class != LARGE ? plan->bytes : part->bytes;
    const uint64_t roomy = class == SMALL && !plan ? ND_MIN(2 * largest, LARGEST_SHARED_SLAB) : 0;
    if (roomy <= least || make_slab(heap, stream, roomy, &slab).code) {
        const nd_status st = make_slab(heap, stream, least, &slab);
        const size_class other = class == TINY ? SMALL : class == SMALL ? TINY : LARGE;
        if (st.code) return place_in_old_slab(heap, part, other, plan, &largest) ? nd_ok() : st;
    }
    slab->class = class;
    slab->number = plan ? plan->number : heap->last_slab_number + 1;
    heap->last_slab_number = ND_MAX(heap->last_slab_number, slab->number);

    lock(heap->memory);
    place(slab, part);
    LIST_INSERT_HEAD(&heap->slabs, slab, of_heap);
    LIST_INSERT_HEAD(&heap->memory->slabs, slab, of_all);
    unlock(heap->memory);
    return nd_ok();
}

nd_status nd_part_carve(nd_heap *heap, nd_stream *stream, uint64_t bytes, const nd_slab_plan *plan,
                        nd_part **out)
{
    if (!stream->device->shared_granule)
        return nd_fail(ND_CONFLICT,
                       "%s cannot share its memory with other processes, so no buffer can be "
                       "mappable",
                       stream->device->name);
    nd_part *part = malloc(sizeof *part);
    if (!part) return nd_no_host_memory();
    *part = (nd_part){.bytes = aligned(bytes), .holders = 1, .record = {&heap->records}};
    nd_status st = nd_charge_add(&part->record, sizeof *part);
    if (!st.code) st = find_place(heap, stream, part, plan);
    if (st.code)
        free_part(part);
    else
        *out = part;
    return st;
}

void *nd_part_data(const nd_part *part)
{
    return (char *)part->slab->shared.data + part->offset;
}

uint64_t nd_part_slab_number(const nd_part *part)
{
    return part->slab->number;
}

/* Needs the lock held. */
static void let_go(nd_part *part)
{
    if (--part->holders > 0) return;
    part->slab->too_large = UINT64_MAX;
    LIST_REMOVE(part, link);
    free_part(part);
}

void nd_part_drop(nd_part *part)
{
    nd_slab *slab = part->slab;
    nd_memory *memory = slab->heap->memory;
    lock(memory);
    let_go(part);
    const bool empty = --slab->buffers == 0;
    if (empty) {
        LIST_REMOVE(slab, of_heap);
        LIST_REMOVE(slab, of_all);
    }
    unlock(memory);
    if (empty) free_slab(slab);
}

/* ---- Tickets and leases ---- */

nd_status nd_part_invite(nd_part *part, nd_mapping *out)
{
    nd_slab *slab = part->slab;
    uint64_t bits[2];
    if (getrandom(bits, sizeof bits, 0) != sizeof bits)
        return nd_fail(ND_INTERNAL, "the kernel gives no random numbers for a ticket");
    invitation *fresh = malloc(sizeof *fresh);
    if (!fresh) return nd_no_host_memory();
    const double now = nd_now();
    *fresh = (invitation){part, .lapses_at = now + TICKET_SECONDS, .record = {&slab->heap->host}};
    const nd_status st = nd_charge_add(&fresh->record, sizeof *fresh);
    if (st.code) {
        free(fresh);
        return st;
    }
    *out = (nd_mapping){.slab = slab->id, .slab_bytes = slab->shared.bytes, .offset = part->offset};
    snprintf(out->ticket, sizeof out->ticket, "%s%016" PRIx64 "%016" PRIx64, slab->id.text, bits[0],
             bits[1]);
    memcpy(fresh->secret, out->ticket + ID_LENGTH, SECRET_LENGTH);

    lock(slab->heap->memory);
    part->holders++;
    fresh->older = slab->tickets;
    slab->tickets = fresh;
    invitation **link = &fresh->older;
    for (int kept = 1; *link && (*link)->lapses_at > now && kept < TICKETS_PER_SLAB; kept++)
        link = &(*link)->older;
    free_tickets(*link);
    *link = NULL;
    unlock(slab->heap->memory);
    return st;
}

void nd_slab_retire_all(nd_heap *heap)
{
    nd_slab *slab;
    lock(heap->memory);
    LIST_FOREACH (slab, &heap->slabs, of_heap) {
        slab->retired = true;
        free_tickets(slab->tickets);
        slab->tickets = NULL;
    }
    unlock(heap->memory);
}

/* The next two need the lock held. Only it keeps a slab, and its client, alive. */

static nd_slab *slab_with_id(nd_memory *memory, const char *id)
{
    nd_slab *slab = LIST_FIRST(&memory->slabs);
    while (slab && memcmp(slab->id.text, id, ID_LENGTH))
        slab = LIST_NEXT(slab, of_all);
    return slab;
}

static invitation *take_ticket(nd_slab *slab, const char *secret)
{
    for (invitation **link = &slab->tickets, *item; (item = *link); link = &item->older) {
        if (!nd_same_secret(item->secret, secret, SECRET_LENGTH)) continue;
        *link = item->older;
        item->older = NULL;
        return item;
    }
    return NULL;
}

static bool can_take_over(const nd_lease *lease, const nd_slab *slab)
{
    return lease && slab->class != LARGE &&
           (!lease->slab.text[0] || !strcmp(lease->slab.text, slab->id.text));
}

nd_status nd_slab_redeem(nd_memory *memory, const char *ticket, nd_lease *lease, int *descriptor)
{
    nd_status st = nd_fail(ND_NOT_FOUND, "the ticket is unknown, used or over a minute old");
    if (strlen(ticket) != ND_TICKET_LENGTH) return st;
    lock(memory);
    nd_slab *slab = slab_with_id(memory, ticket);
    invitation *used = slab ? take_ticket(slab, ticket + ID_LENGTH) : NULL;
    if (used && used->lapses_at > nd_now())
        st = descriptor ? memory->device->export_shared(memory->device, &slab->shared, descriptor)
                        : nd_ok();
    if (!st.code && can_take_over(lease, slab)) {
        lease->slab = slab->id;
        used->lease = lease;
        used->older = slab->leased;
        slab->leased = used;
    } else {
        free_tickets(used);
    }
    unlock(memory);
    return st;
}

void nd_lease_end(nd_memory *memory, const nd_lease *lease)
{
    lock(memory);
    nd_slab *slab = slab_with_id(memory, lease->slab.text);
    for (invitation **link = slab ? &slab->leased : NULL, *item; link && (item = *link);) {
        if (item->lease != lease) {
            link = &item->older;
            continue;
        }
        *link = item->older;
        item->older = NULL;
        let_go(item->part);
        free_tickets(item);
    }
    unlock(memory);
}
