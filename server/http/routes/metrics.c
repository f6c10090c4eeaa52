/* /metrics. It has no client and takes no turn, and no lock that it takes is ever held across a
 * wait, so it answers however busy the daemon is. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "server/core/log.h"
#include "server/http/route.h"

#define EACH "numd_"
#define ALL "numd_daemon_"

/* ---- Prometheus's text format: a metric's heading, and then all of its samples ---- */

typedef struct {
    nd_text *text;
    char name[64];
} nd_metric;

/* Name, value, ..., NULL. A label with an empty value is left out. */
typedef const char *const nd_labels[];

/* Its name is prefix and name joined. type is "counter", "gauge" or "histogram". */
static nd_metric begin_metric(nd_text *text, const char *prefix, const char *name, const char *type,
                              const char *help)
{
    nd_metric metric = {text};
    snprintf(metric.name, sizeof metric.name, "%s%s", prefix, name);
    nd_text_print(text, "# HELP %s %s\n# TYPE %s %s\n", metric.name, help, metric.name, type);
    return metric;
}

static void print_escaped(nd_text *text, const char *value)
{
    for (;; value++) {
        const size_t plain = strcspn(value, "\\\"\n");
        nd_text_append(text, value, plain);
        value += plain;
        if (!*value) return;
        nd_text_print(text, "\\%c", *value == '\n' ? 'n' : *value);
    }
}

static void print_sample(const nd_metric *metric, const char *suffix, nd_labels labels,
                         double value)
{
    nd_text *text = metric->text;
    nd_text_print(text, "%s%s", metric->name, suffix);
    bool labelled = false;
    for (const char *const *label = labels; *label; label += 2) {
        if (!label[1][0]) continue;
        nd_text_print(text, "%s%s=\"", labelled ? "\"," : "{", label[0]);
        print_escaped(text, label[1]);
        labelled = true;
    }
    nd_text_print(text, "%s %.15g\n", labelled ? "\"}" : "", value);
}

static void add_sample(const nd_metric *metric, nd_labels labels, double value)
{
    print_sample(metric, "", labels, value);
}

static void add_histogram(const nd_metric *metric, const char *client,
                          const nd_histogram *histogram)
{
    uint64_t count = 0;
    for (size_t i = 0; i < ND_BUCKETS; i++) {
        char bound[16] = "+Inf";
        if (i < ND_BUCKETS - 1) snprintf(bound, sizeof bound, "%g", nd_bucket_bounds[i]);
        count += histogram->counts[i];
        print_sample(metric, "_bucket", (nd_labels){"client", client, "le", bound, NULL},
                     (double)count);
    }
    nd_labels labels = {"client", client, NULL};
    print_sample(metric, "_sum", labels, (double)histogram->microseconds / 1e6);
    print_sample(metric, "_count", labels, (double)count);
}

/* ---- Counters, which are the same for a client and for the daemon ---- */

static void add_requests(const nd_metric *metric, const nd_counts *counts)
{
    for (size_t i = 0; i < counts->kinds; i++) {
        const nd_request_kind *kind = &counts->requests[i].kind;
        char status[16] = "none";
        if (kind->status) snprintf(status, sizeof status, "%u", kind->status);
        add_sample(metric,
                   (nd_labels){"client", counts->name, "method", kind->method, "route", kind->route,
                               "status", status, NULL},
                   (double)counts->requests[i].count);
    }
}

static void add_number(const nd_metric *metric, const char *client, double value)
{
    add_sample(metric, (nd_labels){"client", client, NULL}, value);
}

enum { ANSWERED, RECEIVED, SENT, QUEUE_TIME, DEVICE_TIME, HOST_CALLS, FAILED_SAVES, COUNTERS };

static const struct {
    const char *name, *type, *help;
} counters[COUNTERS] = {
    [ANSWERED] = {"requests_total", "counter", "Requests, by route and status."},
    [RECEIVED] = {"received_bytes_total", "counter", "Bytes in the bodies of requests."},
    [SENT] = {"sent_bytes_total", "counter", "Bytes in the bodies of replies."},
    [QUEUE_TIME] = {"queue_seconds", "histogram", "How long ops and steps waited."},
    [DEVICE_TIME] = {"device_seconds", "histogram", "How long ops and steps ran."},
    [HOST_CALLS] = {"host_calls_total", "counter", "Small calls that the host computed."},
    [FAILED_SAVES] = {"snapshot_failures_total", "counter", "Snapshots that were not saved."},
};

