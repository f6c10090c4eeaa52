/* cuSOLVER, by each of the routes that a user might take. */
#pragma once

#include <cusolverDn.h>

#include "kernels/cholesky/cholesky.h"

#define PEER_STREAMS 8

typedef enum { PEER_BATCHED, PEER_SINGLE, PEER_PARALLEL, PEER_ROUTE_COUNT } peer_route;

typedef struct {
    nd_stream *stream;
    cusolverDnHandle_t handle;
    cudaEvent_t reached;
} peer_lane;

/* The first lane is on the caller's stream; work on the others forks from it and joins it. */
typedef struct {
    peer_lane lanes[PEER_STREAMS];
} peer_solver;

/* Factors in place, and leaves the other triangle as it was. */
typedef struct {
    nd_matrices matrices;
    peer_route route;
    void *a;
    void *pointers; /* on the card: the address of each matrix of a */
    int32_t *info;
    void *workspace; /* PEER_STREAMS parts of workspace_bytes each */
    size_t workspace_bytes;
} peer_task;

/* Whether or not this succeeds, the caller ends *peer with peer_close. */
nd_status peer_open(nd_stream *stream, peer_solver *peer);
void peer_close(peer_solver *peer);

const char *peer_route_name(peer_route route);
/* False where another route is faster by far, and this one would take long to time. */
bool peer_route_suits(peer_route route, const nd_matrices *matrices);

/* For either triangle. */
nd_status peer_workspace(const peer_solver *peer, const nd_matrices *matrices, size_t *bytes);
nd_status peer_factor(const peer_solver *peer, const peer_task *task);
