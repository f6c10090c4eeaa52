/* The benchmark's inputs and its measure of error, both worked out on the card. */
#pragma once

#include "kernels/cholesky/cholesky.h"

ND_BEGIN_C

/* Fills a with X X^T / n + 0.01 I for standard normal X. scratch is as large as a. */
nd_status make_dense(nd_stream *stream, const nd_matrices *matrices, uint64_t seed, void *a,
                     void *scratch);

/* |L L^T - A| / |A| in the Frobenius norm over the whole batch, computed in f64. The factor's other
 * triangle is ignored. scratch holds two f64 copies of a, each of fewer than 2^31 elements. */
nd_status find_residual(nd_stream *stream, const nd_matrices *matrices, const void *a,
                        const void *factor, double *scratch, double *out);

ND_END_C
