#include "server/core/memory.h"

#include <malloc.h>
#include <stdlib.h>

#include "common/clock.h"

/* Pinning takes a millisecond or so; this many transfers at once never pay for it. */
enum { LANES_AT_START = 32 };

/* Small allocations leave free pages amid the arenas, which only a trim gives back. Those cost page
 * faults at their next use, so a trim waits until this much has been freed, or for this long. */
#define WORTH_TRIMMING (8 * ND_MIB)
#define TRIM_SECONDS 5

static void destroy_lane(nd_memory *memory, nd_lane *lane)
{
    nd_device *device = memory->device;
    for (size_t half = 0; half < 2; half++)
        device->close_event(device, lane->copied[half]);
    if (lane->bytes) device->free_pinned(device, lane->bytes);
    free(lane);
}

static nd_status make_lane(nd_memory *memory, nd_lane **out)
{
    nd_lane *lane = calloc(1, sizeof *lane);
    if (!lane) return nd_no_host_memory();
    nd_device *device = memory->device;
    void *bytes = NULL;
    nd_status st = device->open_event(device, &lane->copied[0]);
    if (!st.code) st = device->open_event(device, &lane->copied[1]);
    if (!st.code) st = device->alloc_pinned(device, 2 * ND_LANE_HALF, &bytes);
    if (st.code) {
        destroy_lane(memory, lane);
        return st;
    }
    lane->bytes = bytes;
    *out = lane;
    return st;
}

static nd_status pin_memory(nd_memory *memory)
{
    nd_device *device = memory->device;
    for (size_t i = 0; i < ND_COPY_STREAMS; i++)
        ND_TRY(device->open_stream(device, &memory->copy_streams[i]));

    void *slots;
    ND_TRY(device->alloc_pinned(device, ND_SLOT_COUNT * ND_SLOT_BYTES, &slots));
    memory->slots = slots;
    for (size_t i = 0; i < ND_SLOT_COUNT; i++)
        nd_memory_give_slot(memory, memory->slots + i * ND_SLOT_BYTES);

    for (size_t i = 0; i < LANES_AT_START; i++) {
        nd_lane *lane;
        ND_TRY(make_lane(memory, &lane));
        nd_memory_give_lane(memory, lane);
    }
    return nd_ok();
}

nd_status nd_memory_open(nd_memory *memory, nd_device *device, const nd_limits *limits)
{
    *memory = (nd_memory){
        .device = device,
        .total = {.limit = limits->memory,
                  .refusal = ND_OUT_OF_MEMORY,
                  .name = "the memory for all clients (--memory)",
                  .remedy = "try again when others hold less"},
        .host = {.limit = limits->host_memory,
                 .refusal = ND_BUSY,
                 .name = "the host memory for all clients (--host-memory)",
                 .remedy = "try again when less is in use"},
        .paged = {.limit = limits->host_memory / 4 * 3,
                  .refusal = ND_OUT_OF_MEMORY,
                  .name = "the room for paged state (three quarters of --host-memory)",
                  .remedy = "raise that, or use 8-bit state"},
        .descriptors = {.limit = limits->slab_descriptors,
                        .refusal = ND_OUT_OF_MEMORY,
                        .name = "the room for slabs",
                        .remedy = "raise the daemon's limit on open files"},
        .slab_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    return device->backend == ND_BACKEND_CPU ? nd_ok() : pin_memory(memory);
}

void nd_memory_close(nd_memory *memory)
{
    nd_device *device = memory->device;
    while (memory->idle_lanes) {
        nd_lane *lane = memory->idle_lanes;
        memory->idle_lanes = lane->next;
        destroy_lane(memory, lane);
    }
    if (memory->slots) device->free_pinned(device, memory->slots);
    for (size_t i = 0; i < ND_COPY_STREAMS; i++)
        if (memory->copy_streams[i]) device->close_stream(memory->copy_streams[i]);
    pthread_mutex_destroy(&memory->lock);
}

void nd_memory_trim(nd_memory *memory)
{
    uint64_t before = memory->freed_by_last_trim;
    const uint64_t freed = memory->host.refunded;
    if (freed - before >= WORTH_TRIMMING &&
        atomic_compare_exchange_strong(&memory->freed_by_last_trim, &before, freed))
        malloc_trim(0);
}

void nd_memory_tidy(nd_memory *memory)
{
    memory->device->tidy(memory->device);
    nd_memory_trim(memory);
    if (nd_now() < memory->next_trim) return;
    malloc_trim(0);
    memory->next_trim = nd_now() + TRIM_SECONDS;
}

nd_status nd_heap_charge_paged(nd_heap *heap, uint64_t bytes)
{
    ND_TRY(nd_account_charge(&heap->memory->paged, bytes));
    const nd_status st = nd_account_charge(&heap->host, bytes);
    if (st.code) nd_account_refund(&heap->memory->paged, bytes);
    return st;
}

void nd_heap_refund_paged(nd_heap *heap, uint64_t bytes)
{
    nd_account_refund(&heap->host, bytes);
    nd_account_refund(&heap->memory->paged, bytes);
}

uint64_t nd_heap_paged_room(const nd_heap *heap)
{
    const uint64_t all = nd_account_room(&heap->memory->paged), own = nd_account_room(&heap->host);
    return ND_MIN(all, own);
}

void *nd_memory_take_slot(nd_memory *memory)
{
    pthread_mutex_lock(&memory->lock);
    void *slot = memory->idle_slot_count ? memory->idle_slots[--memory->idle_slot_count] : NULL;
    pthread_mutex_unlock(&memory->lock);
    return slot;
}

void nd_memory_give_slot(nd_memory *memory, void *slot)
{
    pthread_mutex_lock(&memory->lock);
    memory->idle_slots[memory->idle_slot_count++] = slot;
    pthread_mutex_unlock(&memory->lock);
}

nd_status nd_memory_take_lane(nd_memory *memory, nd_lane **out)
{
    pthread_mutex_lock(&memory->lock);
    nd_lane *lane = memory->idle_lanes;
    if (lane) memory->idle_lanes = lane->next;
    pthread_mutex_unlock(&memory->lock);

    if (!lane) ND_TRY(make_lane(memory, &lane));
    lane->stream = memory->copy_streams[memory->lanes_taken++ % ND_COPY_STREAMS];
    *out = lane;
    return nd_ok();
}

void nd_memory_give_lane(nd_memory *memory, nd_lane *lane)
{
    if (!lane) return;
    pthread_mutex_lock(&memory->lock);
    lane->next = memory->idle_lanes;
    memory->idle_lanes = lane;
    pthread_mutex_unlock(&memory->lock);
}
