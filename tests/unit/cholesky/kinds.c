#include "tests/unit/cholesky/kinds.h"

#include <cblas.h>
#include <float.h>

#include "tests/unit/cholesky/reference.h"
#include "tests/unit/cholesky/rig.h"

static const char *const names[KIND_COUNT] = {
    [KIND_DENSE] = "dense",
    [KIND_DENSE_LARGE] = "dense times 1e10",
    [KIND_DENSE_SMALL] = "dense times 1e-10",
    [KIND_SCALED_ROWS] = "rows scaled over 1e4",
    [KIND_LOW_RANK] = "low rank",
    [KIND_RBF] = "RBF kernel",
    [KIND_TRIDIAGONAL] = "tridiagonal",
    [KIND_CONDITION_1E4] = "condition 1e4",
    [KIND_CONDITION_1E6] = "condition 1e6",
    [KIND_DIAGONAL] = "diagonal",
    [KIND_CONDITION_2] = "condition 2",
    [KIND_ILL_CONDITIONED] = "condition sqrt(0.1/eps)",
    [KIND_NEARLY_SINGULAR] = "condition 0.1/eps",
    [KIND_FIRST_ZERO] = "first row zero",
    [KIND_MIDDLE_ZERO] = "middle row zero",
    [KIND_LAST_ZERO] = "last row zero",
    [KIND_NEAR_UNDERFLOW] = "near underflow",
    [KIND_NEAR_OVERFLOW] = "near overflow",
    [KIND_SPOILED] = "spoiled",
};

/* A matrix being made. The helpers below fill its lower triangle, which starts as zeros. */
typedef struct {
    int64_t n;
    test_random *random;
    double *a;
} draft;

const char *kind_name(matrix_kind kind)
{
    return names[kind];
}

bool kind_is_definite(matrix_kind kind)
{
    return kind != KIND_SPOILED && (kind < KIND_FIRST_ZERO || kind > KIND_LAST_ZERO);
}

