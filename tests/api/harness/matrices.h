/* Batches of matrices, and plain f64 linear algebra to judge the daemon's by. Every tensor here is
 * [..., rows, columns], and every result is f64. */
#pragma once

#include "tests/api/harness/tensor.h"

api_tensor identities(const char *shape);
/* Dense, well-conditioned, and exactly representable in dtype, though still f64. */
api_tensor random_spd(api_dtype dtype, const char *shape, uint64_t seed);
api_tensor transposed(api_tensor a);
/* A matrix a without batch dimensions serves every batch of b. */
api_tensor product(api_tensor a, api_tensor b);
/* The lower factor, from the lower triangle. */
api_tensor reference_factor(api_tensor a);
/* A copy with value all over the strict upper triangle. */
api_tensor with_upper_triangle(api_tensor a, double value);

/* got has that dtype, and equals the f64 reference to about that dtype's precision. */
void assert_computed(api_tensor got, api_dtype dtype, api_tensor reference);
