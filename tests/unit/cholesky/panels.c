/* Matrices so large that CUDA factors them a panel of columns at a time. A full residual would take
 * the host too long, so these estimate it from a few products with random signs. */
#include "tests/unit/cholesky/kinds.h"
#include "tests/unit/cholesky/reference.h"
#include "tests/unit/cholesky/rig.h"

enum { PROBES = 2, DOUBTFUL_ROW = 7000 };

typedef enum { SOUND, DOUBTFUL, FAILING } twist;

typedef struct {
    nd_matrices matrices;
    int options;
    twist twist;
    int32_t failing_row; /* of the first matrix, from 0 */
} trial;

/* Each size leaves its last square with another shape. */
static const trial trials[] = {
    {{ND_F32, 1, 7425}, OUT_OF_PLACE},
    {{ND_F64, 1, 7490}, IN_PLACE},
    {{ND_F32, 1, 7552, true}, FAST},
    {{ND_F32, 1, 7444}, OUT_OF_PLACE, DOUBTFUL},
    {{ND_F32, 1, 7500, true}, OUT_OF_PLACE},
    {{ND_F64, 1, 7489, true}, OUT_OF_PLACE},
    {{ND_F32, 2, 7426}, FAST, FAILING, 3000},
    {{ND_F32, 2, 7427}, OUT_OF_PLACE, FAILING, 7426},
    {{ND_F64, 2, 7425}, IN_PLACE, FAILING, 2048},
};

/* Ties a late row to the first alone, so closely that only plain f32 may judge its pivot. */
static void add_doubtful_pivot(int64_t n, double *a)
{
    for (int64_t j = 0; j < n; j++)
        a[j] = a[j * n] = a[DOUBTFUL_ROW * n + j] = a[j * n + DOUBTFUL_ROW] = 0;
    const double link = 4095.0 / 4096;
    a[0] = 1;
    a[DOUBTFUL_ROW] = a[DOUBTFUL_ROW * n] = link;
    a[DOUBTFUL_ROW * (n + 1)] = link * link + 3 * 0x1p-24;
}

static long double dot(int64_t n, const double *row, const long double *x)
{
    long double sum = 0;
    for (int64_t j = 0; j < n; j++)
        sum += row[j] * x[j];
    return sum;
}

/* For random signs x, the mean of |E x|^2 is the square of E's Frobenius norm. The products take in
 * all of l, so anything but zeros above its diagonal shows as well. */
static double estimate_residual(int64_t n, const double *a, const double *l, test_random *random)
{
    long double *x = zeroed(n, sizeof *x), *y = zeroed(n, sizeof *y), error = 0, size = 0;
    for (int probe = 0; probe < PROBES; probe++) {
        for (int64_t i = 0; i < n; i++) {
            x[i] = random_below(random, 2) ? 1 : -1;
            y[i] = 0;
        }
        for (int64_t i = 0; i < n; i++)
            for (int64_t j = 0; j <= i; j++)
                y[j] += l[i * n + j] * x[i];
        for (int64_t i = 0; i < n; i++) {
            const long double wanted = dot(n, a + i * n, x), miss = dot(n, l + i * n, y) - wanted;
            error += miss * miss;
            size += wanted * wanted;
        }
    }
    free(x);
    free(y);
    return (double)sqrtl(error / size);
}

static void run_trial(rig *r, const void *all, size_t index)
{
    const trial *t = (const trial *)all + index;
    const int64_t n = t->matrices.n, last = (t->matrices.batch - 1) * n * n;
    test_random random = {index};
    double *a = zeroed(last + n * n, sizeof *a);
    make_matrix(KIND_CONDITION_1E4, t->matrices.dtype, n, &random, a + last);
    if (t->twist == DOUBTFUL) add_doubtful_pivot(n, a);
    if (t->twist == FAILING) {
        memcpy(a, a + last, n * n * sizeof *a);
        a[t->failing_row * (n + 1)] = -1;
    }

    rig_name_case(r, t->matrices, "trial %zu", index);
    int32_t info[2];
    double *factors = run_factor(r, t->options, a, info);
    if (t->twist == FAILING)
        rig_expect(r, info[0] == t->failing_row + 1 && all_nan(n * n, factors),
                   "the first matrix has info %d, or is not all NaN", info[0]);
    if (t->matrices.upper) transpose(n, factors + last);
    const double bound = t->matrices.dtype == ND_F64 ? 5e-15 : t->options & FAST ? 1e-3 : 2e-6;
    const double found = estimate_residual(n, a + last, factors + last, &random);
    rig_expect(r, info[t->matrices.batch - 1] == 0 && found <= bound, "the residual is %.3g",
               found);
    free(factors);
    free(a);
}

static void several_panels(void **state)
{
    (void)state;
    rig_sweep(test_small() ? 3 : ND_COUNT(trials), run_trial, trials);
    rig_verdict();
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(several_panels),
                                       rig_portable_test(several_panels)};
    if (!test_on_cuda()) return 77;
    rig_configure(argc, argv);
    return cmocka_run_group_tests(tests, rig_start_with_cholesky, rig_stop);
}
