/* A row of the route table. Each file of routes/ has the handlers and rows of one resource. */
#pragma once

#include "server/engine/op.h"
#include "server/http/request.h"

/* How a route stands to its client's queue. */
typedef enum {
    ND_IN_TURN,        /* it is answered in its turn */
    ND_QUEUED,         /* it has a place, and awaits its turn once it has prepared */
    ND_UNQUEUED,       /* it waits for nothing that is queued */
    ND_PROBE,          /* it has no client, and is answered whatever the load */
    ND_ADMINISTRATIVE, /* it has no client, and is for admins */
    ND_MONITORING,     /* it has no client, is for every role, and is answered during a stop too */
} nd_ordering;

struct nd_route {
    const char *method; /* a GET row serves HEAD too */
    const char *path;   /* "{name}" stands for one segment, and a last "*" for all the rest */
    /* With the whole request; fills in request->reply. */
    nd_status (*answer)(nd_request *request);
    /* Optional. With the headers alone; refuses what it can, and says what body it expects. */
    nd_status (*begin)(nd_request *request);
    /* The query's, ending with NULL; or NULL if begin checks them. */
    const char *const *keys;
    nd_ordering ordering;
    /* What its preconditions are about. They are checked before answer, unless the route is queued
     * or they are about what it stores: then it checks them itself, once it has the turn. */
    nd_subject subject;
    const nd_op *op; /* the op that it calls, if that is always the same one */
};

#define ND_KEYS(...) .keys = ((const char *const[]){__VA_ARGS__, NULL})
#define ND_NO_KEYS .keys = ((const char *const[]){NULL})

/* Each ends with a row that has no method. */
extern const nd_route nd_service_routes[], nd_buffer_routes[], nd_op_routes[], nd_job_routes[],
    nd_optimizer_routes[], nd_step_routes[], nd_pruner_routes[], nd_snapshot_routes[],
    nd_client_routes[], nd_inference_routes[], nd_openapi_routes[], nd_metrics_routes[],
    nd_status_routes[];
