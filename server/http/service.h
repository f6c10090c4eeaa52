/* What all requests share. */
#pragma once

#include "common/text.h"
#include "server/access/access.h"
#include "server/core/registry.h"
#include "server/http/watchdog.h"
#include "server/runs/runs.h"

typedef struct nd_route nd_route;

typedef struct {
    /* The caller of nd_server_start fills these in. */
    nd_registry *registry;
    nd_snapshots *snapshots; /* NULL if no state is kept */
    nd_runs *runs;
    nd_access *access;
    const char *map_socket;
    const char *loopback; /* --listen, if a Host that names anything else is suspect; or NULL */
    bool log_requests;
    void (*print_limits)(const nd_limits *limits, nd_text *out);

    const nd_route *const *routes; /* each resource's rows, and then NULL */
    nd_watchdog *watchdog;
    time_t started_at;
    atomic_bool stopping, allows_reads;
    atomic_uint answering; /* requests whose routes are at work */
    atomic_uint replying;  /* those, and the ones whose replies are being sent */
} nd_service;

/* Fails with unavailable if the daemon is stopping or its device has failed. */
static inline nd_status nd_service_ready(const nd_service *service)
{
    nd_device *device = service->registry->memory.device;
    if (service->stopping) return nd_fail(ND_UNAVAILABLE, "the daemon is stopping");
    if (!device->healthy(device))
        return nd_fail(ND_UNAVAILABLE, "the GPU has faulted, and the daemon must be restarted");
    return nd_ok();
}
