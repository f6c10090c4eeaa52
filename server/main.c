/* numd: opens the device and the clients' registry, restores the snapshots, and serves HTTP until
 * it is told to stop. stop.h says what happens then. */
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "kernels/device/cpu_memory.h"
#include "server/core/log.h"
#include "server/core/map_socket.h"
#include "server/fit.h"
#include "server/ops/table.h"
#include "server/state_dir.h"
#include "server/stop.h"

enum { EXIT_FAILED = 1, EXIT_BAD_USAGE = 2 };
enum { READER_MILLISECONDS = 5000 };

static nd_status open_prepared(nd_backend backend, int ordinal, nd_device **out)
{
    nd_device *device;
    ND_TRY(nd_device_open(backend, ordinal, &device));
    const nd_status st = nd_ops_prepare(device);
    if (st.code)
        device->close(device);
    else
        *out = device;
    return st;
}

static nd_status open_device(const nd_settings *settings, nd_device **out)
{
    if (strcmp(settings->backend, "cpu")) {
        const nd_status st = open_prepared(ND_BACKEND_CUDA, (int)settings->device, out);
        if (!st.code) return st;
        if (!strcmp(settings->backend, "cuda"))
            return nd_fail(ND_UNAVAILABLE, "--backend cuda: %s", st.message);
        nd_log("using the CPU: %s", st.message);
    }
    return open_prepared(ND_BACKEND_CPU, 0, out);
}

/* Other processes are told this name, so it must not depend on the working directory. */
static void name_map_socket(const nd_settings *settings, char *out, size_t capacity)
{
    const char *given = settings->map_socket;
    char directory[PATH_MAX / 2];
    if (!given)
        snprintf(out, capacity, "@numd-%s", nd_id_new().text);
    else if (!strchr("/@", given[0]) && getcwd(directory, sizeof directory))
        snprintf(out, capacity, "%s/%s", directory, given);
    else
        snprintf(out, capacity, "%s", given);
}

static void announce(const nd_listener *listener, bool secure, const nd_device *device)
{
    const char *url = listener->url, *after_scheme = strchr(url, ':');
    nd_log_flush();
    /* The same pipe may carry the log, and be full of it. */
    if (poll(&(struct pollfd){STDOUT_FILENO, POLLOUT}, 1, READER_MILLISECONDS) == 0) return;
    printf("numd listening on %s%s (%s: %s)\n", secure ? "https" : "", secure ? after_scheme : url,
           nd_backend_name(device->backend), device->name);
    fflush(stdout);
}

/* Gives the exit status, once the log has been written. */
static int conclude(nd_status st)
{
    nd_logged(st);
    nd_log_flush();
    return !st.code ? 0 : st.code == ND_BAD_ARGUMENT ? EXIT_BAD_USAGE : EXIT_FAILED;
}

static nd_status serve(const nd_settings *settings, nd_access *access, const nd_tls *tls)
{
    nd_limits limits = settings->limits;
    nd_listener listener, map_listener = {.socket = -1};
    nd_device *device = NULL;
    nd_registry *registry = NULL;
    nd_snapshots *snapshots = NULL;
    nd_runs *runs = NULL;
    nd_map_socket *map_server = NULL;
    nd_server *server = NULL;
    bool abandoned = false;
    char map_socket[PATH_MAX];

    const bool open_to_all = settings->insecure || nd_access_has_tokens(access);
    ND_TRY(nd_listener_open(settings->listen, open_to_all, &listener));
    name_map_socket(settings, map_socket, sizeof map_socket);
    nd_status st = nd_listener_open_public(map_socket, &map_listener);
    if (!st.code) st = nd_state_dir_open(settings, &listener, &snapshots);
    if (!st.code) st = open_device(settings, &device);
    if (!st.code) st = nd_limits_fit(&limits, device);
    if (!st.code) st = nd_registry_open(device, &limits, &registry);
    if (!st.code && snapshots)
        st = nd_snapshots_start(snapshots, registry, access, settings->snapshot_interval);
    if (!st.code)
        st = nd_runs_open(registry, access, snapshots, settings->snapshot_interval, &runs);
    if (!st.code)
        st = nd_map_socket_start(&registry->memory, map_listener.socket, limits.map_connections,
                                 &map_server);
    /* With TLS, the certificate is what turns a rebound name away. */
    const bool checks_host = listener.loopback && !settings->insecure && !settings->tls_cert;
    const nd_service service = {.registry = registry,
                                .snapshots = snapshots,
                                .runs = runs,
                                .access = access,
                                .map_socket = map_socket,
                                .loopback = checks_host ? settings->listen : NULL,
                                .log_requests = settings->log_requests,
                                .print_limits = nd_settings_print_limits};
    if (!st.code) st = nd_server_start(&service, listener.socket, tls, &server);
    if (!st.code) {
        announce(&listener, settings->tls_cert, device);
        st = nd_stop_when_asked(server, &service, &abandoned);
    }

    if (abandoned) {
        nd_listener_unlink(&map_listener);
        nd_listener_unlink(&listener);
        _exit(conclude(st));
    }
    nd_map_socket_stop(map_server);
    nd_listener_close(&map_listener);
    nd_listener_close(&listener);
    nd_runs_close(runs);
    nd_snapshots_close(snapshots);
    nd_registry_close(registry);
    if (device) device->close(device);
    return st;
}

int main(int argc, char **argv)
{
    nd_settings settings;
    nd_status st = nd_settings_read(argc, argv, &settings);
    if (st.code) {
        fprintf(stderr, "numd: %s (see numd --help)\n", st.message);
        return EXIT_BAD_USAGE;
    }
    if (settings.help) nd_settings_print_help(stdout);
    if (settings.version) printf("numd %s\n", ND_VERSION);
    if (settings.help || settings.version) return 0;

    nd_malloc_configure();
    nd_stop_catch_signals();
    st = nd_log_start();
    if (st.code) return conclude(st);
    nd_access *access = NULL;
    nd_tls tls;
    st = nd_tls_read(settings.tls_cert, settings.tls_key, &tls);
    if (!st.code) st = nd_access_open(settings.config, &access);
    if (!st.code) st = serve(&settings, access, &tls);
    nd_access_close(access);
    nd_tls_free(&tls);
    return conclude(st);
}
