#include "proto_json/decimal.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned __int128 uint128;

enum {
    FRACTION_BITS = DBL_MANT_DIG - 1,
    EXPONENT_BIAS = DBL_MAX_EXP - 1,
    MAX_FIVES = 27,        /* 5^27 is the last power to fit 63 bits */
    MAX_DOUBLE_FIVES = 22, /* and 5^22 the last to fit 53 */
};

#define NINE_POWERS(p)                                                                             \
    (p), (p)*5, (p)*25, (p)*125, (p)*625, (p)*3125, (p)*15625, (p)*78125, (p)*390625
static const int64_t powers_of_five[MAX_FIVES + 1] = {
    NINE_POWERS(1LL), NINE_POWERS(1953125LL), NINE_POWERS(3814697265625LL), 7450580596923828125LL};

/* power must be that of a normal double. */
static double power_of_two(int power)
{
    const uint64_t bits = (uint64_t)(power + EXPONENT_BIAS) << FRACTION_BITS;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* digits / 10^places. The quotient has 63 or 64 bits, so a remainder folded into its lowest makes
 * the conversion to double round as the exact value would. */
static double divide_exactly(uint64_t digits, int places)
{
    const uint64_t fives = powers_of_five[places];
    const int digits_shift = __builtin_clzll(digits) + 63, fives_shift = __builtin_clzll(fives);
    const uint128 dividend = (uint128)digits << digits_shift;
    const uint64_t divisor = fives << fives_shift, quotient = (uint64_t)(dividend / divisor);
    const bool remainder = (uint128)quotient * divisor != dividend;
    return (double)(quotient | remainder) * power_of_two(fives_shift - digits_shift - places);
}

double nd_decimal_to_double(nd_decimal decimal)
{
    if (decimal.exponent == 0 || decimal.digits == 0) return (double)decimal.digits;

    const int64_t places = llabs(decimal.exponent);
    if (places <= MAX_DOUBLE_FIVES && decimal.digits >> DBL_MANT_DIG == 0) {
        /* Both operands are exact, so there is just one rounding. */
        const double digits = (double)decimal.digits;
        const double scale = (double)powers_of_five[places] * power_of_two((int)places);
        return decimal.exponent < 0 ? digits / scale : digits * scale;
    }
    if (places <= MAX_FIVES && decimal.exponent < 0)
        return divide_exactly(decimal.digits, (int)places);

    char text[48];
    snprintf(text, sizeof text, "%" PRIu64 "e%" PRId64, decimal.digits, decimal.exponent);
    return strtod(text, NULL);
}

/* Scales value, and the ends of the interval that rounds to it, to integers of 17 or 18 digits,
 * then drops digits while the interval still holds an integer. False if 128 bits are too few. */
static bool shorten_exactly(double value, bool single, nd_decimal *out)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    const int power = (int)(bits >> FRACTION_BITS) - EXPONENT_BIAS;
    const int places = 16 - (int)floor(power * (M_LN2 / M_LN10));
    const int shift = FRACTION_BITS + 2 - power - places;
    if (power > FRACTION_BITS || places > MAX_FIVES) return false;

    /* In quarters of a double's spacing. A float's interval is drawn in by one such spacing, so
     * that nothing in it can round to a double at which narrowing is a tie. */
    const uint64_t leading = (uint64_t)1 << FRACTION_BITS, fraction = bits & (leading - 1);
    const uint64_t center = 4 * (leading | fraction), margin = single ? 4 : 0;
    const uint64_t above = single ? (uint64_t)2 << (DBL_MANT_DIG - FLT_MANT_DIG) : 2;
    const uint64_t below = fraction ? above : above / 2;

    const uint128 scale = (uint64_t)powers_of_five[places];
    uint64_t low = (uint64_t)(scale * (center - below + margin) >> shift) + 1;
    uint64_t high = (uint64_t)((scale * (center + above - margin) - 1) >> shift);
    uint64_t doubled = (uint64_t)(2 * scale * center >> shift);
    for (out->exponent = -places; (low + 9) / 10 <= high / 10; out->exponent++) {
        low = (low + 9) / 10;
        high /= 10;
        doubled /= 10;
    }
    out->digits = ND_MIN(ND_MAX((doubled + 1) / 2, low), high);
    return true;
}

static nd_decimal round_to_digits(double value, int count)
{
    char text[48];
    snprintf(text, sizeof text, "%.*e", count - 1, value);
    const char *mark = strrchr(text, 'e');
    nd_decimal decimal = {.exponent = strtol(mark + 1, NULL, 10) - (count - 1)};
    for (const char *c = text; c < mark; c++) {
        if (*c >= '0' && *c <= '9') decimal.digits = 10 * decimal.digits + (uint64_t)(*c - '0');
    }
    for (; decimal.digits >= 10 && decimal.digits % 10 == 0; decimal.digits /= 10)
        decimal.exponent++;
    return decimal;
}

static bool reads_back(nd_decimal decimal, double value, bool single)
{
    const double read = nd_decimal_to_double(decimal);
    if (!single) return read == value;
    return (float)nextafter(read, 0) == value && (float)nextafter(read, INFINITY) == value;
}

nd_decimal nd_decimal_from_double(double value, bool single)
{
    nd_decimal decimal;
    if (shorten_exactly(value, single, &decimal)) return decimal;

    const int enough = single ? FLT_DECIMAL_DIG : DBL_DECIMAL_DIG;
    for (int count = single ? FLT_DIG : DBL_DIG; count < enough; count++) {
        decimal = round_to_digits(value, count);
        if (reads_back(decimal, value, single)) return decimal;
    }
    return round_to_digits(value, enough);
}
