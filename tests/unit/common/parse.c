/* Scalars as people type them. A refusal must leave the output alone. */
#include "common/parse.h"

#include "tests/support/check.h"

static void booleans(void **state)
{
    (void)state;
    static const char *const words[] = {"true", "False", "1", "0", "YES", "no", "on", "off"};
    bool value = false;
    for (size_t i = 0; i < ND_COUNT(words); i++) {
        assert_ok(nd_parse_bool(words[i], &value));
        assert_int_equal(value, i % 2 == 0);
    }
    static const char *const refused[] = {"", "2", "t", "true ", "truely"};
    for (size_t i = 0; i < ND_COUNT(refused); i++)
        assert_fails(nd_parse_bool(refused[i], &value), ND_BAD_ARGUMENT, "neither true nor false");
    assert_false(value);
}

static void integers(void **state)
{
    (void)state;
    int64_t value;
    assert_ok(nd_parse_integer("-9223372036854775808", &value));
    assert_true(value == INT64_MIN);
    assert_ok(nd_parse_integer("9223372036854775807", &value));
    assert_true(value == INT64_MAX);
    assert_ok(nd_parse_integer("+010", &value));
    static const char *const refused[] = {"", "-", " 1", "1 ", "1.0", "1e3", "0x10", "ten"};
    for (size_t i = 0; i < ND_COUNT(refused); i++)
        assert_fails(nd_parse_integer(refused[i], &value), ND_BAD_ARGUMENT, "not a whole number");
    assert_fails(nd_parse_integer("9223372036854775808", &value), ND_BAD_ARGUMENT, "64 bits");
    assert_int_equal(value, 10);
}

static void reals(void **state)
{
    (void)state;
    static const struct {
        const char *text;
        double value;
    } taken[] = {{"0.1", 0.1}, {"-1E-6", -1e-6}, {"5e-324", 5e-324}, {"+3.", 3}, {".5", 0.5}};
    double value;
    for (size_t i = 0; i < ND_COUNT(taken); i++) {
        assert_ok(nd_parse_real(taken[i].text, &value));
        assert_near(value, taken[i].value, 0);
    }
    static const char *const refused[] = {"",      ".",   " 1",  "1,5",  "1e",
                                          "0x1p3", "nan", "inf", "1e999"};
    for (size_t i = 0; i < ND_COUNT(refused); i++)
        assert_fails(nd_parse_real(refused[i], &value), ND_BAD_ARGUMENT, "not a finite number");
    assert_near(value, 0.5, 0);
}

static void sizes(void **state)
{
    (void)state;
    static const struct {
        const char *text;
        uint64_t bytes;
    } taken[] = {{"0", 0},
                 {"4096", 4096},
                 {"512MiB", 536870912},
                 {"8GB", 8000000000},
                 {"1.5 GB", 1500000000},
                 {"2k", 2048},
                 {"3Gi", 3221225472},
                 {"1tib", 1099511627776},
                 {"7 B", 7}};
    uint64_t bytes;
    for (size_t i = 0; i < ND_COUNT(taken); i++) {
        assert_ok(nd_parse_size(taken[i].text, &bytes));
        assert_int_equal(bytes, taken[i].bytes);
    }
    static const char *const refused[] = {"",      "MiB", "-1",     " 1",  "1e3", "0x10",
                                          "1.2.3", "1PB", "1 MiBs", "inf", "max"};
    for (size_t i = 0; i < ND_COUNT(refused); i++)
        assert_fails(nd_parse_size(refused[i], &bytes), ND_BAD_ARGUMENT, "not a size");
    assert_fails(nd_parse_size("99999999TiB", &bytes), ND_BAD_ARGUMENT, "too large");
    assert_int_equal(bytes, 7);
}

static void sizes_are_shown_in_their_unit(void **state)
{
    (void)state;
    assert_string_equal(nd_size_show(0).text, "0 bytes");
    assert_string_equal(nd_size_show(1023).text, "1023 bytes");
    assert_string_equal(nd_size_show(1024).text, "1 KiB");
    assert_string_equal(nd_size_show(3 * ND_GIB / 2).text, "1.5 GiB");
    assert_string_equal(nd_size_show(UINT64_MAX).text, "16 EiB");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(booleans),
        cmocka_unit_test(integers),
        cmocka_unit_test(reals),
        cmocka_unit_test(sizes),
        cmocka_unit_test(sizes_are_shown_in_their_unit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
