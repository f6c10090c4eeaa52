/* Shapes from outside: what is taken, what is refused, and that no size can overflow. */
#include "common/shape.h"

#include "tests/support/check.h"

static nd_shape parsed(const char *text)
{
    nd_shape shape = {0};
    assert_ok(nd_shape_parse(text, &shape));
    return shape;
}

static void every_spelling_is_read(void **state)
{
    (void)state;
    static const struct {
        const char *text, *shown;
        int64_t count;
    } cases[] = {
        {"", "[]", 1},
        {"[]", "[]", 1},
        {"( )", "[]", 1},
        {"2,3", "[2, 3]", 6},
        {"[2, 3]", "[2, 3]", 6},
        {" ( 2 , 3 )", "[2, 3]", 6},
        {"(5,)", "[5]", 5},
        {"0,3", "[0, 3]", 0},
        {"1,2,1,2,1,2,1,2", "[1, 2, 1, 2, 1, 2, 1, 2]", 16},
        {"53248,53248", "[53248, 53248]", 2835349504},
    };
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        const nd_shape shape = parsed(cases[i].text);
        assert_string_equal(nd_shape_show(&shape).text, cases[i].shown);
        assert_int_equal(nd_shape_count(&shape), cases[i].count);
    }
}

static void malformed_shapes_are_refused(void **state)
{
    (void)state;
    static const char *const texts[] = {"2x3", "2 3", "[2,3", "2,3]", "(2,3]", "2,,3",
                                        ",",   "1.5", "-",    "[2]x", "[[2]]"};
    nd_shape shape;
    for (size_t i = 0; i < ND_COUNT(texts); i++)
        assert_fails(nd_shape_parse(texts[i], &shape), ND_BAD_ARGUMENT, texts[i]);
    assert_fails(nd_shape_parse("2,-3", &shape), ND_BAD_ARGUMENT, "negative (-3)");
    assert_fails(nd_shape_parse("1,1,1,1,1,1,1,1,1", &shape), ND_TOO_LARGE, "at most 8");
}

static void products_that_overflow_are_refused(void **state)
{
    (void)state;
    static const char *const texts[] = {"99999999999999999999", "4294967296,4294967296",
                                        "0,4294967296,4294967296", "2305843009213693952",
                                        "72057594037927937"};
    nd_shape shape;
    for (size_t i = 0; i < ND_COUNT(texts); i++)
        assert_fails(nd_shape_parse(texts[i], &shape), ND_TOO_LARGE, "too large to count");
    const nd_spec largest = {ND_F64, parsed("268435456,268435456")};
    assert_int_equal(nd_spec_bytes(&largest), (uint64_t)1 << 59);
}

static void the_longest_shape_is_shown_whole(void **state)
{
    (void)state;
    nd_shape shape = {0};
    for (int i = 0; i < ND_MAX_RANK; i++)
        assert_ok(nd_shape_append(&shape, INT64_MAX));
    assert_int_equal(strlen(nd_shape_show(&shape).text), ND_MAX_RANK * 21);
    assert_fails(nd_shape_check(&shape), ND_TOO_LARGE, "807] is too large");
}

static void equality_looks_only_within_the_rank(void **state)
{
    (void)state;
    const nd_shape whole = parsed("2,3,4"), prefix = nd_shape_prefix(&whole, 2);
    const nd_spec spec = {ND_F32, parsed("2,3")};
    assert_true(nd_spec_equal(&spec, &(nd_spec){ND_F32, prefix}));
    assert_false(nd_spec_equal(&spec, &(nd_spec){ND_I32, prefix}));
    assert_false(nd_spec_equal(&spec, &(nd_spec){ND_F32, parsed("3,2")}));
    assert_false(nd_shape_equal(&whole, &prefix));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_is_read),
        cmocka_unit_test(malformed_shapes_are_refused),
        cmocka_unit_test(products_that_overflow_are_refused),
        cmocka_unit_test(the_longest_shape_is_shown_whole),
        cmocka_unit_test(equality_looks_only_within_the_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
