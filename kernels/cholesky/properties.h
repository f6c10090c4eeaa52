/* The rules of nd_property, for both back ends. Each is judged on a pair of elements: one on or
 * above the diagonal, and its mirror image below. */
#pragma once

#include "common/element.h"
#include "kernels/cholesky/cholesky.h"

/* How far mirror images may differ, as a share of sqrt(a_ii a_jj). Rounding to bf16 stays within
 * it. */
#define ND_SYMMETRY_TOLERANCE 1e-2f

/* A quick test that clears nearly every pair, in the elements' own type. No element of a positive
 * definite matrix is larger than sqrt(a_ii a_jj), so it can do without the diagonal. */
#define ND_MAY_VIOLATE(property, above, below)                                                     \
    ((property) == ND_FINITE ? (above)*0 + (below)*0 != 0                                          \
     : (property) == ND_SYMMETRIC                                                                  \
         ? !(ND_MAGNITUDE((above) - (below)) <= ND_SYMMETRY_TOLERANCE * ND_MAGNITUDE(below))       \
     : (property) == ND_ZERO_ABOVE ? (above) != 0                                                  \
                                   : ((above) != 0) & ((below) != 0))

#ifdef __CUDACC__
#define ND_MAGNITUDE(x) fabs(x)
#else
#define ND_MAGNITUDE(x) _Generic(x, float : fabsf, default : fabs)(x)
#endif

#define ND_NO_VIOLATION UINT64_MAX

/* For a pair that ND_MAY_VIOLATE, with row <= column: the index in the batch of the element at
 * fault, or ND_NO_VIOLATION. */
ND_MATH uint64_t nd_find_violation(const nd_inspect_task *task, int64_t matrix, int64_t row,
                                   int64_t column)
{
    const nd_dtype dtype = task->matrices.dtype;
    const int64_t n = task->matrices.n, top = (matrix * n + row) * n;
    const int64_t left = (matrix * n + column) * n;
    if (task->property == ND_FINITE) {
        const int64_t read = task->matrices.upper ? top + column : left + row;
        return isfinite(nd_load_real(dtype, task->data, read)) ? ND_NO_VIOLATION : (uint64_t)read;
    }
    if (row == column) return ND_NO_VIOLATION;

    const double above = nd_load_real(dtype, task->data, top + column);
    const double below = nd_load_real(dtype, task->data, left + row);
    /* A factorization that failed leaves NaN in both triangles. */
    bool excused = isnan(above) && isnan(below);
    if (task->property == ND_SYMMETRIC) {
        const double scale = sqrt(fabs(nd_load_real(dtype, task->data, top + row))) *
                             sqrt(fabs(nd_load_real(dtype, task->data, left + column)));
        /* What is not finite fails the factorization, which has the better message for it. */
        excused = !isfinite(below) || isnan(scale) ||
                  fabs(above - below) <= ND_SYMMETRY_TOLERANCE * scale;
    }
    return excused ? ND_NO_VIOLATION : (uint64_t)(top + column);
}
