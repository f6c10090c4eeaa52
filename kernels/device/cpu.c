/* The host as a device. Work is done by the thread that asks for it, so waits have nothing to do.
 */
#include <errno.h>
#include <fcntl.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/parse.h"
#include "kernels/device/backends.h"
#include "kernels/device/cgroup.h"
#include "kernels/device/cpu_memory.h"
#include "kernels/device/thread_pool.h"

/* For how long a freed block is kept for reuse. */
#define LULL_SECONDS 1.0

static nd_status cpu_alloc(nd_device *device, size_t bytes, void **out)
{
    (void)device;
    return nd_cpu_memory_alloc(bytes, out);
}

static void cpu_free(nd_device *device, void *memory)
{
    (void)device;
    nd_cpu_memory_free(memory);
}

static nd_status cpu_alloc_shared(nd_stream *stream, size_t bytes, nd_shared *out)
{
    (void)stream;
    nd_cpu_memory_release(0); /* A slab cannot use those blocks, but takes the same budget. */
    /* Sealed, because a process that shrank the file would have the daemon die of SIGBUS. */
    const int fd = memfd_create("numd", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    const bool sized = fd >= 0 && !ftruncate(fd, (off_t)bytes) &&
                       !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL);
    void *data = sized ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
    if (data == MAP_FAILED) {
        const nd_status st = nd_fail(ND_OUT_OF_MEMORY, "the host cannot share %s more: %s",
                                     nd_size_show(bytes).text, strerror(errno));
        if (fd >= 0) close(fd);
        return st;
    }
    madvise(data, bytes, MADV_HUGEPAGE);
    *out = (nd_shared){data, bytes, (uint64_t)fd};
    return nd_ok();
}

static void cpu_free_shared(nd_device *device, const nd_shared *shared)
{
    (void)device;
    munmap(shared->data, shared->bytes);
    close((int)shared->handle);
}

static nd_status cpu_export_shared(nd_device *device, const nd_shared *shared, int *descriptor)
{
    (void)device;
    *descriptor = fcntl((int)shared->handle, F_DUPFD_CLOEXEC, 0);
    if (*descriptor >= 0) return nd_ok();
    return nd_fail(ND_BUSY, "the memory cannot be passed on: %s", strerror(errno));
}

static nd_status cpu_open_stream(nd_device *device, nd_stream **out)
{
    *out = malloc(sizeof **out);
    if (!*out) return nd_no_host_memory();
    **out = (nd_stream){device};
    return nd_ok();
}

static void cpu_close_stream(nd_stream *stream)
{
    free(stream);
}

static nd_status cpu_set_priority(nd_stream *stream, nd_priority priority)
{
    (void)stream, (void)priority;
    return nd_ok();
}

static nd_status cpu_copy(nd_stream *stream, void *dst, const void *src, size_t bytes)
{
    (void)stream;
    memcpy(dst, src, bytes);
    return nd_ok();
}

/* A long fill can be cancelled part way. A copy cannot, since it may be what commits a result. */
static nd_status cpu_fill(nd_stream *stream, void *dst, uint8_t byte, size_t bytes)
{
    const size_t chunk = 64 * ND_MIB;
    for (size_t at = 0; at < bytes; at += chunk) {
        if (at) ND_TRY(nd_stream_check_cancelled(stream));
        memset((char *)dst + at, byte, ND_MIN(bytes - at, chunk));
    }
    return nd_ok();
}

static nd_status cpu_wait(nd_stream *stream)
{
    (void)stream;
    return nd_ok();
}

static nd_status cpu_open_event(nd_device *device, nd_event **out)
{
    (void)device;
    *out = NULL;
    return nd_ok();
}

static void cpu_close_event(nd_device *device, nd_event *event)
{
    (void)device, (void)event;
}

static nd_status cpu_mark(nd_stream *stream, nd_event *event)
{
    (void)stream, (void)event;
    return nd_ok();
}

static nd_status cpu_wait_event(nd_device *device, nd_event *event)
{
    (void)device, (void)event;
    return nd_ok();
}

static void cpu_tidy(nd_device *device)
{
    (void)device;
    nd_cpu_memory_release(LULL_SECONDS);
}

static bool cpu_healthy(nd_device *device)
{
    (void)device;
    return true;
}

static void cpu_close(nd_device *device)
{
    nd_thread_pool_stop(device->thread_pool);
    nd_cpu_memory_release(0);
    free(device);
}

/* Leaves the name as it is where Linux gives none. */
static void read_name(nd_device *device)
{
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file) return;
    _Static_assert(sizeof device->name == 128, "the format has the same size");
    for (char line[256]; fgets(line, sizeof line, file);)
        if (sscanf(line, "model name : %127[^\n]", device->name) == 1) break;
    fclose(file);
}

uint64_t nd_host_memory(void)
{
    const uint64_t installed = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    const uint64_t allowed = nd_cgroup_read("").memory;
    return ND_MIN(installed, allowed);
}

uint64_t nd_host_memory_for_device(void)
{
    /* Linux grants more than it has and kills later, so the limit has to come from here. */
    return nd_host_memory() / 2;
}

/* OpenMP counts the cores that the process may run on, but knows nothing of a quota of their time.
 * Threads beyond the quota would use it up early in each period, and then all be stopped. */
int nd_host_cores(void)
{
    const uint64_t wanted = (uint64_t)omp_get_max_threads();
    const uint64_t allowed = getenv("OMP_NUM_THREADS") ? wanted : nd_cgroup_read("").cores;
    return (int)ND_MIN(wanted, allowed);
}

static nd_device serial = {
    .backend = ND_BACKEND_CPU,
    .name = "host processor",
    .processors = 1,
    .shared_kind = "memfd",
    .shared_granule = ND_HUGE_PAGE,
    .alloc = cpu_alloc,
    .alloc_paged = cpu_alloc,
    .free = cpu_free,
    .alloc_pinned = cpu_alloc,
    .free_pinned = cpu_free,
    .alloc_shared = cpu_alloc_shared,
    .free_shared = cpu_free_shared,
    .export_shared = cpu_export_shared,
    .open_stream = cpu_open_stream,
    .close_stream = cpu_close_stream,
    .set_priority = cpu_set_priority,
    .copy = cpu_copy,
    .fill = cpu_fill,
    .wait = cpu_wait,
    .open_event = cpu_open_event,
    .close_event = cpu_close_event,
    .mark = cpu_mark,
    .wait_event = cpu_wait_event,
    .tidy = cpu_tidy,
    .healthy = cpu_healthy,
    .close = cpu_close,
};

nd_device *nd_serial_cpu(void)
{
    return &serial;
}

nd_status nd_cpu_open(nd_device **out)
{
    nd_device *device = malloc(sizeof *device);
    if (!device) return nd_no_host_memory();
    *device = serial;
    device->memory = nd_host_memory_for_device();
    device->processors = nd_host_cores();
    read_name(device);
    const nd_status st = nd_thread_pool_start(device->processors, &device->thread_pool);
    if (st.code)
        free(device);
    else
        *out = device;
    return st;
}
