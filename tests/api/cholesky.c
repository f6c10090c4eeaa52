/* The cholesky op: values, dtypes, failures, jitter, and inputs that trip other libraries. */
#include "tests/api/harness/api.h"

static api_reply cholesky(const char *query, api_tensor a)
{
    return POST(text("/v1/ops/cholesky%s", query), SAFETENSORS({"a", a}));
}

static void assert_upper_triangle_is_zero(api_tensor factor)
{
    assert_close(converted(factor, F64), with_upper_triangle(factor, 0), 0);
}

static void assert_fails_at(api_reply reply, int index, int minor, int failed)
{
    assert_refused(reply, "not_positive_definite");
    assert_json(reply, "{'error': {'index': %d, 'minor': %d, 'failed': %d}}", index, minor, failed);
}

static void factors_match_the_reference(void)
{
    const char *const *shapes = WORDS("1,1", "5,5", "100,6,6", "2,3,17,17", "2,1,2,32,32",
                                      "3,50,50", "2,128,128", "2,129,129", "300,300");
    for (; *shapes; shapes++) {
        for (api_dtype dtype = F64; dtype <= F32; dtype++) {
            const api_tensor a = random_spd(dtype, *shapes, 1);
            const api_reply reply = cholesky("", converted(a, dtype));
            assert_computed(output(reply, "factor"), dtype, reference_factor(a));
            assert_upper_triangle_is_zero(output(reply, "factor"));

            const api_tensor info = output(reply, "info");
            assert_int_equal(info.rank, a.rank - 2);
            assert_memory_equal(info.extents, a.extents, info.rank * sizeof *a.extents);
            assert_same(info, zeros(I32, info.shape));
        }
    }
}

static void only_one_triangle_is_read(void)
{
    for (const char *const *shape = WORDS("3,7,7", "2,150,150"); *shape; shape++) {
        const api_tensor a = random_spd(F64, *shape, 2), half = with_upper_triangle(a, NAN);
        assert_computed(output(cholesky("?upper=false", half), "factor"), F64, reference_factor(a));
        const api_tensor upper = output(cholesky("?upper=true", transposed(half)), "factor");
        assert_computed(transposed(upper), F64, reference_factor(a));
        assert_upper_triangle_is_zero(transposed(upper));
    }
    assert_computed(output(cholesky("?upper=true", TENSOR(F32, "2,2", 4, 2, 0, 5)), "factor"), F32,
                    TENSOR(F64, "2,2", 2, 1, 0, 2));
}

static void integers_widen_to_f64_and_short_floats_to_f32(void)
{
    for (api_dtype dtype = F16; dtype <= U8; dtype++)
        assert_computed(output(cholesky("", TENSOR(dtype, "2,2", 4, 2, 2, 3)), "factor"),
                        dtype <= BF16 ? F32 : F64, TENSOR(F64, "2,2", 2, 0, 1, M_SQRT2));
}

static void fast_precision_keeps_its_looser_promise(void)
{
    const api_tensor a = random_spd(F32, "2,300,300", 3), wanted = reference_factor(a);
    assert_close(output(cholesky("?precision=fast", converted(a, F32)), "factor"),
                 converted(wanted, F32), 1e-3);
    assert_computed(output(cholesky("?precision=fast", a), "factor"), F64, wanted);
}

static void the_input_must_be_square_matrices(void)
{
    for (const char *const *shape = WORDS("", "4", "2,3", "2,3,2", "0,3"); *shape; shape++)
        assert_refused(cholesky("", zeros(F32, *shape)), "bad_argument");
}

static void empty_input_gives_empty_output(void)
{
    const char *const shapes[][2] = {{"0,0", ""}, {"0,3,3", "0"}, {"2,0,0", "2"}};
    for (size_t i = 0; i < ND_COUNT(shapes); i++) {
        const api_reply reply = cholesky("", zeros(F32, shapes[i][0]));
        assert_same(output(reply, "factor"), zeros(F32, shapes[i][0]));
        assert_same(output(reply, "info"), zeros(I32, shapes[i][1]));
    }
}

static void check_reports_the_first_failure_and_counts_them_all(void)
{
    const api_tensor a = identities("2,3,4,4");
    set_element(a, 4 * 16 + 10, -1);
    set_element(a, 5 * 16, 0);
    assert_fails_at(cholesky("", a), 4, 3, 2);
    assert_same(output(cholesky("?check=false", a), "info"), TENSOR(I32, "2,3", 0, 0, 0, 0, 3, 1));
}

static void without_check_a_failed_factor_is_nan_and_the_others_are_good(void)
{
    for (api_dtype dtype = F64; dtype <= F32; dtype++) {
        const api_tensor a = TENSOR(dtype, "3,2,2", 1, 0, 0, 1, 1, 2, 2, 1, 1, 0, 0, 1);
        const api_reply reply = cholesky("?check=false", a);
        assert_same(output(reply, "info"), TENSOR(I32, "3", 0, 2, 0));
        assert_computed(output(reply, "factor"), dtype,
                        TENSOR(F64, "3,2,2", 1, 0, 0, 1, NAN, NAN, NAN, NAN, 1, 0, 0, 1));
    }
}

static void a_pivot_must_be_finite_and_positive(void)
{
    assert_fails_at(cholesky("", TENSOR(F32, "2,2,2", NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN)), 0,
                    1, 2);
    assert_fails_at(cholesky("", TENSOR(F32, "1,2,2", 1, 1, 1, 1)), 0, 2, 1);
    assert_fails_at(cholesky("", TENSOR(F64, "2,2", 1, 0, 0, INFINITY)), 0, 2, 1);
    assert_fails_at(cholesky("", TENSOR(F64, "2,2", 1, 0, NAN, 1)), 0, 2, 1);
}

