#include "server/core/usage.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/core/index.h"
#include "server/core/thread.h"

const double nd_bucket_bounds[] = {1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 60};

struct nd_client_usage {
    nd_index_node node;
    nd_usage *usage;
    nd_counts counts;
    unsigned holders;
    uint64_t last_use;
};

struct nd_usage {
    pthread_mutex_t lock; /* guards all here and in the records, but for the atomics */
    nd_counts totals;
    nd_index records;
    size_t count, limit;
    uint64_t uses;
};

/* ---- Records. The static functions need the lock held. ---- */

static void forget(nd_usage *usage, nd_client_usage *record)
{
    nd_index_remove(&usage->records, &record->node);
    usage->count--;
    free(record->counts.requests);
    free(record);
}

/* Forgets the record that has gone unused the longest, unless all are held. */
static void forget_stalest(nd_usage *usage)
{
    nd_client_usage *stalest = NULL;
    ND_EACH_INDEXED (nd_client_usage, record, &usage->records)
        if (!record->holders && (!stalest || record->last_use < stalest->last_use))
            stalest = record;
    if (stalest) forget(usage, stalest);
}

/* Returns NULL if the host is out of memory. */
static nd_client_usage *find_or_add(nd_usage *usage, const char *name)
{
    nd_client_usage *record = nd_index_find(&usage->records, name);
    if (record) return record;
    if (usage->count >= usage->limit) forget_stalest(usage);
    record = calloc(1, sizeof *record);
    if (!record) return NULL;
    record->usage = usage;
    snprintf(record->counts.name, sizeof record->counts.name, "%s", name);
    nd_index_add(&usage->records, &record->node, record->counts.name);
    usage->count++;
    return record;
}

nd_status nd_usage_open(size_t max_clients, nd_usage **out)
{
    nd_usage *usage = malloc(sizeof *usage);
    if (!usage) return nd_no_host_memory();
    *usage = (nd_usage){.lock = ND_BRIEF_LOCK, .limit = max_clients + ND_SPARE_NAMES};
    *out = usage;
    return nd_ok();
}

void nd_usage_close(nd_usage *usage)
{
    if (!usage) return;
    while (usage->count)
        forget(usage, nd_index_from(&usage->records, ""));
    free(usage->totals.requests);
    pthread_mutex_destroy(&usage->lock);
    free(usage);
}

nd_status nd_client_usage_hold(nd_usage *usage, const char *name, nd_client_usage **out)
{
    pthread_mutex_lock(&usage->lock);
    *out = find_or_add(usage, name);
    if (*out) (*out)->holders++;
    pthread_mutex_unlock(&usage->lock);
    return *out ? nd_ok() : nd_no_host_memory();
}

void nd_client_usage_drop(nd_client_usage *record)
{
    if (!record) return;
    nd_usage *usage = record->usage;
    pthread_mutex_lock(&usage->lock);
    record->holders--;
    record->last_use = ++usage->uses;
    pthread_mutex_unlock(&usage->lock);
}

/* ---- Counting ---- */

static void observe(nd_histogram *histogram, double seconds)
{
    size_t bucket = 0;
    while (bucket < ND_BUCKETS - 1 && seconds > nd_bucket_bounds[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->microseconds += (uint64_t)(1e6 * seconds + 0.5);
}

void nd_client_usage_add_work(nd_client_usage *record, double queue_seconds, double device_seconds)
{
    observe(&record->counts.queue, queue_seconds);
    observe(&record->counts.device, device_seconds);
    observe(&record->usage->totals.queue, queue_seconds);
    observe(&record->usage->totals.device, device_seconds);
}

void nd_client_usage_add_host_call(nd_client_usage *record)
{
    record->counts.host_calls++;
    record->usage->totals.host_calls++;
}

static void count_request(nd_counts *counts, const nd_request_kind *kind)
{
    for (size_t i = 0; i < counts->kinds; i++) {
        const nd_request_kind *known = &counts->requests[i].kind;
        if (known->route == kind->route && known->method == kind->method &&
            known->status == kind->status) {
            counts->requests[i].count++;
            return;
        }
    }
    nd_request_count *grown = reallocarray(counts->requests, counts->kinds + 1, sizeof *grown);
    if (!grown) return;
    counts->requests = grown;
    counts->requests[counts->kinds++] = (nd_request_count){*kind, 1};
}

static void count_use(nd_counts *counts, const nd_use *use)
{
    if (use->request) count_request(counts, use->request);
    counts->received += use->received;
    counts->sent += use->sent;
    counts->failed_saves += use->failed_saves;
}

void nd_usage_add(nd_usage *usage, const char *name, nd_use use)
{
    pthread_mutex_lock(&usage->lock);
    count_use(&usage->totals, &use);
    nd_client_usage *record = name[0] ? find_or_add(usage, name) : NULL;
    if (record) {
        count_use(&record->counts, &use);
        record->last_use = ++usage->uses;
    }
    pthread_mutex_unlock(&usage->lock);
}

/* ---- Reading ---- */

static void copy_histogram(nd_histogram *dst, const nd_histogram *src)
{
    for (size_t i = 0; i < ND_BUCKETS; i++)
        atomic_init(&dst->counts[i], src->counts[i]);
    atomic_init(&dst->microseconds, src->microseconds);
}

/* dst starts as zeros. */
static nd_status copy_counts(nd_counts *dst, const nd_counts *src)
{
    memcpy(dst->name, src->name, sizeof dst->name);
    dst->received = src->received;
    dst->sent = src->sent;
    dst->failed_saves = src->failed_saves;
    copy_histogram(&dst->queue, &src->queue);
    copy_histogram(&dst->device, &src->device);
    atomic_init(&dst->host_calls, src->host_calls);
    if (src->kinds == 0) return nd_ok();
    dst->requests = calloc(src->kinds, sizeof *dst->requests);
    if (!dst->requests) return nd_no_host_memory();
    dst->kinds = src->kinds;
    memcpy(dst->requests, src->requests, src->kinds * sizeof *dst->requests);
    return nd_ok();
}

static nd_status copy_one(const nd_usage *usage, const char *name, nd_usage_report *out)
{
    nd_counts *counts = out->clients = calloc(1, sizeof *counts);
    if (!counts) return nd_no_host_memory();
    out->count = 1;
    snprintf(counts->name, sizeof counts->name, "%s", name);
    const nd_client_usage *record = nd_index_find(&usage->records, name);
    return record ? copy_counts(counts, &record->counts) : nd_ok();
}

static nd_status copy_all(const nd_usage *usage, nd_usage_report *out)
{
    out->clients = calloc(usage->count + 1, sizeof *out->clients);
    if (!out->clients) return nd_no_host_memory();
    ND_EACH_INDEXED (nd_client_usage, record, &usage->records)
        ND_TRY(copy_counts(&out->clients[out->count++], &record->counts));
    return copy_counts(&out->totals, &usage->totals);
}

nd_status nd_usage_read(nd_usage *usage, const char *only, nd_usage_report *out)
{
    *out = (nd_usage_report){0};
    pthread_mutex_lock(&usage->lock);
    const nd_status st = only ? copy_one(usage, only, out) : copy_all(usage, out);
    pthread_mutex_unlock(&usage->lock);
    return st;
}

void nd_usage_report_free(nd_usage_report *report)
{
    for (size_t i = 0; i < report->count; i++)
        free(report->clients[i].requests);
    free(report->clients);
    free(report->totals.requests);
}
