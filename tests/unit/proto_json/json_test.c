#include "tests/unit/proto_json/fixtures.h"

static nd_json json;

/* Into json, which lasts until the next call. */
static nd_status parse_within(const char *text, size_t length, nd_wire_limits limits)
{
    nd_json_free(&json);
    return parse_bytes(text, length, limits, &json);
}

#define parse_literal(text) parse_within(text, sizeof(text) - 1, ND_DEFAULT_WIRE_LIMITS)

static nd_status parse(const char *text)
{
    return parse_within(text, strlen(text), ND_DEFAULT_WIRE_LIMITS);
}

static const cJSON *root_of(const char *text)
{
    assert_ok(parse(text));
    return json.root;
}

static const cJSON *member(const char *key)
{
    const cJSON *node = cJSON_GetObjectItemCaseSensitive(json.root, key);
    assert_non_null(node);
    return node;
}

static void only_number_lists_are_bulk(void **state)
{
    (void)state;
    assert_ok(parse("{\"a\": [[1, true], [\"NaN\", -Infinity], []], \"A\": [[1], [2, \"x\"], {}],"
                    "\r\n\t\"n\": -2.5e1, \"t\": true, \"z\": null, \"\": NaN}"));
    assert_true(nd_json_is_bulk(member("a")));
    assert_string_equal(nd_json_kind(member("a")), "a list");
    assert_int_equal(cJSON_GetArraySize(member("A")), 3);
    assert_true(nd_json_is_bulk(cJSON_GetArrayItem(member("A"), 0)));
    assert_int_equal(cJSON_GetArraySize(cJSON_GetArrayItem(member("A"), 1)), 2);
    assert_true(cJSON_IsObject(cJSON_GetArrayItem(member("A"), 2)));
    assert_true(cJSON_GetNumberValue(member("n")) == -25 && member("n")->valueint == -25);
    assert_true(cJSON_IsTrue(member("t")) && cJSON_IsNull(member("z")));
    assert_true(cJSON_IsNumber(member("")) && isnan(member("")->valuedouble));
}

static void strings_are_unescaped(void **state)
{
    (void)state;
    const cJSON *string = root_of("\"\\\"\\\\\\/\\b\\f\\n\\r\\t\\u00e9\\u20AC\\ud83d\\ude00é\"");
    assert_string_equal(string->valuestring, "\"\\/\b\f\n\r\té€\U0001F600é");
}

static void what_is_not_json_is_refused_with_its_cause(void **state)
{
    (void)state;
    static const struct {
        const char *text, *words;
    } cases[] = {
        {"", "empty"},
        {" \r\n", "empty"},
        {"{} x", "the end of the text"},
        {"[1]]", "the end of the text"},
        {"{\"é\": [1,\r\n  2 3]}", "line 2, column 5"},
        {"{\"é\" 1}", "line 1, column 6"},
        {"[1, 2", "truncated"},
        {"{\"a\": \"b", "closing quote"},
        {"\"a\\", "closing quote"},
        {"{'a': 1}", "single quotes"},
        {"{a: 1}", "double quotes"},
        {"{\u201ca\u201d: 1}", "curly"},
        {"[1, 2, ]", "trailing comma"},
        {"[\"a\",]", "trailing comma"},
        {"{\"a\": 1,}", "trailing comma"},
        {"[,1]", "a value"},
        {"[1}", "`]`"},
        {"{\"a\": True}", "spells it true"},
        {"[1, None]", "spells it null"},
        {"[nan]", "write NaN"},
        {"01", "numbers look like"},
        {"[1.]", "numbers look like"},
        {"[-.5]", "numbers look like"},
        {"[+1]", "numbers look like"},
        {"[1e]", "numbers look like"},
        {"[0x10]", "`x10`"},
        {"[truex]", "`x`"},
        {"\"a\tb\"", "control character"},
        {"[1,\v2]", "U+000B"},
        {"\"caf\xe9\"", "UTF-8"},
        {"\"\xc0\x80\"", "UTF-8"},
        {"[\xff]", "UTF-8"},
        {"\"a\\u0000\"", "NUL"},
        {"\"\\uZZZZ\"", "escape"},
        {"\"C:\\data\"", "backslash"},
        {"\"\\ud83d\"", "surrogate"},
        {"\"\\ude00\\ud83d\"", "surrogate"},
        {"{\"a\": 1, \"b\": {\"a\": 2}, \"\\u0061\": 3}", "column 25: duplicate key \"a\""},
    };
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        assert_fails(parse(cases[i].text), ND_BAD_REQUEST, cases[i].words);
        assert_null(json.root);
    }
    assert_fails(parse_literal("[1]\0"), ND_BAD_REQUEST, "U+0000");
    assert_fails(parse("{\"lr\": 1e999}"), ND_BAD_ARGUMENT, "1e999 does not fit");
}

