/* The OpenBLAS routines that we use, for either dtype, safe from any number of threads at once.
 * Each runs on its caller's thread alone. Sizes and pitches are 32-bit, as OpenBLAS's are. */
#pragma once

#include "kernels/common/gemm.h"

static inline nd_view nd_view_at(nd_view view, int64_t row, int64_t column)
{
    return nd_view_from(view, 0, row, column);
}

/* Factors a's lower triangle in place. Returns 0, or the position from 1 of a pivot at or below
 * zero; NaN and infinite pivots go unnoticed. */
int nd_blas_factor(int n, nd_view a);

/* x = L^-1 x, or L^-T x, for the lower triangle L of l and x of n by columns. */
void nd_blas_solve(int n, int columns, nd_view l, bool transposed, nd_view x);

/* c -= a b^T, for c of rows by columns. */
void nd_blas_subtract_product(int rows, int columns, int depth, nd_view a, nd_view b, nd_view c);

/* c -= a a^T, in c's lower triangle only. */
void nd_blas_subtract_square(int n, int depth, nd_view a, nd_view c);
