/* The arithmetic that finds singular matrices, for both back ends.
 *
 * With D the lengths of a lower factor's rows, H = D^-1 A D^-1 is A scaled to a unit diagonal. Two
 * things bound H's least eigenvalue from above, so neither can accuse a sound matrix:
 *
 *   - each pivot of H;
 *   - r.z / z.z, where z = H^-1 r for any r. This is inverse iteration: a round solves A x = b with
 *     b = D r, so that z = D x, and the next round starts from r = limit z.
 *
 * An eigenvalue under the limit keeps its part of r from shrinking. So once r has all but vanished
 * there is no such eigenvalue, unless the first r was all but orthogonal to its vector. Most
 * matrices get there in one round. */
#pragma once

#include "common/element.h"
#include "kernels/cholesky/cholesky.h"

/* The root mean square of an r that has vanished. The first one's is 0.58. */
#define ND_VANISHED 5e-5

/* The solve that each round takes. */
static inline nd_solve_task nd_probe_solve(const nd_probe_task *task)
{
    const nd_solve_task solve = {task->matrices, ND_SOLVE_CHOLESKY, 1,      false,
                                 task->factor,   task->b,           task->x};
    return solve;
}

/* Element i of the first r: a hash of i in [-1, 1), which no matrix's structure is likely to share.
 */
ND_MATH float nd_probe_element(int64_t i)
{
    uint32_t bits = (uint32_t)i + 1;
    for (int round = 0; round < 3; round++) {
        bits *= 0x9e3779b1u; /* 2^32 over the golden ratio */
        bits ^= bits >> 15;
    }
    return (float)(bits >> 8) * 0x1p-23f - 1;
}

typedef struct {
    double scale, b; /* for the caller to store */
    bool singular;   /* this row alone shows that the matrix is */
} nd_probe_row;

/* squares is the sum of the squares of the row's elements, each divided by the pivot, which is the
 * one on the diagonal. */
ND_MATH nd_probe_row nd_start_row(const nd_probe_task *task, int64_t matrix, int64_t row,
                                  double pivot, double squares)
{
    /* Substitution multiplies by a pivot's reciprocal, which a subnormal one need not have. That
     * of an infinite one is 0, which would hide it. */
    const double least_normal = task->matrices.dtype == ND_F32 ? 0x1p-126 : 0x1p-1022;
    const bool singular = fabs(pivot) < least_normal || isinf(pivot) || squares * task->limit >= 1;
    if (singular && task->info) task->info[matrix] = ND_SINGULAR_INFO;

    const double scale = fabs(pivot) * sqrt(squares);
    const nd_probe_row start = {scale, scale * nd_probe_element(row), singular};
    return start;
}

typedef struct {
    double rr, rz, zz;
} nd_probe_sums;

/* Adds a row to its matrix's sums, and returns its element of the next round's b. */
ND_MATH double nd_sum_row(const nd_probe_task *task, double scale, double b, double x,
                          nd_probe_sums *sums)
{
    const double r = b / scale, z = x * scale;
    sums->rr += r * r;
    sums->rz += r * z;
    sums->zz += z * z;
    return z * task->limit * scale;
}

/* Once all of a matrix's rows are summed. A matrix that needs no further round gets a NaN in b, as
 * one whose factor holds a NaN has from the start. So no verdict depends on the rest of the batch.
 */
ND_MATH nd_probe_alarms nd_judge_matrix(const nd_probe_task *task, int64_t matrix,
                                        nd_probe_sums sums)
{
    const int64_t n = task->matrices.n;
    const double limit = task->limit;
    nd_probe_alarms verdict = {0, 0};
    if (!isnan(sums.rr)) {
        verdict.singular = !(sums.rz > limit * sums.zz); /* z may have overflowed */
        verdict.doubtful = !verdict.singular && limit * sqrt(sums.zz / (double)n) > ND_VANISHED;
    }
    if (verdict.singular && task->info) task->info[matrix] = ND_SINGULAR_INFO;
    if (!verdict.doubtful) nd_store_real(task->matrices.dtype, task->b, matrix * n, NAN);
    return verdict;
}