static void add_counter(const nd_metric *metric, size_t counter, const nd_counts *counts)
{
    switch (counter) {
    case ANSWERED: add_requests(metric, counts); break;
    case RECEIVED: add_number(metric, counts->name, (double)counts->received); break;
    case SENT: add_number(metric, counts->name, (double)counts->sent); break;
    case QUEUE_TIME: add_histogram(metric, counts->name, &counts->queue); break;
    case DEVICE_TIME: add_histogram(metric, counts->name, &counts->device); break;
    case HOST_CALLS: add_number(metric, counts->name, (double)counts->host_calls); break;
    default: add_number(metric, counts->name, (double)counts->failed_saves); break;
    }
}

static void print_counters(nd_text *text, const char *prefix, const nd_counts *rows, size_t count)
{
    for (size_t i = 0; i < ND_COUNT(counters); i++) {
        const nd_metric metric =
            begin_metric(text, prefix, counters[i].name, counters[i].type, counters[i].help);
        for (size_t row = 0; row < count; row++)
            add_counter(&metric, i, &rows[row]);
    }
}

/* ---- What clients hold ---- */

enum {
    MEMORY,
    QUOTA,
    HOST_MEMORY,
    BUFFERS,
    OPTIMIZERS,
    PRUNERS,
    JOBS,
    REQUESTS,
    DEPTH,
    WAITING,
    GAUGES
};
typedef uint64_t gauge_values[GAUGES];

static const struct {
    const char *name, *help;
} gauges[GAUGES] = {
    [MEMORY] = {"memory_used_bytes", "Memory charged to the client's quota."},
    [QUOTA] = {"memory_limit_bytes", "The client's quota."},
    [HOST_MEMORY] = {"host_memory_used_bytes", "What the client has of --host-memory."},
    [BUFFERS] = {"buffers", "Buffers that the client holds."},
    [OPTIMIZERS] = {"optimizers", "Optimizers that the client holds."},
    [PRUNERS] = {"pruners", "Pruners that the client holds."},
    [JOBS] = {"jobs", "Jobs that the client holds, pending or finished."},
    [REQUESTS] = {"open_requests", "Requests that the client has open."},
    [DEPTH] = {"queue_depth", "Work that has the client's turn or waits for it."},
    [WAITING] = {"waiting_steps", "Workers' steps that wait for the rest of their round."},
};

static void read_gauges(nd_client *client, gauge_values out)
{
    out[MEMORY] = client->heap.account.used;
    out[HOST_MEMORY] = client->heap.host.used;
    out[BUFFERS] = client->buffers.count;
    out[OPTIMIZERS] = client->resources.counts[ND_OPTIMIZERS];
    out[PRUNERS] = client->resources.counts[ND_PRUNERS];
    out[JOBS] = client->jobs.count;
    out[REQUESTS] = client->requests;
    out[DEPTH] = nd_queue_depth(&client->queue);
    out[WAITING] = client->jobs.deferral_count;
}

static int compare_name(const void *name, const void *counts)
{
    return strcmp(name, ((const nd_counts *)counts)->name);
}

/* A name without a client holds nothing, and shows zeros so that its series have no gaps. */
static void read_clients(const nd_service *service, const nd_usage_report *report,
                         gauge_values *out)
{
    for (nd_client *client = NULL; (client = nd_registry_next(service->registry, client));) {
        const nd_counts *row =
            bsearch(client->name, report->clients, report->count, sizeof *row, compare_name);
        if (row) read_gauges(client, out[row - report->clients]);
    }
    for (size_t i = 0; i < report->count; i++) {
        const nd_terms terms = nd_access_terms(service->access, report->clients[i].name);
        out[i][QUOTA] = ND_MIN(terms.memory, service->registry->limits.memory);
    }
}

