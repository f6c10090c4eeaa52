/* Inputs on which other libraries have gone wrong, each with its known answer. */
#include <inttypes.h>
#include <pthread.h>

#include "tests/unit/cholesky/kinds.h"
#include "tests/unit/cholesky/reference.h"
#include "tests/unit/cholesky/rig.h"

/* Factors a and compares each matrix with what is wanted, or with NaN where info is not 0. */
static void expect_factors(rig *r, const double *a, const double *wanted,
                           const int32_t *wanted_info, double tolerance)
{
    const int64_t batch = r->matrices.batch, size = r->matrices.n * r->matrices.n;
    int32_t *info = zeroed(batch, sizeof *info);
    double *factors = run_factor(r, OUT_OF_PLACE, a, info);
    for (int64_t i = 0; i < batch; i++) {
        const double *factor = factors + i * size;
        rig_expect(r, info[i] == wanted_info[i], "matrix %" PRId64 ": info is %d, not %d", i,
                   info[i], wanted_info[i]);
        if (wanted_info[i]) {
            rig_expect(r, all_nan(size, factor), "matrix %" PRId64 " is not all NaN", i);
        } else {
            const double error = relative_error(size, factor, wanted + i * size);
            rig_expect(r, error <= tolerance, "matrix %" PRId64 " is off by %.3g", i, error);
        }
    }
    free(factors);
    free(info);
}

static void known_two_by_two(void **state)
{
    (void)state;
    static const struct {
        const char *name;
        int64_t batch;
        double a[12];
        int32_t info[3];
        bool upper;
        double factor[12];
    } cases[] = {
        {"all NaN", 3, {NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN}, {1, 1, 1}},
        {"ones", 1, {1, 1, 1, 1}, {2}},
        {"zeros", 1, {0}, {1}},
        {"infinite pivots", 2, {INFINITY, 0, 0, 1, 1, 0, 0, INFINITY}, {1, 2}},
        {"indefinite between identities",
         3,
         {1, 0, 0, 1, 1, 2, 2, 1, 1, 0, 0, 1},
         {0, 2, 0},
         .factor = {1, 0, 0, 1, [8] = 1, 0, 0, 1}},
        {"upper triangle", 1, {4, 2, 0, 5}, .upper = true, .factor = {2, 1, 0, 2}},
    };
    rig r = rig_open();
    for (nd_dtype dtype = ND_F64; dtype <= ND_F32; dtype++) {
        for (size_t i = 0; i < ND_COUNT(cases); i++) {
            rig_name_case(&r, (nd_matrices){dtype, cases[i].batch, 2, cases[i].upper}, "%s",
                          cases[i].name);
            expect_factors(&r, cases[i].a, cases[i].factor, cases[i].info, 0);
        }
    }
    rig_close(&r);
    rig_verdict();
}

static void ends_of_the_f32_range(void **state)
{
    (void)state;
    const double huge[] = {3e38f, 1e38f, 1e38f, 3e38f};
    const double huge_factor[] = {1.7320508e19, 0, 5.7735027e18, 1.6329932e19};
    const double subnormal[] = {0x1p-140, 0, 0, 0x1p-148};
    const double subnormal_factor[] = {0x1p-70, 0, 0, 0x1p-74};
    const int32_t info = 0;
    rig r = rig_open();
    rig_name_case(&r, (nd_matrices){ND_F32, 1, 2}, "near the largest f32");
    expect_factors(&r, huge, huge_factor, &info, 3e-7);
    rig_name_case(&r, r.matrices, "subnormal pivots");
    expect_factors(&r, subnormal, subnormal_factor, &info, 3e-7);
    rig_close(&r);
    rig_verdict();
}

static double *identities(int64_t batch, int64_t n)
{
    double *a = zeroed(batch * n * n, sizeof *a);
    for (int64_t row = 0; row < batch * n; row++)
        a[row * n + row % n] = 1;
    return a;
}

/* Matrices of several tiles take their roots in ways of their own. */
static void ends_of_the_range_in_a_large_matrix(void **state)
{
    (void)state;
    static const struct {
        nd_dtype dtype;
        double root;
    } cases[] = {{ND_F32, 0x1p-70},  {ND_F32, 0x1p-74},  {ND_F32, 0x1.8p63},
                 {ND_F64, 0x1p-512}, {ND_F64, 0x1p-537}, {ND_F64, 0x1.8p511}};
    const int64_t n = 200;
    rig r = rig_open();
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        double *a = identities(1, n);
        for (int64_t j = 0; j < n; j++)
            a[j * (n + 1)] = cases[i].root * cases[i].root;
        rig_name_case(&r, (nd_matrices){cases[i].dtype, 1, n}, "a diagonal of %g", a[0]);
        int32_t found;
        double *factor = run_factor(&r, OUT_OF_PLACE, a, &found);
        int64_t wrong = found != 0;
        for (int64_t j = 0; j < n * n; j++)
            wrong += factor[j] != (j % (n + 1) ? 0 : cases[i].root);
        rig_expect(&r, !wrong, "info is %d, and the first root is %g", found, factor[0]);
        free(factor);
        free(a);
    }
    rig_close(&r);
    rig_verdict();
}

