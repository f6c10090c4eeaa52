/* Passes over both triangles of square matrices in host memory. Each takes the number of threads
 * that it may use, the caller's included. */
#pragma once

#include "clients/c/spec.h"

/* Whether the daemon would find no fault above the diagonal of any matrix, so that the lower
 * triangle is all that it needs. They may also say no to matrices that it would accept. */
bool nd_is_zero_above(const numd_tensor *matrices, int threads);
bool nd_is_symmetric(const numd_tensor *matrices, int threads);

/* Copies each matrix's lower triangle onto its upper one. */
void nd_mirror_lower(const numd_tensor *matrices, int threads);
