/* What follows from a factor: solves, the inverse and log det; and the shift that precedes one. */
#include <inttypes.h>

#include "tests/unit/cholesky/kinds.h"
#include "tests/unit/cholesky/reference.h"
#include "tests/unit/cholesky/rig.h"

/* The dense kind's condition number is at most about 400, and a factor's is its root. These are
 * the errors allowed, in units of epsilon. */
enum { CHOLESKY_ERROR = 200, TRIANGLE_ERROR = 40 };

typedef struct {
    int64_t n, batch, columns;
} shape;

/* A short run takes the first few, which reach every class of size. */
static const shape shapes[] = {
    {0, 3, 2},    {3, 0, 2},       {3, 2, 0},    {200, 0, 1},   {200, 2, 0},   {1, 37, 1},
    {6, 37, 3},   {17, 11, 33},    {32, 11, 1},  {33, 3, 8},    {64, 3, 5},    {128, 3, 1},
    {129, 2, 9},  {260, 1, 2},     {1, 1, 300},  {2, 70001, 1}, {3, 1, 70001}, {4, 1, 1},
    {8, 301, 2},  {9, 37, 9},      {16, 37, 16}, {31, 11, 32},  {32, 3, 129},  {48, 11, 4},
    {49, 11, 1},  {50, 301, 1},    {63, 3, 64},  {65, 3, 257},  {96, 3, 31},   {127, 3, 128},
    {128, 9, 17}, {255, 2, 65},    {256, 1, 1},  {257, 3, 130}, {512, 2, 3},   {513, 1, 40},
    {1100, 1, 1}, {130, 1, 14001}, {200, 40, 1},
};
enum { SHORT_RUN = 14 };

/* A case's factors: lower for the references, and as they are stored for the kernels. */
typedef struct {
    shape shape;
    int64_t size;
    int64_t failed; /* the matrix that is all NaN, or -1 */
    test_random random;
    double *lower, *stored;
} factors;

/* Each shape has four cases: either dtype and either triangle, of which a short run takes two. */
static size_t case_count(void)
{
    return test_small() ? 2 * SHORT_RUN : 4 * ND_COUNT(shapes);
}

static factors make_factors(rig *r, size_t index, const char *what)
{
    const size_t row = test_small() ? index / 2 : ND_COUNT(shapes) - 1 - index / 4;
    const shape s = shapes[row];
    const nd_matrices m = {index % 2 ? ND_F32 : ND_F64, s.batch, s.n, (index + index / 2) % 2};
    rig_name_case(r, m, "%s", what);
    const int64_t size = s.n * s.n, count = s.n ? ND_MAX(s.batch, 1) : 0;
    factors f = {s, size, s.batch > 2 && s.n ? 1 : -1, {row}};
    f.lower = zeroed(count * size, sizeof(double));
    f.stored = zeroed(count * size, sizeof(double));
    for (int64_t i = 0; i < count; i++) {
        double *l = f.lower + i * size, *stored = f.stored + i * size;
        make_matrix(KIND_DENSE, m.dtype, s.n, &f.random, stored);
        rig_expect(r, !reference_factor(s.n, stored, l), "the reference failed");
        round_to(m.dtype, size, l);
        l[size - 1] *= i % 2 ? 1 : -1; /* a user's triangle may have either sign on its diagonal */
        for (int64_t k = 0; k < size; k++)
            stored[k] = i == f.failed ? NAN : l[k];
        if (m.upper) transpose(s.n, stored);
    }
    return f;
}

static void free_factors(factors *f)
{
    free(f->lower);
    free(f->stored);
}

/* One matrix's result is near what is wanted, or all NaN if its factor is. */
static void compare(const rig *r, int64_t index, bool failed, int64_t count, const double *got,
                    const double *wanted, double bound)
{
    const double error = relative_error(count, got, wanted);
    if (failed)
        rig_expect(r, all_nan(count, got), "matrix %" PRId64 " is not all NaN", index);
    else
        rig_expect(r, error <= bound, "matrix %" PRId64 " is off by %.3g, over %.3g", index, error,
                   bound);
}

static void check_solve(rig *r, factors *f, nd_solve_task task)
{
    const int64_t n = f->shape.n, batch = f->shape.batch, count = n * task.columns;
    const int64_t failed = task.shared_factor ? -1 : f->failed;
    const nd_dtype dtype = task.mixed ? ND_F64 : r->matrices.dtype;
    double *b = zeroed(batch * count, sizeof *b);
    for (int64_t i = 0; i < batch * count; i++)
        b[i] = i / count == failed ? 0 : random_uniform(&f->random) - 0.5;
    round_to(dtype, batch * count, b);
    double *x = run_solve(r, task, f->stored, b);
    for (int64_t i = 0; i < batch; i++) {
        const double *l = f->lower + (task.shared_factor ? 0 : i * f->size);
        double *wanted = b + i * count;
        const bool both = task.kind == ND_SOLVE_CHOLESKY;
        if (both) reference_solve(n, task.columns, l, false, wanted);
        reference_solve(n, task.columns, l,
                        both || (task.kind == ND_SOLVE_TRANSPOSED) != r->matrices.upper, wanted);
        compare(r, i, i == failed, count, x + i * count, wanted,
                (both ? CHOLESKY_ERROR : TRIANGLE_ERROR) * epsilon_of(dtype));
    }
    free(x);
    free(b);
}

