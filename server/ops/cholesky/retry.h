/* What follows when some matrix of a batch has failed its first attempt: counting the failures, and
 * factoring those matrices again. All of it waits for the stream. */
#pragma once

#include "server/ops/cholesky/triangle.h"

typedef struct {
    int64_t count;
    int64_t first; /* its flat index and its info, if there is one */
    int32_t info;
} nd_failures;

typedef struct {
    const nd_matrix_input *a;
    bool fast;     /* only where the back end has such a variant */
    double jitter; /* 0 for no retries */
    int tries;
    double singular_limit; /* with more than 0, a singular matrix fails too */

    nd_tensor factor, info;
    nd_tensor jitter_used; /* by each matrix; only with jitter */
    double largest_jitter;
    bool stumbled; /* some matrix failed its first attempt */
    nd_failures failures;
} nd_factorization;

/* Whether a matrix that fails is factored again, so that a must be kept. */
bool nd_may_retry(const nd_factorization *job);
/* Retries the matrices whose info is not 0, if it may, and fills in the job's last three members.
 */
nd_status nd_retry_failures(nd_factorization *job);

/* Whether the first matrix that failed is positive semidefinite but for rounding. It overwrites the
 * factor, which must not be a itself, and the info. If it needs room for a copy and there is none,
 * the answer is no, so that the caller still hears of the failure. */
nd_status nd_is_semidefinite(const nd_factorization *failed, bool *out);