static void utf16_and_marks_are_read(void **state)
{
    (void)state;
    static const uint16_t units[] = u"\ufeff\"é\U0001F600\"\r\n";
    for (int big_endian = 0; big_endian < 2; big_endian++) {
        uint16_t ordered[ND_COUNT(units) - 1];
        for (size_t i = 0; i < ND_COUNT(ordered); i++)
            ordered[i] = big_endian ? __builtin_bswap16(units[i]) : units[i];
        for (size_t skip = 0; skip <= 2; skip += 2) {
            assert_ok(parse_within((const char *)ordered + skip, sizeof ordered - skip,
                                   ND_DEFAULT_WIRE_LIMITS));
            assert_string_equal(json.root->valuestring, "é\U0001F600");
        }
    }
    /* These characters grow the most, from two bytes to three. */
    uint16_t wide[1000] = {'"', [999] = '"'};
    for (size_t i = 1; i < 999; i++)
        wide[i] = 0x20ac;
    assert_ok(parse_within((const char *)wide, sizeof wide, ND_DEFAULT_WIRE_LIMITS));
    assert_int_equal(strlen(json.root->valuestring), 3 * 998);
    assert_fails(parse_literal("\"\0\x3d\xd8\"\0"), ND_BAD_REQUEST, "pair at byte 2");
    assert_true(nd_json_is_bulk(root_of("\xef\xbb\xbf[1]")));
    assert_fails(parse_literal("\xff\xfe"), ND_BAD_REQUEST, "empty");
    assert_fails(parse_literal("\xff\xfe[\0]"), ND_BAD_REQUEST, "odd number");
    assert_fails(parse_literal("\"\0\x3d\xd8"), ND_BAD_REQUEST, "UTF-16");
    assert_fails(parse_literal("\xff\xfe\0\0[\0\0\0"), ND_BAD_REQUEST, "UTF-32");
    assert_fails(parse_literal("\0\0\0[\0\0\0]"), ND_BAD_REQUEST, "UTF-32");
}

static nd_status parse_tightly(const char *text)
{
    return parse_within(text, strlen(text), (nd_wire_limits){.structure = 16, .nesting = 3});
}

static void limits_count_structure_and_not_numbers(void **state)
{
    (void)state;
    assert_ok(parse_tightly("{\"a\": [[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6]]}"));
    assert_ok(parse_tightly("\"fourteen bytes\""));
    assert_fails(parse_tightly("\"fifteen bytes..\""), ND_TOO_LARGE, "structure");
    assert_fails(parse_tightly("{\"a\": [[[1]]]}"), ND_TOO_LARGE, "more than 3 deep");
    assert_fails(parse_tightly("[[[{}]]]"), ND_TOO_LARGE, "more than 3 deep");

    char brackets[5000];
    memset(brackets, '[', sizeof brackets);
    assert_fails(parse_within(brackets, sizeof brackets, (nd_wire_limits){UINT64_MAX, INT32_MAX}),
                 ND_TOO_LARGE, "deep");
}

static void a_duplicate_is_found_among_many_keys(void **state)
{
    (void)state;
    nd_text text = {0};
    for (int i = 0; i < 100000; i++)
        nd_text_print(&text, "%c\"k%d\": %d", i ? ',' : '{', i, i);
    nd_text_print(&text, ", \"k777\": 0}");
    assert_fails(parse(text.data), ND_BAD_REQUEST, "duplicate key \"k777\"");
    nd_text_free(&text);
}

static int allocations_left;

static void *rationed_malloc(size_t size)
{
    return allocations_left-- > 0 ? malloc(size) : NULL;
}

