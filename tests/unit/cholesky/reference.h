/* Textbook float64 linear algebra on row-major matrices, sharing nothing with the kernels. */
#pragma once

#include "common/dtype.h"

/* The gap between 1 and the next number. */
double epsilon_of(nd_dtype dtype);
void round_to(nd_dtype dtype, int64_t count, double *values);
void transpose(int64_t n, double *a);

/* Writes a's lower factor to l, zeros included, and returns its info. NaN and infinities in a are
 * judged up to n = 600; above that the work is LAPACK's. */
int32_t reference_factor(int64_t n, const double *a, double *l);
double reference_logdet(int64_t n, const double *factor);
/* x = L^-1 x, or L^-T x, for x of n by columns. */
void reference_solve(int64_t n, int64_t columns, const double *l, bool transposed, double *x);

typedef struct {
    double ratio;     /* LAPACK's: |L L^T - A|_1 / (n u |A|_1), for the unit roundoff u */
    double frobenius; /* |L L^T - A|_F / |A|_F */
} residual;

residual residual_of(nd_dtype dtype, int64_t n, const double *a, const double *l);
/* |got - wanted| / |wanted|, in the 2-norm. */
double relative_error(int64_t count, const double *got, const double *wanted);
bool all_nan(int64_t count, const double *values);