enum { POSITIONS_AT_ONCE = 8 };

/* Each index is one dtype and a run of positions on the diagonal. */
static void spoil_identities(rig *r, const void *size, size_t index)
{
    const int64_t n = *(const int64_t *)size, first = (int64_t)index / 2 * POSITIONS_AT_ONCE;
    int32_t info[POSITIONS_AT_ONCE];
    double *a = identities(POSITIONS_AT_ONCE, n);
    for (int64_t i = 0; i < POSITIONS_AT_ONCE; i++) {
        a[i * n * n + (first + i) * (n + 1)] = -1;
        info[i] = (int32_t)(first + i + 1);
    }
    const nd_matrices matrices = {index % 2 ? ND_F32 : ND_F64, POSITIONS_AT_ONCE, n,
                                  index % 3 == 0};
    rig_name_case(r, matrices, "identities with -1 from position %" PRId64, first + 1);
    expect_factors(r, a, a, info, 0);
    free(a);
}

static void minus_one_at_each_position(void **state)
{
    (void)state;
    static const int64_t sizes[] = {64, 128, 512};
    for (size_t i = 0; i < (test_small() ? 1 : ND_COUNT(sizes)); i++)
        rig_sweep(2 * sizes[i] / POSITIONS_AT_ONCE, spoil_identities, &sizes[i]);
    rig_verdict();
}

/* Alone in its batch and with nothing after it, a bad pivot has no other way to show. */
static void bad_last_pivot_of_a_single_matrix(void **state)
{
    (void)state;
    static const double pivots[] = {-1, 0, NAN, INFINITY};
    rig r = rig_open();
    for (int32_t n = 1; n <= (test_small() ? 256 : 1024); n *= 4) {
        double *a = identities(1, n);
        for (size_t i = 0; i < 2 * ND_COUNT(pivots); i++) {
            a[n * n - 1] = pivots[i / 2];
            rig_name_case(&r, (nd_matrices){i % 2 ? ND_F32 : ND_F64, 1, n},
                          "an identity ending in %g", pivots[i / 2]);
            expect_factors(&r, a, a, &n, 0);
        }
        free(a);
    }
    rig_close(&r);
    rig_verdict();
}

/* Each link is a little less in fp16 parts than it is, which would leave a positive pivot. */
static void rounded_products_hide_no_failure(void **state)
{
    (void)state;
    static const struct {
        double link, pivot;
    } cases[] = {{4095, 0}, {2049, -4000}};
    const int64_t n = 192, row = 100;
    rig r = rig_open();
    for (size_t i = 0; i < 2 * ND_COUNT(cases); i++) {
        double *a = identities(1, n);
        a[row * n] = a[row] = cases[i / 2].link;
        a[row * (n + 1)] = cases[i / 2].link * cases[i / 2].link + cases[i / 2].pivot;
        rig_name_case(&r, (nd_matrices){ND_F32, 1, n}, "a pivot of %g", cases[i / 2].pivot);
        int32_t info;
        free(run_factor(&r, i % 2 ? FAST : OUT_OF_PLACE, a, &info));
        rig_expect(&r, info == row + 1, "info is %d", info);
        free(a);
    }
    rig_close(&r);
    rig_verdict();
}

static void expect_identities(int64_t batch, int64_t n)
{
    double *a = identities(batch, n);
    int32_t *info = zeroed(batch, sizeof *info);
    rig r = rig_open();
    for (nd_dtype dtype = ND_F64; dtype <= ND_F32; dtype++) {
        rig_name_case(&r, (nd_matrices){dtype, batch, n}, "identities");
        expect_factors(&r, a, a, info, 0);
    }
    rig_close(&r);
    free(info);
    free(a);
}

static void more_matrices_than_a_grid_dimension(void **state)
{
    (void)state;
    if (test_small()) skip();
    expect_identities(524281, 2);
    rig_verdict();
}

static void workspace_is_at_most_a_copy_and_64_mib(void **state)
{
    (void)state;
    rig r = rig_open();
    const nd_device *device = r.stream->device;
    for (int64_t n = 1; n < 60000; n += 1 + n / 50) {
        for (int64_t batch = 1; batch * n * n < 1e10; batch *= 7) {
            rig_name_case(&r, (nd_matrices){(n + batch) % 2 ? ND_F32 : ND_F64, batch, n},
                          "workspace");
            const size_t input = batch * n * n * nd_dtype_size(r.matrices.dtype);
            const size_t bytes = nd_cholesky_for(device)->factor_workspace(
                device, &(nd_factor_task){r.matrices, true});
            rig_expect(&r, bytes <= input + 64 * ND_MIB, "it is %zu bytes", bytes);
        }
    }
    rig_close(&r);
    rig_verdict();
}

