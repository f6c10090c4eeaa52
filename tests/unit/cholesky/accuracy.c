/* The factorization's promises, for every kind of matrix and on both sides of every boundary. */
#include <stdio.h>

#include "tests/unit/cholesky/factor_check.h"
#include "tests/unit/cholesky/kinds.h"
#include "tests/unit/cholesky/reference.h"

typedef struct {
    matrix_kind kind;
    nd_dtype dtype;
    int64_t n, batch;
} trial;

typedef struct {
    size_t count;
    trial trials[4096];
} plan;

static const struct {
    bool upper;
    int options;
    const char *name;
} ways[] = {
    {false, OUT_OF_PLACE, "out of place"},
    {true, IN_PLACE, "in place"},
    {false, IN_PLACE, "in place"},
    {true, OUT_OF_PLACE, "out of place"},
};

static const int64_t boundaries[] = {1,   2,   3,   4,   5,   7,   8,   9,   15,  16,  17,  31,
                                     32,  33,  36,  37,  47,  48,  49,  63,  64,  65,  72,  73,
                                     95,  96,  97,  127, 128, 129, 144, 145, 160, 161, 191, 192,
                                     193, 255, 256, 257, 383, 384, 385, 511, 512, 513};

static void add(plan *p, matrix_kind kind, int64_t n, int64_t batch)
{
    assert_true(p->count + 2 <= ND_COUNT(p->trials));
    p->trials[p->count++] = (trial){kind, ND_F32, n, batch};
    p->trials[p->count++] = (trial){kind, ND_F64, n, batch};
}

/* Odd, so that it fills neither a thread block nor a vector. */
static int64_t batch_for(int64_t n)
{
    return n <= 16 ? 37 : n <= 65 ? 11 : n <= 130 ? 3 : 1;
}

/* Failing kinds alternate with a good one, which they must leave alone. */
static problem make_problem(const rig *r, const trial *t, uint64_t seed)
{
    test_random random = {seed};
    problem p = problem_start(t->n, t->batch, ND_MIN(t->batch, ND_MAX(batch_for(t->n), 3)));
    const bool definite = kind_is_definite(t->kind);
    for (int64_t i = 0; i < p.distinct; i++)
        make_matrix(definite || i % 2 == 0 ? t->kind : KIND_CONDITION_1E4, t->dtype, t->n, &random,
                    p.a + i * t->n * t->n);
    problem_finish(&p);
    p.judge_logdet = t->kind == KIND_DENSE;
    for (int64_t i = 0; i < p.distinct; i++)
        rig_expect(r, !p.info[i] == (definite || i % 2), "the reference's info is %d", p.info[i]);
    return p;
}

/* Small trials go all four ways. Larger ones take turns, so that each size still sees all four. */
static void run_trial(rig *r, const void *whole, size_t index)
{
    const trial *t = &((const plan *)whole)->trials[index];
    const int64_t elements = t->batch * t->n * t->n;
    const size_t count = elements <= 60000 && !test_small() ? 4 : 1;
    nd_matrices matrices = {t->dtype, t->batch, t->n};
    rig_name_case(r, matrices, "%s", kind_name(t->kind));
    problem p = make_problem(r, t, (uint64_t)t->n * KIND_COUNT + t->kind);
    for (size_t i = 0; i < count; i++) {
        const size_t way = (index / 2 + index % 2 + i) % ND_COUNT(ways);
        matrices.upper = ways[way].upper;
        rig_name_case(r, matrices, "%s, %s", kind_name(t->kind), ways[way].name);
        check_factor(r, &p, ways[way].options);
    }
    if (t->n == 64 || (t->n > 128 && t->dtype == ND_F32)) {
        rig_name_case(r, matrices, "%s, fast", kind_name(t->kind));
        check_factor(r, &p, FAST | OUT_OF_PLACE);
    }
    problem_free(&p);
}

static void run_plan(const plan *p)
{
    rig_sweep(p->count, run_trial, p);
    rig_verdict();
}

static void dense_at_every_small_size(void **state)
{
    (void)state;
    plan p = {0};
    for (int64_t n = 150; n >= 1; n--)
        if (!test_small() || n <= 17 || n % 8 <= 1) add(&p, KIND_DENSE, n, batch_for(n));
    run_plan(&p);
}

static void every_kind_at_boundaries(void **state)
{
    (void)state;
    plan p = {0};
    for (size_t i = ND_COUNT(boundaries); i-- > 0;) {
        const int64_t n = boundaries[i];
        for (matrix_kind kind = 0; kind < KIND_SPOILED; kind++)
            if (!test_small() || (n <= 257 && kind == i % KIND_SPOILED))
                add(&p, kind, n, batch_for(n));
    }
    run_plan(&p);
}

