/* One field of text as a number: 1.5, 1,5, 1.5D+03, 1,234.5, 1.234,5, 1'234.5, NaN, -inf. */
#pragma once

#include "clients/cli/files/lines.h"

/* decimal is '.' or ','. The other of the two may then group thousands. */
bool nd_cell_fits(nd_span text, char decimal);
/* False if it does not fit, or is beyond the largest double. */
bool nd_cell_read(nd_span text, char decimal, double *out);

/* With either mark. */
bool nd_cell_is_number(nd_span text);
/* Only digits, and few enough to count with. */
bool nd_cell_read_count(nd_span text, int64_t *out);

/* It stands where a number would, and so is no name: NA, #DIV/0!, 5%, $5, (5), 1.2.3. */
bool nd_cell_resembles_number(nd_span text);