static void empty_shapes(void **state)
{
    (void)state;
    expect_identities(1, 0);
    expect_identities(5, 0);
    expect_identities(0, 0);
    expect_identities(0, 3);
    expect_identities(0, 300);
    rig_verdict();
}

/* A matrix of f32 that is too large for the host, reached through a window of whole rows. */
typedef struct {
    rig *r;
    int64_t n, rows;
    float *matrix, *window;
} giant;

static void write_giant_identity(const giant *g)
{
    nd_stream *stream = g->r->stream;
    rig_require(g->r, nd_stream_fill(stream, g->matrix, 0, g->n * g->n * sizeof(float)));
    g->window[0] = 1;
    for (int64_t i = 0; i < g->n; i++)
        rig_require(g->r,
                    nd_stream_copy(stream, g->matrix + i * (g->n + 1), g->window, sizeof(float)));
}

static int64_t count_giant_errors(const giant *g)
{
    const int64_t n = g->n;
    int64_t errors = 0;
    for (int64_t top = 0; top < n; top += g->rows) {
        rig_require(g->r, nd_stream_copy(g->r->stream, g->window, g->matrix + top * n,
                                         g->rows * n * sizeof(float)));
        rig_require(g->r, nd_stream_wait(g->r->stream));
#pragma omp parallel for reduction(+ : errors) num_threads(8)
        for (int64_t i = 0; i < g->rows; i++) {
            float *row = g->window + i * n;
            row[top + i] -= 1;
            for (int64_t j = 0; j < n; j++)
                errors += row[j] != 0;
        }
    }
    return errors;
}

static void identity_past_two_billion_elements(void **state)
{
    (void)state;
    if (!test_on_cuda() || test_small()) skip();
    rig r = rig_open();
    giant g = {&r, .n = 53248, .rows = 512};
    rig_name_case(&r, (nd_matrices){ND_F32, 1, g.n}, "identity");
    nd_device *device = r.stream->device;
    const nd_cholesky_kernels *kernels = nd_cholesky_for(device);
    nd_factor_task task = {r.matrices};
    const size_t bytes = g.n * g.n * sizeof(float);
    const size_t scratch = kernels->factor_workspace(device, &task);
    if (2 * bytes + scratch > device->memory) {
        rig_close(&r);
        skip();
    }

    /* One block holds two matrices, info and the workspace, each on a boundary of 256 bytes. */
    void *block, *window;
    assert_ok(device->alloc(device, 2 * bytes + 256 + scratch, &block));
    assert_ok(device->alloc_pinned(device, g.rows * g.n * sizeof(float), &window));
    task.a = g.matrix = block;
    task.info = (int32_t *)((char *)block + 2 * bytes);
    g.window = window;
    write_giant_identity(&g);
    task.factor = g.matrix = (float *)((char *)block + bytes);
    rig_require(&r, nd_stream_fill(r.stream, task.factor, 0xff, bytes + 256 + scratch));

    int32_t info = -1;
    rig_require(&r, kernels->factor(r.stream, &task, (char *)task.info + 256));
    rig_require(&r, nd_stream_copy(r.stream, &info, task.info, sizeof info));
    const int64_t errors = count_giant_errors(&g);
    rig_expect(&r, !info && !errors, "info is %d and %" PRId64 " elements are wrong", info, errors);
    rig_close(&r);
    device->free(device, block);
    device->free_pinned(device, window);
    rig_verdict();
}

/* What every client factors again and again, and the bits that it gave on an idle device. */
typedef struct {
    nd_matrices matrices;
    int rounds;
    double *a, *factor;
} repetition;

static void *repeat_factorization(void *shared)
{
    const repetition *job = shared;
    const nd_matrices *m = &job->matrices;
    int32_t *info = zeroed(m->batch, sizeof *info);
    rig r = rig_open();
    rig_name_case(&r, *m, "dense, beside other clients");
    for (int round = 0; round < job->rounds; round++) {
        double *factor = run_factor(&r, OUT_OF_PLACE, job->a, info);
        const size_t bytes = m->batch * m->n * m->n * sizeof *factor;
        rig_expect(&r, !memcmp((void *)factor, (void *)job->factor, bytes),
                   "round %d gave other bits", round);
        free(factor);
    }
    rig_close(&r);
    free(info);
    return NULL;
}

