/* Tensors in JSON: the forms they take, exact numbers, text encodings, and the cost in memory. */
#include <float.h>

#include "tests/api/harness/api.h"

static api_tensor stored(const char *query, api_body body)
{
    assert_status(PUT(text("/v1/buffers/x%s", query), body), 201);
    const api_tensor x = get_buffer("x");
    assert_status(DELETE("/v1/buffers/x"), 204);
    return x;
}

static void assert_survives_json(api_tensor x)
{
    assert_same(stored("", json("%s", json_tensor(x))), x);
    put_buffer("out", x);
    assert_same(tensor_of(GET("/v1/buffers/out", .accept = MEDIA_JSON)), x);
}

/* JSON has one NaN, so the others' payloads cannot survive. */
static api_tensor without_nans(api_tensor x)
{
    for (size_t i = 0; i < x.count; i++)
        if (isnan(element(x, i))) set_element(x, i, 0);
    return x;
}

static void a_bare_list_is_f64_unless_the_query_says_otherwise(void)
{
    assert_same(stored("", json("[[1, 2, 3], [4, 5, 6]]")), TENSOR(F64, "2,3", 1, 2, 3, 4, 5, 6));
    assert_same(stored("?dtype=f32", json("[0.1, 2]")), TENSOR(F32, "2", 0.1, 2));
    assert_same(stored("?dtype=bool", json("[true, false]")), TENSOR(BOOL, "2", 1, 0));
    assert_same(stored("", json("[]")), zeros(F64, "0"));
    assert_same(stored("", json("[[], []]")), zeros(F64, "2,0"));
}

static void data_may_be_flat_or_nested_and_keys_in_any_order(void)
{
    const api_tensor x = TENSOR(I16, "2,2", 1, -2, 3, -4);
    assert_same(stored("", json("{'dtype': 'i16', 'shape': [2, 2], 'data': [1, -2, 3, -4]}")), x);
    assert_same(stored("", json("{'data': [[1, -2], [3, -4]], 'shape': [2, 2], 'dtype': 'int16'}")),
                x);
    assert_same(stored("", json("{'dtype': 'i32', 'shape': [], 'data': 7}")), TENSOR(I32, "", 7));
}

static void a_reply_can_be_sent_back_as_it_is(void)
{
    for (const char *const *shape = WORDS("", "0,3", "3,0", "2,3,4"); *shape; shape++) {
        const api_tensor x = random_tensor(F32, *shape, 1);
        put_buffer("first", x);
        assert_same(stored("", GET("/v1/buffers/first").body), x);
    }
}

static void every_double_survives_bit_for_bit(void)
{
    assert_survives_json(TENSOR(F64, "12", 0.0, -0.0, 0.1, 0.30000000000000004, DBL_MAX, -DBL_MAX,
                                DBL_MIN, DBL_TRUE_MIN, 0x1.fffffffffffffp-1023, 1e23,
                                5000000000000001, 0x1p63));
    assert_survives_json(without_nans(read_raw(raw(noise(800000, 2)), F64, "100000")));
    assert_survives_json(random_tensor(F64, "100,100", 3));

    const api_tensor powers = zeros(F64, "2098");
    for (size_t i = 0; i < powers.count; i++)
        set_element(powers, i, ldexp(1, (int)i - 1074));
    assert_survives_json(powers);
}

static void narrower_floats_survive_too(void)
{
    assert_survives_json(TENSOR(F32, "4", FLT_MAX, FLT_MIN, FLT_TRUE_MIN, -0.0));
    assert_survives_json(without_nans(read_raw(raw(noise(200000, 4)), F32, "50000")));
    for (api_dtype dtype = F16; dtype <= BF16; dtype++) {
        const api_tensor every_value = zeros(dtype, "65536");
        for (size_t i = 0; i < every_value.count; i++)
            ((uint16_t *)every_value.data)[i] = i;
        assert_survives_json(without_nans(every_value));
    }
}

static void long_decimals_are_rounded_correctly(void)
{
    assert_same(stored("", json("[9007199254740993, 9007199254740993.%s1, 0.1%s, 1E+2, 2.5e-324]",
                                repeated("0", 40), repeated("0", 100))),
                TENSOR(F64, "5", 0x1p53, 0x1p53 + 2, 0.1, 100, DBL_TRUE_MIN));
}

static void integers_past_53_bits_are_exact(void)
{
    const int64_t values[] = {INT64_MAX, INT64_MIN, 9007199254740993};
    const api_tensor x = zeros(I64, "3");
    memcpy(x.data, values, sizeof values);
    const char *const *digits =
        WORDS("9223372036854775807", "-9223372036854775808", "9007199254740993");
    assert_same(stored("?dtype=i64", json("[%s, %s, %s]", digits[0], digits[1], digits[2])), x);

    put_buffer("out", x);
    for (; *digits; digits++)
        assert_contains(GET("/v1/buffers/out").body.data, *digits);
}

