/* Top-k selection in one block, for the sparse kernels and for MicroAdam. */
#pragma once

#include <stdint.h>

/* Writes the indices of the kept largest magnitudes, as select orders them. kept is from 1 to
 * length, which is at most ND_MAX_TOPK_BLOCK. Nobody may write values meanwhile. */
void nd_find_largest(const float *values, int length, int kept, uint16_t *indices);
