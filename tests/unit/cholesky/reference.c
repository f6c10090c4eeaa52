#include "tests/unit/cholesky/reference.h"

#include <cblas.h>
#include <float.h>

#include "tests/unit/cholesky/rig.h"

enum { PLAIN_MAX_N = 600, BAND = 128 };

void dpotrf_(const char *triangle, const blasint *n, double *a, const blasint *pitch, blasint *info,
             size_t triangle_length);

double epsilon_of(nd_dtype dtype)
{
    return dtype == ND_F32 ? FLT_EPSILON : DBL_EPSILON;
}

void round_to(nd_dtype dtype, int64_t count, double *values)
{
    for (int64_t i = 0; dtype == ND_F32 && i < count; i++)
        values[i] = (float)values[i];
}

void transpose(int64_t n, double *a)
{
    for (int64_t left = 0; left < n; left += 8) {
        for (int64_t i = left; i < n; i++) {
            for (int64_t j = left; j < ND_MIN(left + 8, i); j++) {
                const double below = a[i * n + j];
                a[i * n + j] = a[j * n + i];
                a[j * n + i] = below;
            }
        }
    }
}

int32_t reference_factor(int64_t n, const double *a, double *l)
{
    for (int64_t i = 0; i < n; i++)
        for (int64_t j = 0; j < n; j++)
            l[i * n + j] = j <= i ? a[i * n + j] : 0;
    if (n > PLAIN_MAX_N) {
        blasint order = (blasint)n, info = 0;
        dpotrf_("U", &order, l, &order, &info, 1);
        return (int32_t)info;
    }
    for (int64_t i = 0; i < n; i++) {
        double *row = l + i * n;
        for (int64_t j = 0; j <= i; j++) {
            const double rest = row[j] - cblas_ddot((int)j, row, 1, l + j * n, 1);
            if (j == i && !(rest > 0 && isfinite(rest))) return (int32_t)i + 1;
            row[j] = j == i ? sqrt(rest) : rest / l[j * n + j];
        }
    }
    return 0;
}

double reference_logdet(int64_t n, const double *factor)
{
    long double sum = 0;
    for (int64_t i = 0; i < n; i++)
        sum += logl(fabsl(factor[i * n + i]));
    return (double)(2 * sum);
}

void reference_solve(int64_t n, int64_t columns, const double *l, bool transposed, double *x)
{
    for (int64_t step = 0; step < n; step++) {
        const int64_t i = transposed ? n - 1 - step : step;
        double *row = x + i * columns;
        for (int64_t k = transposed ? i + 1 : 0; k < (transposed ? n : i); k++)
            cblas_daxpy((int)columns, -(transposed ? l[k * n + i] : l[i * n + k]), x + k * columns,
                        1, row, 1);
        for (int64_t column = 0; column < columns; column++)
            row[column] /= l[i * n + i];
    }
}

/* The norms of a symmetric matrix, gathered from its lower triangle. */
typedef struct {
    double squares;
    double *column_sums;
} norms;

static inline void add_element(norms *sums, int64_t i, int64_t j, double value)
{
    sums->squares += (i == j ? 1 : 2) * value * value;
    sums->column_sums[j] += fabs(value);
    if (i != j) sums->column_sums[i] += fabs(value);
}

/* Gives the 1-norm, or NaN if any element was. */
static double end_norms(norms *sums, int64_t n)
{
    double largest = 0;
    for (int64_t j = 0; j < n; j++)
        largest = fmax(largest, sums->column_sums[j]);
    free(sums->column_sums);
    return isnan(sums->squares) ? NAN : largest;
}

residual residual_of(nd_dtype dtype, int64_t n, const double *a, const double *l)
{
    /* An exact scaling keeps the squares in range for matrices near underflow or overflow. */
    const double scale = ldexp(1, -ilogb(a[0]));
    norms of_a = {0, zeroed(n, sizeof(double))}, of_error = {0, zeroed(n, sizeof(double))};
    double *product = zeroed(ND_MIN(n, BAND) * n, sizeof *product);
    for (int64_t left = 0; left < n; left += BAND) {
        const int64_t right = ND_MIN(left + BAND, n), width = right - left;
        cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)(n - left), (int)width,
                    (int)right, scale, l + left * n, (int)n, l + left * n, (int)n, 0, product,
                    (int)width);
        for (int64_t i = left; i < n; i++) {
            for (int64_t j = left; j < ND_MIN(right, i + 1); j++) {
                const double wanted = scale * a[i * n + j];
                add_element(&of_a, i, j, wanted);
                add_element(&of_error, i, j, product[(i - left) * width + j - left] - wanted);
            }
        }
    }
    free(product);
    const double unit = (double)n * epsilon_of(dtype) / 2 * end_norms(&of_a, n);
    return (residual){end_norms(&of_error, n) / unit, sqrt(of_error.squares / of_a.squares)};
}

double relative_error(int64_t count, const double *got, const double *wanted)
{
    double error = 0, size = 0;
    for (int64_t i = 0; i < count; i++) {
        error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
        size += wanted[i] * wanted[i];
    }
    return error == 0 ? 0 : sqrt(error / size);
}

bool all_nan(int64_t count, const double *values)
{
    for (int64_t i = 0; i < count; i++)
        if (!isnan(values[i])) return false;
    return true;
}
