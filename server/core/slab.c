/* The memory's slab_lock guards all that can change in slabs, parts and tickets. */
#include "server/core/slab.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "common/clock.h"
#include "common/parse.h"

#define LEAST_SMALL_PART (64 * ND_KIB)
#define LEAST_LARGE_PART (8 * ND_MIB)
#define LARGEST_SHARED_SLAB (32 * ND_MIB)
#define PART_ALIGNMENT 256

#define TICKET_SECONDS 60
#define TICKETS_PER_SLAB 4096 /* beyond that, the oldest lapses */

/* A ticket's text is its slab's id, then the secret. */
enum { ID_LENGTH = sizeof(nd_id) - 1, SECRET_LENGTH = ND_TICKET_LENGTH - ID_LENGTH };

/* Tiny parts share the smallest slabs there are, so that one which is kept holds on to little.
 * Small ones share others, each twice the last up to a limit, so that a small model costs little
 * and a large one few descriptors. A large part has a slab to itself, and so has a lone one. */
typedef enum { ND_TINY, ND_SMALL, ND_LARGE, ND_LONE } nd_size_class;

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
    nd_device *device; /* whose memory it is */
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

struct nd_ticket {
    nd_part *part;
    char secret[SECRET_LENGTH];
    double lapses_at;
    const nd_lease *lease; /* once one has taken it over */
    nd_charge record;
    nd_ticket *older;
};

/* The parts of those tickets stay held. */
static void free_tickets(nd_ticket *newest)
{
    for (nd_ticket *item = newest, *older; item; item = older) {
        older = item->older;
        nd_charge_refund(&item->record);
        free(item);
    }
}

static void free_part(nd_part *part)
{
    nd_charge_refund(&part->record);
    free(part);
}

/* ---- Slabs ---- */

