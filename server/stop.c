#include "server/stop.h"

#include <math.h>
#include <semaphore.h>
#include <signal.h>

#include "common/clock.h"
#include "common/parse.h"
#include "server/core/log.h"

#define HEALTH_CHECK_SECONDS 0.2
#define FIRST_RETRY_SECONDS 1.0
#define LONGEST_RETRY_SECONDS 10.0

/* A handler rather than sigwait: OpenBLAS starts threads before main, with no signal blocked. */
static sem_t signalled;
static atomic_bool asked, insisted;

static void note_signal(int signal_number)
{
    (void)signal_number;
    if (atomic_exchange(&asked, true)) insisted = true;
    sem_post(&signalled);
}

void nd_stop_catch_signals(void)
{
    sem_init(&signalled, 0, 0);
    const struct sigaction stop = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &stop, NULL);
    sigaction(SIGINT, &stop, NULL);
    sigaction(SIGXCPU, &stop, NULL);
    signal(SIGUSR1, SIG_IGN); /* Batch schedulers send these two as a warning. */
    signal(SIGUSR2, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* a file past `ulimit -f` is then an ordinary failure to write */
}

static void sleep_unless(const atomic_bool *raised, double seconds)
{
    const double end = nd_now() + seconds;
    const struct timespec deadline = nd_deadline(end);
    while (!*raised && nd_now() < end)
        sem_clockwait(&signalled, CLOCK_MONOTONIC, &deadline);
}

static nd_status check_device(nd_device *device)
{
    if (device->healthy(device)) return nd_ok();
    return nd_fail(ND_DEVICE_ERROR, "the GPU has faulted, and only a new process can use it again");
}

static void halt(void *context, nd_client *client)
{
    (void)context;
    nd_queue_halt(&client->queue);
    const size_t depth = nd_queue_depth(&client->queue);
    nd_pipeline_cancel(&client->pipeline, ND_HALTING);
    if (depth) nd_log("dropping the unfinished work of the client %s (%zu)", client->name, depth);
}

/* The next daemon could not tell that they are dead, and would keep their memory for them. */
static void end_dead_owners(void *context, nd_client *client)
{
    (void)context;
    nd_place place;
    nd_place_take(&place, &client->queue);
    nd_place_await_turn(&place);
    nd_owners_end_hung_up(&client->owners);
    nd_place_leave(&place);
}

static void report_lost_run(void *context, const nd_run *run)
{
    (void)context;
    if (nd_checkpoint_next(run, NULL))
        nd_log("discarding the run %s of the client %s, since no state is kept",
               nd_key_show(&run->key).text, run->client->name);
}

static void report_losses(void *snapshots, nd_client *client)
{
    const size_t buffers = client->buffers.count, pruners = client->resources.counts[ND_PRUNERS];
    if (!snapshots && (buffers || pruners))
        nd_log("discarding the client %s, since no state is kept: buffers %zu, optimizers %zu, "
               "pruners %zu (%s)",
               client->name, buffers, (size_t)client->resources.counts[ND_OPTIMIZERS], pruners,
               nd_size_show(client->heap.account.used).text);
    if (client->jobs.count)
        nd_log("discarding the jobs of the client %s (%zu), since those are never saved",
               client->name, (size_t)client->jobs.count);
}

static nd_status save_once(const nd_service *service)
{
    const nd_status of_runs = nd_runs_save(service->runs, NULL, ND_REGARDLESS);
    ND_TRY(nd_snapshots_finish(service->snapshots));
    return of_runs;
}

/* Until a save works, the daemon's memory may hold the only copy of a run. */
static nd_status save(nd_server *server, const nd_service *service)
{
    nd_device *device = service->registry->memory.device;
    nd_status st = save_once(service);
    if (!st.code || insisted) return st;
    nd_log("still serving reads, and trying again until a save works or a second signal comes");
    nd_server_allow_reads(server, true);
    double delay = FIRST_RETRY_SECONDS;
    while (st.code && !insisted && device->healthy(device)) {
        sleep_unless(&insisted, delay);
        delay = fmin(2 * delay, LONGEST_RETRY_SECONDS);
        st = save_once(service);
    }
    nd_server_allow_reads(server, false);
    return st;
}

nd_status nd_stop_when_asked(nd_server *server, const nd_service *service, bool *abandoned)
{
    nd_registry *registry = service->registry;
    nd_snapshots *snapshots = service->snapshots;
    nd_device *device = registry->memory.device;
    nd_status st;
    while (!(st = check_device(device)).code && !asked)
        sleep_unless(&asked, HEALTH_CHECK_SECONDS);
    const bool saves = snapshots && !st.code;
    if (!st.code) nd_log("stopping once the queued work is done; a second signal drops it");

    /* A supervisor kills a stop that takes long, so saving does not wait for the queues. */
    if (saves) nd_snapshots_hasten(snapshots);
    *abandoned = !nd_server_drain(server, &insisted);
    nd_registry_each(registry, *abandoned ? halt : end_dead_owners, NULL);
    if (saves) st = save(server, service);
    /* Checkpoints in host memory were whole before the fault, unlike anything on the device. */
    if (!device->healthy(device)) nd_runs_save(service->runs, NULL, ND_REGARDLESS);
    if (saves && !st.code) nd_log("every client is saved");
    nd_registry_each(registry, report_losses, snapshots);
    if (!snapshots) nd_runs_each(service->runs, NULL, report_lost_run, NULL);
    if (!*abandoned) nd_server_stop(server, &insisted);
    return st;
}
