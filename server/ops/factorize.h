/* A batch's factorization from end to end: the attempt, the retries with jitter, the verdict. */
#pragma once

#include "kernels/cholesky/cholesky.h"
#include "server/ops/operand.h"

typedef struct {
    nd_matrices matrices;
    bool fast;
    double jitter; /* 0 for no retries */
    int tries;
} nd_factor_plan;

typedef struct {
    nd_tensor factor, info;
    nd_tensor jitter; /* what each matrix got; only if the plan has any */
    double largest_jitter;
    int64_t failed;       /* how many matrices */
    int64_t first_failed; /* its flat index and its info, if there is one */
    int32_t minor;
} nd_factorization;

/* a has the plan's dtype and sizes, and may be overwritten if it is reusable. A matrix that cannot
 * be factored is no failure here. The tensors are lent by the scratch. */
nd_status nd_factorize(nd_scratch *scratch, const nd_factor_plan *plan, const nd_value *a,
                       nd_factorization *out);