static void free_slab(nd_slab *slab)
{
    if (slab->shared.data) slab->device->free_shared(slab->device, &slab->shared);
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
                      .device = device,
                      .id = nd_id_new(),
                      .memory = {device == heap->memory->device ? &heap->account : &heap->host},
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

static nd_size_class class_of(uint64_t bytes)
{
    return bytes < LEAST_SMALL_PART ? ND_TINY : bytes < LEAST_LARGE_PART ? ND_SMALL : ND_LARGE;
}

uint64_t nd_part_footprint(uint64_t bytes)
{
    return class_of(aligned(bytes)) == ND_LARGE ? 0 : aligned(bytes);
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
static bool place_in_old_slab(nd_heap *heap, nd_part *part, nd_size_class size_class,
                              const nd_slab_plan *plan, uint64_t *largest)
{
    if (size_class == ND_LARGE) return false;
    nd_slab *slab;
    pthread_mutex_lock(&heap->memory->slab_lock);
    LIST_FOREACH (slab, &heap->slabs, of_heap) {
        if (plan ? slab->number != plan->number || slab->size_class >= ND_LARGE
                 : slab->size_class != size_class)
            continue;
        if (place(slab, part)) break;
        *largest = ND_MAX(*largest, slab->shared.bytes);
    }
    pthread_mutex_unlock(&heap->memory->slab_lock);
    return slab != NULL;
}

static void publish(nd_slab *slab, nd_part *first)
{
    nd_heap *heap = slab->heap;
    pthread_mutex_lock(&heap->memory->slab_lock);
    place(slab, first);
    LIST_INSERT_HEAD(&heap->slabs, slab, of_heap);
    LIST_INSERT_HEAD(&heap->memory->slabs, slab, of_all);
    pthread_mutex_unlock(&heap->memory->slab_lock);
}

static nd_status place_alone(nd_heap *heap, nd_stream *stream, nd_part *part)
{
    nd_slab *slab;
    ND_TRY(make_slab(heap, stream, part->bytes, &slab));
    slab->size_class = ND_LONE;
    publish(slab, part);
    return nd_ok();
}

static nd_status find_place(nd_heap *heap, nd_stream *stream, nd_part *part,
                            const nd_slab_plan *plan)
{
    const nd_size_class size_class = class_of(part->bytes);
    uint64_t largest = 0;
    if (place_in_old_slab(heap, part, size_class, plan, &largest)) return nd_ok();

    nd_slab *slab;
    const uint64_t least = plan && size_class != ND_LARGE ? plan->bytes : part->bytes;
    const uint64_t roomy =
        size_class == ND_SMALL && !plan ? ND_MIN(2 * largest, LARGEST_SHARED_SLAB) : 0;
    if (roomy <= least || make_slab(heap, stream, roomy, &slab).code) {
        const nd_status st = make_slab(heap, stream, least, &slab);
        if (st.code && size_class == ND_LARGE) return st;
        /* With no room for a new slab, a gap in one of the other shared class will do. */
        const nd_size_class other = size_class == ND_TINY ? ND_SMALL : ND_TINY;
        if (st.code) return place_in_old_slab(heap, part, other, plan, &largest) ? nd_ok() : st;
    }
    slab->size_class = size_class;
    slab->number = plan ? plan->number : heap->last_slab_number + 1;
    heap->last_slab_number = ND_MAX(heap->last_slab_number, slab->number);
    publish(slab, part);
    return nd_ok();
}

/* Deleted parts use up the quota but show in no listing, so a refusal mentions them. */
static void explain_deleted_parts(nd_heap *heap, nd_status *refusal)
{
    uint64_t bytes = 0;
    nd_slab *slab;
    nd_part *part;
    pthread_mutex_lock(&heap->memory->slab_lock);
    LIST_FOREACH (slab, &heap->slabs, of_heap)
        LIST_FOREACH (part, &slab->parts, link)
            if (part->deleted) bytes += part->bytes;
    pthread_mutex_unlock(&heap->memory->slab_lock);
    if (bytes == 0) return;
    nd_status_locate(refusal,
                     "%s of deleted buffers is not reused while a process may still map it, as "
                     "one does that keeps any tensor of a discarded run",
                     nd_size_show(bytes).text);
}

static nd_status carve(nd_heap *heap, nd_stream *stream, uint64_t bytes, bool alone,
                       const nd_slab_plan *plan, nd_part **out)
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
    if (!st.code)
        st = alone ? place_alone(heap, stream, part) : find_place(heap, stream, part, plan);
    if (st.code == ND_QUOTA_EXCEEDED) explain_deleted_parts(heap, &st);
    if (st.code)
        free_part(part);
    else
        *out = part;
    return st;
}

nd_status nd_part_carve(nd_heap *heap, nd_stream *stream, uint64_t bytes, const nd_slab_plan *plan,
                        nd_part **out)
{
    return carve(heap, stream, bytes, false, plan, out);
}

nd_status nd_part_carve_alone(nd_heap *heap, nd_stream *stream, uint64_t bytes, nd_part **out)
{
    return carve(heap, stream, bytes, true, NULL, out);
}

bool nd_part_may_be_mapped(const nd_part *part)
{
    nd_memory *memory = part->slab->heap->memory;
    pthread_mutex_lock(&memory->slab_lock);
    const bool has_tickets = part->holders > 1;
    pthread_mutex_unlock(&memory->slab_lock);
    return has_tickets;
}

void *nd_part_data(const nd_part *part)
{
    return (char *)part->slab->shared.data + part->offset;
}

uint64_t nd_part_slab_number(const nd_part *part)
{
    return part->slab->number;
}

/* Needs the lock held. Once its last holder has gone, the part's place can be carved again. */
static void release_part(nd_part *part)
{
    if (--part->holders > 0) return;
    part->slab->too_large = UINT64_MAX;
    LIST_REMOVE(part, link);
    free_part(part);
}

/* Needs the lock held. Tells the slab's leases that there is nothing left to hold. */
static void end_leases(const nd_slab *slab)
{
    for (const nd_ticket *item = slab->leased; item; item = item->older)
        if (!item->older || item->older->lease != item->lease)
            shutdown(item->lease->socket, SHUT_RDWR);
}

void nd_part_drop(nd_part *part)
{
    nd_slab *slab = part->slab;
    nd_memory *memory = slab->heap->memory;
    pthread_mutex_lock(&memory->slab_lock);
    part->deleted = true;
    release_part(part);
    const bool empty = --slab->buffers == 0;
    if (empty) {
        end_leases(slab);
        LIST_REMOVE(slab, of_heap);
        LIST_REMOVE(slab, of_all);
    }
    pthread_mutex_unlock(&memory->slab_lock);
    if (empty) free_slab(slab);
}

/* ---- Tickets and leases ---- */

nd_status nd_part_issue_ticket(nd_part *part, nd_mapping *out)
{
    nd_slab *slab = part->slab;
    uint64_t bits[2];
    if (getrandom(bits, sizeof bits, 0) != sizeof bits)
        return nd_fail(ND_INTERNAL, "the kernel gives no random numbers for a ticket");
    nd_ticket *fresh = malloc(sizeof *fresh);
    if (!fresh) return nd_no_host_memory();
    const double now = nd_now();
    *fresh = (nd_ticket){part, .lapses_at = now + TICKET_SECONDS, .record = {&slab->heap->host}};
    const nd_status st = nd_charge_add(&fresh->record, sizeof *fresh);
    if (st.code) {
        free(fresh);
        return st;
    }
    *out = (nd_mapping){.slab = slab->id, .slab_bytes = slab->shared.bytes, .offset = part->offset};
    snprintf(out->ticket, sizeof out->ticket, "%s%016" PRIx64 "%016" PRIx64, slab->id.text, bits[0],
             bits[1]);
    memcpy(fresh->secret, out->ticket + ID_LENGTH, SECRET_LENGTH);

    pthread_mutex_lock(&slab->heap->memory->slab_lock);
    part->holders++;
    fresh->older = slab->tickets;
    slab->tickets = fresh;
    nd_ticket **link = &fresh->older;
    for (int kept = 1; *link && (*link)->lapses_at > now && kept < TICKETS_PER_SLAB; kept++)
        link = &(*link)->older;
    free_tickets(*link);
    *link = NULL;
    pthread_mutex_unlock(&slab->heap->memory->slab_lock);
    return st;
}

void nd_slab_retire_all(nd_heap *heap)
{
    nd_slab *slab;
    pthread_mutex_lock(&heap->memory->slab_lock);
    LIST_FOREACH (slab, &heap->slabs, of_heap) {
        slab->retired = true;
        free_tickets(slab->tickets);
        slab->tickets = NULL;
    }
    pthread_mutex_unlock(&heap->memory->slab_lock);
}

/* The next two need the lock held. Only it keeps a slab, and its client, alive. */

static nd_slab *slab_with_id(nd_memory *memory, const char *id)
{
    nd_slab *slab = LIST_FIRST(&memory->slabs);
    while (slab && memcmp(slab->id.text, id, ID_LENGTH))
        slab = LIST_NEXT(slab, of_all);
    return slab;
}

static nd_ticket *take_ticket(nd_slab *slab, const char *secret)
{
    for (nd_ticket **link = &slab->tickets, *item; (item = *link); link = &item->older) {
        if (!nd_same_secret(item->secret, secret, SECRET_LENGTH)) continue;
        *link = item->older;
        item->older = NULL;
        return item;
    }
    return NULL;
}

static bool can_take_over(const nd_lease *lease, const nd_slab *slab)
{
    return lease && slab->size_class != ND_LARGE &&
           (!lease->slab.text[0] || !strcmp(lease->slab.text, slab->id.text));
}

nd_status nd_slab_redeem(nd_memory *memory, const char *ticket, nd_lease *lease, int *descriptor)
{
    nd_status st = nd_fail(ND_NOT_FOUND, "the ticket is unknown, used or over a minute old");
    if (strlen(ticket) != ND_TICKET_LENGTH) return st;
    pthread_mutex_lock(&memory->slab_lock);
    nd_slab *slab = slab_with_id(memory, ticket);
    nd_ticket *used = slab ? take_ticket(slab, ticket + ID_LENGTH) : NULL;
    if (used && used->lapses_at > nd_now())
        st = descriptor ? slab->device->export_shared(slab->device, &slab->shared, descriptor)
                        : nd_ok();
    if (!st.code && can_take_over(lease, slab)) {
        lease->slab = slab->id;
        used->lease = lease;
        used->older = slab->leased;
        slab->leased = used;
    } else {
        free_tickets(used);
    }
    pthread_mutex_unlock(&memory->slab_lock);
    return st;
}

void nd_lease_end(nd_memory *memory, const nd_lease *lease)
{
    pthread_mutex_lock(&memory->slab_lock);
    nd_slab *slab = slab_with_id(memory, lease->slab.text);
    for (nd_ticket **link = slab ? &slab->leased : NULL, *item; link && (item = *link);) {
        if (item->lease != lease) {
            link = &item->older;
            continue;
        }
        *link = item->older;
        item->older = NULL;
        release_part(item->part);
        free_tickets(item);
    }
    pthread_mutex_unlock(&memory->slab_lock);
}