static void every_kind_when_large(void **state)
{
    (void)state;
    if (test_small()) skip();
    plan p = {0};
    if (test_on_cuda()) {
        add(&p, KIND_DENSE, 4096, 1);
        add(&p, KIND_CONDITION_1E6, 4096, 1);
    }
    for (matrix_kind kind = 0; kind < KIND_SPOILED && test_on_cuda(); kind++)
        add(&p, kind, 2049, 1);
    for (matrix_kind kind = 0; kind < KIND_SPOILED; kind++)
        add(&p, kind, 1023 + kind % 3, 1);
    add(&p, KIND_DENSE, 1100, 2);
    add(&p, KIND_MIDDLE_ZERO, 1100, 3);
    run_plan(&p);
}

static void failures_leave_their_neighbours_alone(void **state)
{
    (void)state;
    plan p = {0};
    for (size_t i = ND_COUNT(boundaries); i-- > 0;) {
        const int64_t n = boundaries[i];
        if (!test_small() || (n <= 257 && n % 2)) add(&p, KIND_SPOILED, n, ND_MAX(batch_for(n), 3));
    }
    run_plan(&p);
}

/* A back end may pick its route by the batch: these go from one matrix to several waves of them. */
static void batches_of_every_scale(void **state)
{
    (void)state;
    static const int64_t sizes[] = {512, 256, 200, 128, 100, 64, 50, 32, 17, 6, 1};
    const int64_t most_elements = test_small() ? 100000 : test_on_cuda() ? 10000000 : 1500000;
    plan p = {0};
    for (size_t i = 0; i < ND_COUNT(sizes); i++) {
        const int64_t n = sizes[i], most = ND_MIN(most_elements / (n * n), 100003);
        for (int64_t batch = most; batch > 0; batch /= test_small() ? 64 : 4)
            add(&p, batch == most ? KIND_SPOILED : KIND_DENSE, n, batch);
    }
    run_plan(&p);
}

static void small_calls_in_pinned_memory(void **state)
{
    (void)state;
    plan p = {0};
    for (int64_t n = 1; n <= 256; n *= 4)
        add(&p, KIND_DENSE, n, n < 64 ? 3 : 1);
    rig r = rig_open();
    r.pinned = true;
    for (size_t i = 0; i < p.count; i++)
        run_trial(&r, &p, i);
    rig_close(&r);
    rig_verdict();
}

/* Reads a symmetric Matrix Market file of coordinates. */
static problem read_matrix(const char *path)
{
    FILE *file = fopen(path, "r");
    assert_non_null(file);
    char line[256], *at;
    do
        assert_non_null(fgets(line, sizeof line, file));
    while (line[0] == '%');
    problem p = problem_start(strtol(line, NULL, 10), 1, 1);
    while (fgets(line, sizeof line, file)) {
        const long i = strtol(line, &at, 10) - 1, j = strtol(at, &at, 10) - 1;
        assert_true(0 <= j && j <= i && i < p.n);
        p.a[i * p.n + j] = p.a[j * p.n + i] = strtod(at, NULL);
    }
    fclose(file);
    return p;
}

static void check_real_matrix(const char *name, double logdet)
{
    test_path path;
    if (!test_data_path(name, &path)) skip();
    problem p = read_matrix(path.text);
    rig r = rig_open();
    for (nd_dtype dtype = ND_F64; dtype <= ND_F32; dtype++) {
        round_to(dtype, p.n * p.n, p.a);
        problem_finish(&p);
        p.judge_logdet = dtype == ND_F64;
        if (p.judge_logdet) assert_near(p.logdet[0], logdet, 1e-9);
        for (size_t way = 0; way < ND_COUNT(ways); way++) {
            rig_name_case(&r, (nd_matrices){dtype, 1, p.n, ways[way].upper}, "%s", name);
            check_factor(&r, &p, ways[way].options);
        }
    }
    rig_close(&r);
    problem_free(&p);
    rig_verdict();
}

static void power_network(void **state)
{
    (void)state;
    if (test_small()) skip();
    check_real_matrix("matrices/494_bus.mtx", 1628.4060326072);
}

static void beam_model(void **state)
{
    (void)state;
    check_real_matrix("matrices/LFAT5.mtx", 73.5327761433);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dense_at_every_small_size),
        cmocka_unit_test(every_kind_at_boundaries),
        cmocka_unit_test(every_kind_when_large),
        cmocka_unit_test(failures_leave_their_neighbours_alone),
        cmocka_unit_test(batches_of_every_scale),
        cmocka_unit_test(small_calls_in_pinned_memory),
        cmocka_unit_test(power_network),
        cmocka_unit_test(beam_model),
        rig_portable_test(every_kind_at_boundaries),
        rig_portable_test(every_kind_when_large),
        rig_portable_test(failures_leave_their_neighbours_alone),
        rig_portable_test(batches_of_every_scale),
    };
    rig_configure(argc, argv);
    return cmocka_run_group_tests(tests, rig_start_with_cholesky, rig_stop);
}
