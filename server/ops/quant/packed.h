/* A quantized tensor as the inputs of an op: checked, and made ready for kernels. */
#pragma once

#include "kernels/quant/quant.h"
#include "server/engine/op.h"

typedef enum { ND_SCALE_BLOCKS, ND_SCALE_TENSOR, ND_SCALE_NOTHING } nd_scaling;

/* How a tensor was quantized, as a call's arguments say. */
typedef struct {
    nd_quant_format format;
    nd_scaling scaling;
    int64_t block_size; /* not checked yet; 0 for the format's default */
} nd_packing;

/* An op lists these inputs together and in this order. */
enum {
    ND_PACKED_Q,
    ND_PACKED_ABSMAX,
    ND_PACKED_CODE,
    ND_PACKED_NESTED_ABSMAX,
    ND_PACKED_NESTED_OFFSET,
    ND_PACKED_NESTED_CODE,
    ND_PACKED_INPUTS,
};

// clang-format off
/* The rows of the last three. */
#define ND_NESTED_PORTS \
    {"nested_absmax", "f32: with a nested absmax, the scale of each block of its codes", \
     .adapts = true, .optional = true}, \
    {"nested_offset", "one f32: with a nested absmax, what is added to its decoded values", \
     .adapts = true, .optional = true}, \
    {"nested_code", "[256], f32, ascending: with a nested absmax, what its codes stand for; " \
     "by default the signed dynamic book", .adapts = true, .optional = true}
// clang-format on

/* Checks the inputs against count elements, which may be 0. In *out, which the scratch lends, a
 * nested absmax has been expanded to f32. */
nd_status nd_packed_take(nd_scratch *scratch, nd_value inputs[ND_PACKED_INPUTS], nd_packing packing,
                         int64_t count, nd_quantized *out);

/* ---- Its parts, for the op that makes such tensors ---- */

/* Checks the block size. *out has no arrays yet. */
nd_status nd_packing_plan(nd_packing packing, int64_t count, nd_quantized *out);
/* The same, for the tensor's absmax when that is nested. */
nd_quantized nd_nested_plan(const nd_quantized *tensor);
/* Sets tensor's values to a checked copy of code, or to the format's own if code has no block.
 * A code that holds the values of fp4 or nf4 sets the tensor's format instead. */
nd_status nd_values_take(nd_scratch *scratch, const char *name, nd_value *code,
                         nd_quantized *tensor);
