/* What the argument check adds to the linear-algebra ops, and the refusals that it leads to. */
#pragma once

#include "server/ops/cholesky/factorize.h"
#include "server/ops/cholesky/singular.h"
#include "server/ops/cholesky/triangle.h"

/* An op's matrices or factors, in the dtype that it computes in. */
typedef struct {
    nd_matrices matrices;
    const nd_value *value;
    double singular_limit; /* by the dtype that they came in, since widening adds no digits */
    bool check;
    bool triangle_named; /* the caller gave upper, and is taken at their word */
} nd_matrix_input;

/* As nd_factorize, but with check a matrix that fails is refused, and if the plan has a solve, so
 * is one that is singular. It sets the plan's singular_limit and in_place. */
nd_status nd_factorize_checked(nd_scratch *scratch, const nd_matrix_input *a, nd_factor_plan plan,
                               nd_factorization *out);

typedef enum {
    ND_AS_FACTOR,   /* of the matrix that is solved with or inverted */
    ND_AS_TRIANGLE, /* which is itself solved with */
    ND_AS_DIAGONAL, /* either triangle will do, and so will a singular matrix */
} nd_factor_use;

/* The op queues its own work between the beginning and the end, so that one wait serves both. */
typedef struct {
    const nd_matrix_input *factor;
    nd_proof regularity;
    nd_triangle_check triangle;
    nd_probe probe;
    bool probes;
} nd_factor_check;

/* solve, which may be NULL, is the op's own. If the check then probes, it has queued that too. */
nd_status nd_factor_check_begin(nd_scratch *scratch, const nd_matrix_input *factor,
                                nd_factor_use use, const nd_solve_task *solve,
                                nd_factor_check *out);
nd_status nd_factor_check_finish(nd_scratch *scratch, nd_factor_check *check);
