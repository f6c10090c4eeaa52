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
     ND_ONLY_F32, .adapts = true, .optional = true}, \
    {"nested_offset", "one f32: with a nested absmax, what is added to its decoded values", \
     ND_ONLY_F32, .adapts = true, .optional = true}, \
    {"nested_code", "[256], f32, ascending: with a nested absmax, what its codes stand for; " \
     "by default the signed dynamic codebook", .adapts = true, .optional = true}
// clang-format on

/* For a plan: checks the inputs from `first` on against count elements, which may be 0. *out has no
 * arrays yet. */
nd_status nd_packed_plan(nd_frame *frame, int first, nd_packing packing, int64_t count,
                         nd_quantized *out);
/* For an enqueue: gives the tensor its arrays, with a nested absmax expanded to f32. */
nd_status nd_packed_take(nd_frame *frame, int first, nd_quantized *tensor);

/* ---- The same in parts, for the op that makes such tensors ---- */

/* Checks the block size. *out has no arrays yet. */
nd_status nd_packing_plan(nd_packing packing, int64_t count, nd_quantized *out);
/* The same, for the tensor's absmax when that is nested. */
nd_quantized nd_nested_plan(const nd_quantized *tensor);
/* For an input that, if it is given, says what the codes of that format stand for. */
nd_status nd_values_plan(nd_frame *frame, int input, nd_quant_format format);
/* Sets tensor's values to a checked copy of that input, or to the format's own if it is not given
 * or is -1. An input that holds the values of fp4 or nf4 sets the tensor's format instead. */
nd_status nd_values_take(nd_frame *frame, int input, nd_quantized *tensor);
