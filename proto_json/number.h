/* Numbers as text, without losing a bit and whatever the locale. */
#pragma once

#include "common/dtype.h"

#define ND_NUMBER_CAPACITY 32

/* Writes element i and a NUL, and returns the length. Floats take few digits, yet read back to the
 * same bits, the sign of zero included. The non-finite ones are NaN, Infinity and -Infinity,
 * without quotes; bool is true or false. */
size_t nd_number_print(nd_dtype dtype, const void *array, int64_t i, char out[ND_NUMBER_CAPACITY]);
