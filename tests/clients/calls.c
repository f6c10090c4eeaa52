/* libnumd's calls of ops, against the real daemon. */
#include "tests/clients/support.h"

static double matrix_values[] = {4, 2, 2, 10}, factor_values[] = {2, 0, 1, 3};
static const numd_tensor matrix = {NUMD_F64, 2, {2, 2}, matrix_values};
static const numd_tensor factor = {NUMD_F64, 2, {2, 2}, factor_values};

static numd_call *new_call(numd_client *client, const char *op)
{
    numd_call *call;
    assert_done(numd_call_new(client, op, &call));
    return call;
}

static void assert_close(const numd_tensor *found, const numd_tensor *wanted)
{
    assert_non_null(found);
    assert_int_equal(found->dtype, NUMD_F64);
    assert_int_equal(found->rank, wanted->rank);
    assert_memory_equal(found->shape, wanted->shape, sizeof found->shape);
    const double *a = found->data, *b = wanted->data;
    for (size_t i = numd_tensor_bytes(wanted) / sizeof *b; i-- > 0;)
        assert_near(a[i], b[i], 1e-13 * (1 + fabs(b[i])));
}

static void factors_and_solves(void **state)
{
    numd_tensor out;
    assert_done(numd_cholesky(*state, &matrix, &out));
    assert_close(&out, &factor);
    numd_tensor_free(&out);
    assert_done(
        numd_solve(*state, &matrix, &(numd_tensor){NUMD_F64, 1, {2}, (double[]){8, 22}}, &out));
    assert_close(&out, &(numd_tensor){NUMD_F64, 1, {2}, (double[]){1, 2}});
    numd_tensor_free(&out);
}

static void a_refusal_has_its_code_and_details(void **state)
{
    const numd_tensor batch = {NUMD_F32, 3, {2, 2, 2}, (float[]){1, 0, 0, 1, 1, 2, 2, 1}};
    numd_tensor out;
    assert_error(numd_cholesky(*state, &batch, &out), NUMD_REFUSED, "not_positive_definite",
                 "not positive definite");
    assert_int_equal(numd_error_detail("index", -1), 1);
    assert_int_equal(numd_error_detail("minor", -1), 2);
    assert_null(out.data);
}

static const numd_tensor system_matrix = {NUMD_F64, 2, {2, 2}, (double[]){4, 2, 2, 3}};
static const numd_tensor right = {NUMD_F64, 1, {2}, (double[]){1, 2}};
static const numd_tensor solution = {NUMD_F64, 1, {2}, (double[]){-0.125, 0.75}};

#define SQUARE(...) (&(numd_tensor){NUMD_F64, 2, {2, 2}, (double[]){__VA_ARGS__}})

/* A call of one of the solves for right. */
static numd_call *new_solve(numd_client *client, const char *op, const numd_tensor *square)
{
    numd_call *call = new_call(client, op);
    numd_call_tensor(call, strcmp(op, "spd_solve") ? "factor" : "a", square);
    numd_call_tensor(call, "b", &right);
    return call;
}

/* Runs the call with one more argument, and gives its x. */
static const numd_tensor *solve_with(numd_call *call, const char *key, const char *value)
{
    numd_call_text(call, key, value);
    assert_done(numd_call_run(call));
    return numd_call_output(call, "x");
}

static void an_upper_factor_needs_upper(void **state)
{
    numd_call *call = new_call(*state, "cholesky");
    numd_call_tensor(call, "a", &system_matrix);
    numd_call_text(call, "upper", "true");
    assert_done(numd_call_run(call));
    const numd_tensor *upper = numd_call_output(call, "factor");
    assert_close(upper, SQUARE(2, 1, 0, sqrt(2)));

    const numd_tensor of_the_diagonal = {NUMD_F64, 1, {2}, (double[]){0.25, 1}};
    const char *const ways[][2] = {{"upper", "true"}, {"upper", "false"}, {"check", "false"}};
    for (size_t i = 0; i < ND_COUNT(ways); i++) {
        numd_call *solve = new_solve(*state, "cholesky_solve", upper);
        assert_error(numd_call_run(solve), NUMD_REFUSED, "bad_argument", "upper=true");
        assert_holds(numd_error_message(), "[0, 1]");
        assert_close(solve_with(solve, ways[i][0], ways[i][1]), i ? &of_the_diagonal : &solution);
        numd_call_free(solve);
    }
    numd_call_free(call);
}

