/* What the fuzz targets share. A broken property aborts, which libFuzzer reports with its input. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "common/element.h"
#include "common/shape.h"
#include "common/text.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(property)                                                                          \
    do {                                                                                           \
        if (property) break;                                                                       \
        fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #property);                     \
        abort();                                                                                   \
    } while (0)

#define REQUIRE_OK(call)                                                                           \
    do {                                                                                           \
        const nd_status required = (call);                                                         \
        if (required.code) fprintf(stderr, "%s\n", required.message);                              \
        REQUIRE(!required.code && #call);                                                          \
    } while (0)

/* Whether a parser took its input. A refusal must blame the input, in words that can be sent. */
static inline bool accepted(nd_status st)
{
    if (!st.code) return true;
    REQUIRE(st.code < ND_CODE_COUNT && st.code != ND_INTERNAL && st.code != ND_DEVICE_ERROR);
    const size_t length = strnlen(st.message, sizeof st.message);
    REQUIRE(length > 0 && length < sizeof st.message);
    uint32_t point;
    for (size_t at = 0, step; at < length; at += step)
        REQUIRE((step = nd_utf8_next(st.message + at, length - at, &point)));
    return false;
}

static inline nd_text text_of(const void *bytes, size_t size)
{
    nd_text text = {0};
    REQUIRE(nd_text_reserve(&text, size + 1));
    if (size) memcpy(text.data, bytes, size);
    text.data[text.length = size] = '\0';
    return text;
}

static inline bool same_text(const nd_text *a, const nd_text *b)
{
    return a->length == b->length && (!a->length || !memcmp(a->data, b->data, a->length));
}

/* As far as text can tell them apart: it has one NaN, and one true. */
static inline bool same_values(const nd_spec *spec, const void *a, const void *b)
{
    const nd_dtype dtype = spec->dtype;
    for (int64_t i = 0, count = nd_shape_count(&spec->shape); i < count; i++) {
        if (!nd_dtype_is_float(dtype)) {
            if (nd_load_integer(dtype, a, i) != nd_load_integer(dtype, b, i)) return false;
            continue;
        }
        const double x = nd_load_real(dtype, a, i), y = nd_load_real(dtype, b, i);
        if (isnan(x) ? !isnan(y) : x != y || !signbit(x) != !signbit(y)) return false;
    }
    return true;
}

/* Choices that are no part of an input's syntax come from its hash, so that seeds are real files.
 */
static inline uint64_t hash_of(const uint8_t *data, size_t size)
{
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ data[i]) * 0x100000001b3;
    return hash;
}

/* From 0 to below count. */
static inline size_t choose(uint64_t *choices, size_t count)
{
    *choices = *choices * 6364136223846793005 + 1442695040888963407;
    return (*choices >> 33) % count;
}
