/* The C library, in the C locale, is the reference for both directions. */
#include <float.h>
#include <inttypes.h>
#include <stdio.h>

#include "common/element.h"
#include "proto_json/number.h"
#include "proto_json/numeral.h"
#include "tests/support/check.h"
#include "tests/support/random.h"

static uint64_t bits_of(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static double from_bits(uint64_t bits)
{
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Reads text, which must come out as strtod has it. */
static double read_back(const char *text)
{
    nd_numeral numeral;
    double value;
    nd_numeral_read(text, &numeral);
    nd_numeral_real(&numeral, &value);
    if (nd_numeral_end(text) != numeral.end || *numeral.end) fail_msg("%s is no numeral", text);
    if (bits_of(value) != bits_of(strtod(text, NULL))) fail_msg("%s reads as %a", text, value);
    return value;
}

static void check_double(double value)
{
    char text[ND_NUMBER_CAPACITY];
    if (isnan(value)) return;
    const size_t length = nd_number_print(ND_F64, &value, 0, text);
    if (length > 24 || bits_of(read_back(text)) != bits_of(value))
        fail_msg("%a prints as %s", value, text);
}

static void check_float(float value)
{
    char text[ND_NUMBER_CAPACITY];
    if (isnan(value)) return;
    const size_t length = nd_number_print(ND_F32, &value, 0, text);
    if (length > 17 || nd_f32_bits((float)read_back(text)) != nd_f32_bits(value) ||
        nd_f32_bits(strtof(text, NULL)) != nd_f32_bits(value))
        fail_msg("%a prints as %s", value, text);
}

#define assert_prints(dtype, type, value, wanted)                                                  \
    do {                                                                                           \
        char text_[ND_NUMBER_CAPACITY];                                                            \
        assert_int_equal(nd_number_print(dtype, &(type){value}, 0, text_), strlen(wanted));        \
        assert_string_equal(text_, wanted);                                                        \
    } while (0)

static void numbers_print_short(void **state)
{
    (void)state;
    assert_prints(ND_F64, double, 2, "2");
    assert_prints(ND_F64, double, 0, "0");
    assert_prints(ND_F64, double, -0.0, "-0.0");
    assert_prints(ND_F64, double, sqrt(2), "1.4142135623730951");
    assert_prints(ND_F64, double, 0.1 + 0.2, "0.30000000000000004");
    assert_prints(ND_F64, double, 0.0001, "0.0001");
    assert_prints(ND_F64, double, -1.5e-5, "-1.5e-5");
    assert_prints(ND_F64, double, 1e15, "1000000000000000");
    assert_prints(ND_F64, double, 1e23, "1e23");
    assert_prints(ND_F64, double, DBL_MAX, "1.7976931348623157e308");
    assert_prints(ND_F64, double, -NAN, "NaN");
    assert_prints(ND_F32, float, 0.1f, "0.1");
    assert_prints(ND_F32, float, FLT_MAX, "3.4028235e38");
    assert_prints(ND_F32, float, -INFINITY, "-Infinity");
    assert_prints(ND_BF16, uint16_t, 0x3fc0, "1.5");
    assert_prints(ND_I64, int64_t, INT64_MIN, "-9223372036854775808");
    assert_prints(ND_U8, uint8_t, 255, "255");
    assert_prints(ND_BOOL, uint8_t, 2, "true");
}

static void powers_and_their_neighbours_survive(void **state)
{
    (void)state;
    for (int power = -1074; power < 1024; power++) {
        const double centers[] = {ldexp(1, power), pow(10, power % 309)};
        for (size_t i = 0; i < ND_COUNT(centers); i++) {
            for (int step = -2; step <= 2; step++) {
                check_double(from_bits(bits_of(centers[i]) + step));
                check_float(nd_f32_from_bits(nd_f32_bits((float)centers[i]) + step));
            }
        }
    }
    /* Its shortest form, 7.038531e-26, narrows to a neighbour after it is read as a double. */
    check_float(nd_f32_from_bits(0x15ae43fd));
}

static void random_floats_survive(void **state)
{
    (void)state;
    test_random random = {1};
    for (int i = 0; i < 1000000; i++) {
        const uint64_t bits = random_bits(&random);
        const double everyday = ldexp(from_bits(bits >> 12 | bits_of(1)), (int)(i % 100) - 42);
        check_double(i % 8 ? everyday : from_bits(bits));
        check_float(i % 8 ? (float)-everyday : nd_f32_from_bits((uint32_t)bits));
    }
}

static void short_decimals_stay_short(void **state)
{
    (void)state;
    test_random random = {2};
    for (int i = 0; i < 100000; i++) {
        char typed[32], printed[ND_NUMBER_CAPACITY];
        snprintf(typed, sizeof typed, "%" PRIu64 ".%0*" PRIu64 "3", random_below(&random, 1000),
                 1 + i % 3, random_below(&random, (uint64_t)2 << i % 30));
        nd_number_print(ND_F64, &(double){read_back(typed)}, 0, printed);
        assert_string_equal(printed, typed);
    }
}

static void any_spelling_rounds_correctly(void **state)
{
    (void)state;
    test_random random = {3};
    char text[1200];
    for (int i = 0; i < 200000; i++) {
        snprintf(text, sizeof text, "%" PRIu64 ".%" PRIu64 "E%+d",
                 random_bits(&random) >> random_below(&random, 64),
                 random_bits(&random) >> random_below(&random, 64),
                 i % 4 ? i % 61 - 30 : i % 701 - 350);
        read_back(text);
    }
    /* 2^53 + 1 is a tie, which a digit at any distance breaks. */
    for (int zeros = 1; zeros < 1000; zeros++) {
        snprintf(text, sizeof text, "9007199254740993.%0*d", zeros, 0);
        assert_true(read_back(text) == 0x1p53);
        snprintf(text, sizeof text, "-0.009007199254740993%0*de18", zeros, 1);
        assert_true(read_back(text) == -0x1p53 - 2);
    }
    assert_true(read_back("1e-99999999999999999999999") == 0);
    assert_true(read_back("0e99999999999999999999999") == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(numbers_print_short),
        cmocka_unit_test(powers_and_their_neighbours_survive),
        cmocka_unit_test(random_floats_survive),
        cmocka_unit_test(short_decimals_stay_short),
        cmocka_unit_test(any_spelling_rounds_correctly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
