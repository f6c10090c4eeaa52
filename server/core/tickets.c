/* Tickets to map a slab, and the leases that take them over. slab.h declares these. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "common/clock.h"
#include "server/core/slab_internal.h"

#define TICKET_SECONDS 60
#define TICKETS_PER_SLAB 4096 /* beyond that, the oldest lapses */

/* A ticket's text is its slab's id, then the secret. */
enum { ID_LENGTH = sizeof(nd_id) - 1, SECRET_LENGTH = ND_TICKET_LENGTH - ID_LENGTH };

struct nd_ticket {
    nd_part *part;
    char secret[SECRET_LENGTH];
    double lapses_at;
    const nd_lease *lease; /* once one has taken it over */
    nd_charge record;
    nd_ticket *older;
};

void nd_tickets_free(nd_ticket *newest)
{
    for (nd_ticket *item = newest, *older; item; item = older) {
        older = item->older;
        nd_charge_refund(&item->record);
        free(item);
    }
}

nd_status nd_part_invite(nd_part *part, nd_mapping *out)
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

    nd_slabs_lock(slab->heap->memory);
    part->holders++;
    fresh->older = slab->tickets;
    slab->tickets = fresh;
    nd_ticket **link = &fresh->older;
    for (int kept = 1; *link && (*link)->lapses_at > now && kept < TICKETS_PER_SLAB; kept++)
        link = &(*link)->older;
    nd_tickets_free(*link);
    *link = NULL;
    nd_slabs_unlock(slab->heap->memory);
    return st;
}

void nd_slab_retire_all(nd_heap *heap)
{
    nd_slab *slab;
    nd_slabs_lock(heap->memory);
    LIST_FOREACH (slab, &heap->slabs, of_heap) {
        slab->retired = true;
        nd_tickets_free(slab->tickets);
        slab->tickets = NULL;
    }
    nd_slabs_unlock(heap->memory);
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
    nd_slabs_lock(memory);
    nd_slab *slab = slab_with_id(memory, ticket);
    nd_ticket *used = slab ? take_ticket(slab, ticket + ID_LENGTH) : NULL;
    if (used && used->lapses_at > nd_now())
        st = descriptor ? memory->device->export_shared(memory->device, &slab->shared, descriptor)
                        : nd_ok();
    if (!st.code && can_take_over(lease, slab)) {
        lease->slab = slab->id;
        used->lease = lease;
        used->older = slab->leased;
        slab->leased = used;
    } else {
        nd_tickets_free(used);
    }
    nd_slabs_unlock(memory);
    return st;
}

void nd_slab_end_leases(const nd_slab *slab)
{
    for (const nd_ticket *item = slab->leased; item; item = item->older)
        if (!item->older || item->older->lease != item->lease)
            shutdown(item->lease->socket, SHUT_RDWR);
}

void nd_lease_end(nd_memory *memory, const nd_lease *lease)
{
    nd_slabs_lock(memory);
    nd_slab *slab = slab_with_id(memory, lease->slab.text);
    for (nd_ticket **link = slab ? &slab->leased : NULL, *item; link && (item = *link);) {
        if (item->lease != lease) {
            link = &item->older;
            continue;
        }
        *link = item->older;
        item->older = NULL;
        nd_part_let_go(item->part);
        nd_tickets_free(item);
    }
    nd_slabs_unlock(memory);
}
