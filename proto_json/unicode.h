/* The encodings in which JSON arrives. */
#pragma once

#include "common/text.h"

typedef struct {
    size_t unit; /* bytes: 1, 2 or 4 for UTF-8, UTF-16 or UTF-32 */
    bool big_endian;
    size_t mark; /* bytes of byte-order mark */
} nd_encoding;

/* Detects the encoding by its byte-order mark, or else by the zero bytes around a first character
 * that is ASCII, as JSON's is. */
nd_encoding nd_encoding_detect(const void *head, size_t length);
/* The code unit at bytes. */
uint32_t nd_encoding_unit(nd_encoding encoding, const void *bytes);

/* Leaves UTF-8 without a mark. What came as UTF-8 is not checked. */
nd_status nd_text_to_utf8(nd_text *text);

static inline bool nd_is_surrogate(uint32_t unit)
{
    return unit >= 0xd800 && unit < 0xe000;
}

/* The character that two UTF-16 units stand for, or 0 if they are no pair. */
static inline uint32_t nd_join_surrogates(uint32_t high, uint32_t low)
{
    if (high >> 10 != 0xd800 >> 10 || low >> 10 != 0xdc00 >> 10) return 0;
    return 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
}
