/* The back-end seam: memory, streams and events, on a CUDA card or on the host's own cores.
 *
 * Any thread may use a device. Work on a stream runs in order and may still be running when the
 * call that queued it returns; on the CPU it is done by then. Nothing here stops the whole device
 * but opening and closing it, freeing pinned memory, and freeing on a card that has no pools. */
#pragma once

#include "common/status.h"

ND_BEGIN_C

typedef enum { ND_BACKEND_CPU, ND_BACKEND_CUDA } nd_backend;

typedef enum { ND_LOW, ND_NORMAL, ND_HIGH, ND_PRIORITY_COUNT } nd_priority;

typedef struct nd_device nd_device;
typedef struct nd_event nd_event;
typedef struct nd_thread_pool nd_thread_pool;

/* Back ends extend this with their own handles. */
typedef struct {
    nd_device *device;
    bool urgent; /* its waits spin for longer before they block; whoever sets this clears it */
    /* NULL, or a flag that another thread sets to cancel the work being queued. Whoever sets this
     * pointer clears it. */
    const int *cancelled;
} nd_stream;

/* Device memory that another process can map, given its descriptor. */
typedef struct {
    void *data;
    size_t bytes;
    uint64_t handle; /* the back end's */
} nd_shared;

/* A back end is this table plus its facts, and extends it with its own state. */
struct nd_device {
    nd_backend backend;
    bool asynchronous; /* work on a stream can outlast the call that queued it */
    char name[128];
    uint64_t memory;  /* bytes that it is sensible to hand out */
    int processors;   /* multiprocessors, or cores */
    int capability;   /* 90 for compute capability 9.0; 0 on the CPU */
    int f64_slowness; /* 1 where f64 has half the rate of f32, as on an H100; 32 on a gaming card */
    size_t shared_per_block; /* the most shared memory that a thread block can have */
    /* A device that cannot map has NULL and 0 here, and alloc_shared must not be called on it. */
    const char *shared_kind; /* what its descriptors are: "cuda_vmm" or "memfd" */
    size_t shared_granule;
    char uuid[48];               /* of a GPU */
    nd_thread_pool *thread_pool; /* on the CPU only, and optional */

    /* Not cleared; aligned to 256 bytes. Usable at once, on any stream. bytes is above 0. */
    nd_status (*alloc)(nd_device *device, size_t bytes, void **out);
    /* The same, in host memory that kernels address across the bus, and only they. */
    nd_status (*alloc_paged)(nd_device *device, size_t bytes, void **out);
    /* For both. No work that uses the memory may be left unfinished. */
    void (*free)(nd_device *device, void *memory);
    /* Host memory that copies reach at full speed, and that kernels can address too. */
    nd_status (*alloc_pinned)(nd_device *device, size_t bytes, void **out);
    /* Waits for the whole device, so it is for shutdown only. */
    void (*free_pinned)(nd_device *device, void *memory);

    /* Makes the caller's own pages as fast to copy as pinned memory, or returns false. A copy must
     * stay within what one call pinned. Both are NULL on a device that has no need of them. */
    bool (*pin)(nd_device *device, void *memory, size_t bytes);
    void (*unpin)(nd_device *device, void *memory);

    /* Zeroed, by the time it returns. bytes is a multiple of shared_granule. The memory lasts until
     * it is freed and every other process has let go of it too. */
    nd_status (*alloc_shared)(nd_stream *stream, size_t bytes, nd_shared *out);
    void (*free_shared)(nd_device *device, const nd_shared *shared);
    /* The caller closes the descriptor. */
    nd_status (*export_shared)(nd_device *device, const nd_shared *shared, int *descriptor);

    nd_status (*open_stream)(nd_device *device, nd_stream **out);
    /* The stream must be idle. */
    void (*close_stream)(nd_stream *stream);
    /* Whose thread blocks start first when streams compete; ND_NORMAL once opened. The stream must
     * be idle. The CPU has no priorities. */
    nd_status (*set_priority)(nd_stream *stream, nd_priority priority);
    /* In any direction; the ranges must not overlap. */
    nd_status (*copy)(nd_stream *stream, void *dst, const void *src, size_t bytes);
    nd_status (*fill)(nd_stream *stream, void *dst, uint8_t byte, size_t bytes);
    nd_status (*wait)(nd_stream *stream);

    nd_status (*open_event)(nd_device *device, nd_event **out);
    void (*close_event)(nd_device *device, nd_event *event);
    /* Marks the work queued so far, for wait_event. An event never marked counts as reached. */
    nd_status (*mark)(nd_stream *stream, nd_event *event);
    nd_status (*wait_event)(nd_device *device, nd_event *event);

    /* Now and then, off any request's path: gives back memory that was kept for reuse. */
    void (*tidy)(nd_device *device);
    /* False for good after a fault that only a new process can cure. Never waits. */
    bool (*healthy)(nd_device *device);
    void (*close)(nd_device *device);
};

/* The caller ends *out with its close. ordinal picks the card; the CPU ignores it. */
nd_status nd_device_open(nd_backend backend, int ordinal, nd_device **out);
/* Returns the CPU back end without a thread pool, so that it computes on its caller's thread alone.
 * It is always there, beside whichever device is open, and is never closed. */
nd_device *nd_serial_cpu(void);
/* "cpu" or "cuda". */
const char *nd_backend_name(nd_backend backend);
/* "low", "normal" or "high". */
const char *nd_priority_name(nd_priority priority);
/* The bytes of host memory that this process may use, within the limits of its cgroups. */
uint64_t nd_host_memory(void);

static inline nd_status nd_stream_copy(nd_stream *stream, void *dst, const void *src, size_t bytes)
{
    return bytes ? stream->device->copy(stream, dst, src, bytes) : nd_ok();
}

static inline nd_status nd_stream_fill(nd_stream *stream, void *dst, uint8_t byte, size_t bytes)
{
    return bytes ? stream->device->fill(stream, dst, byte, bytes) : nd_ok();
}

static inline nd_status nd_stream_wait(nd_stream *stream)
{
    return stream->device->wait(stream);
}

/* Once this is true, it stays true for the rest of the work. */
static inline bool nd_stream_is_cancelled(const nd_stream *stream)
{
    return stream->cancelled && __atomic_load_n(stream->cancelled, __ATOMIC_RELAXED);
}

/* Long work asks this between its launches or chunks, and passes a failure straight up. Its outputs
 * are then unfinished, and what it has already queued still runs. */
static inline nd_status nd_stream_check_cancelled(const nd_stream *stream)
{
    if (!nd_stream_is_cancelled(stream)) return nd_ok();
    return nd_fail(ND_CONFLICT, "the work was cancelled");
}

/* Picks a kernel family's table for a device. A build without CUDA never names the second. */
#ifdef ND_HAVE_CUDA
#define ND_FOR_BACKEND(device, cpu, cuda) ((device)->backend == ND_BACKEND_CUDA ? (cuda) : (cpu))
#else
#define ND_FOR_BACKEND(device, cpu, cuda) ((void)(device), (cpu))
#endif

ND_END_C
