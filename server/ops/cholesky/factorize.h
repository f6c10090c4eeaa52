/* A batch's factorization from end to end: the attempt, the retries with jitter, the verdict. */
#pragma once

#include "kernels/cholesky/cholesky.h"
#include "server/engine/operand.h"

typedef struct {
    nd_matrices matrices;
    bool fast;     /* only where the back end has such a route */
    double jitter; /* 0 for no retries */
    int tries;
    double singular_limit; /* with more than 0, a singular matrix fails too */
    bool in_place;         /* only where nd_can_factor_in_place */
    /* The solve that is to follow, but for its factor; or NULL. The probe may do it on its way. */
    const nd_solve_task *solve;
} nd_factor_plan;

typedef struct {
    int64_t count;
    int64_t first; /* its flat index and its info, if there is one */
    int32_t info;
} nd_failures;

typedef struct {
    nd_tensor factor, info;
    nd_tensor jitter; /* what each matrix got; only if the plan has any */
    double largest_jitter;
    bool stumbled; /* some matrix failed its first attempt */
    bool solved;   /* the plan's solve is done, with the final factors */
    nd_failures failures;
} nd_factorization;

bool nd_can_factor_in_place(const nd_scratch *scratch, const nd_factor_plan *plan,
                            const nd_value *a);

/* a has the plan's dtype and sizes. A matrix that cannot be factored is no failure here. The
 * tensors are lent by the scratch. */
nd_status nd_factorize(nd_scratch *scratch, const nd_factor_plan *plan, const nd_value *a,
                       nd_factorization *out);

/* Whether the first matrix that failed is positive semidefinite but for rounding. It overwrites the
 * factorization's tensors, which must not be a's own. Waits for the stream. */
nd_status nd_is_semidefinite(nd_scratch *scratch, const nd_factor_plan *plan, const nd_value *a,
                             const nd_factorization *failed, bool *out);

/* Counts the matrices whose info is not 0. Waits for the stream. */
nd_status nd_count_failures(nd_scratch *scratch, const nd_matrices *matrices, const nd_tensor *info,
                            nd_failures *out);
