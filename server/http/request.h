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
int nd_connection_socket(struct MHD_Connection *connection);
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
