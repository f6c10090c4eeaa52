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

/* Whether a product takes over about 0.3 s, which is too long for one call, since nothing can
 * cancel a call. The margins count the reading of operands, which bounds a thin product. */
static inline bool nd_blas_is_long(nd_dtype dtype, int64_t rows, int64_t columns, int64_t depth)
{
    return (double)((rows + 16) * (columns + 16)) * (double)(depth * nd_dtype_size(dtype)) > 8e10;
}

/* nd_gemm_cpu, in calls that each take step of the depth, or at the end up to twice that. */
nd_status nd_gemm_in_steps(nd_stream *stream, const nd_gemm_task *task, int64_t step);
