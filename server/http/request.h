/* One request, from its first line to its reply, on its connection's thread. */
#pragma once

#include "server/engine/argument.h"
#include "server/http/body.h"
#include "server/http/preconditions.h"
#include "server/http/reply.h"
#include "server/http/service.h"
#include "server/http/trace.h"

typedef struct nd_http_work nd_http_work;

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
    bool may_be_host_call;    /* so its first small tensors stay on the host for now */
    nd_preconditions preconditions;
    nd_area *area; /* taken, until the reply takes it over; NULL if the request names none */
    nd_body body;
    bool is_gated;      /* its work is for a gate to hold */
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

/* Returns a header's value, or NULL if it was not sent. */
const char *nd_request_header(const nd_request *request, const char *name);
/* Reads the query's value for the argument, or its default. */
nd_status nd_request_scalar(const nd_request *request, const nd_argument *argument, nd_scalar *out);
const nd_limits *nd_request_limits(const nd_request *request);
int nd_connection_socket(struct MHD_Connection *connection);
/* Tells whether the request's caller has left, which it has once the connection is shut for
 * sending. */
nd_waiter nd_request_waiter(const nd_request *request);

/* Takes the staging area that the headers name, if they do. */
nd_status nd_request_take_area(nd_request *request);

/* For a route that is unqueued. The turn lasts until the route leaves its place, or has answered.
 */
void nd_request_take_turn(nd_request *request);

/* A route's begin calls one of these three, or else the request's body is ignored. */
nd_status nd_request_expect_tensors(nd_request *request, nd_placement placement);
/* The body is those of a tensor's bytes, packed or not, that start at offset. */
nd_status nd_request_expect_bytes(nd_request *request, nd_triangles triangles, uint64_t offset);
/* The body is header_length bytes of JSON and then tensors, or JSON alone if that length is 0. */
nd_status nd_request_expect_inference(nd_request *request, nd_placement placement,
                                      uint64_t header_length);

/* Gives the format that Accept asks for. If it leaves that open, the format is otherwise, or JSON
 * if that is NONE. */
nd_status nd_request_accept(const nd_request *request, nd_format otherwise, nd_format *out);
