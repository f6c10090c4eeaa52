#include "server/http/server.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"
#include "server/http/connection.h"
#include "server/http/route.h"

#define TLS_PRIORITIES "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"
#define LAST_REPLY_SECONDS 10

// clang-format off
const nd_route *const nd_routes[] = {
    nd_op_routes, nd_program_routes, nd_step_routes, nd_buffer_routes, nd_job_routes,
    nd_optimizer_routes, nd_owner_routes, nd_gate_routes, nd_run_routes, nd_checkpoint_routes,
    nd_pruner_routes, nd_client_routes, nd_service_routes, nd_inference_routes, nd_openapi_routes,
    nd_metrics_routes, nd_staging_routes, nd_status_routes, NULL};
// clang-format on

struct nd_server {
    nd_service service;
    struct MHD_Daemon *daemon;
};

static nd_status start_daemon(nd_server *server, int socket, const nd_tls *tls)
{
    nd_service *service = &server->service;
    const bool secure = tls->certificate.length > 0;
    if (secure && !MHD_is_feature_supported(MHD_FEATURE_TLS))
        return nd_fail(ND_UNAVAILABLE, "--tls-cert: this libmicrohttpd was built without TLS");
    const struct MHD_OptionItem tls_options[] = {
        {secure ? MHD_OPTION_HTTPS_MEM_CERT : MHD_OPTION_END, 0, tls->certificate.data},
        {MHD_OPTION_HTTPS_MEM_KEY, 0, tls->key.data},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, TLS_PRIORITIES},
        {MHD_OPTION_END},
    };
    const nd_limits *limits = &service->registry->limits;
    const unsigned connections =
        (unsigned)(limits->max_connections + limits->spare_connections + limits->dying_connections);

    // clang-format off
    server->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC |
            (secure ? MHD_USE_TLS : 0),
        0, NULL, NULL, nd_request_advance, service,
        MHD_OPTION_LISTEN_SOCKET, socket,
        MHD_OPTION_NOTIFY_CONNECTION, nd_connection_notify, service,
        MHD_OPTION_URI_LOG_CALLBACK, nd_request_create, service,
        MHD_OPTION_NOTIFY_COMPLETED, nd_request_destroy, service,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)ND_CONNECTION_MEMORY,
        MHD_OPTION_CONNECTION_LIMIT, connections,
        MHD_OPTION_CONNECTION_TIMEOUT, 0u, /* any other would overrule the watchdog's limits */
        MHD_OPTION_ARRAY, tls_options,
        MHD_OPTION_END);
    // clang-format on
    if (server->daemon) return nd_ok();
    if (!secure) return nd_fail(ND_UNAVAILABLE, "libmicrohttpd could not start");
    return nd_fail(ND_BAD_ARGUMENT, "TLS cannot start: --tls-key is not the key of --tls-cert, is "
                                    "encrypted, or one of the two is damaged");
}

nd_status nd_server_start(const nd_service *service, int socket, const nd_tls *tls, nd_server **out)
{
    nd_server *server = malloc(sizeof *server);
    if (!server) return nd_no_host_memory();
    *server = (nd_server){*service};
    server->service.routes = nd_routes;
    server->service.started_at = time(NULL);
    nd_status st = nd_watchdog_start(&service->registry->limits, &server->service.watchdog);
    if (!st.code) st = start_daemon(server, socket, tls);
    if (st.code) {
        nd_watchdog_stop(server->service.watchdog);
        free(server);
        return st;
    }
    *out = server;
    return st;
}

static bool wait_for_none(const atomic_uint *count, double seconds, const atomic_bool *give_up)
{
    const double deadline = nd_now() + seconds;
    while (*count > 0 && nd_now() < deadline && !*give_up)
        usleep(2000);
    return *count == 0;
}

/* A step that a gate holds has been promised to its trainer, which cannot send it again. */
static bool await_gates(nd_registry *registry, const atomic_bool *give_up)
{
    bool whole = true;
    for (nd_client *client = NULL; (client = nd_registry_next(registry, client));)
        whole &= wait_for_none(&client->gates.held, INFINITY, give_up);
    return whole;
}

bool nd_server_drain(nd_server *server, const atomic_bool *give_up)
{
    nd_service *service = &server->service;
    service->stopping = true;
    /* New connections are still accepted meanwhile, so that they get a 503 rather than a wait. */
    return nd_registry_drain(service->registry, give_up) &&
           wait_for_none(&service->answering, INFINITY, give_up) &&
           await_gates(service->registry, give_up);
}

void nd_server_allow_reads(nd_server *server, bool allowed)
{
    server->service.allows_reads = allowed;
}

void nd_server_stop(nd_server *server, const atomic_bool *give_up)
{
    nd_service *service = &server->service;
    wait_for_none(&service->replying, LAST_REPLY_SECONDS, give_up);
    MHD_quiesce_daemon(server->daemon); /* so that the listening socket stays its owner's */
    MHD_stop_daemon(server->daemon);
    nd_watchdog_stop(service->watchdog);
    free(server);
}
