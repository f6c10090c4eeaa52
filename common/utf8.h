/* Reads and writes UTF-8, a character at a time. */
#pragma once

#include "common/base.h"

ND_BEGIN_C

/* Decodes the character at text and returns its length, or 0 if it is not well-formed UTF-8. */
size_t nd_utf8_next(const char *text, size_t available, uint32_t *point);
/* Writes up to four bytes and returns their end. */
char *nd_utf8_put(char *out, uint32_t point);

static inline bool nd_is_control(uint32_t point)
{
    return point < 0x20 || (point >= 0x7f && point < 0xa0);
}

ND_END_C
