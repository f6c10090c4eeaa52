#include "proto_json/number.h"

#include <stdlib.h>

#include "common/element.h"
#include "proto_json/decimal.h"

/* Each writer returns the end of what it wrote. */

static char *write_word(char *out, const char *word)
{
    return stpcpy(out, word);
}

static char *write_unsigned(char *out, uint64_t value)
{
    char digits[20];
    char *const end = digits + sizeof digits, *first = end;
    for (; value >= 100; value /= 100) {
        const unsigned pair = value % 100;
        *--first = (char)('0' + pair % 10);
        *--first = (char)('0' + pair / 10);
    }
    *--first = (char)('0' + value % 10);
    if (value >= 10) *--first = (char)('0' + value / 10);
    return mempcpy(out, first, (size_t)(end - first));
}

static char *write_integer(char *out, int64_t value)
{
    if (value < 0) *out++ = '-';
    return write_unsigned(out, value < 0 ? -(uint64_t)value : (uint64_t)value);
}

static char *write_zeros(char *out, int64_t count)
{
    memset(out, '0', (size_t)count);
    return out + count;
}

/* Puts a point after the first `whole` digits, unless that is all of them. */
static char *write_pointed(char *out, const char *digits, int64_t count, int64_t whole)
{
    out = mempcpy(out, digits, (size_t)whole);
    if (whole == count) return out;
    *out++ = '.';
    return mempcpy(out, digits + whole, (size_t)(count - whole));
}

/* Plain from 0.0001 up to 10^16 and scientific elsewhere, as Python has it. */
static char *write_decimal(char *out, nd_decimal decimal)
{
    char digits[20];
    const int64_t count = write_unsigned(digits, decimal.digits) - digits;
    const int64_t whole = count + decimal.exponent;
    if (whole < -3 || whole > 16) {
        out = write_word(write_pointed(out, digits, count, 1), "e");
        return write_integer(out, whole - 1);
    }
    if (whole <= 0) return mempcpy(write_zeros(write_word(out, "0."), -whole), digits, count);
    out = write_pointed(out, digits, count, ND_MIN(whole, count));
    return write_zeros(out, ND_MAX(decimal.exponent, 0));
}

static char *write_real(char *out, double value, bool single)
{
    if (isnan(value)) return write_word(out, "NaN");
    if (signbit(value)) *out++ = '-';
    const double size = fabs(value);
    if (isinf(size)) return write_word(out, "Infinity");
    /* Python reads -0 as an integer, which has no sign to keep. */
    if (size == 0) return write_word(out, signbit(value) ? "0.0" : "0");
    if (size < 1e7 && size == (uint32_t)size) return write_unsigned(out, (uint32_t)size);
    return write_decimal(out, nd_decimal_from_double(size, single));
}

size_t nd_number_print(nd_dtype dtype, const void *array, int64_t i, char out[ND_NUMBER_CAPACITY])
{
    char *end;
    if (nd_dtype_is_float(dtype))
        end = write_real(out, nd_load_real(dtype, array, i), dtype != ND_F64);
    else if (dtype == ND_BOOL)
        end = write_word(out, nd_load_integer(dtype, array, i) ? "true" : "false");
    else
        end = write_integer(out, nd_load_integer(dtype, array, i));
    *end = '\0';
    return (size_t)(end - out);
}
