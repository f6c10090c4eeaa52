/* One number as it is written in JSON, or a word that stands for one: true, false, and NaN,
 * Infinity and -Infinity with or without quotes. The text must end in a NUL. */
#pragma once

#include "proto_json/decimal.h"

static inline bool nd_is_digit(char c)
{
    return c >= '0' && c <= '9';
}

/* The end of the numeral at text, or NULL if there is none. "01" and "1." are none. */
const char *nd_numeral_end(const char *text);

typedef struct {
    const char *start, *end;
    const double *word; /* a word's value; NULL for digits */
    bool negative;
    nd_decimal size; /* to 19 significant digits */
    bool cut;        /* digits other than 0 follow those */
} nd_numeral;

/* text must have passed nd_numeral_end. */
void nd_numeral_read(const char *text, nd_numeral *out);

/* False if it is beyond the largest double. */
bool nd_numeral_real(const nd_numeral *numeral, double *out);

typedef enum { ND_WHOLE, ND_NOT_WHOLE, ND_PAST_64_BITS } nd_wholeness;

/* Exact, however it is written: 1e3 and 2.0 are whole. */
nd_wholeness nd_numeral_integer(const nd_numeral *numeral, int64_t *out);

/* For a "%.*s" in a message. */
#define ND_NUMERAL_TEXT(numeral)                                                                   \
    (int)ND_MIN((numeral)->end - (numeral)->start, 40), (numeral)->start
