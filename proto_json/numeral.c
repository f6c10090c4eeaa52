#include "proto_json/numeral.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Below this, one more digit still fits 64 bits. */
#define ROOM_FOR_A_DIGIT 1000000000000000000u
/* Further than any text's digits can move the point back. */
#define MAX_EXPONENT ((int64_t)1 << 50)
/* No halfway point between two doubles has more significant digits. */
#define DECISIVE_DIGITS 768

static const struct {
    const char *text;
    double value;
} words[] = {
    {"true", 1},
    {"false", 0},
    {"\"NaN\"", NAN},
    {"\"Infinity\"", INFINITY},
    {"\"-Infinity\"", -INFINITY},
    {"NaN", NAN},
    {"Infinity", INFINITY},
    {"-Infinity", -INFINITY},
};

static const char *word_end(const char *text, const double **value)
{
    for (size_t i = 0; i < ND_COUNT(words); i++) {
        if (*text != words[i].text[0]) continue;
        const size_t length = strlen(words[i].text);
        if (strncmp(text, words[i].text, length)) continue;
        *value = &words[i].value;
        return text + length;
    }
    return NULL;
}

/* NULL if there are none. */
static const char *digits_end(const char *at)
{
    if (!nd_is_digit(*at)) return NULL;
    while (nd_is_digit(*at))
        at++;
    return at;
}

static bool is_exponent_mark(char c)
{
    return c == 'e' || c == 'E';
}

static const char *skip_sign(const char *at)
{
    return at + (*at == '+' || *at == '-');
}

const char *nd_numeral_end(const char *text)
{
    const char *first = text + (*text == '-'), *at = digits_end(first);
    const double *value;
    if (!at) return word_end(text, &value);
    if (*first == '0' && at > first + 1) return NULL;
    if (*at == '.') at = digits_end(at + 1);
    if (at && is_exponent_mark(*at)) at = digits_end(skip_sign(at + 1));
    return at;
}

/* Appends a run of digits. Those that do not fit raise the exponent instead. */
static const char *read_digits(const char *at, nd_numeral *numeral)
{
    uint64_t digits = numeral->size.digits;
    for (; nd_is_digit(*at) && digits < ROOM_FOR_A_DIGIT; at++)
        digits = 10 * digits + (uint64_t)(*at - '0');
    numeral->size.digits = digits;
    for (; nd_is_digit(*at); at++) {
        numeral->size.exponent++;
        numeral->cut |= *at != '0';
    }
    return at;
}

static const char *read_exponent(const char *sign, nd_numeral *numeral)
{
    int64_t exponent = 0;
    const char *at = skip_sign(sign);
    for (; nd_is_digit(*at); at++)
        exponent = ND_MIN(10 * exponent + (*at - '0'), MAX_EXPONENT);
    numeral->size.exponent += *sign == '-' ? -exponent : exponent;
    return at;
}

void nd_numeral_read(const char *text, nd_numeral *out)
{
    *out = (nd_numeral){.start = text, .negative = *text == '-'};
    const char *at = text + out->negative;
    if (!nd_is_digit(*at)) {
        out->end = word_end(text, &out->word);
        return;
    }
    at = read_digits(at, out);
    if (*at == '.') {
        const char *fraction = at + 1;
        at = read_digits(fraction, out);
        out->size.exponent -= at - fraction;
    }
    out->end = is_exponent_mark(*at) ? read_exponent(at + 1, out) : at;
}

/* For a numeral of over 19 digits. strtod is given them without their point, so that the locale
 * has no say, and with just one of those that can only break a tie. */
static double size_of_long_numeral(const nd_numeral *numeral)
{
    char text[DECISIVE_DIGITS + 32];
    int count = 0;
    const char *at = numeral->start + strspn(numeral->start, "-0.");
    for (; at < numeral->end && !is_exponent_mark(*at) && count <= DECISIVE_DIGITS; at++) {
        if (*at != '.' && (count < DECISIVE_DIGITS || *at != '0')) text[count++] = *at;
    }
    snprintf(text + count, sizeof text - count, "e%" PRId64, numeral->size.exponent + 19 - count);
    return strtod(text, NULL);
}

bool nd_numeral_real(const nd_numeral *numeral, double *out)
{
    if (numeral->word) {
        *out = *numeral->word;
        return true;
    }
    const double size =
        numeral->cut ? size_of_long_numeral(numeral) : nd_decimal_to_double(numeral->size);
    *out = numeral->negative ? -size : size;
    return isfinite(size);
}

nd_wholeness nd_numeral_integer(const nd_numeral *numeral, int64_t *out)
{
    if (numeral->word) {
        if (!isfinite(*numeral->word)) return ND_NOT_WHOLE;
        *out = (int64_t)*numeral->word;
        return ND_WHOLE;
    }
    uint64_t size = numeral->size.digits;
    for (int64_t i = numeral->size.exponent; size && i > 0; i--) {
        if (__builtin_mul_overflow(size, 10, &size)) return ND_PAST_64_BITS;
    }
    for (int64_t i = numeral->size.exponent; size && i < 0; i++, size /= 10) {
        if (size % 10) return ND_NOT_WHOLE;
    }
    if (size > (uint64_t)INT64_MAX + numeral->negative) return ND_PAST_64_BITS;
    *out = (int64_t)(numeral->negative ? -size : size);
    return numeral->cut ? ND_NOT_WHOLE : ND_WHOLE;
}
