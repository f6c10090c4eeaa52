/* Reads JSON documents strictly, and cheaply where they are mostly numbers.
 *
 * cJSON holds the structure. It would spend 80 bytes on every number, so an array that holds only
 * numbers, booleans, non-finite words and arrays of those (an empty one too) stays text, as one
 * "bulk" node of the tree, and json_tensor.h reads it straight into typed memory. */
#pragma once

#include <cjson/cJSON.h>

#include "common/text.h"
#include "proto_json/format.h"

/* Bulk nodes point into text, so the two live and die together. */
typedef struct {
    cJSON *root;
    nd_text text;
} nd_json;

/* Takes over *text and leaves it empty, whatever the outcome. The text is UTF-8 or UTF-16, with or
 * without a byte-order mark. NaN, Infinity and -Infinity are numbers. Anything else that is not
 * JSON is bad_request, with its line and column, as are duplicate keys and NUL in a string.
 * A lone number beyond f64 is bad_argument, as is a null or string among very many numbers.
 * The caller ends *out with nd_json_free, which is harmless after a failure. */
nd_status nd_json_parse(nd_text *text, nd_wire_limits limits, nd_json *out);
void nd_json_free(nd_json *json);

/* Returns NULL if object is NULL, is no object, or lacks that key. */
static inline const cJSON *nd_json_member(const cJSON *object, const char *key)
{
    return cJSON_GetObjectItemCaseSensitive(object, key);
}

bool nd_json_is_bulk(const cJSON *node);
/* Returns "a string", "a list" and so on, for messages. */
const char *nd_json_kind(const cJSON *node);

/* Reads a whole number, exactly as it was written: cJSON's double cannot tell 2^53 + 1. */
nd_status nd_json_integer(const cJSON *node, int64_t *out);
/* Reads a flat list of at most capacity numbers. */
nd_status nd_json_reals(const cJSON *node, double *out, size_t capacity, size_t *count);
/* Checks that node, unless it is NULL, is a list of strings, and gives the first or NULL. what
 * names it in the refusal. */
nd_status nd_json_strings(const cJSON *node, const char *what, const cJSON **first);
/* Reads a list of dimensions; the result has passed nd_shape_check. */
nd_status nd_json_shape(const cJSON *node, nd_shape *out);
/* Reads a flat list of at most capacity whole numbers, each exact. One past 64 bits is too_large.
 */
nd_status nd_json_integers(const cJSON *node, int64_t *out, size_t capacity, size_t *count);
