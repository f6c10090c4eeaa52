#include "server/core/slab.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "common/clock.h"

/* Parts smaller than this share slabs. Each such slab is twice the last, up to the largest, so a
 * small model costs little and a large one few descriptors. */
#define LARGEST_SHARING_PART (8 * ND_MIB)
#define LARGEST_SHARED_SLAB (32 * ND_MIB)
#define PART_ALIGNMENT 256

#define TICKET_SECONDS 60
#define TICKETS_PER_SLAB 4096 /* beyond that, the oldest lapses */

/* A ticket's text is its slab's id, then the secret. */
enum { ID_LENGTH = sizeof(nd_id) - 1, SECRET_LENGTH = ND_TICKET_LENGTH - ID_LENGTH };

typedef struct invitation {
    char secret[SECRET_LENGTH];
    double lapses_at;
    struct invitation *older;
} invitation;

struct nd_slab {
    nd_heap *heap;
    nd_shared shared;
    nd_id id;
    /* Guarded by the memory's slab_lock, as is the heap's open_slab. */
    uint64_t carved;
    size_t parts;
    invitation *tickets;
    nd_slab *next;
};

static void free_tickets(invitation *newest)
{
    for (invitation *item = newest, *older; item; item = older) {
        older = item->older;
        free(item);
    }
}

/* Needs the lock held. */
static void *take_part(nd_slab *slab, uint64_t bytes)
{
    if (!slab || bytes > slab->shared.bytes - slab->carved) return NULL;
    void *data = (char *)slab->shared.data + slab->carved;
    slab->carved += bytes;
    slab->parts++;
    return data;
}

static nd_status make_slab(nd_heap *heap, nd_stream *stream, uint64_t bytes, nd_slab **out)
{
    ND_TRY(nd_account_charge(&heap->account, bytes));
    nd_slab *slab = calloc(1, sizeof *slab);
    const nd_status st =
        slab ? stream->device->alloc_shared(stream, bytes, &slab->shared) : nd_no_host_memory();
    if (st.code) {
        free(slab);
        nd_account_refund(&heap->account, bytes);
        return st;
    }
    slab->heap = heap;
    slab->id = nd_id_new();
    *out = slab;
    return st;
}

static uint64_t part_size(uint64_t bytes)
{
    return nd_round_up((int64_t)ND_MAX(bytes, 1), PART_ALIGNMENT);
}

void nd_slab_expect(nd_heap *heap, uint64_t bytes)
{
    if (part_size(bytes) < LARGEST_SHARING_PART) heap->expected += part_size(bytes);
}

nd_status nd_slab_carve(nd_heap *heap, nd_stream *stream, uint64_t bytes, nd_slab **out,
                        void **data)
{
    nd_memory *memory = heap->memory;
    bytes = part_size(bytes);
    const bool shares = bytes < LARGEST_SHARING_PART;

    pthread_mutex_lock(&memory->slab_lock);
    *out = shares ? heap->open_slab : NULL;
    *data = take_part(*out, bytes);
    const uint64_t roomy = *out ? ND_MIN(2 * (*out)->shared.bytes, LARGEST_SHARED_SLAB) : 0;
    pthread_mutex_unlock(&memory->slab_lock);
    if (*data) return nd_ok();

    const uint64_t wanted = shares ? ND_MAX(bytes, heap->expected) : bytes;
    if (shares) heap->expected = 0;
    const uint64_t least = nd_round_up((int64_t)wanted, (int64_t)memory->device->shared_granule);
    if (roomy <= least || make_slab(heap, stream, roomy, out).code)
        ND_TRY(make_slab(heap, stream, least, out));

    pthread_mutex_lock(&memory->slab_lock);
    *data = take_part(*out, bytes);
    (*out)->next = memory->slabs;
    memory->slabs = *out;
    if (shares) heap->open_slab = *out;
    pthread_mutex_unlock(&memory->slab_lock);
    return nd_ok();
}

