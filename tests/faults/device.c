/* Hooks in the device's table. With NUMD_TEST_CANARY, all memory that the daemon takes uncleared is
 * first filled with that byte, which stands for another client's data. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/device/cpu_memory.h"
#include "server/core/memory.h"
#include "tests/faults/faults.h"

__typeof__(nd_device_open) __real_nd_device_open, __wrap_nd_device_open;
__typeof__(nd_cpu_memory_alloc) __real_nd_cpu_memory_alloc, __wrap_nd_cpu_memory_alloc;
__typeof__(nd_memory_take_cell) __real_nd_memory_take_cell, __wrap_nd_memory_take_cell;
__typeof__(nd_memory_take_bounce) __real_nd_memory_take_bounce, __wrap_nd_memory_take_bounce;
__typeof__(nd_memory_give_bounce) __real_nd_memory_give_bounce, __wrap_nd_memory_give_bounce;

static nd_device real;        /* the table as it was */
static nd_stream *own_stream; /* for canaries and the illegal access */
static pthread_mutex_t own_stream_lock = PTHREAD_MUTEX_INITIALIZER;
static int canary = -1;
static _Atomic int64_t blocks;
static atomic_bool broken;

static nd_status check_unbroken(void)
{
    return broken ? nd_fail(ND_DEVICE_ERROR, "the device was broken on purpose") : nd_ok();
}

static nd_status allow(const char *function)
{
    ND_TRY(check_unbroken());
    if (!faults_strike(function, ENOMEM)) return nd_ok();
    return nd_fail(ND_OUT_OF_MEMORY, "%s failed on purpose", function);
}

/* ---- Memory ---- */

static nd_status hand_out(void *memory, size_t bytes)
{
    blocks++;
    if (canary < 0) return nd_ok();
    pthread_mutex_lock(&own_stream_lock);
    if (real.fill(own_stream, memory, canary, bytes).code || real.wait(own_stream).code) abort();
    pthread_mutex_unlock(&own_stream_lock);
    return nd_ok();
}

static nd_status hooked_alloc(nd_device *device, size_t bytes, void **out)
{
    ND_TRY(allow("alloc"));
    ND_TRY(real.alloc(device, bytes, out));
    return hand_out(*out, bytes);
}

static nd_status hooked_alloc_paged(nd_device *device, size_t bytes, void **out)
{
    ND_TRY(allow("alloc_paged"));
    ND_TRY(real.alloc_paged(device, bytes, out));
    return hand_out(*out, bytes);
}

static void hooked_free(nd_device *device, void *memory)
{
    blocks -= memory != NULL;
    real.free(device, memory);
}

static nd_status hooked_alloc_pinned(nd_device *device, size_t bytes, void **out)
{
    ND_TRY(allow("alloc_pinned"));
    ND_TRY(real.alloc_pinned(device, bytes, out));
    if (canary >= 0) memset(*out, canary, bytes);
    return nd_ok();
}

static nd_status hooked_alloc_shared(nd_stream *stream, size_t bytes, nd_shared *out)
{
    ND_TRY(allow("alloc_shared"));
    ND_TRY(real.alloc_shared(stream, bytes, out));
    blocks++;
    return nd_ok();
}

static void hooked_free_shared(nd_device *device, const nd_shared *shared)
{
    blocks--;
    real.free_shared(device, shared);
}

static nd_status hooked_export_shared(nd_device *device, const nd_shared *shared, int *descriptor)
{
    ND_TRY(allow("export_shared"));
    return real.export_shared(device, shared, descriptor);
}

/* Hosted blocks, cells and bounce buffers go from client to client without passing the device. */

nd_status __wrap_nd_cpu_memory_alloc(size_t bytes, void **out)
{
    ND_TRY(__real_nd_cpu_memory_alloc(bytes, out));
    if (canary >= 0) memset(*out, canary, bytes);
    return nd_ok();
}