static nd_status print_gauges(nd_text *text, const nd_service *service,
                              const nd_usage_report *report)
{
    gauge_values *values = calloc(report->count + 1, sizeof *values);
    if (!values) return nd_no_host_memory();
    read_clients(service, report, values);
    for (size_t i = 0; i < GAUGES; i++) {
        const nd_metric metric = begin_metric(text, EACH, gauges[i].name, "gauge", gauges[i].help);
        for (size_t row = 0; row < report->count; row++)
            add_number(&metric, report->clients[row].name, (double)values[row][i]);
    }
    free(values);
    return nd_ok();
}

/* ---- Snapshots ---- */

static void add_age(void *metric, const nd_snapshot_state *state)
{
    if (!state->unrestored) add_number(metric, state->client, state->age);
}

static void add_unrestored(void *metric, const nd_snapshot_state *state)
{
    add_number(metric, state->client, state->unrestored != NULL);
}

static void print_snapshots(nd_text *text, nd_snapshots *snapshots, const char *only)
{
    nd_metric metric = begin_metric(text, EACH, "snapshot_age_seconds", "gauge",
                                    "Time since the snapshot was known to match the client.");
    nd_snapshots_each(snapshots, only, add_age, &metric);
    metric = begin_metric(text, EACH, "snapshot_unrestored", "gauge",
                          "1 if the snapshot could not be restored.");
    nd_snapshots_each(snapshots, only, add_unrestored, &metric);
}

/* ---- Runs ---- */

enum {
    RUN_STEP,
    RUN_SPEED,
    RUN_AGE,
    RUN_DISK_AGE,
    RUN_FAILING,
    RUN_OWNED,
    RUN_OWNER,
    RUN_IDLE,
    RUN_HOST,
    RUN_DISK,
    RUN_GAUGES
};

static const struct {
    const char *name, *help;
} run_gauges[RUN_GAUGES] = {
    [RUN_STEP] = {"run_step", "The step of the run's newest checkpoint."},
    [RUN_SPEED] = {"run_steps_per_second", "The pace between its owner's last two checkpoints."},
    [RUN_AGE] = {"run_checkpoint_age_seconds", "Time since its newest checkpoint was taken."},
    [RUN_DISK_AGE] = {"run_disk_checkpoint_age_seconds", "The same for the newest on the disk."},
    [RUN_FAILING] = {"run_failing", "1 if the last copy or write of a checkpoint failed."},
    [RUN_OWNED] = {"run_owned", "1 if the run has a live owner."},
    [RUN_OWNER] = {"run_owner_info", "The host and process of its owner, live or silent."},
    [RUN_IDLE] = {"run_idle_seconds", "Time since it last had an owner."},
    [RUN_HOST] = {"run_host_memory_bytes", "What its checkpoints take of --host-memory."},
    [RUN_DISK] = {"run_disk_bytes", "What its checkpoints take of the disk."},
};

/* NaN stands for no sample, here and below. */
static double checkpoint_age(const nd_run *run, bool on_disk)
{
    const nd_checkpoint *item = NULL;
    while ((item = nd_checkpoint_previous(run, item)) && on_disk && !item->on_disk)
        continue;
    return item ? nd_now() - item->taken_at : NAN;
}

static double read_run_gauge(const nd_run *run, size_t gauge, const nd_claim *claim)
{
    const nd_checkpoint *newest = nd_checkpoint_previous(run, NULL);
    switch (gauge) {
    case RUN_STEP: return newest ? (double)newest->step : 0;
    case RUN_SPEED: return run->steps_per_second;
    case RUN_AGE: return checkpoint_age(run, false);
    case RUN_DISK_AGE: return checkpoint_age(run, true);
    case RUN_FAILING: return run->error.code != ND_OK;
    case RUN_OWNED: return claim && !claim->silent;
    case RUN_OWNER: return claim ? 1 : NAN;
    case RUN_IDLE: return run->owner[0] ? 0 : nd_now() - run->idle_since;
    case RUN_HOST: return (double)nd_run_host_bytes(run);
    default: return (double)nd_run_disk_bytes(run);
    }
}

typedef struct {
    nd_metric metric;
    size_t gauge;
    const char *only; /* the client to show, or NULL for all */
} run_family;