static void expect_same_bits(nd_matrices matrices, int clients, int rounds)
{
    const int64_t size = matrices.n * matrices.n;
    repetition job = {matrices, rounds, zeroed(matrices.batch * size, sizeof(double))};
    make_matrix(KIND_DENSE, matrices.dtype, matrices.n, &(test_random){1}, job.a);
    for (int64_t i = size; i < matrices.batch * size; i++)
        job.a[i] = job.a[i - size];

    int32_t *info = zeroed(matrices.batch, sizeof *info);
    rig r = rig_open();
    rig_name_case(&r, matrices, "copies of one dense matrix");
    job.factor = run_factor(&r, OUT_OF_PLACE, job.a, info);
    for (int64_t i = 0; i < matrices.batch; i++)
        rig_expect(&r, !info[i] && relative_error(size, job.factor + i * size, job.factor) == 0,
                   "copy %" PRId64 " failed or differs from the first", i);
    rig_close(&r);

    pthread_t *threads = zeroed(clients, sizeof *threads);
    for (int i = 0; i < clients; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, repeat_factorization, &job), 0);
    for (int i = 0; i < clients; i++)
        pthread_join(threads[i], NULL);
    free(threads);
    free(info);
    free(job.factor);
    free(job.a);
}

static void same_bits_beside_other_clients(void **state)
{
    (void)state;
    static const int64_t sizes[] = {6, 32, 100, 200, 1100};
    for (size_t i = 0; i < ND_COUNT(sizes) - test_small(); i++)
        for (nd_dtype dtype = ND_F64; dtype <= ND_F32; dtype++)
            expect_same_bits((nd_matrices){dtype, sizes[i] < 1000 ? 20 : 1, sizes[i], i % 2},
                             test_small() ? 1 : 4, test_small() ? 1 : 5);
    rig_verdict();
}

static void expect_bits_of_one(nd_matrices matrices, int options)
{
    const int64_t size = matrices.n * matrices.n;
    double *a = zeroed(matrices.batch * size, sizeof *a);
    make_matrix(KIND_CONDITION_2, matrices.dtype, matrices.n, &(test_random){2}, a);
    for (int64_t i = 1; i < matrices.batch; i++)
        memcpy(a + i * size, a, size * sizeof *a);
    int32_t *info = zeroed(matrices.batch, sizeof *info);
    rig r = rig_open();
    rig_name_case(&r, (nd_matrices){matrices.dtype, 1, matrices.n}, "alone");
    double *alone = run_factor(&r, options, a, info);
    rig_name_case(&r, matrices, "in a batch");
    double *together = run_factor(&r, options, a, info);
    for (int64_t i = 0; i < matrices.batch; i++)
        rig_expect(&r, !info[i] && relative_error(size, together + i * size, alone) == 0,
                   "copy %" PRId64 " failed or differs from the matrix alone", i);
    rig_close(&r);
    free(together);
    free(alone);
    free(info);
    free(a);
}

/* Clients count on this when they slice a batch. On CUDA, these batches take several cohorts, or
 * several launches for one matrix's columns. */
static void same_bits_in_any_batch(void **state)
{
    (void)state;
    const int64_t many = test_on_cuda() && !test_small() ? 301 : 3;
    expect_bits_of_one((nd_matrices){ND_F32, many, 257}, OUT_OF_PLACE);
    expect_bits_of_one((nd_matrices){ND_F32, many, 257}, FAST);
    expect_bits_of_one((nd_matrices){ND_F64, many, 257}, IN_PLACE);
    if (many > 3) {
        expect_bits_of_one((nd_matrices){ND_F32, 6, 4100}, OUT_OF_PLACE);
        expect_bits_of_one((nd_matrices){ND_F64, 3, 4100}, IN_PLACE);
    }
    rig_verdict();
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_two_by_two),
        cmocka_unit_test(ends_of_the_f32_range),
        cmocka_unit_test(ends_of_the_range_in_a_large_matrix),
        cmocka_unit_test(minus_one_at_each_position),
        cmocka_unit_test(bad_last_pivot_of_a_single_matrix),
        cmocka_unit_test(more_matrices_than_a_grid_dimension),
        cmocka_unit_test(rounded_products_hide_no_failure),
        cmocka_unit_test(empty_shapes),
        cmocka_unit_test(workspace_is_at_most_a_copy_and_64_mib),
        cmocka_unit_test(same_bits_beside_other_clients),
        cmocka_unit_test(same_bits_in_any_batch),
        cmocka_unit_test(identity_past_two_billion_elements),
        rig_portable_test(minus_one_at_each_position),
        rig_portable_test(rounded_products_hide_no_failure),
        rig_portable_test(same_bits_beside_other_clients),
    };
    rig_configure(argc, argv);
    return cmocka_run_group_tests(tests, rig_start_with_cholesky, rig_stop);
}
