#include "tests/unit/proto_json/fixtures.h"

static void assert_json(nd_spec spec, const void *values, const char *wanted)
{
    nd_text body = encode(ND_FORMAT_JSON, &(nd_encoder_tensor){NULL, spec, values}, 1000);
    assert_string_equal(body.data, wanted);
    const nd_length_bounds bounds = nd_json_tensor_bounds(&spec);
    assert_in_range(body.length, bounds.least, bounds.most);
    nd_text_free(&body);
}

static void json_is_nested(void **state)
{
    (void)state;
    assert_json(
        (nd_spec){ND_F64, {2, {2, 2}}}, (double[]){2, 0, 1, sqrt(2)},
        "{\"dtype\": \"f64\", \"shape\": [2, 2], \"data\": [[2, 0], [1, 1.4142135623730951]]}");
    assert_json((nd_spec){ND_I32}, (int32_t[]){0},
                "{\"dtype\": \"i32\", \"shape\": [], \"data\": 0}");
    assert_json((nd_spec){ND_F32, {1, {2}}}, (float[]){NAN, -INFINITY},
                "{\"dtype\": \"f32\", \"shape\": [2], \"data\": [\"NaN\", \"-Infinity\"]}");
    assert_json((nd_spec){ND_U8, {3, {0, 3, 3}}}, NULL,
                "{\"dtype\": \"u8\", \"shape\": [0, 3, 3], \"data\": []}");
    assert_json((nd_spec){ND_U8, {3, {2, 0, 3}}}, NULL,
                "{\"dtype\": \"u8\", \"shape\": [2, 0, 3], \"data\": [[], []]}");
}

static void parts_follow_each_other_at_any_piece_size(void **state)
{
    (void)state;
    const nd_encoder_tensor flag = {NULL, {ND_BOOL}, "\1"};
    for (size_t piece = 1; piece < 120; piece++) {
        nd_encoder *encoder = open_encoder();
        nd_encoder_add_bytes(encoder, "abcdef", 2, 3);
        nd_encoder_add_bytes(encoder, "abcdef", 0, 0);
        nd_encoder_add_bytes(encoder, "abcdef", 0, 1);
        nd_encoder_quote(encoder, "\n");
        nd_encoder_add_tensor(encoder, ND_FORMAT_JSON, &flag);
        nd_encoder_add_tensor(encoder, ND_FORMAT_JSON, &flag);
        nd_encoder_print(encoder, "%d", 42);
        nd_text body = drain(encoder, piece);
        assert_string_equal(body.data, "cdea\"\\u000a\""
                                       "{\"dtype\": \"bool\", \"shape\": [], \"data\": true}"
                                       "{\"dtype\": \"bool\", \"shape\": [], \"data\": true}42");
        nd_text_free(&body);
    }
}

static void npy_is_laid_out_as_numpy_does(void **state)
{
    (void)state;
    static const char start[] =
        "\x93NUMPY\1\0\x76\0{'descr': '<i2', 'fortran_order': False, 'shape': (1,), }  ";
    nd_text body = encode(ND_FORMAT_NPY, &(nd_encoder_tensor){NULL, {ND_I16, {1, {1}}}, "ab"}, 7);
    assert_int_equal(body.length, 130);
    assert_memory_equal(body.data, start, sizeof start - 1);
    assert_string_equal(body.data + 126, " \nab");
    nd_text_free(&body);
}

static nd_status fail_to_read(void *context, const void *handle, uint64_t offset, void *dst,
                              size_t length)
{
    (void)context, (void)handle, (void)offset, (void)dst, (void)length;
    return nd_fail(ND_DEVICE_ERROR, "the card fell off");
}

static nd_encoder *open_unreadable(nd_format format, nd_spec spec)
{
    nd_encoder *encoder;
    assert_ok(nd_encoder_open((nd_tensor_source){.read = fail_to_read}, &encoder));
    nd_encoder_add_tensor(encoder, format, &(nd_encoder_tensor){.spec = spec});
    return encoder;
}

static void failures_reach_the_reader(void **state)
{
    (void)state;
    static const struct {
        nd_format format;
        nd_code code;
        const char *words;
    } cases[] = {
        {ND_FORMAT_NPY, ND_NOT_ACCEPTABLE, "bf16"},
        {ND_FORMAT_JSON, ND_DEVICE_ERROR, "fell off"},
        {ND_FORMAT_RAW, ND_DEVICE_ERROR, "fell off"},
    };
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        char buffer[100];
        size_t length;
        nd_encoder *encoder = open_unreadable(cases[i].format, (nd_spec){ND_BF16});
        assert_fails(nd_encoder_read(encoder, buffer, sizeof buffer, &length), cases[i].code,
                     cases[i].words);
        nd_encoder_close(encoder);
    }
}

static void huge_bodies_are_measured_without_being_read(void **state)
{
    (void)state;
    uint64_t length;
    nd_encoder *encoder = open_unreadable(ND_FORMAT_JSON, (nd_spec){ND_F32, {2, {1000000000, 0}}});
    assert_ok(nd_encoder_measure(encoder, UINT64_MAX, &length));
    assert_in_range(length, 4000000000, 4000000100);

    const nd_encoder_tensor vast = {.spec = {ND_F64, {8, {(int64_t)1 << 56, 1, 1, 1, 1, 1, 1, 1}}}};
    for (int i = 0; i < 20; i++)
        nd_encoder_add_tensor(encoder, ND_FORMAT_JSON, &vast);
    assert_int_equal(nd_encoder_bounds(encoder).least, UINT64_MAX);
    assert_ok(nd_encoder_measure(encoder, ND_GIB, &length));
    assert_true(length > ND_GIB);
    nd_encoder_close(encoder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(json_is_nested),
        cmocka_unit_test(parts_follow_each_other_at_any_piece_size),
        cmocka_unit_test(npy_is_laid_out_as_numpy_does),
        cmocka_unit_test(failures_reach_the_reader),
        cmocka_unit_test(huge_bodies_are_measured_without_being_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
