/* A row of the route table, and how a request finds its row. Each file of routes/ has the handlers
 * and rows of one resource. */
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
    /* What the query may hold: scalars by their rows, and other keys, which openapi.json describes
     * among its parameters. Both lists end with NULL. Without either, begin checks the query. */
    const nd_argument *const *arguments;
    const char *const *keys;
    nd_ordering ordering;
    /* What its preconditions are about. They are checked before answer, unless the route is queued
     * or they are about what it stores: then it checks them itself, once it has the turn. */
    nd_subject subject;
    const nd_op *op; /* the op that it calls, if that is always the same one */
};

#define ND_ARGUMENTS(...) .arguments = ((const nd_argument *const[]){__VA_ARGS__, NULL})
#define ND_KEYS(...) .keys = ((const char *const[]){__VA_ARGS__, NULL})
#define ND_NO_KEYS .keys = ((const char *const[]){NULL})

/* The Open Inference Protocol, under /v2, gives errors a shape of its own. */
typedef enum { ND_NATIVE_PROTOCOL, ND_INFERENCE_PROTOCOL } nd_protocol;

/* Judges by the path alone, so that a request without a route is refused in its protocol too. */
nd_protocol nd_protocol_of(const char *target);

/* Returns NULL if no route takes that method and path. */
const nd_route *nd_route_for(const nd_service *service, const char *method, const char *path);
/* Sets the request's route and name. */
nd_status nd_route_find(nd_request *request, const char *method);
/* Refuses a name that the row's buffer, optimizer or pruner could not have. */
nd_status nd_route_check_name(const nd_route *route, const char *name);
/* Refuses a key that the row does not list. */
nd_status nd_route_check_query(const nd_route *route, const nd_uri *uri);

/* Each ends with a row that has no method. */
extern const nd_route nd_service_routes[], nd_buffer_routes[], nd_op_routes[], nd_program_routes[],
    nd_job_routes[], nd_optimizer_routes[], nd_step_routes[], nd_owner_routes[], nd_gate_routes[],
    nd_run_routes[], nd_checkpoint_routes[], nd_pruner_routes[], nd_client_routes[],
    nd_inference_routes[], nd_openapi_routes[], nd_metrics_routes[], nd_staging_routes[],
    nd_status_routes[];
