/* Checks of the elements that an op is about to read: that the data leaves no doubt about which
 * triangle holds it, and that it is finite. */
#pragma once

#include "server/ops/cholesky/proofs.h"

/* A check under way. At {0} there is none, and finishing it succeeds. */
typedef struct {
    nd_scratch *scratch;
    const nd_value *value;
    nd_matrices matrices;
    nd_property property;
    nd_block *alarm;
} nd_triangle_check;

/* Queues the check and does not wait, so that the op's own work can follow it at once. value has
 * the dtype and sizes of matrices, and must stay as it is until the check is finished. ND_SYMMETRIC
 * also accepts a matrix that is zero above the diagonal. */
nd_status nd_triangle_check_begin(nd_scratch *scratch, const nd_value *value,
                                  const nd_matrices *matrices, nd_property property,
                                  nd_triangle_check *out);
/* The same, but it queues nothing: if there is an alarm, the caller's own work must raise it where
 * the check could fail. */
nd_status nd_triangle_check_open(nd_scratch *scratch, const nd_value *value,
                                 const nd_matrices *matrices, nd_property property,
                                 nd_triangle_check *out);
/* Waits for the stream. bad_argument, naming the element, if the check fails. */
nd_status nd_triangle_check_finish(const nd_triangle_check *check);

typedef struct {
    int64_t matrix; /* -1 if there is no such element */
    int64_t row, column;
    double value;
} nd_element;

/* The first NaN or infinity in the triangle that is read. Waits for the stream. */
nd_status nd_find_non_finite(nd_scratch *scratch, const nd_value *value,
                             const nd_matrices *matrices, nd_element *out);

/* "the matrix", or in a batch "matrix 3 of 8". Use the text as an argument, as nd_shape_show's. */
typedef struct {
    char text[64];
} nd_matrix_name;
nd_matrix_name nd_name_matrix(const nd_matrices *matrices, int64_t index);
