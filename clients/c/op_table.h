/* What the daemon's table of ops says about one op. Only a large call needs it. */
#pragma once

#include "clients/c/client.h"

/* Gives the op's row, or NULL if there is no such op. The client fetches the table once, and owns
 * it. The other functions accept a row that is NULL. */
numd_status nd_op_row(numd_client *client, const char *op, const cJSON **out);

/* These return NULL if the op has none. */
const char *nd_op_first_input(const cJSON *row);
const char *nd_op_first_output(const cJSON *row);
/* Returns "symmetric" or "triangular" if that input is such matrices, and otherwise NULL. */
const char *nd_op_input_matrices(const cJSON *row, const char *input);
/* Returns the largest order of matrices whose batch may be sliced, or 0. */
int64_t nd_op_max_sliced_order(const cJSON *row);
