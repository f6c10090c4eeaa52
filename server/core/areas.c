#include "server/core/areas.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "common/clock.h"
#include "common/parse.h"
#include "kernels/device/cpu_memory.h"

#define IDLE_SECONDS 10
/* A client's areas may take one part in so many of its quota, and of its share of the host. */
#define SHARE 8
/* Each area has a lease, and the map socket has room for only so many of those. */
#define MOST_AREAS_OF_A_CLIENT 64
/* The driver holds up the daemon's other threads while it pins, so it gets little at a time. */
#define PIECE_BYTES (4 * ND_MIB)

struct nd_area {
    nd_heap *heap;
    bool on_device;
    uint64_t bytes;
    nd_id id;
    nd_part *part;

    /* For whoever has taken it. */
    uint64_t pinned;   /* so many bytes from its start */
    nd_event *copied;  /* NULL until the first copy that needs it */
    nd_stream *stream; /* borrowed; NULL unless a copy may be under way */

    /* The memory's area_lock guards these. */
    bool taken;
    double idle_since;
    LIST_ENTRY(nd_area) link;
};

static char *data_of(const nd_area *area)
{
    return nd_part_data(area->part);
}

static const nd_account *account_for(const nd_heap *heap, bool on_device)
{
    return on_device ? &heap->account : &heap->host;
}

/* ---- Freeing ---- */

static void free_area(nd_area *area)
{
    nd_device *device = area->heap->memory->device;
    for (uint64_t at = 0; at < area->pinned; at += PIECE_BYTES)
        device->unpin(device, data_of(area) + at);
    if (area->copied) device->close_event(device, area->copied);
    if (area->part) nd_part_drop(area->part);
    free(area);
}

typedef bool area_test(const nd_area *area, const void *context);

/* Frees the area that has been idle longest among those that pass the test, if there is one. */
static bool free_oldest(nd_memory *memory, area_test *passes, const void *context)
{
    nd_area *area, *oldest = NULL;
    /* Requests go on taking areas meanwhile. But a client that is being closed must wait for the
     * refunds to its accounts, and so must a charge that needs their room. */
    pthread_mutex_lock(&memory->area_freeing);
    pthread_mutex_lock(&memory->area_lock);
    LIST_FOREACH (area, &memory->areas, link)
        if (!area->taken && (!oldest || area->idle_since < oldest->idle_since) &&
            passes(area, context))
            oldest = area;
    if (oldest) LIST_REMOVE(oldest, link);
    pthread_mutex_unlock(&memory->area_lock);
    if (oldest) free_area(oldest);
    memory->areas_freed += oldest != NULL;
    pthread_mutex_unlock(&memory->area_freeing);
    return oldest != NULL;
}

static bool is_unwanted(const nd_area *area, const void *now)
{
    return *(const double *)now - area->idle_since > IDLE_SECONDS ||
           !nd_part_may_be_mapped(area->part);
}

static bool belongs_to(const nd_area *area, const void *heap)
{
    return area->heap == heap;
}

static bool is_charged_to(const nd_area *area, const void *account)
{
    const nd_account *own = account_for(area->heap, area->on_device);
    return account == own || account == own->parent;
}

void nd_areas_tidy(nd_memory *memory)
{
    const double now = nd_now();
    while (free_oldest(memory, is_unwanted, &now))
        continue;
}

void nd_areas_clear(nd_heap *heap)
{
    while (free_oldest(heap->memory, belongs_to, heap))
        continue;
}

bool nd_areas_reclaim(void *memory, const nd_account *account)
{
    const uint64_t freed = ((nd_memory *)memory)->areas_freed;
    free_oldest(memory, is_charged_to, account);
    /* Another thread may have been freeing the last one, which makes room all the same. */
    return ((nd_memory *)memory)->areas_freed != freed;
}

/* ---- Making ---- */

uint64_t nd_areas_limit(const nd_heap *heap, bool on_device)
{
    if (on_device && !heap->memory->device->shared_granule) return 0;
    return account_for(heap, on_device)->limit / SHARE;
}

/* Lists the area as taken, so that it counts against the limits while its memory is being made. */
static nd_status enlist(nd_area *fresh)
{
    nd_memory *memory = fresh->heap->memory;
    const uint64_t limit = nd_areas_limit(fresh->heap, fresh->on_device);
    uint64_t bytes = fresh->bytes, count = 1;
    nd_area *area;
    pthread_mutex_lock(&memory->area_lock);
    LIST_FOREACH (area, &memory->areas, link) {
        if (area->heap != fresh->heap) continue;
        count++;
        if (area->on_device == fresh->on_device) bytes += area->bytes;
    }
    const bool fits = bytes <= limit && count <= MOST_AREAS_OF_A_CLIENT;
    if (fits) LIST_INSERT_HEAD(&memory->areas, fresh, link);
    pthread_mutex_unlock(&memory->area_lock);
    if (fits) return nd_ok();
    return nd_fail(ND_QUOTA_EXCEEDED,
                   "the client may have %d staging areas, with %s of the %s's memory in all; send "
                   "the tensors instead",
                   MOST_AREAS_OF_A_CLIENT, nd_size_show(limit).text,
                   fresh->on_device ? "device" : "host");
}