/* A batch has the -1 at every stride-th position, and at the last. */
static void assert_info_finds_a_negative_entry(size_t n, size_t stride)
{
    const size_t batch = (n + stride - 2) / stride + 1;
    const api_tensor a = converted(identities(text("%zu,%zu,%zu", batch, n, n)), F32);
    const api_tensor wanted = zeros(I32, text("%zu", batch));
    for (size_t m = 0; m < batch; m++) {
        const size_t position = ND_MIN(m * stride, n - 1);
        set_element(a, (m * n + position) * n + position, -1);
        set_element(wanted, m, (double)position + 1);
    }
    assert_same(output(POST("/v1/ops/cholesky?check=false&store.factor=L", npy(a)), "info"),
                wanted);
}

static void info_is_the_position_of_a_negative_diagonal_entry(void)
{
    assert_info_finds_a_negative_entry(64, 1);
    if (test_small()) return;
    assert_info_finds_a_negative_entry(128, 1);
    assert_info_finds_a_negative_entry(512, 43);
}

static void half_a_million_matrices_are_all_factored(void)
{
    this_case_is_large();
    const api_tensor eyes = converted(identities("524281,2,2"), F32);
    assert_close(output(cholesky("", eyes), "factor"), eyes, 0);
}

static void entries_near_overflow_are_factored(void)
{
    const api_tensor a = TENSOR(F32, "2,2", 3e38, 1e38, 1e38, 3e38);
    assert_computed(output(cholesky("", a), "factor"), F32, reference_factor(converted(a, F64)));
}

/* Their smallest eigenvalues are 1, -0.25, -2 and -20. */
static api_tensor ever_less_definite(api_dtype dtype)
{
    return TENSOR(dtype, "4,2,2", 1, 0, 0, 1, 1, 0, 0, -0.25, 1, 3, 3, 1, -20, 0, 0, 1);
}

static void jitter_grows_tenfold_for_each_matrix_that_needs_it(void)
{
    const api_tensor mended =
        TENSOR(F64, "4,2,2", 1, 0, 0, 1, 1.5, 0, 0, 0.25, 6, 3, 3, 6, 30, 0, 0, 51);
    for (api_dtype dtype = F64; dtype <= F32; dtype++) {
        const api_reply reply = cholesky("?jitter=0.5", ever_less_definite(dtype));
        assert_same(output(reply, "info"), zeros(I32, "4"));
        assert_close(converted(output(reply, "jitter"), F64), TENSOR(F64, "4", 0, 0.5, 5, 50),
                     1e-7);
        assert_computed(output(reply, "factor"), dtype, reference_factor(mended));
    }
}

static void jitter_mends_large_matrices_too(void)
{
    const size_t n = 200;
    const api_tensor a = random_spd(F64, "2,200,200", 4), mended = converted(a, F64);
    set_element(a, a.count - 1, -100);
    set_element(mended, a.count - 1, -100);
    for (size_t at = n * n; at < a.count; at += n + 1)
        set_element(mended, at, element(a, at) + 200);
    const api_reply reply = cholesky("?jitter=2&upper=true", a);
    assert_close(output(reply, "jitter"), TENSOR(F64, "2", 0, 200), 1e-15);
    assert_computed(transposed(output(reply, "factor")), F64, reference_factor(mended));
}

static void tries_bounds_the_retries(void)
{
    const api_tensor a = ever_less_definite(F64);
    assert_fails_at(cholesky("?jitter=0.5&tries=1", a), 2, 2, 2);
    assert_fails_at(cholesky("?jitter=0.5&tries=2", a), 3, 1, 1);
    assert_fails_at(cholesky("?jitter=0.05", a), 3, 1, 1);
    assert_status(cholesky("?jitter=5e-8&tries=10", a), 200);
    assert_fails_at(cholesky("?jitter=1&tries=10", TENSOR(F64, "1,1", NAN)), 0, 1, 1);
}

static void one_tensor_replies_tell_of_failures_and_jitter(void)
{
    const api_body a = npy(ever_less_definite(F32));
    assert_header(POST("/v1/ops/cholesky?check=false", a), "X-Numd-Failed", "3");
    const api_reply mended = POST("/v1/ops/cholesky?jitter=0.5", a, MEDIA_RAW);
    assert_header(mended, "X-Numd-Failed", "0");
    assert_near(strtod(header(mended, "X-Numd-Jitter"), NULL), 50, 1e-5);
}

int main(void)
{
    const api_case cases[] = {
        CASE(factors_match_the_reference),
        CASE(only_one_triangle_is_read),
        CASE(integers_widen_to_f64_and_short_floats_to_f32),
        CASE(fast_precision_keeps_its_looser_promise),
        CASE(the_input_must_be_square_matrices),
        CASE(empty_input_gives_empty_output),
        CASE(check_reports_the_first_failure_and_counts_them_all),
        CASE(without_check_a_failed_factor_is_nan_and_the_others_are_good),
        CASE(a_pivot_must_be_finite_and_positive),
        CASE(info_is_the_position_of_a_negative_diagonal_entry),
        CASE(half_a_million_matrices_are_all_factored),
        CASE(entries_near_overflow_are_factored),
        CASE(jitter_grows_tenfold_for_each_matrix_that_needs_it),
        CASE(jitter_mends_large_matrices_too),
        CASE(tries_bounds_the_retries),
        CASE(one_tensor_replies_tell_of_failures_and_jitter),
    };
    return run_cases(cases, NULL);
}
