#include "tests/unit/proto_json/fixtures.h"

static void media_types_ignore_case_and_parameters(void **state)
{
    (void)state;
    for (nd_format format = ND_FORMAT_JSON; format <= ND_FORMAT_RAW; format++)
        assert_int_equal(nd_format_from_media_type(nd_format_media_type(format)), format);
    assert_int_equal(nd_format_from_media_type(" Application/JSON ; charset=utf-8"),
                     ND_FORMAT_JSON);
    assert_int_equal(nd_format_from_media_type("application/jsonl"), ND_FORMAT_NONE);
    assert_int_equal(nd_format_from_media_type("application/x"), ND_FORMAT_NONE);
    assert_int_equal(nd_format_from_media_type(NULL), ND_FORMAT_NONE);
}

static void accept_goes_by_quality_then_order(void **state)
{
    (void)state;
    static const struct {
        const char *accept;
        nd_format wanted;
    } cases[] = {
        {NULL, ND_FORMAT_NONE},
        {"", ND_FORMAT_NONE},
        {"*/*", ND_FORMAT_NONE},
        {"application/*", ND_FORMAT_NONE},
        {"text/html, image/gif, *; q=.2, */*; q=.2", ND_FORMAT_NONE},
        {"*/*, application/x-npy", ND_FORMAT_NPY},
        {"application/x-npy,application/json", ND_FORMAT_NPY},
        {"application/x-npy;q=0.5, application/json;v=1; Q=0.501", ND_FORMAT_JSON},
        {"application/json;q=0.9,,application/octet-stream;q=1.0", ND_FORMAT_RAW},
        {"application/json;q=0, */*", ND_FORMAT_NPY},
    };
    nd_format format;
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        assert_ok(nd_format_from_accept(cases[i].accept, &format));
        assert_int_equal(format, cases[i].wanted);
    }
    assert_fails(nd_format_from_accept("text/csv", &format), ND_NOT_ACCEPTABLE, "text/csv");
    assert_fails(nd_format_from_accept("application/json;q=0.0, */*;q=0", &format),
                 ND_NOT_ACCEPTABLE, "application/x-npy");
}

#define assert_sniffs(literal, format)                                                             \
    assert_int_equal(nd_format_sniff(literal, sizeof(literal) - 1), format)

static void first_bytes_tell_the_format(void **state)
{
    (void)state;
    assert_sniffs("\x93NUMPY\1\0", ND_FORMAT_NPY);
    assert_sniffs("\x40\0\0\0\0\0\0\0{\"a\":{\"d", ND_FORMAT_SAFETENSORS);
    assert_sniffs("{\0\0\0\0\0\0\0{\"a\":{\"d", ND_FORMAT_SAFETENSORS);
    assert_sniffs("[\"\0\0\0\0\0\0{\"a\":{\"d", ND_FORMAT_SAFETENSORS);
    assert_sniffs("\2\0\0\0\0\0\0\0{}", ND_FORMAT_SAFETENSORS);
    assert_sniffs("{\"abc\": {\"buffer\"", ND_FORMAT_JSON);
    assert_sniffs("\xef\xbb\xbf\r\n[1]", ND_FORMAT_JSON);
    assert_sniffs("\xff\xfe{\0}\0", ND_FORMAT_JSON);
    assert_sniffs("\0[\0]", ND_FORMAT_JSON);
    assert_sniffs("[\0\0\0]\0\0\0", ND_FORMAT_JSON);
    assert_sniffs("7", ND_FORMAT_JSON);
    assert_sniffs("", ND_FORMAT_NONE);
    assert_sniffs("a=1&b=2", ND_FORMAT_NONE);
    assert_sniffs("\0\0\x80\x3f\0\0\0\x40", ND_FORMAT_NONE);
    assert_sniffs("1\0\0\0\0\0\0\0", ND_FORMAT_NONE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(media_types_ignore_case_and_parameters),
        cmocka_unit_test(accept_goes_by_quality_then_order),
        cmocka_unit_test(first_bytes_tell_the_format),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
