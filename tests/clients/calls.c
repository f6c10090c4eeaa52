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

int main(void)
{
    const struct CMUnitTest tests[] = {
        client_test(factors_and_solves),
        client_test(a_refusal_has_its_code_and_details),
        client_test(arguments_arrive_and_outputs_are_named),
        client_test(a_stored_factor_serves_later_calls),
        client_test(large_calls_leave_no_temporaries),
    };
    return cmocka_run_group_tests(tests, start_shared_daemon, stop_shared_daemon);
}
