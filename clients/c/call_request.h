/* The one request that runs a call: arguments in the query, and tensors as safetensors both ways.
 */
#pragma once

#include "clients/c/call.h"
#include "clients/c/request.h"

/* The op's first output, while it is in a temporary. */
typedef struct {
    const char *key; /* the table of ops owns it */
    nd_temporary buffer;
    nd_matrix_packing packing; /* in which the daemon says that it can be fetched */
} nd_held_output;

/* Decides of each input whether one triangle of it gives the same results and errors as the whole.
 * row is the op's, or NULL. This reads the matrices, on up to so many threads. */
void nd_call_choose_packing(numd_call *call, const cJSON *row, int threads);

/* Fills the call's outputs. request may bring a connection, a meter and reply_bytes, and held may
 * be NULL. */
numd_status nd_call_send(numd_call *call, nd_request request, nd_held_output *held);
