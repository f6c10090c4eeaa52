/* One request, from its first line to its reply, on its connection's thread. */
#pragma once

#include "server/access/access.h"
#include "server/core/registry.h"
#include "server/engine/argument.h"
#include "server/http/body.h"
#include "server/http/preconditions.h"
#include "server/http/reply.h"
#include "server/http/trace.h"
#include "server/http/watchdog.h"
#include "server/snapshots/snapshots.h"

/* What all requests share. */
typedef struct {
    nd_registry *registry;
    nd_snapshots *snapshots; /* NULL if no state is kept */
    nd_access *access;
    nd_watchdog *watchdog;
    const char *map_socket;
    const char *loopback; /* --listen, if a Host that names anything else is suspect; or NULL */
    bool log_requests;
    time_t started_at;
    atomic_bool stopping, allows_reads;
    atomic_uint answering; /* requests whose routes are at work */
    atomic_uint replying;  /* those, and the ones whose replies are being sent */
} nd_service;

typedef struct nd_route nd_route;

/* Work that can be a job, so its reply is made apart from its request, and perhaps often. */
typedef struct nd_http_work {
    nd_work work;
    nd_status (*answer)(const struct nd_http_work *self, nd_reply *reply);
    /* Optional: adds to the reply for a failure. */
    void (*explain)(const struct nd_http_work *self, nd_reply *reply);

    /* What it keeps of its request. */
    nd_client *client; /* outlives it: the request holds the client, or it is one of its jobs */
    bool is_job;
    nd_format format; /* for the tensors in its reply */
    uint64_t max_json;
    nd_preconditions preconditions; /* its perform checks them, and its destroy frees them */
} nd_http_work;

typedef struct {
    nd_service *service;
    struct MHD_Connection *connection;
    nd_watch *watch; /* the connection's */
    const nd_route *route;
    nd_uri uri;
    const char *name;         /* the part of the path that the route leaves open */
    nd_caller caller;         /* all but a probe have one */
    nd_client *client;        /* held; NULL for a route that has none */
    uint64_t length;          /* of the body, or ND_UNKNOWN_LENGTH */
    uint64_t extra_structure; /* beyond --max-structure, if the route allows its body any */
    nd_preconditions preconditions;
    nd_body body;
    nd_place place;     /* in the client's queue, from the body's last byte */
    nd_http_work *work; /* owned, until it is dispatched */
    nd_reply reply;

    /* The request's own progress. */
    nd_trace trace;
    nd_status failure;
    uint64_t discarded;
    bool begun, replying, refused_early;
    bool closes; /* its connection, after the reply */
    char target[];
} nd_request;

/* NULL if it was not sent. */
const char *nd_request_header(const nd_request *request, const char *name);
/* The query's value for the argument, or its default. */
nd_status nd_request_scalar(const nd_request *request, const nd_argument *argument, nd_scalar *out);
const nd_limits *nd_request_limits(const nd_request *request);
/* Its caller, who has left once the connection is shut for sending. */
nd_waiter nd_request_waiter(const nd_request *request);

/* For a route's begin. Without this its body is ignored. */
nd_status nd_request_expect_tensors(nd_request *request, nd_placement placement);
nd_status nd_request_expect_bytes(nd_request *request);
/* JSON of header_length bytes and then tensors; with 0, JSON alone. */
nd_status nd_request_expect_inference(nd_request *request, nd_placement placement,
                                      uint64_t header_length);

/* The format that Accept asks for, or else otherwise. */
nd_status nd_request_accept(const nd_request *request, nd_format otherwise, nd_format *out);

/* libmicrohttpd's callbacks, in the order of their calls. context is the nd_service. */
void nd_connection_notify(void *context, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode event);
void *nd_request_create(void *context, const char *target, struct MHD_Connection *connection);
enum MHD_Result nd_request_advance(void *context, struct MHD_Connection *connection,
                                   const char *url, const char *method, const char *version,
                                   const char *data, size_t *length, void **state);
void nd_request_destroy(void *context, struct MHD_Connection *connection, void **state,
                        enum MHD_RequestTerminationCode reason);
