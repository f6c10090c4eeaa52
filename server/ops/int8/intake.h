/* From a call's inputs to the parts of an int8 task. */
#pragma once

#include "kernels/int8/int8.h"
#include "server/engine/op.h"

/* ---- For plans ---- */

/* Refuses an input that is not a matrix or a batch of them. */
nd_status nd_int8_check_matrices(const nd_frame *frame, int input);
/* The same, but a vector will do for one row. */
nd_status nd_int8_check_rows(const nd_frame *frame, int input);
/* Checks that an input, if it is given, has this shape or its last dimension alone. */
nd_status nd_int8_check_vector(const nd_frame *frame, int input, const nd_shape *shape);
/* Leaves i8 as it is, and asks for other integers as i32. */
void nd_int8_want_sums(nd_frame *frame, int input);
/* Replaces up to drop last dimensions with one of this length. */
nd_shape nd_int8_reshape(const nd_shape *shape, int drop, int64_t length);

/* ---- For inputs that have passed those ---- */

/* The last two dimensions are a matrix's, and the rest count batches. */
nd_int8_extent nd_int8_extent_of(const nd_frame *frame, int input);
nd_int8_vector nd_int8_vector_of(const nd_frame *frame, int input);

/* Quantizes an input, with the outputs that task has, and checks that it is finite. An element
 * from threshold on is an outlier, unless that is 0. With marked, their columns are marked, and
 * *marked lacks only its list. It sets the task's x, and row_absmax if that is NULL. */
nd_status nd_int8_quantize(nd_frame *frame, int input, double threshold, nd_int8_quantization *task,
                           nd_int8_marked *marked);