/* Were the two shorthands to send upper, the daemon would not look at the other triangle. */
static void an_asymmetric_matrix_needs_upper(void **state)
{
    numd_tensor out;
    const numd_tensor *in_lower = SQUARE(4, 100, 2, 3), *in_upper = SQUARE(4, 2, 100, 3);
    assert_error(numd_cholesky(*state, in_lower, &out), NUMD_REFUSED, "bad_argument", "upper");
    assert_error(numd_solve(*state, in_lower, &right, &out), NUMD_REFUSED, "bad_argument",
                 "[0, 1] is 100");
    assert_null(out.data);
    assert_done(numd_solve(*state, SQUARE(4, 0, 2, 3), &right, &out));
    assert_close(&out, &solution);
    numd_tensor_free(&out);

    const char *const ways[][2] = {{"upper", "true"}, {"upper", "false"}, {"check", "false"}};
    for (size_t i = 0; i < ND_COUNT(ways); i++) {
        numd_call *call = new_solve(*state, "spd_solve", i ? in_lower : in_upper);
        assert_error(numd_call_run(call), NUMD_REFUSED, "bad_argument", "not symmetric");
        assert_close(solve_with(call, ways[i][0], ways[i][1]), &solution);
        numd_call_free(call);
    }
}

static void a_singular_matrix_is_refused_unless_check_is_off(void **state)
{
    const numd_tensor batch = {
        NUMD_F64, 3, {3, 2, 2}, (double[]){4, 2, 2, 3, 2, 2, 2, 2, 2, 2, 2, 2}};
    const numd_tensor rights = {NUMD_F64, 2, {3, 2}, (double[]){1, 2, 1, 2, 1, 2}};
    numd_tensor out;
    assert_error(numd_solve(*state, &batch, &rights, &out), NUMD_REFUSED, "singular",
                 "singular to working precision");
    assert_int_equal(numd_error_detail("index", -1), 1);
    assert_int_equal(numd_error_detail("failed", -1), 2);
    assert_null(out.data);

    numd_call *call = new_solve(*state, "spd_solve", SQUARE(2, 2, 2, 2));
    numd_call_text(call, "upper", "true");
    assert_error(numd_call_run(call), NUMD_REFUSED, "singular", "jitter");
    /* The last pivot rounds to just above zero or to below it, so x is huge or NaN. */
    const double noise = *(double *)solve_with(call, "check", "false")->data;
    assert_true(isnan(noise) || fabs(noise) > 1e14);
    numd_call_free(call);

    call = new_solve(*state, "spd_solve", SQUARE(2, 2, 2, 2));
    assert_close(solve_with(call, "jitter", "1"),
                 &(numd_tensor){NUMD_F64, 1, {2}, (double[]){-0.2, 0.8}});
    numd_call_free(call);
}

static void a_zero_pivot_is_refused_unless_check_is_off(void **state)
{
    const char *const ops[] = {"cholesky_solve", "triangular_solve"};
    for (size_t i = 0; i < 2 * ND_COUNT(ops); i++) {
        const bool upper = i % 2;
        numd_call *call = new_solve(*state, ops[i / 2], SQUARE(2, upper, !upper, 0));
        if (upper) numd_call_text(call, "upper", "true");
        assert_error(numd_call_run(call), NUMD_REFUSED, "singular", "check=false");
        assert_int_equal(numd_error_detail("index", -1), 0);
        assert_true(isinf(((double *)solve_with(call, "check", "false")->data)[1]));
        numd_call_free(call);
    }

    numd_call *call = new_call(*state, "cholesky_inverse");
    numd_call_tensor(call, "factor", SQUARE(2, 0, 1, 0));
    assert_error(numd_call_run(call), NUMD_REFUSED, "singular", "check=false");
    numd_call_free(call);
}

static void arguments_arrive_and_outputs_are_named(void **state)
{
    numd_call *call = new_call(*state, "cholesky");
    numd_call_tensor(call, "a", &(numd_tensor){NUMD_F64, 2, {1, 1}, &(double){-1}});
    numd_call_number(call, "jitter", 0.5);
    numd_call_number(call, "tries", 2);
    numd_call_text(call, "upper", "true");
    for (int run = 0; run < 2; run++) {
        assert_done(numd_call_run(call));
        assert_string_equal(numd_call_output_name(call, 0), "factor");
        assert_null(numd_call_output_name(call, 3));
        assert_close(numd_call_output(call, "factor"),
                     &(numd_tensor){NUMD_F64, 2, {1, 1}, &(double){2}});
        assert_close(numd_call_output(call, "jitter"),
                     &(numd_tensor){NUMD_F64, 0, {0}, &(double){5}});
    }
    numd_call_number(call, "tries", 3);
    assert_error(numd_call_run(call), NUMD_INVALID, "", "\"tries\" is given twice");
    numd_call_free(call);
}

static void a_stored_factor_serves_later_calls(void **state)
{
    numd_call *call = new_call(*state, "cholesky");
    numd_call_tensor(call, "a", &matrix);
    numd_call_store(call, "factor", "L & co");
    assert_done(numd_call_run(call));
    assert_null(numd_call_output(call, "factor"));
    assert_non_null(numd_call_output(call, "info"));
    numd_call_free(call);

    call = new_call(*state, "cholesky_logdet");
    numd_call_buffer(call, "factor", "L & co");
    assert_done(numd_call_run(call));
    assert_close(numd_call_output(call, "logdet"),
                 &(numd_tensor){NUMD_F64, 0, {0}, &(double){log(36)}});
    numd_call_store(call, "logdet", "d");
    assert_done(numd_call_run(call));
    assert_null(numd_call_output_name(call, 0));
    numd_call_free(call);
}

