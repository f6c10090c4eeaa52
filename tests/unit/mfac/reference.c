#include "tests/unit/mfac/reference.h"

#define TOLERANCE 1e-5

static int64_t kept_of(const group *g, int64_t length)
{
    return (int64_t)ceil((double)length * g->settings.density);
}

double *rows_in_full(const group *g)
{
    const int block = g->settings.block;
    double *rows = zeroed(live_rows(g) * g->count, sizeof *rows);
    for (int64_t at = 0; at < live_rows(g) * g->entries; at++) {
        const int64_t row = at / g->entries, entry = at % g->entries;
        const int64_t index = block ? indices_of(g)[at] : 0;
        const int64_t position = block ? entry / kept_of(g, block) * block + index : entry;
        if (!block || (index < block && position < g->count))
            rows[row * g->count + position] = get(&g->values, at);
    }
    return rows;
}

static long double dot(const double *a, const double *b, int64_t count, int64_t stride)
{
    long double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (long double)a[i * stride] * b[i * stride];
    return sum;
}

/* The LU factors of m damp I plus the products of n vectors, which are apart elements apart. */
static long double *eliminate(const group *g, const double *vectors, int64_t n, int64_t apart,
                              int64_t length, int64_t stride)
{
    long double *a = zeroed(n * n, sizeof *a);
    for (int64_t i = 0; i < n; i++) {
        for (int64_t j = 0; j <= i; j++)
            a[i * n + j] = a[j * n + i] =
                dot(vectors + i * apart, vectors + j * apart, length, stride);
        a[i * n + i] += (long double)g->settings.m * g->damp;
    }
    for (int64_t k = 0; k < n; k++) {
        for (int64_t i = k + 1; i < n; i++) {
            a[i * n + k] /= a[k * n + k];
            for (int64_t j = k + 1; j < n; j++)
                a[i * n + j] -= a[i * n + k] * a[k * n + j];
        }
    }
    return a;
}

static void substitute(const long double *lu, int64_t n, long double *b)
{
    for (int64_t i = 0; i < n; i++)
        for (int64_t j = 0; j < i; j++)
            b[i] -= lu[i * n + j] * b[j];
    for (int64_t i = n - 1; i >= 0; i--) {
        for (int64_t j = i + 1; j < n; j++)
            b[i] -= lu[i * n + j] * b[j];
        b[i] /= lu[i * n + i];
    }
}

static void solve_by_columns(const group *g, const double *rows, int64_t vectors, double *x)
{
    const int64_t d = g->count;
    long double *lu = eliminate(g, rows, d, 1, live_rows(g), d), *b = zeroed(d, sizeof *b);
    for (; vectors > 0; vectors--, x += d) {
        for (int64_t i = 0; i < d; i++)
            b[i] = (long double)g->settings.m * x[i];
        substitute(lu, d, b);
        for (int64_t i = 0; i < d; i++)
            x[i] = (double)b[i];
    }
    free(lu);
    free(b);
}

/* If x is one of the rows, by the formula that subtracts nothing. */
static void solve_one_by_rows(const group *g, const double *rows, const long double *lu, double *x)
{
    const int64_t d = g->count, n = live_rows(g);
    int64_t which = n - 1;
    while (which >= 0 && memcmp(rows + which * d, x, d * sizeof *x))
        which--;
    long double *c = zeroed(n, sizeof *c);
    for (int64_t r = 0; r < n; r++)
        c[r] = which < 0 ? dot(rows + r * d, x, d, 1) : r == which;
    substitute(lu, n, c);
    for (int64_t i = 0; i < d; i++) {
        long double sum = 0;
        for (int64_t r = 0; r < n; r++)
            sum += c[r] * rows[r * d + i];
        x[i] = (double)(which < 0 ? (x[i] - sum) / g->damp : g->settings.m * sum);
    }
    free(c);
}

void apply_inverse_fisher(const group *g, int64_t vectors, double *x)
{
    double *rows = rows_in_full(g);
    if (g->count <= live_rows(g)) {
        solve_by_columns(g, rows, vectors, x);
    } else {
        long double *lu = eliminate(g, rows, live_rows(g), g->count, g->count, 1);
        for (int64_t i = 0; i < vectors; i++)
            solve_one_by_rows(g, rows, lu, x + i * g->count);
        free(lu);
    }
    free(rows);
}

static double rounded(nd_dtype dtype, double value)
{
    return nd_round_to(dtype, (float)value);
}

typedef struct {
    double size;
    int index;
} candidate;

static int by_index(const void *left, const void *right)
{
    return ((const candidate *)left)->index - ((const candidate *)right)->index;
}

static int by_rank(const void *left, const void *right)
{
    const candidate *a = left, *b = right;
    return a->size == b->size ? by_index(a, b) : a->size > b->size ? -1 : 1;
}

/* Moves the error's largest elements to the entries from at on. */
static void compress(group *g, int64_t at)
{
    candidate *all = zeroed(g->settings.block, sizeof *all);
    for (int64_t start = 0; start < g->count; start += g->settings.block) {
        const int length = (int)ND_MIN(g->count - start, g->settings.block);
        for (int i = 0; i < length; i++)
            all[i] = (candidate){fabs(get(&g->error, start + i)), i};
        qsort(all, length, sizeof *all, by_rank);
        qsort(all, kept_of(g, length), sizeof *all, by_index);
        for (int i = 0; i < kept_of(g, length); i++, at++) {
            indices_of(g)[at] = (uint16_t)all[i].index;
            set(&g->values, at, get(&g->error, start + all[i].index));
            set(&g->error, start + all[i].index, 0);
        }
    }
    free(all);
}

