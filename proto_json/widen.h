/* Unsigned integers of 16, 32 and 64 bits. numd has no such dtypes, so it reads them as the signed
 * dtype that holds their values: i32, i64 and i64. Everything here names such a type by the size of
 * its elements, which is 2, 4 or 8 bytes. */
#pragma once

#include "common/dtype.h"

/* The size of the type whose name is prefix and then 16, 32 or 64, in any case; otherwise 0. */
size_t nd_unsigned_size(const char *name, const char *prefix);

static inline nd_dtype nd_widened_dtype(size_t size)
{
    return size == 2 ? ND_I32 : ND_I64;
}

static inline bool nd_unsigned_holds(size_t size, int64_t value)
{
    return value >= 0 && (size == 8 || value >> 8 * size == 0);
}

/* Widens count aligned elements into to. One of 2^63 or more is bad_argument, and the message
 * counts it from first. */
nd_status nd_widen(size_t size, const void *from, size_t count, uint64_t first, void *to);
