#include "tests/unit/cholesky/factor_check.h"

#include <inttypes.h>

#include "tests/unit/cholesky/reference.h"

problem problem_start(int64_t n, int64_t batch, int64_t distinct)
{
    return (problem){n,
                     batch,
                     distinct,
                     zeroed(batch * n * n, sizeof(double)),
                     zeroed(distinct, sizeof(int32_t)),
                     zeroed(distinct, sizeof(double))};
}

void problem_finish(problem *p)
{
    const int64_t size = p->n * p->n;
    double *l = zeroed(size, sizeof *l);
    for (int64_t i = 0; i < p->distinct; i++) {
        p->info[i] = reference_factor(p->n, p->a + i * size, l);
        p->logdet[i] = reference_logdet(p->n, l);
    }
    free(l);
    for (int64_t i = p->distinct * size; i < p->batch * size; i++)
        p->a[i] = p->a[i - p->distinct * size];
}

void problem_free(problem *p)
{
    free(p->a);
    free(p->info);
    free(p->logdet);
}

static bool is_lower_factor(int64_t n, const double *l)
{
    bool holds = true;
    for (int64_t i = 0; i < n; i++) {
        holds &= l[i * n + i] > 0;
        for (int64_t j = i + 1; j < n; j++)
            holds &= l[i * n + j] == 0;
    }
    return holds;
}

static void check_figure(const rig *r, int64_t index, const char *name, double value, double bound)
{
    rig_expect(r, value <= bound, "matrix %" PRId64 ": %s is %.3g, over %.3g", index, name, value,
               bound);
}

static void check_accuracy(const rig *r, const problem *p, int options, int64_t index,
                           const double *l)
{
    const int64_t n = p->n;
    const bool single = r->matrices.dtype == ND_F32, reduced = single && options & FAST;
    if (!rig_expect(r, is_lower_factor(n, l),
                    "matrix %" PRId64 " is not a triangle with a positive diagonal", index))
        return;
    const residual found = residual_of(r->matrices.dtype, n, p->a + index * n * n, l);
    check_figure(r, index, "the residual", found.frobenius, reduced ? 1e-3 : single ? 2e-6 : 5e-15);
    if (reduced) return;
    check_figure(r, index, "LAPACK's ratio", found.ratio, 30);
    if (!p->judge_logdet) return;
    /* Below about n = 16, plain f32 arithmetic misses this bound; f64 arithmetic meets it. */
    const double error = fabs(reference_logdet(n, l) - p->logdet[index % p->distinct]);
    check_figure(r, index, "log det's error", error, (single ? 1e-6 : 1e-13) * (double)n);
}

void check_factor(rig *r, const problem *p, int options)
{
    const int64_t size = p->n * p->n;
    int32_t *info = zeroed(p->batch, sizeof *info);
    double *factors = run_factor(r, options, p->a, info);
    for (int64_t i = 0; i < p->batch; i++) {
        const int64_t original = i % p->distinct;
        double *l = factors + i * size;
        if (r->matrices.upper) transpose(p->n, l);
        if (!rig_expect(r, info[i] == p->info[original], "matrix %" PRId64 ": info is %d, not %d",
                        i, info[i], p->info[original]))
            continue;
        if (info[i])
            rig_expect(r, all_nan(size, l), "matrix %" PRId64 " failed but is not all NaN", i);
        else if (i == original || relative_error(size, l, factors + original * size) != 0)
            check_accuracy(r, p, options, i, l);
    }
    free(factors);
    free(info);
}