static void solve_case(rig *r, const void *plan, size_t index)
{
    (void)plan;
    static const char *const names[] = {"triangular", "transposed", "Cholesky"};
    factors f = make_factors(r, index, "solve");
    for (nd_solve_kind kind = 0; kind < ND_COUNT(names); kind++) {
        for (int way = 0; way < (r->matrices.dtype == ND_F32 ? 4 : 2); way++) {
            const bool shared = way % 2, mixed = way / 2;
            if (test_small() && shared != (kind == index % 3)) continue;
            rig_name_case(r, r->matrices, "%s solve of %" PRId64 " columns%s%s", names[kind],
                          f.shape.columns, mixed ? " of f64" : "",
                          shared ? " with one factor" : "");
            check_solve(r, &f,
                        (nd_solve_task){.kind = kind,
                                        .columns = f.shape.columns,
                                        .shared_factor = shared,
                                        .mixed = mixed});
        }
    }
    free_factors(&f);
}

static void solves_match_substitution(void **state)
{
    (void)state;
    rig_sweep(case_count(), solve_case, NULL);
    rig_verdict();
}

static void zero_on_the_diagonal_is_not_hidden(void **state)
{
    (void)state;
    rig r = rig_open();
    for (int64_t n = 2; n <= 200; n *= 10) {
        double *factor = zeroed(n * n, sizeof *factor), *b = zeroed(n, sizeof *b);
        for (int64_t i = 0; i < n; i++) {
            factor[i * n + i] = i != n / 2;
            b[i] = 1;
        }
        for (nd_dtype dtype = ND_F64; dtype <= ND_F32; dtype++) {
            rig_name_case(&r, (nd_matrices){dtype, 1, n}, "singular factor");
            double *x = run_solve(&r, (nd_solve_task){.columns = 1}, factor, b);
            double *inverse = run_invert(&r, factor), *logdet = run_logdet(&r, factor);
            rig_expect(&r, !isfinite(x[n / 2]), "x is finite");
            rig_expect(&r, !isfinite(inverse[n / 2 * (n + 1)]), "the inverse is finite");
            rig_expect(&r, *logdet == -INFINITY, "log det is %g", *logdet);
            free(logdet);
            free(inverse);
            free(x);
        }
        free(b);
        free(factor);
    }
    rig_close(&r);
    rig_verdict();
}

static void invert_case(rig *r, const void *plan, size_t index)
{
    (void)plan;
    factors f = make_factors(r, index, "inverse");
    const int64_t n = f.shape.n;
    double *inverses = run_invert(r, f.stored), *wanted = zeroed(f.size, sizeof *wanted);
    for (int64_t i = 0; i < f.shape.batch; i++) {
        double *inverse = inverses + i * f.size;
        for (int64_t k = 0; k < f.size; k++)
            wanted[k] = k % (n + 1) == 0;
        reference_solve(n, n, f.lower + i * f.size, false, wanted);
        reference_solve(n, n, f.lower + i * f.size, true, wanted);
        compare(r, i, i == f.failed, f.size, inverse, wanted,
                CHOLESKY_ERROR * epsilon_of(r->matrices.dtype));

        memcpy(wanted, inverse, f.size * sizeof *wanted);
        transpose(n, wanted);
        rig_expect(r, i == f.failed || relative_error(f.size, inverse, wanted) == 0,
                   "matrix %" PRId64 " is not exactly symmetric", i);
    }
    free(wanted);
    free(inverses);
    free_factors(&f);
}

static void inverses_are_right_and_symmetric(void **state)
{
    (void)state;
    rig_sweep(case_count(), invert_case, NULL);
    rig_verdict();
}

/* An f32 result is one rounding away from the f64 sum, which an f32 sum would not be. */
static void check_logdet(rig *r, const factors *f)
{
    double *logdet = run_logdet(r, f->stored);
    for (int64_t i = 0; i < f->shape.batch; i++) {
        const double wanted = reference_logdet(f->shape.n, f->lower + i * f->size);
        const double bound =
            epsilon_of(r->matrices.dtype) / 2 * fabs(wanted) + 1e-14 * (double)f->shape.n;
        rig_expect(r, i == f->failed ? isnan(logdet[i]) : fabs(logdet[i] - wanted) <= bound,
                   "matrix %" PRId64 ": log det is %.17g, not %.17g", i, logdet[i], wanted);
    }
    free(logdet);
}

static void check_shift(rig *r, factors *f)
{
    const double shift = 0.375; /* exact in f32, so the sum has one right rounding */
    const int64_t n = f->shape.n, count = f->shape.batch * f->size;
    double *shifted = run_shift(r, f->lower, shift);
    for (int64_t row = 0; row < f->shape.batch * n; row++)
        f->lower[row * n + row % n] += shift;
    round_to(r->matrices.dtype, count, f->lower);
    const double error = relative_error(count, shifted, f->lower);
    rig_expect(r, error == 0, "the shifted batch is off by %.3g", error);
    free(shifted);
}

static void diagonal_case(rig *r, const void *plan, size_t index)
{
    (void)plan;
    factors f = make_factors(r, index, "diagonal");
    check_logdet(r, &f);
    check_shift(r, &f);
    free_factors(&f);
}

static void logdet_and_shift_match_float64(void **state)
{
    (void)state;
    rig_sweep(case_count(), diagonal_case, NULL);
    rig_verdict();
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(solves_match_substitution),
        cmocka_unit_test(inverses_are_right_and_symmetric),
        cmocka_unit_test(logdet_and_shift_match_float64),
        cmocka_unit_test(zero_on_the_diagonal_is_not_hidden),
    };
    rig_configure(argc, argv);
    return cmocka_run_group_tests(tests, rig_start_with_cholesky, rig_stop);
}
