/* However a large call travels, it gives the bits and the errors of the same call on buffers. */
#include "common/element.h"
#include "tests/clients/support.h"

static test_random generator = {17};

typedef struct {
    const char *op, *input, *output;
    const char *key, *value; /* of an argument, or NULL */
    const numd_tensor *b;    /* or NULL */
} question;

static const question cholesky = {"cholesky", "a", "factor"};

/* Unless they are staged, these go as one request, as slices, as slices of whole matrices, and in
 * stripes. */
static const numd_tensor shapes[] = {{NUMD_F32, 3, {49, 97, 97}},
                                     {NUMD_F32, 4, {7, 151, 33, 33}},
                                     {NUMD_F64, 3, {3, 450, 450}},
                                     {NUMD_F64, 2, {1450, 1450}}};

static int64_t order_of(const numd_tensor *a)
{
    return a->shape[a->rank - 1];
}

static int64_t batch_of(const numd_tensor *a)
{
    const nd_spec spec = nd_spec_of(a);
    return nd_shape_count(&spec.shape) / order_of(a) / order_of(a);
}

static void set(numd_tensor *a, int64_t matrix, int64_t row, int64_t column, double value)
{
    const int64_t n = order_of(a);
    nd_store_real((nd_dtype)a->dtype, a->data, (matrix * n + row) * n + column, value);
}

/* The diagonal is 1, and the two triangles differ as they would by rounding. */
static numd_tensor positive_definite(numd_tensor a)
{
    assert_done(numd_tensor_alloc(&a));
    for (int64_t matrix = 0; matrix < batch_of(&a); matrix++) {
        for (int64_t i = 0; i < order_of(&a); i++) {
            set(&a, matrix, i, i, 1);
            for (int64_t j = 0; j < i; j++) {
                const double value = (random_uniform(&generator) - 0.5) / (double)order_of(&a);
                set(&a, matrix, i, j, value);
                set(&a, matrix, j, i, value + 1e-7);
            }
        }
    }
    return a;
}

/* A resident call neither packs nor slices, since its input and its output are buffers. */
static numd_status ask(numd_client *client, question asked, const numd_tensor *a, bool resident,
                       numd_tensor *out)
{
    numd_call *call;
    assert_done(numd_call_new(client, asked.op, &call));
    if (asked.key) numd_call_text(call, asked.key, asked.value);
    if (asked.b) numd_call_tensor(call, "b", asked.b);
    if (resident) {
        assert_done(numd_put(client, "a", a));
        numd_call_buffer(call, asked.input, "a");
        numd_call_store(call, asked.output, "out");
    } else {
        numd_call_tensor(call, asked.input, a);
    }
    const numd_status status = numd_call_run(call);
    if (!status)
        assert_done(resident ? numd_get(client, "out", out)
                             : numd_call_take(call, asked.output, out));
    numd_call_free(call);
    return status;
}

static void assert_same_answer(numd_client *client, question asked, const numd_tensor *a,
                               numd_status wanted_status)
{
    numd_tensor wanted = {0}, found = {0};
    assert_int_equal(ask(client, asked, a, true, &wanted), wanted_status);
    char *message = strdup(numd_error_message());
    assert_int_equal(ask(client, asked, a, false, &found), wanted_status);
    if (wanted_status)
        assert_string_equal(numd_error_message(), message);
    else
        assert_same_tensor(&found, &wanted);
    assert_int_equal(count_buffers(client, ".libnumd/"), 0);
    free(message);
    numd_tensor_free(&wanted);
    numd_tensor_free(&found);
}

static void factors_and_inverses_have_the_same_bits(void **state)
{
    for (size_t i = 0; i < ND_COUNT(shapes); i++) {
        numd_tensor a = positive_definite(shapes[i]), factor;
        assert_same_answer(*state, cholesky, &a, NUMD_OK);
        assert_done(numd_cholesky(*state, &a, &factor));
        assert_same_answer(*state, (question){"cholesky_inverse", "factor", "inverse"}, &factor,
                           NUMD_OK);
        assert_same_answer(*state, (question){"cholesky_logdet", "factor", "logdet"}, &factor,
                           NUMD_OK);
        numd_tensor_free(&factor);
        numd_tensor_free(&a);
    }
}

static void right_sides_are_sliced_with_their_matrices(void **state)
{
    numd_tensor a = positive_definite(shapes[1]);
    numd_tensor b = positive_definite((numd_tensor){NUMD_F32, 4, {7, 151, 33, 33}});
    const question solve = {"spd_solve", "a", "x", .b = &b};
    assert_same_answer(*state, solve, &a, NUMD_OK);
    b.rank = 3;
    assert_same_answer(*state, solve, &a, NUMD_OK);
    b.shape[0] = 151, b.shape[1] = 7;
    assert_same_answer(*state, solve, &a, NUMD_REFUSED);
    numd_tensor_free(&a);
    numd_tensor_free(&b);
}

