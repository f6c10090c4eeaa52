#include "tests/api/harness/matrices.h"

#include <math.h>

#include "tests/api/harness/scratch.h"

static size_t rows(api_tensor a)
{
    return a.extents[a.rank - 2];
}

static size_t columns(api_tensor a)
{
    return a.extents[a.rank - 1];
}

static size_t batch(api_tensor a)
{
    return a.count ? a.count / (rows(a) * columns(a)) : 0;
}

static double *matrix(api_tensor a, size_t index)
{
    if (a.dtype != F64) give_up("the references work in f64");
    return (double *)a.data + (a.rank > 2 ? index : 0) * rows(a) * columns(a);
}

static api_tensor zeros_batched_like(api_tensor a, size_t height, size_t width)
{
    const char *leading = "";
    for (int axis = 0; axis < a.rank - 2; axis++)
        leading = text("%s%zu,", leading, a.extents[axis]);
    return zeros(F64, text("%s%zu,%zu", leading, height, width));
}

api_tensor identities(const char *shape)
{
    const api_tensor eye = zeros(F64, shape);
    for (size_t m = 0; m < batch(eye); m++)
        for (size_t i = 0; i < rows(eye); i++)
            matrix(eye, m)[i * rows(eye) + i] = 1;
    return eye;
}

/* Symmetric noise has eigenvalues within about 2 sqrt(n) of zero. */
api_tensor random_spd(api_dtype dtype, const char *shape, uint64_t seed)
{
    const api_tensor a = random_tensor(F64, shape, seed);
    const size_t n = rows(a);
    for (size_t m = 0; m < batch(a); m++) {
        double *entries = matrix(a, m);
        for (size_t i = 0; i < n; i++) {
            entries[i * n + i] = fabs(entries[i * n + i]) + 3 * sqrt((double)n) + 4;
            for (size_t j = 0; j < i; j++)
                entries[j * n + i] = entries[i * n + j];
        }
    }
    return converted(converted(a, dtype), F64);
}

api_tensor transposed(api_tensor a)
{
    const api_tensor result = zeros_batched_like(a, columns(a), rows(a));
    for (size_t m = 0; m < batch(a); m++)
        for (size_t i = 0; i < rows(a); i++)
            for (size_t j = 0; j < columns(a); j++)
                matrix(result, m)[j * rows(a) + i] = matrix(a, m)[i * columns(a) + j];
    return result;
}

api_tensor product(api_tensor a, api_tensor b)
{
    const size_t height = rows(a), depth = columns(a), width = columns(b);
    const api_tensor result = zeros_batched_like(b, height, width);
    for (size_t m = 0; m < batch(b); m++) {
        const double *left = matrix(a, m), *right = matrix(b, m);
        double *sums = matrix(result, m);
        for (size_t i = 0; i < height; i++)
            for (size_t k = 0; k < depth; k++)
                for (size_t j = 0; j < width; j++)
                    sums[i * width + j] += left[i * depth + k] * right[k * width + j];
    }
    return result;
}

static void factor_matrix(const double *a, double *factor, size_t n)
{
    for (size_t i = 0; i < n; i++) {
        for (size_t j = 0; j <= i; j++) {
            double rest = a[i * n + j];
            for (size_t k = 0; k < j; k++)
                rest -= factor[i * n + k] * factor[j * n + k];
            factor[i * n + j] = i == j ? sqrt(rest) : rest / factor[j * n + j];
        }
    }
}

api_tensor reference_factor(api_tensor a)
{
    const api_tensor factor = zeros(F64, a.shape);
    for (size_t m = 0; m < batch(a); m++)
        factor_matrix(matrix(a, m), matrix(factor, m), rows(a));
    return factor;
}

api_tensor with_upper_triangle(api_tensor a, double value)
{
    const api_tensor result = converted(a, F64);
    const size_t n = rows(a);
    for (size_t m = 0; m < batch(a); m++)
        for (size_t i = 0; i < n; i++)
            for (size_t j = i + 1; j < n; j++)
                matrix(result, m)[i * n + j] = value;
    return result;
}

void assert_computed(api_tensor got, api_dtype dtype, api_tensor reference)
{
    assert_close(got, converted(reference, dtype), dtype == F64 ? 1e-13 : 2e-5);
}