/* Matrix i is the 2 by 2 one times (i + 1)^power. */
static numd_tensor scaled_batch(const numd_tensor *one, int64_t count, int power)
{
    numd_tensor batch = {NUMD_F64, 3, {count, 2, 2}};
    assert_done(numd_tensor_alloc(&batch));
    for (int64_t i = 0; i < 4 * count; i++) {
        const int64_t scale = i / 4 + 1;
        ((double *)batch.data)[i] =
            ((double *)one->data)[i % 4] * (double)(power == 2 ? scale * scale : scale);
    }
    return batch;
}

static void large_calls_leave_no_temporaries(void **state)
{
    const int64_t count = 16 * ND_MIB / sizeof matrix_values + 3;
    numd_tensor a = scaled_batch(&matrix, count, 2), wanted = scaled_batch(&factor, count, 1);
    assert_done(numd_put(*state, "a", &a));
    for (int way = 0; way < 3; way++) {
        assert_done(numd_set_connections(*state, way == 2 ? 1 : 3));
        numd_call *call = new_call(*state, "cholesky");
        if (way == 0)
            numd_call_buffer(call, "a", "a");
        else
            numd_call_tensor(call, "a", &a);
        assert_done(numd_call_run(call));
        assert_string_equal(numd_call_output_name(call, 0), "factor");
        assert_string_equal(numd_call_output_name(call, 1), "info");
        assert_close(numd_call_output(call, "factor"), &wanted);
        assert_int_equal(count_buffers(*state, NULL), 1);
        numd_call_free(call);
    }

    numd_tensor out;
    ((double *)a.data)[4 * 7] = -1;
    assert_done(numd_set_connections(*state, 3));
    assert_int_equal(numd_cholesky(*state, &a, &out), NUMD_REFUSED);
    assert_int_equal(numd_error_detail("index", -1), 7);
    assert_int_equal(count_buffers(*state, NULL), 1);
    numd_tensor_free(&a);
    numd_tensor_free(&wanted);
}

static void a_program_is_a_call(void **state)
{
    numd_call *call;
    assert_done(
        numd_program_new(*state,
                         "{\"calls\": [{\"op\": \"cholesky\", \"a\": \"a\", \"as\": \"l\"},"
                         "  {\"op\": \"spd_solve\", \"a\": \"m\", \"b\": \"b\", \"as\": \"x\"}],"
                         " \"return\": [\"l.info\", \"x\", \"l\"]}",
                         &call));
    numd_call_tensor(call, "a", &matrix);
    numd_call_buffer(call, "m", "resident");
    numd_call_text(call, "b", "[8, 22]");
    numd_call_store(call, "l", "L");
    numd_call_number(call, "ttl", 1000);

    assert_done(
        numd_put(*state, "resident", &(numd_tensor){NUMD_F64, 2, {2, 2}, (double[]){1, 2, 2, 1}}));
    assert_error(numd_call_run(call), NUMD_REFUSED, "not_positive_definite",
                 "call 1 (spd_solve): ");
    assert_int_equal(numd_error_detail("call", -1), 1);
    assert_int_equal(count_buffers(*state, "L"), 0);

    assert_done(numd_put(*state, "resident", &matrix));
    assert_done(numd_call_run(call));
    assert_string_equal(numd_call_output_name(call, 0), "l.info");
    assert_string_equal(numd_call_output_name(call, 1), "x");
    assert_close(numd_call_output(call, "x"), &(numd_tensor){NUMD_F64, 1, {2}, (double[]){1, 2}});
    assert_close(numd_call_output(call, "l"), &factor);
    assert_int_equal(count_buffers(*state, "L"), 1);
    numd_call_free(call);
}

static void a_program_must_be_a_json_object(void **state)
{
    numd_call *call;
    assert_error(numd_program_new(*state, NULL, &call), NUMD_INVALID, "", "json is NULL");
    assert_error(numd_program_new(*state, "", &call), NUMD_INVALID, "", "JSON");
    assert_error(numd_program_new(*state, "{\"calls\": ", &call), NUMD_INVALID, "", "line 1");
    assert_error(numd_program_new(*state, "{\"store\": \"L\"}", &call), NUMD_INVALID, "",
                 "a string");
    assert_null(call);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        client_test(factors_and_solves),
        client_test(a_refusal_has_its_code_and_details),
        client_test(an_upper_factor_needs_upper),
        client_test(an_asymmetric_matrix_needs_upper),
        client_test(a_singular_matrix_is_refused_unless_check_is_off),
        client_test(a_zero_pivot_is_refused_unless_check_is_off),
        client_test(arguments_arrive_and_outputs_are_named),
        client_test(a_stored_factor_serves_later_calls),
        both_ways(large_calls_leave_no_temporaries),
        client_test(a_program_is_a_call),
        client_test(a_program_must_be_a_json_object),
    };
    return cmocka_run_group_tests(tests, start_shared_daemon, stop_shared_daemon);
}
