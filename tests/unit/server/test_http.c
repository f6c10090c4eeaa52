/* The daemon's own parsers: request targets and header values. */
#include <stdio.h>

#include "server/http/headers.h"
#include "server/http/uri.h"
#include "tests/support/check.h"
#include "tests/support/random.h"

static nd_status parse(const char *target, nd_uri *out)
{
    static char copy[4096];
    snprintf(copy, sizeof copy, "%s", target);
    return nd_uri_parse(copy, out);
}

static void a_target_is_split_and_then_decoded_once(void **state)
{
    (void)state;
    nd_uri uri;
    assert_ok(parse("/v1/a%3Fb%2541+c?k%3D=v%261+2&&flag&empty=", &uri));
    assert_string_equal(uri.path, "/v1/a?b%41+c");
    assert_int_equal(uri.query_count, 3);
    assert_string_equal(nd_uri_get(&uri, "k="), "v&1+2");
    assert_string_equal(nd_uri_get(&uri, "flag"), "");
    assert_string_equal(nd_uri_get(&uri, "empty"), "");
    assert_null(nd_uri_get(&uri, "k"));
    assert_fails(nd_uri_check_keys(&uri, (const char *const[]){"k=", "flags", "empty", NULL}),
                 ND_BAD_REQUEST, "\"flags\"");
}

static void a_malformed_target_is_refused(void **state)
{
    (void)state;
    nd_uri uri;
    assert_fails(parse("/a%00b", &uri), ND_BAD_REQUEST, "NUL");
    assert_fails(parse("/a?k=%0", &uri), ND_BAD_REQUEST, "no escape");
    assert_fails(parse("/a%", &uri), ND_BAD_REQUEST, "no escape");
    assert_fails(parse("/a?k=1&%6b=2", &uri), ND_BAD_REQUEST, "twice");
}

static void any_bytes_survive_escaping(void **state)
{
    (void)state;
    test_random random = {1};
    for (int round = 0; round < 5000; round++) {
        char plain[33] = {0}, escaped[100] = {0}, target[256];
        const size_t length = random_below(&random, sizeof plain);
        for (size_t i = 0; i < length; i++) {
            const unsigned byte = 1 + random_below(&random, 255);
            const bool escape = strchr("%?&=", (int)byte) || random_below(&random, 2);
            plain[i] = (char)byte;
            snprintf(escaped + strlen(escaped), 4, escape ? "%%%02x" : "%c", byte);
        }
        snprintf(target, sizeof target, "%s?key=%s", escaped, escaped);
        nd_uri uri;
        assert_ok(parse(target, &uri));
        assert_string_equal(uri.path, plain);
        assert_string_equal(nd_uri_get(&uri, "key"), plain);
    }
}

static void ranges_follow_http(void **state)
{
    (void)state;
    static const struct {
        const char *header;
        nd_range range;
    } cases[] = {
        {"bytes=0-9", {true, 0, 10}},      {"bytes=90-", {true, 90, 10}},
        {"bytes=-5", {true, 95, 5}},       {"bytes=-500", {true, 0, 100}},
        {"bytes=99-1000", {true, 99, 1}},  {"bytes=1-99999999999999999999999", {true, 1, 99}},
        {"bytes=5-4", {false, 0, 100}},    {"bytes=0-1,5-6", {false, 0, 100}},
        {"bytes=-", {false, 0, 100}},      {"bytes=", {false, 0, 100}},
        {"elements=0-1", {false, 0, 100}}, {NULL, {false, 0, 100}},
    };
    nd_range range;
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        assert_ok(nd_header_range(cases[i].header, 100, &range));
        assert_int_equal(range.partial, cases[i].range.partial);
        assert_int_equal(range.offset, cases[i].range.offset);
        assert_int_equal(range.length, cases[i].range.length);
    }
    assert_fails(nd_header_range("bytes=100-", 100, &range), ND_BAD_RANGE, "100 bytes");
    assert_fails(nd_header_range("bytes=-0", 100, &range), ND_BAD_RANGE, "100 bytes");
}

static void no_range_reaches_past_the_end(void **state)
{
    (void)state;
    test_random random = {2};
    for (int round = 0; round < 50000; round++) {
        char header[16] = "bytes=";
        for (size_t i = strlen(header), end = i + random_below(&random, 7); i < end; i++)
            header[i] = "0123456789---, "[random_below(&random, 15)];
        const uint64_t size = random_below(&random, 200);
        nd_range range;
        if (nd_header_range(header, size, &range).code) continue;
        assert_true(range.offset <= size && range.length <= size - range.offset);
    }
}

static void lists_match_whole_words(void **state)
{
    (void)state;
    assert_true(nd_header_lists("wait=5, Respond-Async; x", "respond-async"));
    assert_false(nd_header_lists("respond-asynchronously", "respond-async"));
    assert_false(nd_header_lists(NULL, "respond-async"));
    assert_true(nd_header_matches("\"a-1\", \"a-2\"", "\"a-2\""));
    assert_true(nd_header_matches("*", "\"a-2\""));
    assert_false(nd_header_matches("W/\"a-2\"", "\"a-2\""));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_target_is_split_and_then_decoded_once),
        cmocka_unit_test(a_malformed_target_is_refused),
        cmocka_unit_test(any_bytes_survive_escaping),
        cmocka_unit_test(ranges_follow_http),
        cmocka_unit_test(no_range_reaches_past_the_end),
        cmocka_unit_test(lists_match_whole_words),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
