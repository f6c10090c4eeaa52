/* Dtypes, and conversions of single elements against the formats' definitions. */
#include "common/element.h"

#include <float.h>

#include "tests/support/check.h"
#include "tests/support/random.h"

typedef struct {
    nd_dtype dtype;
    int fraction_bits, bias;
    uint16_t infinity;
} half_format;

/* With room for any dtype, since the compiler cannot tell which one a call will touch. */
typedef union {
    uint16_t code;
    double room;
} slot;

enum { SIGN = 0x8000 };

static const half_format halves[] = {{ND_F16, 10, 15, 0x7c00}, {ND_BF16, 7, 127, 0x7f80}};

/* The value of a code without its sign. Infinity's comes out as the power of two past the largest
 * number, which is what rounding measures against. */
static double magnitude_of(const half_format *format, int code)
{
    const int unit = 1 << format->fraction_bits, exponent = code / unit, fraction = code % unit;
    return ldexp(exponent ? unit + fraction : fraction,
                 ND_MAX(exponent, 1) - format->bias - format->fraction_bits);
}

/* Both signs of value round to that code, and only an overflow is refused. */
static void assert_rounds(const half_format *format, double value, int wanted)
{
    for (int sign = 0; sign <= SIGN; sign += SIGN) {
        slot half = {0};
        const bool kept = nd_store_real(format->dtype, &half, 0, sign ? -value : value);
        if (half.code != (wanted | sign) || kept != (wanted != format->infinity || isinf(value)))
            fail_msg("%s: %a gave %#x and verdict %d, not %#x", nd_dtype_name(format->dtype),
                     sign ? -value : value, half.code, kept, wanted | sign);
    }
}

static void every_half_decodes_and_comes_back(void **state)
{
    (void)state;
    for (const half_format *format = halves; format < halves + ND_COUNT(halves); format++) {
        for (int bits = 0; bits <= UINT16_MAX; bits++) {
            slot half = {(uint16_t)bits};
            const int unsigned_code = bits & ~SIGN;
            const double value = nd_load_real(format->dtype, &half, 0);
            if (unsigned_code > format->infinity) {
                assert_true(isnan(value));
                assert_true(nd_store_real(format->dtype, &half, 0, value));
                assert_true((half.code & ~SIGN) > format->infinity);
                continue;
            }
            const bool finite = unsigned_code < format->infinity;
            assert_true(fabs(value) == (finite ? magnitude_of(format, unsigned_code) : INFINITY));
            assert_int_equal(signbit(value) != 0, bits >= SIGN);
            assert_rounds(format, fabs(value), unsigned_code);
        }
    }
}

/* A double beside a tie becomes the tie itself in f32, so rounding twice would go wrong here. */
static void every_tie_goes_to_even_and_its_neighbours_do_not(void **state)
{
    (void)state;
    test_random random = {1};
    for (const half_format *format = halves; format < halves + ND_COUNT(halves); format++) {
        for (int code = 0; code < format->infinity; code++) {
            const double low = magnitude_of(format, code), high = magnitude_of(format, code + 1);
            const double tie = (low + high) / 2;
            assert_rounds(format, tie, code + code % 2);
            assert_rounds(format, nextafter(tie, 0), code);
            assert_rounds(format, nextafter(tie, INFINITY), code + 1);
            assert_rounds(format, nextafterf((float)tie, 0), code);
            assert_rounds(format, nextafterf((float)tie, INFINITY), code + 1);
            const double between = low + (high - low) * random_uniform(&random);
            assert_rounds(format, between, code + (between > tie));
        }
        assert_rounds(format, DBL_TRUE_MIN, 0);
        assert_rounds(format, DBL_MAX, format->infinity);
    }
}

static void nan_with_a_low_payload_stays_nan(void **state)
{
    (void)state;
    static const uint32_t nans[] = {0x7f800001, 0xff800001, 0x7fffffff, 0xffffffff};
    for (size_t i = 0; i < ND_COUNT(nans); i++) {
        assert_true(isnan(nd_f16_to_f32(nd_f16_from_f32(nd_f32_from_bits(nans[i])))));
        assert_true(isnan(nd_bf16_to_f32(nd_bf16_from_f32(nd_f32_from_bits(nans[i])))));
    }
}

static void f32_refuses_only_overflow(void **state)
{
    (void)state;
    const double tie = 0x1.ffffffp127;
    float single;
    assert_true(nd_store_real(ND_F32, &single, 0, nextafter(tie, 0)) && single == FLT_MAX);
    assert_false(nd_store_real(ND_F32, &single, 0, tie));
    assert_true(nd_store_real(ND_F32, &single, 0, 1e-300) && single == 0);
    assert_true(nd_store_real(ND_F32, &single, 0, -INFINITY) && single == -INFINITY);
    assert_true(nd_store_real(ND_F32, &single, 0, NAN) && isnan(single));
}

