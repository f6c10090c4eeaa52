/* Times one shape, ours and cuSOLVER's, under the same conditions. */
#pragma once

#include "tests/bench/cholesky/peer.h"

typedef struct {
    double seconds, residual;
} result;

/* Ours writes a new, clean factor of the triangle asked for. cuSOLVER works in place, by the route
 * and in the triangle that it is fastest with. */
typedef struct {
    result ours, fast, peer; /* fast is measured for f32 only */
    peer_route route;
} comparison;

nd_status compare(nd_stream *stream, const peer_solver *peer, const nd_matrices *matrices,
                  comparison *out);
/* Only ours, in full precision. */
nd_status time_alone(nd_stream *stream, const peer_solver *peer, const nd_matrices *matrices,
                     result *out);
/* The longest wall time of a small factorization, on a stream of its own, among those that run one
 * after another while these matrices are factored a few times over. */
nd_status time_beside(nd_stream *stream, const peer_solver *peer, const nd_matrices *matrices,
                      double *longest);