static int64_t *shuffled(draft d)
{
    int64_t *order = zeroed(d.n, sizeof *order);
    for (int64_t i = 0; i < d.n; i++) {
        const uint64_t other = random_below(d.random, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

/* Log-spaced from 1 down to 1 / range, in random order. */
static double *log_spaced(draft d, double range)
{
    int64_t *order = shuffled(d);
    double *values = zeroed(d.n, sizeof *values);
    for (int64_t i = 0; i < d.n; i++)
        values[i] = pow(range, -(double)order[i] / (double)ND_MAX(d.n - 1, 1));
    free(order);
    return values;
}

/* scale (X X^T / rank + ridge I), for a standard normal X of n by rank. */
static void gram(draft d, int64_t rank, double ridge, double scale)
{
    double *x = zeroed(d.n * rank, sizeof *x);
    for (int64_t i = 0; i < d.n * rank; i++)
        x[i] = random_normal(d.random);
    cblas_dsyrk(CblasRowMajor, CblasLower, CblasNoTrans, (int)d.n, (int)rank, scale / (double)rank,
                x, (int)rank, 0, d.a, (int)d.n);
    for (int64_t i = 0; i < d.n; i++)
        d.a[i * d.n + i] += scale * ridge;
    free(x);
}

/* Q diag(eigenvalues) Q^T, with Q the sine transform with its rows shuffled. That is dense, yet
 * takes n^2 steps: element (i, j) is wave[|i - j|] - wave[i + j + 2], where wave is the
 * eigenvalues' cosine transform. Long doubles keep rounding below the least eigenvalue. */
static void with_spectrum(draft d, double condition, double norm)
{
    const int64_t n = d.n, period = 2 * (n + 1);
    double *eigenvalues = log_spaced(d, condition);
    long double *cosine = zeroed(period, sizeof *cosine), *wave = zeroed(period, sizeof *wave);
    for (int64_t m = 0; m < period; m++)
        cosine[m] = cosl(2 * M_PIl * m / period);
    for (int64_t m = 0; m <= n + 1; m++) {
        long double sum = 0;
        for (int64_t k = 0, phase = m; k < n; k++, phase += phase + m < period ? m : m - period)
            sum += eigenvalues[k] * cosine[phase];
        wave[m] = wave[period - m] = sum / (n + 1);
    }
    int64_t *row = shuffled(d);
    for (int64_t i = 0; i < n; i++)
        for (int64_t j = 0; j <= i; j++)
            d.a[i * n + j] =
                norm * (double)(wave[llabs(row[i] - row[j])] - wave[row[i] + row[j] + 2]);
    free(row);
    free(wave);
    free(cosine);
    free(eigenvalues);
}

static void scaled_rows(draft d)
{
    gram(d, d.n, 0.01, 1e4);
    double *scales = log_spaced(d, 1e4);
    for (int64_t i = 0; i < d.n; i++)
        for (int64_t j = 0; j <= i; j++)
            d.a[i * d.n + j] *= scales[i] * scales[j];
    free(scales);
}

static void rbf_kernel(draft d)
{
    enum { AXES = 4 };
    const double length = 0.3;
    double *points = zeroed(d.n * AXES, sizeof *points);
    for (int64_t i = 0; i < d.n * AXES; i++)
        points[i] = random_uniform(d.random);
    for (int64_t i = 0; i < d.n; i++) {
        for (int64_t j = 0; j <= i; j++) {
            double squares = 0;
            for (int axis = 0; axis < AXES; axis++)
                squares += pow(points[i * AXES + axis] - points[j * AXES + axis], 2);
            d.a[i * d.n + j] = exp(-squares / (2 * length * length)) + (i == j ? 1e-4 : 0);
        }
    }
    free(points);
}

static void banded(draft d, double beside_diagonal)
{
    for (int64_t i = 0; i < d.n; i++) {
        d.a[i * d.n + i] = 2 + random_uniform(d.random);
        if (i) d.a[i * d.n + i - 1] = beside_diagonal;
    }
}

static void with_zero_row(draft d, int64_t row)
{
    with_spectrum(d, 2, 1);
    for (int64_t k = 0; k < d.n; k++)
        d.a[row * d.n + k] = d.a[k * d.n + row] = 0;
}

/* Each spoiler decides the pivot of its own row, by a margin that no rounding can cross. */
static void spoiled(draft d)
{
    static const double spoilers[] = {NAN, INFINITY, -INFINITY, -3};
    with_spectrum(d, 2, 1);
    const uint64_t row = random_below(d.random, d.n);
    const uint64_t column = random_below(d.random, 2) ? row : random_below(d.random, row + 1);
    d.a[row * d.n + column] = spoilers[random_below(d.random, ND_COUNT(spoilers))];
}

static void fill_lower(draft d, matrix_kind kind, nd_dtype dtype)
{
    const double epsilon = epsilon_of(dtype);
    const double tiny = 0.25 * (dtype == ND_F32 ? FLT_MIN : DBL_MIN) / epsilon;
    switch (kind) {
    case KIND_DENSE: gram(d, d.n, 0.01, 1); break;
    case KIND_DENSE_LARGE: gram(d, d.n, 0.01, 1e10); break;
    case KIND_DENSE_SMALL: gram(d, d.n, 0.01, 1e-10); break;
    case KIND_SCALED_ROWS: scaled_rows(d); break;
    case KIND_LOW_RANK: gram(d, nd_ceil_div(d.n, 8), 1e-4, 1); break;
    case KIND_RBF: rbf_kernel(d); break;
    case KIND_TRIDIAGONAL: banded(d, -1); break;
    case KIND_CONDITION_1E4: with_spectrum(d, 1e4, 1); break;
    case KIND_CONDITION_1E6: with_spectrum(d, 1e6, 1); break;
    case KIND_DIAGONAL: banded(d, 0); break;
    case KIND_CONDITION_2: with_spectrum(d, 2, 1); break;
    case KIND_ILL_CONDITIONED: with_spectrum(d, sqrt(0.1 / epsilon), 1); break;
    case KIND_NEARLY_SINGULAR: with_spectrum(d, 0.1 / epsilon, 1); break;
    case KIND_FIRST_ZERO: with_zero_row(d, 0); break;
    case KIND_MIDDLE_ZERO: with_zero_row(d, d.n / 2); break;
    case KIND_LAST_ZERO: with_zero_row(d, d.n - 1); break;
    case KIND_NEAR_UNDERFLOW: with_spectrum(d, 2, tiny); break;
    case KIND_NEAR_OVERFLOW: with_spectrum(d, 2, 1 / tiny); break;
    default: spoiled(d); break;
    }
}

void make_matrix(matrix_kind kind, nd_dtype dtype, int64_t n, test_random *random, double *a)
{
    if (n <= 0) return;
    memset(a, 0, n * n * sizeof *a);
    fill_lower((draft){n, random, a}, kind, dtype);
    for (int64_t i = 0; i < n; i++)
        for (int64_t j = 0; j < i; j++)
            a[j * n + i] = a[i * n + j];
    round_to(dtype, n * n, a);
}