void nd_slab_drop(nd_slab *slab)
{
    nd_heap *heap = slab->heap;
    nd_memory *memory = heap->memory;
    pthread_mutex_lock(&memory->slab_lock);
    const bool empty = --slab->parts == 0;
    if (empty) {
        nd_slab **link = &memory->slabs;
        while (*link != slab)
            link = &(*link)->next;
        *link = slab->next;
        if (heap->open_slab == slab) heap->open_slab = NULL;
    }
    pthread_mutex_unlock(&memory->slab_lock);
    if (!empty) return;

    memory->device->free_shared(memory->device, &slab->shared);
    nd_account_refund(&heap->account, slab->shared.bytes);
    free_tickets(slab->tickets);
    free(slab);
}

nd_status nd_slab_invite(nd_slab *slab, const void *data, nd_mapping *out)
{
    uint64_t bits[2];
    if (getrandom(bits, sizeof bits, 0) != sizeof bits)
        return nd_fail(ND_INTERNAL, "the kernel gives no random numbers for a ticket");
    invitation *fresh = malloc(sizeof *fresh);
    if (!fresh) return nd_no_host_memory();
    *out = (nd_mapping){.slab = slab->id,
                        .slab_bytes = slab->shared.bytes,
                        .offset = (const char *)data - (const char *)slab->shared.data};
    snprintf(out->ticket, sizeof out->ticket, "%s%016" PRIx64 "%016" PRIx64, slab->id.text, bits[0],
             bits[1]);
    memcpy(fresh->secret, out->ticket + ID_LENGTH, SECRET_LENGTH);
    const double now = nd_now();
    fresh->lapses_at = now + TICKET_SECONDS;

    nd_memory *memory = slab->heap->memory;
    pthread_mutex_lock(&memory->slab_lock);
    fresh->older = slab->tickets;
    slab->tickets = fresh;
    invitation **link = &fresh->older;
    for (int kept = 1; *link && (*link)->lapses_at > now && kept < TICKETS_PER_SLAB; kept++)
        link = &(*link)->older;
    free_tickets(*link);
    *link = NULL;
    pthread_mutex_unlock(&memory->slab_lock);
    return nd_ok();
}

void nd_slab_retire_all(nd_heap *heap)
{
    nd_memory *memory = heap->memory;
    pthread_mutex_lock(&memory->slab_lock);
    heap->open_slab = NULL;
    for (nd_slab *slab = memory->slabs; slab; slab = slab->next) {
        if (slab->heap != heap) continue;
        free_tickets(slab->tickets);
        slab->tickets = NULL;
    }
    pthread_mutex_unlock(&memory->slab_lock);
}

/* Needs the lock held. */
static bool use_ticket(nd_slab *slab, const char *secret)
{
    for (invitation **link = &slab->tickets, *item; (item = *link); link = &item->older) {
        if (!nd_same_secret(item->secret, secret, SECRET_LENGTH)) continue;
        const bool in_time = item->lapses_at > nd_now();
        *link = item->older;
        free(item);
        return in_time;
    }
    return false;
}

nd_status nd_slab_redeem(nd_memory *memory, const char *ticket, int *descriptor)
{
    nd_status st = nd_fail(ND_NOT_FOUND, "the ticket is unknown, used or over a minute old");
    if (strlen(ticket) != ND_TICKET_LENGTH) return st;
    /* The lock is kept during the export: only it keeps the slab, and its client, alive. */
    pthread_mutex_lock(&memory->slab_lock);
    nd_slab *slab = memory->slabs;
    while (slab && memcmp(slab->id.text, ticket, ID_LENGTH))
        slab = slab->next;
    if (slab && use_ticket(slab, ticket + ID_LENGTH))
        st = memory->device->export_shared(memory->device, &slab->shared, descriptor);
    pthread_mutex_unlock(&memory->slab_lock);
    return st;
}
