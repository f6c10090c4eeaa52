#include "server/http/server.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"
#include "server/http/request.h"

/* libmicrohttpd reads a body in pieces of half this, and clears all of it after each request: less
 * slows uploads, and more slows small calls. It also bounds the headers. */
#define CONNECTION_MEMORY (256 * ND_KIB)
/* Connections past the limit are accepted, to be told so and for the probes. */
#define SPARE_CONNECTIONS 64
#define IDLE_SECONDS 60
#define FAREWELL_SECONDS 10

struct nd_server {
    nd_service service;
    struct MHD_Daemon *daemon;
};

nd_status nd_server_start(nd_registry *registry, nd_snapshots *snapshots, int socket,
                          const char *map_socket, nd_server **out)
{
    nd_server *server = calloc(1, sizeof *server);
    if (!server) return nd_no_host_memory();
    nd_service *service = &server->service;
    service->registry = registry;
    service->snapshots = snapshots;
    service->map_socket = map_socket;

    // clang-format off
    server->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL,
        nd_request_advance, service,
        MHD_OPTION_LISTEN_SOCKET, socket,
        MHD_OPTION_NOTIFY_CONNECTION, nd_connection_notify, service,
        MHD_OPTION_URI_LOG_CALLBACK, nd_request_create, service,
        MHD_OPTION_NOTIFY_COMPLETED, nd_request_destroy, service,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_MEMORY,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)registry->limits.max_connections + SPARE_CONNECTIONS,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS,
        MHD_OPTION_END);
    // clang-format on
    if (!server->daemon) {
        free(server);
        return nd_fail(ND_UNAVAILABLE, "libmicrohttpd could not start");
    }
    *out = server;
    return nd_ok();
}

static void wait_for_none(const atomic_uint *count, double seconds)
{
    const double give_up = nd_now() + seconds;
    while (*count > 0 && nd_now() < give_up)
        usleep(2000);
}

void nd_server_stop(nd_server *server)
{
    if (!server) return;
    nd_service *service = &server->service;
    service->stopping = true;
    /* New connections are still accepted meanwhile, so that they get a 503 rather than a wait. */
    nd_registry_drain(service->registry);
    wait_for_none(&service->answering, INFINITY);
    wait_for_none(&service->replying, FAREWELL_SECONDS);
    MHD_quiesce_daemon(server->daemon); /* so that the listening socket stays its owner's */
    MHD_stop_daemon(server->daemon);
    free(server);
}
