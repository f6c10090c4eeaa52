/* A call of an op: call.c builds it and run.c sends it. */
#pragma once

#include "clients/c/buffers.h"
#include "clients/c/tensor_list.h"

typedef enum { ND_ENTRY_TENSOR, ND_ENTRY_BUFFER, ND_ENTRY_ARGUMENT, ND_ENTRY_STORE } nd_entry_kind;

typedef struct {
    nd_entry_kind kind;
    char *key;
    char *value;         /* an argument's text or a buffer's name; empty for a tensor */
    numd_tensor tensor;  /* its data is the caller's */
    nd_temporary staged; /* where a large tensor is while the call runs */
} nd_entry;

struct numd_call {
    numd_client *client;
    char *op;
    nd_entry *entries;
    size_t entry_count;
    nd_error fault; /* the first failure in filling it in */
    nd_tensor_list outputs;
};
