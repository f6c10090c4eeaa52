/* What Hugging Face's checkpoints call things. A file does not say which kind of layer a weight
 * belongs to, so that is told from its name. */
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
/* Whether a weight, of that shape when it is a Conv1D's, marks the checkpoint as GPT-2's kind. */
bool nd_marks_conv1d(const nd_checkpoint *checkpoint, const char *name, const nd_shape *shape);

static inline nd_shape nd_transposed(const nd_shape *matrix)
{
    return (nd_shape){2, {matrix->dims[1], matrix->dims[0]}};
}
