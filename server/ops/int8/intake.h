/* From a call's inputs to the parts of an int8 task. name is the input's, for errors. */
#pragma once

#include "kernels/int8/int8.h"
#include "server/engine/validate.h"

/* The last two dimensions are a matrix's, and the rest count batches. */
nd_status nd_int8_extent_of(const char *name, const nd_shape *shape, nd_int8_extent *out);
/* The same, but a vector is one row. */
nd_status nd_int8_rows_of(const char *name, const nd_shape *shape, nd_int8_extent *out);
/* Replaces up to drop last dimensions with one of this length. */
nd_shape nd_int8_reshape(const nd_shape *shape, int drop, int64_t length);
/* nd_scratch_tensor, for a shape that may be too large to count. */
nd_status nd_int8_output(nd_scratch *scratch, nd_dtype dtype, const nd_shape *shape,
                         nd_tensor *out);

/* Converts integers to i8. */
nd_status nd_int8_take_codes(nd_scratch *scratch, const char *name, nd_value *value);
/* Leaves i8 as it is, and converts other integers to i32. */
nd_status nd_int8_take_sums(nd_scratch *scratch, const char *name, nd_value *value);
/* Floats of this shape, or of its last dimension alone. An input that was left out gives none. */
nd_status nd_int8_take_vector(nd_scratch *scratch, const char *name, nd_value *value,
                              const nd_shape *shape, nd_int8_vector *out);

/* A quantization under way. Its opener adds the optional parts of the task, and runs it. */
typedef struct {
    nd_int8_quantization task;
    nd_tensor row_absmax;
    const char *name;
    const nd_tensor *x;
    nd_block *first_bad;
} nd_int8_quantizer;

/* A vector is one row. */
nd_status nd_int8_quantizer_open(nd_scratch *scratch, const char *name, nd_value *x,
                                 double threshold, nd_int8_quantizer *out);
/* Whether x has elements, and the threshold makes some magnitudes outliers. */
bool nd_int8_seeks_outliers(const nd_int8_quantizer *quantizer);
/* Has the task mark the columns of its outliers. *out has no list yet. */
nd_status nd_int8_quantizer_mark(nd_scratch *scratch, nd_int8_quantizer *quantizer,
                                 nd_int8_marked *out);
/* Waits for the stream, and refuses an x that was not finite. */
nd_status nd_int8_quantizer_verdict(nd_scratch *scratch, const nd_int8_quantizer *quantizer);