static nd_status carve(nd_area *area)
{
    nd_heap *heap = area->heap;
    /* A charge that did not fit would free other areas or checkpoints, which is not worth it. */
    if (area->bytes > nd_account_room(account_for(heap, area->on_device)))
        return nd_fail(ND_OUT_OF_MEMORY,
                       "there is no room for a staging area of %s; send the tensors instead",
                       nd_size_show(area->bytes).text);
    /* Clearing the memory takes a stream, and the client's own is only for whoever has the turn. */
    nd_device *device = area->on_device ? heap->memory->device : nd_serial_cpu();
    nd_stream *stream;
    ND_TRY(device->open_stream(device, &stream));
    const nd_status st = nd_part_carve_alone(heap, stream, area->bytes, &area->part);
    device->close_stream(stream);
    return st;
}

nd_status nd_area_offer(nd_heap *heap, bool on_device, uint64_t bytes, nd_mapping *out)
{
    nd_memory *memory = heap->memory;
    nd_areas_tidy(memory); /* The caller may have just let go of a smaller one. */
    nd_area *area = malloc(sizeof *area);
    if (!area) return nd_no_host_memory();
    *area = (nd_area){heap, on_device, (uint64_t)nd_round_up((int64_t)bytes, ND_HUGE_PAGE),
                      .taken = true};
    nd_status st = enlist(area);
    if (st.code) {
        free(area);
        return st;
    }
    st = carve(area);
    if (!st.code) st = nd_part_issue_ticket(area->part, out);

    pthread_mutex_lock(&memory->area_lock);
    if (st.code)
        LIST_REMOVE(area, link);
    else
        area->id = out->slab;
    pthread_mutex_unlock(&memory->area_lock);
    if (st.code)
        free_area(area);
    else
        nd_area_give_back(area);
    return st;
}

/* ---- Using ---- */

nd_status nd_area_take(nd_heap *heap, const char *id, nd_area **out)
{
    nd_area *area;
    pthread_mutex_lock(&heap->memory->area_lock);
    LIST_FOREACH (area, &heap->memory->areas, link)
        if (area->heap == heap && !area->taken && !strcmp(area->id.text, id)) break;
    if (area) area->taken = true;
    pthread_mutex_unlock(&heap->memory->area_lock);
    *out = area;
    if (area) return nd_ok();
    nd_status st = nd_fail(ND_CONFLICT,
                           "the staging area \"%.40s\" is gone or is serving another request; send "
                           "the tensors instead",
                           id);
    nd_status_add_detail(&st, "staging", 1);
    return st;
}

void nd_area_give_back(nd_area *area)
{
    if (!area) return;
    nd_area_wait(area);
    nd_memory *memory = area->heap->memory;
    pthread_mutex_lock(&memory->area_lock);
    area->taken = false;
    area->idle_since = nd_now();
    pthread_mutex_unlock(&memory->area_lock);
}

uint64_t nd_area_bytes(const nd_area *area)
{
    return area->bytes;
}

char *nd_area_device_data(const nd_area *area)
{
    return area->on_device ? data_of(area) : NULL;
}

/* Pages are pinned when a copy first needs them, so a caller that cannot map the area, or uses
 * little of it, costs little. Pages that cannot be pinned are only copied more slowly. */
static void pin_up_to(nd_area *area, uint64_t end)
{
    nd_device *device = area->heap->memory->device;
    while (area->pinned < end) {
        char *piece = data_of(area) + area->pinned;
        const size_t bytes = ND_MIN(PIECE_BYTES, area->bytes - area->pinned);
        /* The page faults are most of the cost, and here they hold up nobody else. */
        madvise(piece, bytes, MADV_POPULATE_WRITE);
        if (!device->pin(device, piece, bytes)) return;
        area->pinned += bytes;
    }
}

static nd_status need_stream(nd_area *area)
{
    nd_memory *memory = area->heap->memory;
    if (!area->copied) ND_TRY(memory->device->open_event(memory->device, &area->copied));
    if (!area->stream) area->stream = nd_memory_copy_stream(memory);
    return nd_ok();
}

/* Copies between the area from `at` on, and the block's memory at dst or src. */
static nd_status copy(nd_area *area, uint64_t at, const nd_block *block, char *dst, const char *src,
                      uint64_t bytes)
{
    const bool is_on_card =
        area->on_device && area->heap->memory->device->backend != ND_BACKEND_CPU;
    if (bytes == 0) return nd_ok();
    if (block->on_host && !is_on_card) {
        memcpy(dst, src, bytes);
        return nd_ok();
    }
    ND_TRY(need_stream(area));
    if (is_on_card) return nd_stream_copy(area->stream, dst, src, bytes);
    /* The driver cannot copy across two pieces. */
    for (uint64_t done = 0, span; done < bytes; done += span) {
        span = ND_MIN(bytes - done, PIECE_BYTES - (at + done) % PIECE_BYTES);
        pin_up_to(area, at + done + span);
        ND_TRY(nd_stream_copy(area->stream, dst + done, src + done, span));
    }
    return nd_ok();
}

nd_status nd_area_read(nd_area *area, uint64_t at, nd_block *block)
{
    return copy(area, at, block, block->data, data_of(area) + at, block->bytes);
}

nd_status nd_area_write(nd_area *area, uint64_t at, const nd_block *block, uint64_t offset,
                        uint64_t bytes)
{
    return copy(area, at, block, data_of(area) + at, (const char *)block->data + offset, bytes);
}

nd_status nd_area_wait(nd_area *area)
{
    nd_stream *stream = area->stream;
    if (!stream) return nd_ok();
    area->stream = NULL;
    ND_TRY(stream->device->mark(stream, area->copied));
    return stream->device->wait_event(stream->device, area->copied);
}
