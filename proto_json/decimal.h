/* Exact conversion between binary floats and decimal digits. Everyday magnitudes take 128-bit
 * integer arithmetic and the rest go to the C library, but never by way of a decimal point, which
 * is all that a locale can change. */
#pragma once

#include "common/base.h"

/* digits * 10^exponent */
typedef struct {
    uint64_t digits;
    int64_t exponent;
} nd_decimal;

/* The nearest double: infinity if it is beyond the largest. */
double nd_decimal_to_double(nd_decimal decimal);

/* A short decimal that reads back as value, which must be finite and positive. With single, value
 * is a float, and comes back whether it is read as one or read as a double and then narrowed. */
nd_decimal nd_decimal_from_double(double value, bool single);
