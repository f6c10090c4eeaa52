#include "server/fit.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/resource.h>

#include "server/core/log.h"

enum {
    /* For the config, the log, the GPU's driver and whatever else opens a file for a moment. */
    RESERVED_DESCRIPTORS = 32,
    FEWEST_DESCRIPTORS = 32,
    SPARE_CONNECTIONS = 64,
    DYING_CONNECTIONS = 256,
    FEWEST_KEPT_CONNECTIONS = 128,
    FEWEST_BUSY_CONNECTIONS = 64,
    MOST_MAP_CONNECTIONS = 4096,
};

/* The usual soft limit of 1024 descriptors is less than the default number of connections. */
static uint64_t allow_all_descriptors(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    const struct rlimit raised = {limit.rlim_max, limit.rlim_max};
    return setrlimit(RLIMIT_NOFILE, &raised) ? limit.rlim_cur : raised.rlim_cur;
}

/* Descriptors are numbered from the lowest that is free, so a new process has none far up. */
static uint64_t count_open_descriptors(void)
{
    enum { SEARCHED = 1024 };
    uint64_t count = 0;
    for (int descriptor = 0; descriptor < SEARCHED; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

static void fit_connections(nd_limits *limits, uint64_t descriptors)
{
    limits->spare_connections = ND_MIN(SPARE_CONNECTIONS, descriptors / 8);
    limits->dying_connections = ND_MIN(DYING_CONNECTIONS, descriptors / 8);
    const uint64_t room = descriptors - limits->spare_connections - limits->dying_connections;
    if (limits->max_connections <= room) return;
    limits->max_connections = room;
    /* A client can have three times its limit open, and must leave some for the others. */
    limits->max_client_connections = ND_MIN(limits->max_client_connections, room / 4);
    nd_log("--max-connections is %" PRIu64 " and --max-client-connections %" PRIu64
           ", to fit the limit on open files (ulimit -n)",
           limits->max_connections, limits->max_client_connections);
}

nd_status nd_limits_fit(nd_limits *limits, const nd_device *device)
{
    if (!limits->memory) limits->memory = device->memory;
    if (!limits->host_memory) limits->host_memory = nd_host_memory() / 4;
    limits->kept_connections =
        ND_MAX(FEWEST_KEPT_CONNECTIONS, limits->host_memory / 2 / ND_CONNECTION_MEMORY);
    /* A connection that is sending also holds pieces of its reply, so fewer may be busy. */
    limits->busy_connections =
        ND_MAX(FEWEST_BUSY_CONNECTIONS, limits->host_memory / 4 / ND_CONNECTION_MEMORY);

    const uint64_t allowed = allow_all_descriptors();
    const uint64_t taken = count_open_descriptors() + RESERVED_DESCRIPTORS;
    if (allowed < taken + FEWEST_DESCRIPTORS)
        return nd_fail(ND_UNAVAILABLE,
                       "the limit on open files (ulimit -n) is %" PRIu64
                       ", and numd needs at least %" PRIu64,
                       allowed, taken + FEWEST_DESCRIPTORS);
    fit_connections(limits, (allowed - taken) / 4 * 3);
    const uint64_t rest = allowed - taken - limits->max_connections - limits->spare_connections -
                          limits->dying_connections;
    limits->open_saves = ND_MIN(rest / 8, limits->max_clients);
    limits->map_connections = ND_MIN(rest / 4, MOST_MAP_CONNECTIONS);
    limits->slab_descriptors = rest - limits->open_saves - limits->map_connections;
    return nd_ok();
}