static void each_allocation_may_fail(void **state)
{
    (void)state;
    cJSON_InitHooks(&(cJSON_Hooks){rationed_malloc, free});
    int ration = 0;
    nd_code code;
    do {
        allocations_left = ration++;
        code = parse("{\"a\": [\"b\", {\"c\": [1]}], \"d\": 2}").code;
    } while (code == ND_OUT_OF_MEMORY);
    cJSON_InitHooks(NULL);
    assert_int_equal(code, ND_OK);
    assert_int_equal(allocations_left, 0);
    assert_true(ration > 5 && member("d")->valueint == 2);
}

static void integers_are_exact(void **state)
{
    (void)state;
    static const struct {
        const char *text;
        int64_t value;
    } cases[] = {
        {"9007199254740993", 9007199254740993}, {"9223372036854775807.000", INT64_MAX},
        {"-9223372036854775808", INT64_MIN},    {"1.5e3", 1500},
        {"100000000000000000000000e-21", 100},  {"-0.0", 0},
    };
    int64_t value;
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        assert_ok(nd_json_integer(root_of(cases[i].text), &value));
        assert_int_equal(value, cases[i].value);
    }
    assert_fails(nd_json_integer(root_of("9223372036854775808"), &value), ND_BAD_ARGUMENT, "64");
    assert_fails(nd_json_integer(root_of("1e300"), &value), ND_BAD_ARGUMENT, "64");
    assert_fails(nd_json_integer(root_of("1.000000000000000000001"), &value), ND_BAD_ARGUMENT,
                 "whole");
    assert_fails(nd_json_integer(root_of("NaN"), &value), ND_BAD_ARGUMENT, "whole");
    assert_fails(nd_json_integer(root_of("true"), &value), ND_BAD_ARGUMENT, "a boolean");

    cJSON *made = cJSON_CreateNumber(42);
    assert_ok(nd_json_integer(made, &value));
    assert_int_equal(value, 42);
    cJSON_Delete(made);
}

static void short_lists_are_read(void **state)
{
    (void)state;
    double reals[2];
    size_t count;
    assert_ok(nd_json_reals(root_of("[ 0.9 , 0.95 ]"), reals, 2, &count));
    assert_true(count == 2 && reals[0] == 0.9 && reals[1] == 0.95);
    assert_fails(nd_json_reals(root_of("[1, 2, 3]"), reals, 2, &count), ND_BAD_ARGUMENT, "at most");
    assert_fails(nd_json_reals(root_of("[[1]]"), reals, 2, &count), ND_BAD_ARGUMENT, "flat");
    assert_fails(nd_json_reals(root_of("[true]"), reals, 2, &count), ND_BAD_ARGUMENT, "boolean");
    assert_fails(nd_json_reals(root_of("[1e999]"), reals, 2, &count), ND_BAD_ARGUMENT, "fit");

    nd_spec spec = {ND_F64};
    assert_ok(nd_json_shape(root_of("[2, 0, 3.0]"), &spec.shape));
    assert_spec(&spec, ND_F64, "[2, 0, 3]");
    assert_fails(nd_json_shape(root_of("[-1]"), &spec.shape), ND_BAD_ARGUMENT, "negative");
    assert_fails(nd_json_shape(root_of("[1.5]"), &spec.shape), ND_BAD_ARGUMENT, "whole");
    assert_fails(nd_json_shape(root_of("[1e30]"), &spec.shape), ND_TOO_LARGE, "64 bits");
    assert_fails(nd_json_shape(root_of("[1e10, 1e10]"), &spec.shape), ND_TOO_LARGE, "count");
    assert_fails(nd_json_shape(root_of("[1,1,1,1,1,1,1,1,1]"), &spec.shape), ND_TOO_LARGE, "8");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_number_lists_are_bulk),
        cmocka_unit_test(strings_are_unescaped),
        cmocka_unit_test(what_is_not_json_is_refused_with_its_cause),
        cmocka_unit_test(utf16_and_marks_are_read),
        cmocka_unit_test(limits_count_structure_and_not_numbers),
        cmocka_unit_test(a_duplicate_is_found_among_many_keys),
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(integers_are_exact),
        cmocka_unit_test(short_lists_are_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
