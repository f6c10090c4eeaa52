/* A call of an op, a program or a step: call.c builds it, and call_run.c or step.c sends it. */
#pragma once

#include "clients/c/buffers.h"
#include "clients/c/tensor_list.h"
#include "proto_json/json.h"
#include "proto_json/number.h"

typedef enum { ND_ITEM_TENSOR, ND_ITEM_BUFFER, ND_ITEM_ARGUMENT, ND_ITEM_STORE } nd_call_item_kind;

typedef struct {
    nd_call_item_kind kind;
    char *key;
    char *value;               /* an argument's text or a buffer's name; empty for a tensor */
    numd_tensor tensor;        /* its data is the caller's */
    nd_temporary staged;       /* where a large tensor is while the call runs */
    nd_matrix_packing packing; /* in which a tensor travels in this run */
} nd_call_item;

struct numd_call {
    numd_client *client;
    char *op;
    nd_json program; /* its root is NULL unless the call is a program */
    nd_call_item *items;
    size_t item_count;
    nd_call_item_kind apart; /* the kind whose keys may equal those of the others */
    nd_error fault;          /* the first failure in filling it in */
    nd_tensor_list outputs;
};

static inline bool nd_call_item_is_in_body(const nd_call_item *item)
{
    return item->kind == ND_ITEM_TENSOR && !item->staged.name[0];
}

/* Returns NULL if the call has no such item. */
const nd_call_item *nd_call_find(const numd_call *call, nd_call_item_kind kind, const char *key);
size_t nd_call_count(const numd_call *call, nd_call_item_kind kind);
/* The tensors that are not staged, as safetensors; *out stays NULL if there are none. The caller
 * closes it whatever the outcome. metadata is as for nd_encoder_add_safetensors. */
nd_status nd_call_encode_tensors(const numd_call *call, const char *const *metadata,
                                 nd_encoder **out);

/* As the daemon takes it for an argument of any numeric type. */
void nd_argument_print(double value, char out[ND_NUMBER_CAPACITY]);
/* Appends a number in any spelling, JSON as it is, and anything else as a string. */
void nd_argument_print_json(nd_text *out, const char *value);