static void add_run(void *context, const nd_run *run)
{
    const run_family *family = context;
    if (family->only && strcmp(family->only, run->client->name)) return;
    nd_claim claim;
    const bool claimed = (family->gauge == RUN_OWNED || family->gauge == RUN_OWNER) &&
                         nd_claims_find(&run->client->owners, &run->key, &claim);
    const double value = read_run_gauge(run, family->gauge, claimed ? &claim : NULL);
    if (isnan(value)) return;

    const bool names_owner = claimed && family->gauge == RUN_OWNER;
    char rank[16] = "", process[24] = "";
    if (run->key.member != ND_ALONE) snprintf(rank, sizeof rank, "%d", run->key.member);
    if (names_owner) snprintf(process, sizeof process, "%" PRId64, claim.owner.process);
    add_sample(&family->metric,
               (nd_labels){"client", run->client->name, "run", run->key.name, "rank", rank, "host",
                           names_owner ? claim.owner.host : "", "process", process, NULL},
               value);
}

static void print_runs(nd_text *text, nd_runs *runs, const char *only)
{
    for (size_t i = 0; i < RUN_GAUGES; i++) {
        run_family family = {
            begin_metric(text, EACH, run_gauges[i].name, "gauge", run_gauges[i].help), i, only};
        nd_runs_each(runs, NULL, add_run, &family);
    }
}

/* ---- The daemon ---- */

static void print_gauge(nd_text *text, const char *prefix, const char *name, const char *help,
                        double value)
{
    const nd_metric metric = begin_metric(text, prefix, name, "gauge", help);
    add_sample(&metric, (nd_labels){NULL}, value);
}

/* What any caller may know. */
static void print_identity(nd_text *text, const nd_service *service)
{
    const nd_device *device = service->registry->memory.device;
    const nd_metric metric =
        begin_metric(text, EACH, "build_info", "gauge", "The version and the device.");
    add_sample(&metric,
               (nd_labels){"version", ND_VERSION, "backend", nd_backend_name(device->backend),
                           "device", device->name, NULL},
               1);
    print_gauge(text, EACH, "ready", "1 unless the daemon is stopping or its GPU has faulted.",
                !nd_service_ready(service).code);
    print_gauge(text, EACH, "start_time_seconds", "When the daemon started, in Unix time.",
                (double)service->started_at);
}

static void print_totals(nd_text *text, const nd_service *service, const nd_counts *totals)
{
    const nd_memory *memory = &service->registry->memory;
    print_counters(text, ALL, totals, 1);
    print_gauge(text, ALL, "memory_used_bytes", "Memory charged to all clients.",
                (double)memory->total.used);
    print_gauge(text, ALL, "memory_limit_bytes", "--memory.", (double)memory->total.limit);
    print_gauge(text, ALL, "host_memory_used_bytes", "What all clients have of --host-memory.",
                (double)memory->host.used);
    print_gauge(text, ALL, "host_memory_limit_bytes", "--host-memory.", (double)memory->host.limit);
    print_gauge(text, ALL, "connections", "Connections that are open.",
                (double)nd_watchdog_count(service->watchdog));
    print_gauge(text, ALL, "connections_limit", "--max-connections.",
                (double)service->registry->limits.max_connections);
    const nd_metric dropped = begin_metric(text, ALL, "log_lines_dropped_total", "counter",
                                           "Lines that the log's reader did not take in time.");
    add_sample(&dropped, (nd_labels){NULL}, (double)nd_log_dropped());
}

static nd_status answer_metrics(nd_request *request)
{
    const nd_service *service = request->service;
    /* Totals would tell a tenant what the others do. */
    const char *only = request->caller.role == ND_TENANT ? request->caller.name : NULL;
    nd_text *text = &request->reply.json;
    nd_usage_report report;
    nd_status st = nd_usage_read(service->registry->usage, only, &report);
    if (st.code) goto done;
    print_identity(text, service);
    print_counters(text, EACH, report.clients, report.count);
    st = print_gauges(text, service, &report);
    if (st.code) goto done;
    print_snapshots(text, service->snapshots, only);
    print_runs(text, service->runs, only);
    if (!only) print_totals(text, service, &report.totals);

    request->reply.media_type = "text/plain; version=0.0.4; charset=utf-8";
    nd_reply_header(&request->reply, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    st = nd_text_status(text);
done:
    nd_usage_report_free(&report);
    return st;
}

const nd_route nd_metrics_routes[] = {
    {"GET", "/metrics", answer_metrics, ND_NO_KEYS, ND_MONITORING},
    {0},
};
