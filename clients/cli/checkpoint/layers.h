/* What Hugging Face's checkpoints call things. A file does not say which kind of layer a weight
 * belongs to, so without a config that is told from its name. */
#pragma once

#include "clients/cli/checkpoint/checkpoint.h"

/* Beside a four-bit weight W. */
#define ND_ABSMAX_KEY ".absmax"
#define ND_QUANT_MAP_KEY ".quant_map"
#define ND_NESTED_ABSMAX_KEY ".nested_absmax"
#define ND_NESTED_QUANT_MAP_KEY ".nested_quant_map"
#define ND_STATE_KEY ".quant_state.bitsandbytes__" /* and then the format */
enum { ND_NESTED_BLOCK = 256 };

/* Of an int8 layer L. */
#define ND_WEIGHT_KEY ".weight"
#define ND_ROW_ABSMAX_KEY ".SCB"
#define ND_LAYOUT_KEY ".weight_format"

/* pattern is the shell's, but its * matches slashes and dots too. */
bool nd_name_matches(const char *name, const char *pattern);
/* Whether name ends in the dotted parts that pattern matches: "b.c" ends "a.b.c" but not "ab.c". */
bool nd_name_ends_in(const char *name, const char *pattern);

/* Whether only a quantized checkpoint, of bitsandbytes or another library, has such a tensor. */
bool nd_marks_quantized(const char *name);

/* "an embedding" or the like for a weight that transformers leaves alone, and otherwise NULL. */
const char *nd_why_left_alone(const char *name);

/* GPT-2 and its kin keep some layers as Conv1D, whose weight is [inputs, outputs] but is quantized
 * as a linear layer's, [outputs, inputs]. Other models give the same names to linear layers. */
bool nd_has_conv1d_name(const char *name);

/* What a checkpoint shows of its layers with those names, from the weakest sign to the strongest.
 */
typedef enum { ND_NO_SIGN, ND_EITHER, ND_LINEAR, ND_CONV1D } nd_conv1d_sign;
/* The sign that one weight gives, which has that shape when it is a Conv1D's. */
nd_conv1d_sign nd_conv1d_sign_of(const nd_checkpoint *checkpoint, const char *name,
                                 const nd_shape *shape);

/* What the quant_state and the config call the dtype that a weight is decoded to. */
static inline const char *nd_torch_dtype(nd_dtype dtype)
{
    return dtype == ND_F16 ? "float16" : dtype == ND_BF16 ? "bfloat16" : "float32";
}

static inline nd_shape nd_transposed(const nd_shape *matrix)
{
    return (nd_shape){2, {matrix->dims[1], matrix->dims[0]}};
}
