/* A call of an op or of a step: call.c builds it, and run.c or step.c sends it. */
#pragma once

#include "clients/c/buffers.h"
#include "clients/c/tensor_list.h"
#include "proto_json/number.h"

typedef enum { ND_ITEM_TENSOR, ND_ITEM_BUFFER, ND_ITEM_ARGUMENT, ND_ITEM_STORE } nd_call_item_kind;

typedef struct {
    nd_call_item_kind kind;
    char *key;
    char *value;         /* an argument's text or a buffer's name; empty for a tensor */
    numd_tensor tensor;  /* its data is the caller's */
    nd_temporary staged; /* where a large tensor is while the call runs */
} nd_call_item;

struct numd_call {
    numd_client *client;
    char *op;
    nd_call_item *items;
    size_t item_count;
    nd_call_item_kind apart; /* the kind whose keys may equal those of the others */
    nd_error fault;          /* the first failure in filling it in */
    nd_tensor_list outputs;
};

size_t nd_call_count(const numd_call *call, nd_call_item_kind kind);
/* The tensors that are not staged, as safetensors; *out stays NULL if there are none. The caller
 * closes it whatever the outcome. */
nd_status nd_call_encode_tensors(const numd_call *call, nd_encoder **out);

/* As the daemon takes it for an argument of any numeric type. */
void nd_argument_print(double value, char out[ND_NUMBER_CAPACITY]);
