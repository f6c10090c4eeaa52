#include <stdlib.h>

#include "common/parse.h"
#include "server/core/slab_internal.h"

#define LEAST_SMALL_PART (64 * ND_KIB)
#define LEAST_LARGE_PART (8 * ND_MIB)
#define LARGEST_SHARED_SLAB (32 * ND_MIB)
#define PART_ALIGNMENT 256

static void free_part(nd_part *part)
{
    nd_charge_refund(&part->record);
    free(part);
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
    nd_tickets_free(slab->tickets);
    nd_tickets_free(slab->leased);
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
    nd_slabs_lock(heap->memory);
    LIST_FOREACH (slab, &heap->slabs, of_heap) {
        if (plan ? slab->number != plan->number || slab->size_class == ND_LARGE
                 : slab->size_class != size_class)
            continue;
        if (place(slab, part)) break;
        *largest = ND_MAX(*largest, slab->shared.bytes);
    }
    nd_slabs_unlock(heap->memory);
    return slab != NULL;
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

    nd_slabs_lock(heap->memory);
    place(slab, part);
    LIST_INSERT_HEAD(&heap->slabs, slab, of_heap);
    LIST_INSERT_HEAD(&heap->memory->slabs, slab, of_all);
    nd_slabs_unlock(heap->memory);
    return nd_ok();
}

/* Otherwise nothing that the client can list would account for its quota being full. */
static void explain_deleted_parts(nd_heap *heap, nd_status *refusal)
{
    uint64_t bytes = 0;
    nd_slab *slab;
    nd_part *part;
    nd_slabs_lock(heap->memory);
    LIST_FOREACH (slab, &heap->slabs, of_heap)
        LIST_FOREACH (part, &slab->parts, link)
            if (part->deleted) bytes += part->bytes;
    nd_slabs_unlock(heap->memory);
    if (bytes == 0) return;
    nd_status_locate(refusal,
                     "%s of deleted buffers is not reused while a process may still map it, as "
                     "one does that keeps any tensor of a discarded run",
                     nd_size_show(bytes).text);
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
    if (st.code == ND_QUOTA_EXCEEDED) explain_deleted_parts(heap, &st);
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

void nd_part_let_go(nd_part *part)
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
    nd_slabs_lock(memory);
    part->deleted = true;
    nd_part_let_go(part);
    const bool empty = --slab->buffers == 0;
    if (empty) {
        nd_slab_end_leases(slab);
        LIST_REMOVE(slab, of_heap);
        LIST_REMOVE(slab, of_all);
    }
    nd_slabs_unlock(memory);
    if (empty) free_slab(slab);
}
