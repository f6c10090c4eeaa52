/* A call of an op or of a step: call.c builds it, and run.c or step.c sends it. */
#pragma once

#include "clients/c/buffers.h"
#include "clients/c/tensor_list.h"
#include "proto_json/number.h"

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
    nd_entry_kind apart; /* the kind whose keys may equal those of the others */
    nd_error fault;      /* the first failure in filling it in */
    nd_tensor_list outputs;
};

size_t nd_call_count(const numd_call *call, nd_entry_kind kind);
/* The tensors that are not staged, as safetensors; *out stays NULL if there are none. The caller
 * closes it whatever the outcome. */
nd_status nd_call_encode_tensors(const numd_call *call, nd_encoder **out);

/* As the daemon takes it for an argument of any numeric type. */
void nd_argument_print(double value, char out[ND_NUMBER_CAPACITY]);
