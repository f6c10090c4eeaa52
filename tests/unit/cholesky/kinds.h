/* Seeded symmetric matrices of the kinds that the accuracy promises cover. */
#pragma once

#include "common/dtype.h"
#include "tests/support/random.h"

typedef enum {
    KIND_DENSE, /* X X^T / n + 0.01 I */
    KIND_DENSE_LARGE,
    KIND_DENSE_SMALL,
    KIND_SCALED_ROWS,
    KIND_LOW_RANK,
    KIND_RBF,
    KIND_TRIDIAGONAL,
    KIND_CONDITION_1E4,
    KIND_CONDITION_1E6,
    /* LAPACK's nine. */
    KIND_DIAGONAL,
    KIND_CONDITION_2,
    KIND_ILL_CONDITIONED,
    KIND_NEARLY_SINGULAR,
    KIND_FIRST_ZERO,
    KIND_MIDDLE_ZERO,
    KIND_LAST_ZERO,
    KIND_NEAR_UNDERFLOW,
    KIND_NEAR_OVERFLOW,
    /* One element, anywhere, is NaN, infinite, or too far out for a definite matrix. */
    KIND_SPOILED,
    KIND_COUNT
} matrix_kind;

const char *kind_name(matrix_kind kind);
bool kind_is_definite(matrix_kind kind);
/* Fills both triangles of a with values that dtype holds exactly. */
void make_matrix(matrix_kind kind, nd_dtype dtype, int64_t n, test_random *random, double *a);