static void integers_keep_to_their_ranges(void **state)
{
    (void)state;
    static const struct {
        nd_dtype dtype;
        int64_t least, most;
    } ranges[] = {{ND_I32, INT32_MIN, INT32_MAX},
                  {ND_I16, INT16_MIN, INT16_MAX},
                  {ND_I8, INT8_MIN, INT8_MAX},
                  {ND_U8, 0, UINT8_MAX},
                  {ND_BOOL, 0, 1}};
    for (size_t i = 0; i < ND_COUNT(ranges); i++) {
        const int64_t least = ranges[i].least, most = ranges[i].most;
        const int64_t values[] = {INT64_MIN, least - 1, least, 0, most, most + 1, 256, 1LL << 32};
        for (size_t k = 0; k < ND_COUNT(values); k++) {
            const bool fits = least <= values[k] && values[k] <= most;
            void *array = test_malloc(2 * nd_dtype_size(ranges[i].dtype));
            assert_int_equal(nd_store_integer(ranges[i].dtype, array, 1, values[k]), fits);
            assert_int_equal(nd_store_real(ranges[i].dtype, array, 1, (double)values[k]), fits);
            if (fits) assert_int_equal(nd_load_integer(ranges[i].dtype, array, 1), values[k]);
            test_free(array);
        }
    }
}

static void integers_take_only_whole_reals(void **state)
{
    (void)state;
    static const double refused[] = {0.5, -1e-300, 0x1p63, -0x1.0000000000001p63, INFINITY, NAN};
    int64_t integer;
    for (size_t i = 0; i < ND_COUNT(refused); i++)
        assert_false(nd_store_real(ND_I64, &integer, 0, refused[i]));
    assert_true(nd_store_real(ND_I64, &integer, 0, -0x1p63) && integer == INT64_MIN);
    assert_true(nd_store_real(ND_I64, &integer, 0, -0.0) && integer == 0);
}

static void casts_keep_all_that_the_target_can_hold(void **state)
{
    (void)state;
    const int64_t wide[] = {INT64_MAX - 1, 65520};
    const uint8_t truth = 200;
    int64_t copy;
    uint16_t half[2];
    float single;
    assert_true(nd_cast_element(ND_I64, &copy, ND_I64, wide, 0) && copy == wide[0]);
    assert_false(nd_cast_element(ND_F16, half, ND_I64, wide, 1));
    assert_true(nd_cast_element(ND_BF16, half, ND_I64, wide, 1) && half[1] == 0x4780);
    assert_true(nd_cast_element(ND_F32, &single, ND_BOOL, &truth, 0) && single == 1);
}

/* These integers lie just past a tie of the target, by less than a double can show. */
static void wide_integers_are_rounded_once(void **state)
{
    (void)state;
    for (int64_t sign = -1; sign <= 1; sign += 2) {
        const int64_t for_f32 = sign * ((1LL << 60) + (1LL << 36) + 1);
        const int64_t for_bf16 = sign * ((1LL << 60) + (1LL << 52) + 1);
        const int64_t for_f64 = sign * ((1LL << 60) + 1);
        float single;
        uint16_t half;
        double real;
        assert_true(nd_cast_element(ND_F32, &single, ND_I64, &for_f32, 0));
        assert_near(single, (double)sign * (0x1p60 + 0x1p37), 0);
        assert_true(nd_cast_element(ND_BF16, &half, ND_I64, &for_bf16, 0));
        assert_near(nd_bf16_to_f32(half), (double)sign * (0x1p60 + 0x1p53), 0);
        assert_true(nd_cast_element(ND_F64, &real, ND_I64, &for_f64, 0));
        assert_near(real, (double)sign * 0x1p60, 0);
    }
}

static void dtypes_have_names_and_sizes(void **state)
{
    (void)state;
    static const struct {
        const char *name, *alias;
        size_t size;
    } known[ND_DTYPE_COUNT] = {
        {"f64", "float64", 8},   {"f32", "Float32", 4}, {"f16", "float16", 2},
        {"bf16", "BFLOAT16", 2}, {"i64", "int64", 8},   {"i32", "int32", 4},
        {"i16", "int16", 2},     {"i8", "int8", 1},     {"u8", "uint8", 1},
        {"bool", "BOOL", 1},
    };
    nd_dtype by_name, by_alias;
    for (size_t i = 0; i < ND_COUNT(known); i++) {
        assert_ok(nd_dtype_parse(known[i].name, &by_name));
        assert_ok(nd_dtype_parse(known[i].alias, &by_alias));
        assert_int_equal(by_name, by_alias);
        assert_string_equal(nd_dtype_name(by_name), known[i].name);
        assert_int_equal(nd_dtype_size(by_name), known[i].size);
        assert_int_equal(nd_dtype_is_float(by_name), strchr(known[i].name, 'f') != NULL);
    }
    assert_fails(nd_dtype_parse("complex64", &by_name), ND_BAD_ARGUMENT, "\"complex64\"; use f64");
    assert_fails(nd_dtype_parse("", &by_name), ND_BAD_ARGUMENT, "unknown dtype");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_decodes_and_comes_back),
        cmocka_unit_test(every_tie_goes_to_even_and_its_neighbours_do_not),
        cmocka_unit_test(nan_with_a_low_payload_stays_nan),
        cmocka_unit_test(f32_refuses_only_overflow),
        cmocka_unit_test(integers_keep_to_their_ranges),
        cmocka_unit_test(integers_take_only_whole_reals),
        cmocka_unit_test(casts_keep_all_that_the_target_can_hold),
        cmocka_unit_test(wide_integers_are_rounded_once),
        cmocka_unit_test(dtypes_have_names_and_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
