/* Named tensors in host memory, and their way through the wire formats. libnumd keeps a call's
 * outputs in one, and numctl a file's tensors. */
#pragma once

#include "clients/c/spec.h"
#include "proto_json/decoder.h"
#include "proto_json/encoder.h"

typedef struct {
    char *name; /* empty if its format has none */
    numd_tensor tensor;
    bool column_major;         /* as in nd_wire_tensor; only .npy is ever so */
    nd_matrix_packing packing; /* in which it came; the other triangle is zero so far */
} nd_named_tensor;

/* Owns its names, and its data unless that is lent. Start it at {0}. */
typedef struct {
    nd_named_tensor *items;
    size_t count;
    /* If this is not NULL, it points each tensor that is decoded at memory of the lender's. */
    nd_status (*lend)(void *lender, const char *name, numd_tensor *tensor);
    void *lender;
} nd_tensor_list;

/* Appends a tensor, and takes over its data whatever the outcome. */
nd_status nd_tensor_list_add(nd_tensor_list *list, const char *name, numd_tensor tensor);
nd_named_tensor *nd_tensor_list_find(const nd_tensor_list *list, const char *name);
/* Takes one out of the list. The caller owns its data. */
numd_tensor nd_tensor_list_remove(nd_tensor_list *list, nd_named_tensor *item);
void nd_tensor_list_clear(nd_tensor_list *list);

/* Start it at {.list = an empty list}. */
typedef struct {
    nd_tensor_list *list;
    size_t current;
    uint64_t filled;              /* bytes of the current tensor */
    const struct cJSON *metadata; /* a safetensors file's, which is the decoder's; or NULL */
} nd_list_filler;

/* Decodes into the filler's list. */
nd_tensor_sink nd_list_filler_sink(nd_list_filler *filler);

/* Encodes from memory: a tensor's handle is its data. */
nd_tensor_source nd_memory_source(void);

static inline nd_encoder_tensor nd_memory_tensor(const char *name, const numd_tensor *tensor)
{
    return (nd_encoder_tensor){name, nd_spec_of(tensor), tensor->data};
}
