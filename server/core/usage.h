/* What has been asked of the daemon since it started, in all and under each client's name.
 * Thread-safe.
 *
 * A name's counts outlive its client, which the registry drops whenever it needs the room. So that
 * names that come and go cannot fill the host, the one that has been unused longest is forgotten
 * once there are too many. The totals forget nothing. */
#pragma once

#include <stdatomic.h>

#include "server/core/names.h"

/* How many names are remembered beyond --max-clients. */
#define ND_SPARE_NAMES 256

/* Upper bounds, in seconds. A last bucket takes the rest. */
#define ND_BUCKETS 13
extern const double nd_bucket_bounds[ND_BUCKETS - 1];

typedef struct {
    _Atomic uint64_t counts[ND_BUCKETS]; /* not cumulative */
    _Atomic uint64_t microseconds;
} nd_histogram;

/* The strings are static and are told apart by address, which is what bounds the kinds. */
typedef struct {
    const char *method, *route;
    unsigned status; /* 0 if there was no reply */
} nd_request_kind;

typedef struct {
    nd_request_kind kind;
    uint64_t count;
} nd_request_count;

typedef struct {
    char name[ND_MAX_LABEL + 1]; /* empty for the totals */
    nd_request_count *requests;
    size_t kinds;
    uint64_t received, sent, failed_saves;
    nd_histogram queue, device;
    _Atomic uint64_t host_calls;
} nd_counts;

typedef struct nd_usage nd_usage;
/* The counts of one client's name. */
typedef struct nd_client_usage nd_client_usage;

nd_status nd_usage_open(size_t max_clients, nd_usage **out);
/* Accepts NULL. */
void nd_usage_close(nd_usage *usage);

/* The name is not forgotten before nd_client_usage_drop. */
nd_status nd_client_usage_hold(nd_usage *usage, const char *name, nd_client_usage **out);
/* Accepts NULL. */
void nd_client_usage_drop(nd_client_usage *record);
/* Adds one op or step to the histograms, without taking a lock. */
void nd_client_usage_add_work(nd_client_usage *record, double queue_seconds, double device_seconds);
/* Counts one of those as a host call too, also without a lock. */
void nd_client_usage_add_host_call(nd_client_usage *record);

typedef struct {
    const nd_request_kind *request; /* or NULL */
    uint64_t received, sent, failed_saves;
} nd_use;

/* Adds to the name's counts and the totals, or with an empty name to the totals alone. What the
 * host has no memory to count goes uncounted. */
void nd_usage_add(nd_usage *usage, const char *name, nd_use use);

/* A copy of the counts at one moment. */
typedef struct {
    nd_counts totals;
    nd_counts *clients; /* in order of name */
    size_t count;
} nd_usage_report;

/* Copies the counts of every name and the totals. If only is given, it copies that name's alone,
 * which are zeros for an unknown name. Call nd_usage_report_free whatever the outcome. */
nd_status nd_usage_read(nd_usage *usage, const char *only, nd_usage_report *out);
void nd_usage_report_free(nd_usage_report *report);
