/* Growing text, UTF-8 and suggestions. */
#include "common/text.h"

#include "tests/support/check.h"

static void text_grows_across_every_boundary(void **state)
{
    (void)state;
    for (int width = 1; width < 1100; width++) {
        nd_text text = {0};
        nd_text_append(&text, "a\0b", 3);
        nd_text_print(&text, "%*d", width, 7);
        nd_text_append(&text, NULL, 0);
        nd_text_append(&text, "z", 1);
        assert_ok(nd_text_status(&text));
        assert_int_equal(text.length, width + 4);
        assert_memory_equal(text.data, "a\0b", 3);
        assert_string_equal(text.data + width + 2, "7z");
        nd_text_free(&text);
    }
}

static void a_failed_allocation_is_remembered_until_the_text_is_freed(void **state)
{
    (void)state;
    nd_text text = {0};
    nd_text_print(&text, "kept");
    assert_false(nd_text_reserve(&text, SIZE_MAX));
    nd_text_print(&text, "lost");
    nd_text_quote(&text, "lost");
    assert_string_equal(text.data, "kept");
    assert_fails(nd_text_status(&text), ND_OUT_OF_MEMORY, "out of memory");
    nd_text_free(&text);
    nd_text_print(&text, "again");
    assert_ok(nd_text_status(&text));
    assert_string_equal(text.data, "again");
    nd_text_free(&text);
}

static void commas_go_between_items_and_nowhere_else(void **state)
{
    (void)state;
    nd_text text = {0};
    nd_text_item(&text, "{");
    nd_text_member(&text, "absent", NULL);
    nd_text_member(&text, "a", "[");
    nd_text_member(&text, "b", " ");
    nd_text_item(&text, "\"c\": ");
    nd_text_item(&text, "[");
    for (int i = 0; i < 2; i++) {
        nd_text_item(&text, "%d", i);
        nd_text_item(&text, "{");
        nd_text_print(&text, "}");
    }
    nd_text_string(&text, "\"");
    nd_text_print(&text, "]}");
    assert_string_equal(text.data, "{\"a\": \"[\", \"b\": \" \", \"c\": [0, {}, 1, {}, \"\\\"\"]}");
    nd_text_free(&text);
}

static void quoting_makes_json(void **state)
{
    (void)state;
    nd_text text = {0};
    nd_text_quote(&text, "a\"b\\c\n\x1f é%s");
    assert_string_equal(text.data, "\"a\\\"b\\\\c\\u000a\\u001f é%s\"");
    nd_text_free(&text);
}

/* Spreads point over that many bytes, whether or not UTF-8 allows it. */
static void encode(uint32_t point, size_t length, char *out)
{
    static const uint8_t leads[] = {0, 0, 0xc0, 0xe0, 0xf0};
    for (size_t i = length - 1; i > 0; i--, point /= 64)
        out[i] = (char)(0x80 + point % 64);
    out[0] = (char)(leads[length] + point);
}

static void only_the_shortest_form_of_a_scalar_value_decodes(void **state)
{
    (void)state;
    static const uint32_t ends[] = {0, 0x80, 0x800, 0x10000, 0x200000};
    for (size_t length = 1; length <= 4; length++) {
        for (uint32_t point = 0; point < ends[length]; point++) {
            const bool scalar = point < 0xd800 || (point > 0xdfff && point <= 0x10ffff);
            const bool valid = scalar && point >= ends[length - 1];
            char bytes[4];
            uint32_t decoded = 0;
            encode(point, length, bytes);
            assert_int_equal(nd_utf8_next(bytes, length - 1, &decoded), 0);
            assert_int_equal(nd_utf8_next(bytes, length, &decoded), valid ? length : 0);
            if (valid) assert_int_equal(decoded, point);
        }
    }
}

static void stray_bytes_do_not_decode(void **state)
{
    (void)state;
    static const char *const broken[] = {
        "\x80", "\xbf\x80", "\xc3(", "\xe2\x82\xc0", "\xf8\x88\x80\x80\x80", "\xff"};
    uint32_t point;
    for (size_t i = 0; i < ND_COUNT(broken); i++)
        assert_int_equal(nd_utf8_next(broken[i], strlen(broken[i]), &point), 0);
}

static void the_nearest_name_is_suggested(void **state)
{
    (void)state;
    static const char *const names[] = {"upper", "check", "jitter", "tries", "precision"};
    static const struct {
        const char *wanted, *best;
        size_t distance;
    } cases[] = {{"uper", "upper", 1},  {"JITTER", "jitter", 0},       {"checks", "check", 1},
                 {"trees", "tries", 1}, {"percision", "precision", 2}, {"", "upper", 5}};
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        nd_nearest nearest = {.wanted = cases[i].wanted};
        for (size_t k = 0; k < ND_COUNT(names); k++)
            nd_nearest_offer(&nearest, names[k]);
        assert_string_equal(nearest.best, cases[i].best);
        assert_int_equal(nearest.distance, cases[i].distance);
    }
}

static void an_opposite_is_not_offered_as_a_spelling(void **state)
{
    (void)state;
    nd_nearest nearest = {.wanted = "lower"};
    nd_nearest_offer(&nearest, "power");
    nd_nearest_offer(&nearest, "upper");
    assert_fails(nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "key"), ND_BAD_REQUEST,
                 "for lower=true, say upper=false");
}

static void a_refusal_survives_a_very_long_name(void **state)
{
    (void)state;
    char name[2000] = {0};
    memset(name, 'x', sizeof name - 1);
    nd_nearest nearest = {.wanted = name};
    assert_fails(nd_nearest_refuse(&nearest, ND_NOT_FOUND, "op"), ND_NOT_FOUND, "none is valid");
    nd_nearest_offer(&nearest, "upper");
    assert_fails(nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "key"), ND_BAD_REQUEST,
                 "x\"; the nearest valid one is \"upper\"");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_grows_across_every_boundary),
        cmocka_unit_test(a_failed_allocation_is_remembered_until_the_text_is_freed),
        cmocka_unit_test(commas_go_between_items_and_nowhere_else),
        cmocka_unit_test(quoting_makes_json),
        cmocka_unit_test(only_the_shortest_form_of_a_scalar_value_decodes),
        cmocka_unit_test(stray_bytes_do_not_decode),
        cmocka_unit_test(the_nearest_name_is_suggested),
        cmocka_unit_test(an_opposite_is_not_offered_as_a_spelling),
        cmocka_unit_test(a_refusal_survives_a_very_long_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