static void non_finite_values_come_quoted_or_bare_and_go_quoted(void)
{
    const api_tensor x = TENSOR(F64, "3", NAN, INFINITY, -INFINITY);
    assert_close(stored("", json("['NaN', 'Infinity', '-Infinity']")), x, 0);
    assert_close(stored("", json("[NaN, Infinity, -Infinity]")), x, 0);
    put_buffer("out", x);
    assert_json(GET("/v1/buffers/out"), "{'data': ['NaN', 'Infinity', '-Infinity']}");
}

static api_body utf16(api_body ascii, bool big_endian)
{
    char *units = scratch(2 * ascii.length + 2);
    units[big_endian] = '\xff';
    units[!big_endian] = '\xfe';
    for (size_t i = 0; i < ascii.length; i++)
        units[2 + 2 * i + big_endian] = ascii.data[i];
    return (api_body){MEDIA_JSON, units, 2 * ascii.length + 2};
}

static void text_is_taken_as_windows_writes_it(void)
{
    const api_body call = json("{\r\n\t'a': [\r\n\t\t[4, 2],\r\n\t\t[2, 10]\r\n\t]\r\n}\r\n");
    const api_body bodies[] = {call, json("\xef\xbb\xbf%s", call.data), utf16(call, false),
                               utf16(call, true)};
    for (size_t i = 0; i < 2 * ND_COUNT(bodies); i++) {
        const api_body body = labelled(bodies[i / 2], i % 2 ? MEDIA_JSON : NULL);
        assert_computed(output(POST("/v1/ops/cholesky", body), "factor"), F64,
                        TENSOR(F64, "2,2", 2, 0, 1, 3));
    }
    const api_body odd = first_bytes(utf16(call, false), 2 * call.length + 1);
    assert_refused(POST("/v1/ops/cholesky", odd), "bad_request", "UTF-16");
}

static void escapes_in_names_are_decoded(void)
{
    put_buffer("é/😀", TENSOR(F32, "1", 3));
    assert_same(stored("", json("{'buffer': '\\u00e9\\/\\ud83d\\ude00'}")), TENSOR(F32, "1", 3));
    assert_status(PUT("/v1/buffers/x", json("{'buffer': 'é/😀\\u0000tail'}")), 400);
}

/* A daemon of its own, since the high-water mark never comes down. */
static void assert_20_megabytes_cost_at_most_8_times_that(const char *number, size_t order)
{
    this_case_is_large();
    const char *row = text("[%s%s]", repeated(text("%s,", number), order - 1), number);
    const api_body matrix = json("[%s%s]", repeated(text("%s,", row), order - 1), row);
    assert_in_range(matrix.length, 20000000, 20100000);

    use_daemon_with(NULL);
    put_buffer("warm-up", zeros(F64, "2"));
    const uint64_t before = test_daemon_memory(current_daemon(), "VmHWM");
    assert_true(before > 0);
    assert_json(PUT("/v1/buffers/x", matrix), "{'shape': [%zu, %zu]}", order, order);
#ifndef NUMD_SANITIZED
    if (!getenv("NUMD_TEST_WRAPPER"))
        assert_at_most(test_daemon_memory(current_daemon(), "VmHWM") - before, 8.0 * matrix.length);
#endif
    const api_reply last =
        GET("/v1/buffers/x", .accept = MEDIA_RAW, .headers = {"Range: bytes=-8"});
    assert_same(read_raw(last.body, F64, ""), TENSOR(F64, "", strtod(number, NULL)));
}

static void a_matrix_of_long_numbers_costs_little_memory(void)
{
    assert_20_megabytes_cost_at_most_8_times_that("0.12345678901234567", 1000);
}

static void a_matrix_of_single_digits_costs_little_memory(void)
{
    assert_20_megabytes_cost_at_most_8_times_that("7", 3163);
}

int main(void)
{
    const api_case cases[] = {
        CASE(a_bare_list_is_f64_unless_the_query_says_otherwise),
        CASE(data_may_be_flat_or_nested_and_keys_in_any_order),
        CASE(a_reply_can_be_sent_back_as_it_is),
        CASE(every_double_survives_bit_for_bit),
        CASE(narrower_floats_survive_too),
        CASE(long_decimals_are_rounded_correctly),
        CASE(integers_past_53_bits_are_exact),
        CASE(non_finite_values_come_quoted_or_bare_and_go_quoted),
        CASE(text_is_taken_as_windows_writes_it),
        CASE(escapes_in_names_are_decoded),
        CASE(a_matrix_of_long_numbers_costs_little_memory),
        CASE(a_matrix_of_single_digits_costs_little_memory),
    };
    return run_cases(cases, NULL);
}
