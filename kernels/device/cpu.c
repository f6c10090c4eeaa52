/* The host as a device. Work is done by the thread that asks for it, so waits have nothing to do.
 */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/parse.h"
#include "kernels/device/backends.h"
#include "kernels/device/team.h"

#define HUGE_PAGE (2 * ND_MIB)

static nd_status cpu_alloc(nd_device *device, size_t bytes, void **out)
{
    (void)device;
    /* Touching fresh memory a small page at a time costs more than most kernels do. */
    const bool huge = bytes >= 2 * HUGE_PAGE;
    if (posix_memalign(out, huge ? HUGE_PAGE : 256, bytes))
        return nd_fail(ND_OUT_OF_MEMORY, "the host has no room for %s", nd_size_show(bytes).text);
    if (huge) madvise(*out, bytes, MADV_HUGEPAGE);
    return nd_ok();
}

static void cpu_free(nd_device *device, void *memory)
{
    (void)device;
    free(memory);
}

static nd_status cpu_open_stream(nd_device *device, nd_stream **out)
{
    *out = malloc(sizeof **out);
    if (!*out) return nd_no_host_memory();
    (*out)->device = device;
    return nd_ok();
}

static void cpu_close_stream(nd_stream *stream)
{
    free(stream);
}

static nd_status cpu_copy(nd_stream *stream, void *dst, const void *src, size_t bytes)
{
    (void)stream;
    memcpy(dst, src, bytes);
    return nd_ok();
}

static nd_status cpu_fill(nd_stream *stream, void *dst, uint8_t byte, size_t bytes)
{
    (void)stream;
    memset(dst, byte, bytes);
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
}

static bool cpu_healthy(nd_device *device)
{
    (void)device;
    return true;
}

static void cpu_close(nd_device *device)
{
    nd_team_stop(device->team);
    free(device);
}

/* Copies what follows prefix on the first line of a file that starts with it. */
static bool read_line(const char *path, const char *prefix, char *out, size_t capacity)
{
    FILE *file = fopen(path, "re");
    if (!file) return false;
    char line[256];
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = !strncmp(line, prefix, strlen(prefix));
    fclose(file);
    if (!found) return false;
    const char *value = line + strlen(prefix);
    value += strspn(value, " \t:");
    snprintf(out, capacity, "%.*s", (int)strcspn(value, "\n"), value);
    return true;
}

uint64_t nd_host_memory(void)
{
    static const char *const cgroup_limits[] = {"/sys/fs/cgroup/memory.max",
                                                "/sys/fs/cgroup/memory/memory.limit_in_bytes"};
    uint64_t memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    for (size_t i = 0; i < ND_COUNT(cgroup_limits); i++) {
        char text[32];
        uint64_t limit;
        if (read_line(cgroup_limits[i], "", text, sizeof text) && !nd_parse_size(text, &limit).code)
            memory = ND_MIN(memory, limit);
    }
    return memory;
}

nd_status nd_cpu_open(nd_device **out)
{
    nd_device *device = malloc(sizeof *device);
    if (!device) return nd_no_host_memory();
    *device = (nd_device){
        .backend = ND_BACKEND_CPU,
        .name = "host processor",
        /* Linux grants more than it has and kills later, so the limit has to come from here. */
        .memory = nd_host_memory() / 2,
        .processors = omp_get_max_threads(),
        .alloc = cpu_alloc,
        .free = cpu_free,
        .alloc_pinned = cpu_alloc,
        .free_pinned = cpu_free,
        .open_stream = cpu_open_stream,
        .close_stream = cpu_close_stream,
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
    read_line("/proc/cpuinfo", "model name", device->name, sizeof device->name);
    const nd_status st = nd_team_start(device->processors, &device->team);
    if (st.code)
        free(device);
    else
        *out = device;
    return st;
}
