/* Scalars and short lists in a parsed document. */
#include "proto_json/json.h"

#include <inttypes.h>

#include "proto_json/bulk.h"
#include "proto_json/number.h"

bool nd_json_is_bulk(const cJSON *node)
{
    return cJSON_IsRaw(node);
}

const char *nd_json_kind(const cJSON *node)
{
    if (!node) return "nothing";
    if (cJSON_IsArray(node) || nd_json_is_bulk(node)) return "a list";
    if (cJSON_IsObject(node)) return "an object";
    if (cJSON_IsString(node)) return "a string";
    if (cJSON_IsNumber(node)) return "a number";
    return cJSON_IsBool(node) ? "a boolean" : "null";
}

static nd_status to_integer(const nd_numeral *numeral, nd_code past_64_bits, int64_t *out)
{
    int64_t value = 0;
    const nd_wholeness verdict = numeral->word ? ND_NOT_WHOLE : nd_numeral_integer(numeral, &value);
    if (verdict == ND_NOT_WHOLE)
        return nd_fail(ND_BAD_ARGUMENT, "%.*s is not a whole number", ND_NUMERAL_TEXT(numeral));
    if (verdict == ND_PAST_64_BITS)
        return nd_fail(past_64_bits, "%.*s does not fit 64 bits", ND_NUMERAL_TEXT(numeral));
    *out = value;
    return nd_ok();
}

nd_status nd_json_integer(const cJSON *node, int64_t *out)
{
    if (!cJSON_IsNumber(node))
        return nd_fail(ND_BAD_ARGUMENT, "expected a whole number, not %s", nd_json_kind(node));
    /* A number from cJSON's constructors has no spelling. */
    char printed[ND_NUMBER_CAPACITY];
    if (!node->valuestring) nd_number_print(ND_F64, &node->valuedouble, 0, printed);
    nd_numeral numeral;
    nd_numeral_read(node->valuestring ? node->valuestring : printed, &numeral);
    return to_integer(&numeral, ND_BAD_ARGUMENT, out);
}

static nd_status flat_length(const cJSON *node, size_t capacity, size_t *count)
{
    if (!nd_json_is_bulk(node))
        return nd_fail(ND_BAD_ARGUMENT, "expected a list of numbers, not %s",
                       cJSON_IsArray(node) ? "one that holds other things" : nd_json_kind(node));
    nd_shape shape;
    if (nd_bulk_shape(node->valuestring, &shape).code || shape.rank != 1)
        return nd_fail(ND_BAD_ARGUMENT, "expected a flat list of numbers, not a nested one");
    if ((uint64_t)shape.dims[0] > capacity)
        return nd_fail(ND_BAD_ARGUMENT, "expected at most %zu numbers, not %" PRId64, capacity,
                       shape.dims[0]);
    *count = (size_t)shape.dims[0];
    return nd_ok();
}

nd_status nd_json_reals(const cJSON *node, double *out, size_t capacity, size_t *count)
{
    ND_TRY(flat_length(node, capacity, count));
    nd_numeral numeral = {.end = node->valuestring};
    for (size_t i = 0; i < *count; i++) {
        nd_bulk_next(numeral.end, &numeral);
        if (*numeral.start == 't' || *numeral.start == 'f')
            return nd_fail(ND_BAD_ARGUMENT, "expected a number, not a boolean");
        if (!nd_numeral_real(&numeral, &out[i]))
            return nd_fail(ND_BAD_ARGUMENT, "%.*s does not fit f64", ND_NUMERAL_TEXT(&numeral));
    }
    return nd_ok();
}

nd_status nd_json_integers(const cJSON *node, int64_t *out, size_t capacity, size_t *count)
{
    ND_TRY(flat_length(node, capacity, count));
    nd_numeral numeral = {.end = node->valuestring};
    for (size_t i = 0; i < *count; i++) {
        nd_bulk_next(numeral.end, &numeral);
        ND_TRY(to_integer(&numeral, ND_TOO_LARGE, &out[i]));
    }
    return nd_ok();
}

nd_status nd_json_shape(const cJSON *node, nd_shape *out)
{
    size_t rank = 0;
    ND_TRY(flat_length(node, SIZE_MAX, &rank));
    nd_shape shape = {0};
    nd_numeral numeral = {.end = node->valuestring};
    for (size_t i = 0; i < rank; i++) {
        int64_t dim = 0;
        nd_bulk_next(numeral.end, &numeral);
        ND_TRY(to_integer(&numeral, ND_TOO_LARGE, &dim));
        ND_TRY(nd_shape_append(&shape, dim));
    }
    *out = shape;
    return nd_shape_check(out);
}

nd_status nd_json_strings(const cJSON *node, const char *what, const cJSON **first)
{
    /* An empty list has been read as one of numbers. */
    int64_t unused;
    bool valid =
        !node || cJSON_IsArray(node) || !nd_json_integers(node, &unused, 0, &(size_t){0}).code;
    *first = node && cJSON_IsArray(node) ? node->child : NULL;
    for (const cJSON *item = *first; item; item = item->next)
        valid &= cJSON_IsString(item);
    return valid ? nd_ok() : nd_fail(ND_BAD_ARGUMENT, "%s must be a list of strings", what);
}