static void take_gradients(group *g, nd_grad_factors factors)
{
    const int64_t first = g->steps++ % g->settings.m * g->entries;
    int64_t at = 0;
    for (const tensor *t = g->tensors; t < g->tensors + g->tensor_count; t++) {
        for (int64_t i = 0; i < t->grad.count; i++, at++) {
            const float value = (float)get(&t->grad, i) * factors.unscale * factors.clip;
            if (g->settings.block)
                set(&g->error, at, (float)(get(&g->error, at) + rounded(g->error.dtype, value)));
            else
                set(&g->values, first + at, value);
        }
    }
    if (g->settings.block) compress(g, first);
}

static void write_products(group *g, const double *rows, int64_t row, int64_t others)
{
    for (int64_t other = 0; other < others; other++) {
        const double sum = (double)dot(rows + row * g->count, rows + other * g->count, g->count, 1);
        set(&g->gram, row * g->settings.m + other, sum);
        set(&g->gram, other * g->settings.m + row, sum);
    }
}

void skip_steps(group *g, int64_t steps, kind how)
{
    for (; steps > 0; steps--) {
        draw_gradients(g, how);
        take_gradients(g, (nd_grad_factors){1, 1});
    }
    double *rows = rows_in_full(g);
    for (int64_t row = 0; row < live_rows(g); row++)
        write_products(g, rows, row, row + 1);
    free(rows);
}

static array copy_of(const array *a)
{
    array copy = array_or_none(a->dtype, a->count, false);
    if (copy.host) memcpy(copy.host, a->host, array_bytes(a));
    return copy;
}

/* A group with its state after the step and its weights before, and the update between them. */
typedef struct {
    group g;
    double *update;
} forecast;

static forecast foresee(const group *g, nd_grad_factors factors)
{
    forecast f = {*g, zeroed(g->count, sizeof(double))};
    f.g.values = copy_of(&g->values);
    f.g.indices = copy_of(&g->indices);
    f.g.gram = copy_of(&g->gram);
    f.g.error = copy_of(&g->error);
    f.g.tensors = zeroed((int64_t)g->tensor_count, sizeof(tensor));
    for (size_t i = 0; i < g->tensor_count; i++) {
        const tensor *t = &g->tensors[i];
        f.g.tensors[i] = (tensor){copy_of(&t->param), copy_of(&t->master), copy_of(&t->grad)};
    }
    take_gradients(&f.g, factors);

    const int64_t fresh = g->steps % g->settings.m;
    double *rows = rows_in_full(&f.g);
    write_products(&f.g, rows, fresh, live_rows(&f.g));
    memcpy(f.update, rows + fresh * g->count, g->count * sizeof *rows);
    free(rows);
    apply_inverse_fisher(&f.g, 1, f.update);
    return f;
}

static void compare_exactly(const array *got, const array *wanted)
{
    if (got->count) assert_true(!memcmp(got->host, wanted->host, array_bytes(got)));
}

static void compare_gram(const group *got, const group *wanted)
{
    const int64_t m = got->settings.m, live = live_rows(got);
    for (int64_t i = 0; i < m; i++) {
        for (int64_t j = 0; j < m; j++) {
            const double value = get(&got->gram, i * m + j);
            if (i >= live || j >= live) {
                assert_true(isnan(value));
                continue;
            }
            const double scale = get(&wanted->gram, i * m + i) * get(&wanted->gram, j * m + j);
            assert_near(value, get(&wanted->gram, i * m + j), 1e-13 * sqrt(scale));
        }
    }
}

static void compare_weights(const group *g, const tensor *got, const tensor *old,
                            const double *update)
{
    const bool has_master = got->master.count > 0;
    const array *moved = has_master ? &got->master : &got->param;
    const float keep = (float)(1 - g->lr * g->weight_decay);
    for (int64_t i = 0; i < got->param.count; i++) {
        double weight = get(&old->param, i);
        if (has_master && rounded(old->param.dtype, get(&old->master, i)) == weight)
            weight = get(&old->master, i);
        const double wanted = rounded(moved->dtype, (float)weight * keep) - g->lr * update[i];
        const double slack = TOLERANCE * (1 + fabs(g->lr * update[i]));
        assert_at_most(get(moved, i), rounded(moved->dtype, wanted + slack));
        assert_at_most(rounded(moved->dtype, wanted - slack), get(moved, i));
        assert_true(get(&got->param, i) == rounded(got->param.dtype, get(moved, i)));
    }
}

static void compare(const group *g, const forecast *f)
{
    compare_exactly(&g->values, &f->g.values);
    compare_exactly(&g->indices, &f->g.indices);
    compare_exactly(&g->error, &f->g.error);
    compare_gram(g, &f->g);
    const double *update = f->update;
    for (size_t i = 0; i < g->tensor_count; update += g->tensors[i++].param.count)
        compare_weights(g, &g->tensors[i], &f->g.tensors[i], update);
}

void step_and_compare(group *groups, size_t count, nd_grad_factors factors)
{
    forecast *forecasts = zeroed((int64_t)count, sizeof *forecasts);
    for (size_t i = 0; i < count; i++) {
        group *g = &groups[i];
        const double *update = (forecasts[i] = foresee(g, factors)).update;
        const double squares = (double)dot(update, update, g->count, 1);
        g->lr = squares > 0 ? sqrt((double)g->count / squares) : 1;
        g->weight_decay = g->steps % 2 ? 0.25 / g->lr : 0;
    }
    assert_int_equal(take_step(groups, count, factors).minor, 0);
    for (size_t i = 0; i < count; i++) {
        compare(&groups[i], &forecasts[i]);
        group_close(&forecasts[i].g);
        free(forecasts[i].update);
    }
    free(forecasts);
}
