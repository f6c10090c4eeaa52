/* numd: opens the device and the clients' registry, restores the snapshots, and serves HTTP until
 * it is told to stop. Then it saves what has changed. */
#include <limits.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/clock.h"
#include "server/core/usher.h"
#include "server/http/listener.h"
#include "server/http/server.h"
#include "server/ops/op.h"
#include "server/settings.h"

#define HEALTH_CHECK_SECONDS 0.2

enum { EXIT_FAILED = 1, EXIT_BAD_USAGE = 2 };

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
        fprintf(stderr, "numd: using the CPU: %s\n", st.message);
    }
    return open_prepared(ND_BACKEND_CPU, 0, out);
}

/* The usual soft limit of 1024 descriptors is less than the default number of connections. */
static void allow_all_descriptors(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit)) return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

/* A handler rather than sigwait: OpenBLAS starts threads before main, with no signal blocked. */
static sem_t stop_requested;

static void request_stop(int signal_number)
{
    (void)signal_number;
    sem_post(&stop_requested);
}

static void handle_signals(void)
{
    sem_init(&stop_requested, 0, 0);
    const struct sigaction stop = {.sa_handler = request_stop, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &stop, NULL);
    sigaction(SIGINT, &stop, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* a file past `ulimit -f` is then an ordinary failure to write */
}

static nd_status wait_for_stop(nd_device *device)
{
    while (device->healthy(device)) {
        const struct timespec next_check = nd_deadline(nd_now() + HEALTH_CHECK_SECONDS);
        if (sem_clockwait(&stop_requested, CLOCK_MONOTONIC, &next_check) == 0) return nd_ok();
    }
    return nd_fail(ND_DEVICE_ERROR, "the GPU has faulted, and only a new process can use it again");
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
    printf("numd listening on %s%s (%s: %s)\n", secure ? "https" : "", secure ? after_scheme : url,
           nd_backend_name(device->backend), device->name);
    fflush(stdout);
}

static nd_status serve(const nd_settings *settings, nd_access *access, const nd_tls *tls)
{
    nd_limits limits = settings->limits;
    nd_listener listener, map_listener = {.socket = -1};
    nd_device *device = NULL;
    nd_registry *registry = NULL;
    nd_snapshots *snapshots = NULL;
    nd_usher *usher = NULL;
    nd_server *server = NULL;
    char map_socket[PATH_MAX];

    const bool open_to_all = settings->insecure || nd_access_has_tokens(access);
    ND_TRY(nd_listener_open(settings->listen, open_to_all, &listener));
    name_map_socket(settings, map_socket, sizeof map_socket);
    nd_status st = nd_listener_open_public(map_socket, &map_listener);
    if (st.code) goto done;
    if (settings->state_dir) st = nd_snapshots_open(settings->state_dir, &snapshots);
    if (st.code) goto done;
    st = open_device(settings, &device);
    if (st.code) goto done;
    if (!limits.memory) limits.memory = device->memory;
    if (!limits.host_memory) limits.host_memory = nd_host_memory() / 4;
    st = nd_registry_open(device, &limits, &registry);
    if (st.code) goto done;
    if (snapshots)
        st = nd_snapshots_start(snapshots, registry, access, settings->snapshot_interval);
    if (st.code) goto done;
    st = nd_usher_start(&registry->memory, map_listener.socket, &usher);
    if (st.code) goto done;
    /* With TLS, the certificate is what turns a rebound name away. */
    const bool checks_host = listener.loopback && !settings->insecure && !settings->tls_cert;
    st = nd_server_start(&(nd_server_options){.registry = registry,
                                              .snapshots = snapshots,
                                              .access = access,
                                              .tls = tls,
                                              .socket = listener.socket,
                                              .map_socket = map_socket,
                                              .log_requests = settings->log_requests,
                                              .loopback = checks_host ? settings->listen : NULL},
                         &server);
    if (st.code) goto done;

    announce(&listener, settings->tls_cert, device);
    st = wait_for_stop(device);
done:
    /* A supervisor kills a stop that takes long, so the saves wait for as little as they can. */
    if (snapshots && !st.code) nd_snapshots_hasten(snapshots);
    nd_server_drain(server);
    if (snapshots && !st.code) st = nd_snapshots_finish(snapshots);
    nd_server_stop(server);
    nd_usher_stop(usher);
    nd_listener_close(&map_listener);
    nd_listener_close(&listener);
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

    handle_signals();
    allow_all_descriptors();
    nd_access *access = NULL;
    nd_tls tls;
    st = nd_tls_read(settings.tls_cert, settings.tls_key, &tls);
    if (!st.code) st = nd_access_open(settings.config, &access);
    if (!st.code) st = serve(&settings, access, &tls);
    nd_access_close(access);
    nd_tls_free(&tls);
    if (!st.code) return 0;
    fprintf(stderr, "numd: %s\n", st.message);
    return st.code == ND_BAD_ARGUMENT ? EXIT_BAD_USAGE : EXIT_FAILED;
}
