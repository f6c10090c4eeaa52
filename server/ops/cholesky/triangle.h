/* Checks of the elements that an op is about to read: that the data leaves no doubt about which
 * triangle holds it, and that it is finite. */
#pragma once

#include "server/ops/cholesky/proofs.h"

/* An op's matrices or factors, in the dtype that it computes in. */
typedef struct {
    nd_scratch *scratch;
    nd_value *value;
    nd_matrices matrices;
} nd_matrix_input;

/* Whether the input has yet to show the property. If so, the caller's kernels must raise an alarm
 * wherever it could be lacking. */
bool nd_triangle_needs_check(const nd_matrix_input *input, nd_property property);
/* Queues such a kernel, if it is needed. alarm may be pinned memory. */
nd_status nd_triangle_check(const nd_matrix_input *input, nd_property property, uint8_t *alarm);
/* After an alarm: waits, and gives bad_argument if an element is at fault. ND_SYMMETRIC also
 * accepts a matrix that is zero above the diagonal. */
nd_status nd_triangle_refuse(const nd_matrix_input *input, nd_property property);

typedef struct {
    int64_t matrix; /* -1 if there is no such element */
    int64_t row, column;
    double value;
} nd_element;

/* The first NaN or infinity in the triangle that is read. Waits for the stream. */
nd_status nd_find_non_finite(const nd_matrix_input *input, nd_element *out);

/* "the matrix", or in a batch "matrix 3 of 8". Use the text as an argument, as nd_shape_show's. */
typedef struct {
    char text[64];
} nd_matrix_name;
nd_matrix_name nd_name_matrix(const nd_matrices *matrices, int64_t index);
