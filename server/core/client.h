/* A client: a namespace, a quota, and one ordered queue with its stream. */
#pragma once

#include "server/core/buffers.h"
#include "server/core/gates.h"
#include "server/core/jobs.h"
#include "server/core/owners.h"

/* What the operator grants a client. Each size is capped by the daemon's own limit. */
typedef struct {
    uint64_t memory, host_memory;
    nd_priority priority;
    uint64_t disk; /* for its runs' checkpoints */
} nd_terms;

#define ND_USUAL_TERMS ((nd_terms){UINT64_MAX, UINT64_MAX, ND_NORMAL, UINT64_MAX})

typedef struct nd_client {
    nd_index_node node; /* in the registry */
    char name[ND_MAX_LABEL + 1];
    nd_heap heap;
    nd_queue queue;
    nd_pipeline pipeline;
    nd_jobs jobs;
    nd_owners owners;
    nd_gates gates;
    nd_client_usage *usage; /* held */

    /* Only whoever has the turn may use these. Between turns, only flights have work on the stream.
     */
    nd_stream *stream;
    nd_buffers buffers;
    nd_resources resources;
    bool restoring; /* from its snapshot, so what it once held is not refused */

    /* Requests and replies that are using it. While there are any, it is not evicted. */
    atomic_uint holders;
    atomic_uint requests;
    atomic_uint long_replies; /* that are charged, and have yet to leave */

    _Atomic nd_priority priority; /* the stream's, once priority_change has run */
    nd_task priority_change;
    atomic_bool priority_change_posted;

    nd_task expiry;
    atomic_bool expiry_posted;
    /* The task expires only what was due by then, since the requests behind it came in time. */
    double expiry_posted_at;

    /* These belong to the registry. */
    struct nd_registry *registry;
    atomic_bool seated; /* it counts against --max-clients */
} nd_client;

nd_status nd_client_open(const char *name, nd_memory *memory, const nd_limits *limits,
                         nd_usage *usage, nd_client **out);
/* Finishes its jobs and frees all it has. It must have no holders. Accepts NULL. */
void nd_client_close(nd_client *client);

/* A quota below what is in use takes nothing away. The priority is for work queued from now on. */
void nd_client_set_terms(nd_client *client, const nd_terms *terms);
/* These bracket the restoring of a snapshot, which takes one turn before any request. Meanwhile
 * only the daemon's own limits on memory hold. */
void nd_client_begin_restoring(nd_client *client, const nd_terms *terms);
void nd_client_end_restoring(nd_client *client, const nd_terms *terms);
/* Frees all that the work before this turn has left. Downloads keep their blocks until they end.
 * Returns whether there was anything. */
bool nd_client_empty_in_turn(nd_client *client);
/* Empties the client in a turn that it takes after cancelling the ops that are under way. */
bool nd_client_empty(nd_client *client);

/* Only a holder may take another hold; the first comes from the registry. */
nd_client *nd_client_hold(nd_client *client);
/* Accepts NULL. */
void nd_client_drop(nd_client *client);

/* Whether closing it would lose nothing. */
bool nd_client_is_vacant(nd_client *client);
/* Lets go of what has expired. Buffers, resources and owners go in a turn of their own, so never
 * under queued work. */
void nd_client_sweep(nd_client *client);
