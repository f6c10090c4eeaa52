/* The OpenBLAS routines that we use, for either dtype, safe from any number of threads at once.
 * Each runs on its caller's thread alone. Sizes and pitches are 32-bit, as OpenBLAS's are. */
#pragma once

#include "common/dtype.h"

/* A matrix within a larger one. Its rows are pitch elements apart, or with by_columns its columns
 * are. The views in one call agree on by_columns, unless the routine says otherwise. */
typedef struct {
    nd_dtype dtype;
    bool by_columns;
    int pitch;
    void *data;
} nd_view;

/* The view that starts at that element. */
static inline nd_view nd_view_at(nd_view view, int64_t row, int64_t column)
{
    const int64_t offset = view.by_columns ? column * view.pitch + row : row * view.pitch + column;
    view.data = (char *)view.data + offset * nd_dtype_size(view.dtype);
    return view;
}

static inline nd_view nd_view_transposed(nd_view view)
{
    view.by_columns = !view.by_columns;
    return view;
}

/* Before any other, once or more. */
void nd_blas_prepare(void);

/* Factors a's lower triangle in place. Returns 0, or the position from 1 of a pivot at or below
 * zero; NaN and infinite pivots go unnoticed. */
int nd_blas_factor(int n, nd_view a);

/* x = L^-1 x, or L^-T x, for the lower triangle L of l and x of n by columns. The two views may
 * differ in by_columns. */
void nd_blas_solve(int n, int columns, nd_view l, bool transposed, nd_view x);

/* c -= a b^T, for c of rows by columns. The views may differ in by_columns. */
void nd_blas_subtract_product(int rows, int columns, int depth, nd_view a, nd_view b, nd_view c);

/* c -= a a^T, in c's lower triangle only. The views may differ in by_columns. */
void nd_blas_subtract_square(int n, int depth, nd_view a, nd_view c);