void *__wrap_nd_memory_take_cell(nd_memory *memory)
{
    void *cell = __real_nd_memory_take_cell(memory);
    if (cell && canary >= 0) memset(cell, canary, ND_CELL_BYTES);
    return cell;
}

nd_status __wrap_nd_memory_take_bounce(nd_memory *memory, nd_bounce **out)
{
    ND_TRY(allow("nd_memory_take_bounce"));
    ND_TRY(__real_nd_memory_take_bounce(memory, out));
    if (canary >= 0) memset((*out)->bytes, canary, 2 * ND_BOUNCE_HALF);
    faults_note_transfer(true);
    return nd_ok();
}

void __wrap_nd_memory_give_bounce(nd_memory *memory, nd_bounce *bounce)
{
    if (bounce) faults_note_transfer(false);
    __real_nd_memory_give_bounce(memory, bounce);
}

int64_t faults_device_blocks(void)
{
    return blocks;
}

/* ---- Streams and events ---- */

static nd_status hooked_open_stream(nd_device *device, nd_stream **out)
{
    ND_TRY(allow("open_stream"));
    return real.open_stream(device, out);
}

static nd_status hooked_open_event(nd_device *device, nd_event **out)
{
    ND_TRY(allow("open_event"));
    return real.open_event(device, out);
}

static nd_status hooked_copy(nd_stream *stream, void *dst, const void *src, size_t bytes)
{
    ND_TRY(check_unbroken());
    return real.copy(stream, dst, src, bytes);
}

static nd_status hooked_wait(nd_stream *stream)
{
    ND_TRY(real.wait(stream));
    return check_unbroken();
}

static nd_status hooked_wait_event(nd_device *device, nd_event *event)
{
    ND_TRY(real.wait_event(device, event));
    return check_unbroken();
}

/* ---- The device ---- */

bool faults_lacks(const char *feature)
{
    const char *lacking = getenv("NUMD_TEST_LACKS");
    return lacking && strstr(lacking, feature);
}

static bool hooked_healthy(nd_device *device)
{
    return !broken && real.healthy(device);
}

void faults_break_device(void)
{
#ifdef FAULTS_HAVE_CARD
    if (real.backend == ND_BACKEND_CUDA) {
        faults_touch_nowhere(own_stream);
        real.wait(own_stream);
        return;
    }
#endif
    broken = true;
}

static void hooked_close(nd_device *device)
{
    real.close_stream(own_stream);
    real.close(device);
}

nd_status __wrap_nd_device_open(nd_backend backend, int ordinal, nd_device **out)
{
    const char *byte = getenv("NUMD_TEST_CANARY");
    if (byte) canary = (uint8_t)strtol(byte, NULL, 0);
    ND_TRY(__real_nd_device_open(backend, ordinal, out));
    nd_device *device = *out;
    /* A card is left to find this out for itself, through the hooks in card.c. */
    if (backend == ND_BACKEND_CPU && (faults_lacks("vmm") || faults_lacks("descriptors"))) {
        device->shared_kind = NULL;
        device->shared_granule = 0;
    }
    real = *device;
    const nd_status st = real.open_stream(device, &own_stream);
    if (st.code) {
        real.close(device);
        return st;
    }
    device->alloc = hooked_alloc;
    device->alloc_paged = hooked_alloc_paged;
    device->free = hooked_free;
    device->alloc_pinned = hooked_alloc_pinned;
    device->alloc_shared = hooked_alloc_shared;
    device->free_shared = hooked_free_shared;
    device->export_shared = hooked_export_shared;
    device->open_stream = hooked_open_stream;
    device->open_event = hooked_open_event;
    device->copy = hooked_copy;
    device->wait = hooked_wait;
    device->healthy = hooked_healthy;
    device->close = hooked_close;
    device->wait_event = hooked_wait_event;
    faults_hook_waits(device);
    return nd_ok();
}
