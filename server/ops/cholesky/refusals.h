/* The errors for matrices that cannot be factored or solved with. Both wait for the stream. */
#pragma once

#include "server/ops/cholesky/retry.h"

/* For a factorization that has failures. If it has overwritten its input, found is what
 * nd_find_non_finite gave before that; otherwise it is NULL. */
nd_status nd_refuse_failures(const nd_factorization *failed, const nd_element *found);
/* For factors among which a probe with this limit has found a singular one. */
nd_status nd_refuse_singular_factors(const nd_matrix_input *factor, double limit,
                                     const char *remedy);
