/* Dot products of every line of one operand with every line of another. */
#pragma once

#include "kernels/int8/cpu/stages.h"

typedef struct {
    const int8_t *data;
    int count; /* 1 to ND_INT8_SIDE */
    int64_t pitch;
} nd_int8_lines;

/* Adds the product of line r of a and line c of b to sums->at[r][c]. The rest of those rows of sums
 * must have been set, and may change. */
typedef void nd_int8_dots(nd_int8_lines a, nd_int8_lines b, int depth, nd_int8_sums *sums);

void nd_int8_portable_dots(nd_int8_lines a, nd_int8_lines b, int depth, nd_int8_sums *sums);
/* The quickest version that this processor can run. */
nd_int8_dots *nd_int8_best_dots(void);
