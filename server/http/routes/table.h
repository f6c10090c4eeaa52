/* Finds a request's route among the rows of all resources. */
#pragma once

#include "server/http/route.h"

/* Holds each resource's rows, and ends with NULL. */
extern const nd_route *const nd_routes[];

/* The Open Inference Protocol, under /v2, gives errors a shape of its own. */
typedef enum { ND_NATIVE_PROTOCOL, ND_INFERENCE_PROTOCOL } nd_protocol;

/* Judges by the path alone, so that a request without a route is refused in its protocol too. */
nd_protocol nd_protocol_of(const char *target);

/* Sets the request's route and name. */
nd_status nd_route_find(nd_request *request, const char *method);
