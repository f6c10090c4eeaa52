#include "server/core/memory.h"

#include <malloc.h>
#include <stdlib.h>

#include "common/clock.h"

/* Pinning takes a millisecond or so; this many transfers at once never pay for it. */
enum { BOUNCE_BUFFERS_AT_START = 32 };

/* Small allocations leave free pages amid the arenas, which only a trim gives back. Those cost page
 * faults at their next use, so a trim waits until this much has been freed, or for this long. */
#define WORTH_TRIMMING (8 * ND_MIB)
#define TRIM_SECONDS 5

static void destroy_bounce(nd_memory *memory, nd_bounce *bounce)
{
    nd_device *device = memory->device;
    for (size_t half = 0; half < 2; half++)
        device->close_event(device, bounce->copied[half]);
    if (bounce->bytes) device->free_pinned(device, bounce->bytes);
    free(bounce);
}

static nd_status make_bounce(nd_memory *memory, nd_bounce **out)
{
    nd_bounce *bounce = calloc(1, sizeof *bounce);
    if (!bounce) return nd_no_host_memory();
    nd_device *device = memory->device;
    void *bytes = NULL;
    nd_status st = device->open_event(device, &bounce->copied[0]);
    if (!st.code) st = device->open_event(device, &bounce->copied[1]);
    if (!st.code) st = device->alloc_pinned(device, 2 * ND_BOUNCE_HALF, &bytes);
    if (st.code) {
        destroy_bounce(memory, bounce);
        return st;
    }
    bounce->bytes = bytes;
    *out = bounce;
    return st;
}

static nd_status pin_memory(nd_memory *memory)
{
    nd_device *device = memory->device;
    for (size_t i = 0; i < ND_COPY_STREAMS; i++)
        ND_TRY(device->open_stream(device, &memory->copy_streams[i]));

    void *cells;
    ND_TRY(device->alloc_pinned(device, ND_CELL_COUNT * ND_CELL_BYTES, &cells));
    memory->cells = cells;
    for (size_t i = 0; i < ND_CELL_COUNT; i++)
        nd_memory_give_cell(memory, memory->cells + i * ND_CELL_BYTES);

    for (size_t i = 0; i < BOUNCE_BUFFERS_AT_START; i++) {
        nd_bounce *bounce;
        ND_TRY(make_bounce(memory, &bounce));
        nd_memory_give_bounce(memory, bounce);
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
                  .remedy = "try again when others hold less",
                  .reclaimers = {&memory->area_reclaimer}},
        .host = {.limit = limits->host_memory,
                 .refusal = ND_BUSY,
                 .name = "the host memory for all clients (--host-memory)",
                 .remedy = "try again when less is in use",
                 .reclaimers = {&memory->area_reclaimer, &memory->image_reclaimer}},
        .paged = {.limit = limits->host_memory / 4 * 3,
                  .refusal = ND_OUT_OF_MEMORY,
                  .name =
                      "the room for paged state and checkpoints (three quarters of --host-memory)",
                  .remedy = "raise that, or use 8-bit state",
                  .reclaimers = {&memory->image_reclaimer}},
        .descriptors = {.limit = limits->slab_descriptors,
                        .refusal = ND_OUT_OF_MEMORY,
                        .name = "the room for slabs",
                        .remedy = "raise the daemon's limit on open files"},
        .area_freeing = PTHREAD_MUTEX_INITIALIZER,
        .area_lock = PTHREAD_MUTEX_INITIALIZER,
        .slab_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .let_go = PTHREAD_COND_INITIALIZER,
    };
    return device->backend == ND_BACKEND_CPU ? nd_ok() : pin_memory(memory);
}

void nd_memory_close(nd_memory *memory)
{
    nd_device *device = memory->device;
    while (memory->idle_bounces) {
        nd_bounce *bounce = memory->idle_bounces;
        memory->idle_bounces = bounce->next;
        destroy_bounce(memory, bounce);
    }
    if (memory->cells) device->free_pinned(device, memory->cells);
    for (size_t i = 0; i < ND_COPY_STREAMS; i++)
        if (memory->copy_streams[i]) device->close_stream(memory->copy_streams[i]);
    pthread_cond_destroy(&memory->let_go);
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

nd_status nd_memory_charge_paged(nd_memory *memory, nd_account *host, uint64_t bytes)
{
    ND_TRY(nd_account_charge(&memory->paged, bytes));
    const nd_status st = nd_account_charge(host, bytes);
    if (st.code) nd_account_refund(&memory->paged, bytes);
    return st;
}

void nd_memory_refund_paged(nd_memory *memory, nd_account *host, uint64_t bytes)
{
    nd_account_refund(host, bytes);
    nd_account_refund(&memory->paged, bytes);
}

uint64_t nd_heap_paged_room(const nd_heap *heap)
{
    const uint64_t all = nd_account_room(&heap->memory->paged), own = nd_account_room(&heap->host);
    return ND_MIN(all, own);
}

void *nd_memory_take_cell(nd_memory *memory)
{
    pthread_mutex_lock(&memory->lock);
    void *cell = memory->idle_cell_count ? memory->idle_cells[--memory->idle_cell_count] : NULL;
    pthread_mutex_unlock(&memory->lock);
    return cell;
}

void nd_memory_give_cell(nd_memory *memory, void *cell)
{
    pthread_mutex_lock(&memory->lock);
    memory->idle_cells[memory->idle_cell_count++] = cell;
    pthread_mutex_unlock(&memory->lock);
}

nd_stream *nd_memory_copy_stream(nd_memory *memory)
{
    return memory->copy_streams[memory->next_copy_stream++ % ND_COPY_STREAMS];
}

nd_status nd_memory_take_bounce(nd_memory *memory, nd_bounce **out)
{
    pthread_mutex_lock(&memory->lock);
    nd_bounce *bounce = memory->idle_bounces;
    if (bounce) memory->idle_bounces = bounce->next;
    pthread_mutex_unlock(&memory->lock);

    if (!bounce) ND_TRY(make_bounce(memory, &bounce));
    bounce->stream = nd_memory_copy_stream(memory);
    *out = bounce;
    return nd_ok();
}

void nd_memory_give_bounce(nd_memory *memory, nd_bounce *bounce)
{
    if (!bounce) return;
    pthread_mutex_lock(&memory->lock);
    bounce->next = memory->idle_bounces;
    memory->idle_bounces = bounce;
    pthread_mutex_unlock(&memory->lock);
}