static void one_element_above_the_diagonal_is_enough_for_a_refusal(void **state)
{
    for (size_t i = 0; i < ND_COUNT(shapes); i++) {
        numd_tensor a = positive_definite(shapes[i]), factor;
        assert_done(numd_cholesky(*state, &a, &factor));
        for (int round = 0; round < (i == 0 ? 20 : 1); round++) {
            const int64_t matrix = (int64_t)random_below(&generator, batch_of(&a));
            const int64_t column = 1 + (int64_t)random_below(&generator, order_of(&a) - 1);
            const int64_t row = (int64_t)random_below(&generator, column);
            set(&a, matrix, column, row, 0);
            set(&a, matrix, row, column, round % 2 ? NAN : 0.0101);
            assert_same_answer(*state, cholesky, &a, NUMD_REFUSED);
            set(&a, matrix, row, column, 0);

            set(&factor, matrix, row, column, 1e-30);
            assert_same_answer(*state, (question){"cholesky_logdet", "factor", "logdet"}, &factor,
                               NUMD_REFUSED);
            set(&factor, matrix, row, column, 0);
        }
        numd_tensor_free(&factor);
        numd_tensor_free(&a);
    }
}

static void arguments_say_which_triangle_travels(void **state)
{
    for (size_t i = 0; i < ND_COUNT(shapes); i++) {
        numd_tensor a = positive_definite(shapes[i]);
        set(&a, 0, 3, 1, 0.3);
        assert_same_answer(*state, (question){"cholesky", "a", "factor", "upper", "true"}, &a,
                           NUMD_OK);
        assert_same_answer(*state, (question){"cholesky", "a", "factor", "upper", "false"}, &a,
                           NUMD_OK);
        numd_tensor_free(&a);
    }
}

static void failures_are_counted_over_the_whole_batch(void **state)
{
    numd_tensor a = positive_definite(shapes[1]);
    set(&a, 500, 7, 7, -0.01);
    set(&a, 1000, 2, 2, -0.01);
    assert_same_answer(*state, cholesky, &a, NUMD_REFUSED);
    assert_int_equal(numd_cholesky(*state, &a, &(numd_tensor){0}), NUMD_REFUSED);
    assert_int_equal(numd_error_detail("index", -1), 500);
    assert_int_equal(numd_error_detail("failed", -1), 2);
    assert_same_answer(*state, (question){"cholesky", "a", "factor", "check", "false"}, &a,
                       NUMD_OK);
    assert_same_answer(*state, (question){"cholesky", "a", "info", "check", "false"}, &a, NUMD_OK);
    assert_same_answer(*state, (question){"cholesky", "a", "jitter", "jitter", "0.001"}, &a,
                       NUMD_OK);
    numd_tensor_free(&a);
}

/* Returns the share of its input's and its output's bytes that a factorization sends. */
static double share_sent(numd_client *client, numd_tensor shape)
{
    numd_tensor a = positive_definite(shape), factor;
    const double before = traffic_of(&shared_daemon);
    assert_done(numd_cholesky(client, &a, &factor));
    numd_tensor_free(&factor);
    numd_tensor_free(&a);
    return (traffic_of(&shared_daemon) - before) / 2 / (double)numd_tensor_bytes(&shape);
}

/* The daemon counts a request after its reply, so the count can slip into the next call. */
static void assert_share_sent(numd_client *client, numd_tensor shape, double wanted)
{
    double share = 1;
    for (int tries = 0; tries < 5 && !(fabs(share - wanted) <= 0.03); tries++)
        share = share_sent(client, shape);
    assert_near(share, wanted, 0.03);
}

static void half_of_the_bytes_travel(void **state)
{
    for (size_t i = 0; i < ND_COUNT(shapes); i++)
        assert_share_sent(*state, shapes[i], 0.52);
}

static void next_to_nothing_travels(void **state)
{
    for (size_t i = 0; i < ND_COUNT(shapes); i++)
        assert_share_sent(*state, shapes[i], 0);
}

static void a_reply_may_be_larger_than_its_area(void **state)
{
    numd_tensor a = positive_definite((numd_tensor){NUMD_F16, 3, {99, 97, 97}});
    for (int round = 0; round < 2; round++)
        assert_same_answer(*state, cholesky, &a, NUMD_OK);
    numd_tensor_free(&a);
}

static int cancel_once_begun(void *context, uint64_t done, uint64_t total)
{
    (void)context, (void)total;
    return done > 0;
}

static void slices_can_be_cancelled(void **state)
{
    numd_tensor a = positive_definite((numd_tensor){NUMD_F32, 3, {4000, 33, 33}}), factor;
    assert_done(numd_set_connections(*state, 2));
    numd_set_progress(*state, cancel_once_begun, NULL);
    assert_int_equal(numd_cholesky(*state, &a, &factor), NUMD_CANCELLED);
    assert_null(factor.data);
    numd_set_progress(*state, NULL, NULL);
    numd_tensor_free(&a);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        both_ways(factors_and_inverses_have_the_same_bits),
        both_ways(right_sides_are_sliced_with_their_matrices),
        both_ways(failures_are_counted_over_the_whole_batch),
        sending_test(slices_can_be_cancelled),
        both_ways(one_element_above_the_diagonal_is_enough_for_a_refusal),
        both_ways(arguments_say_which_triangle_travels),
        sending_test(half_of_the_bytes_travel),
        client_test(next_to_nothing_travels),
        client_test(a_reply_may_be_larger_than_its_area),
    };
    return cmocka_run_group_tests(tests, start_shared_daemon, stop_shared_daemon);
}
