#include "proto_json/bulk.h"

#include <inttypes.h>
#include <string.h>

static bool is_stray(const char *at)
{
    return *at == '{' || *at == '"' || !strncmp(at, "null", 4);
}

/* Passes the comma after an item and any brackets that close before it. NULL on failure. */
static const char *pass_separator(nd_scanner *scanner, const char *at, int *depth)
{
    for (at = nd_skip_space(at); *at == ']'; at = nd_skip_space(at + 1)) {
        if (--*depth == scanner->depth) return at + 1;
    }
    if (*at == ',') return nd_skip_space(at + 1);
    nd_scanner_expected(scanner, at, "`,` or `]`");
    return NULL;
}

nd_bulk_verdict nd_bulk_scan(nd_scanner *scanner, nd_stray *stray)
{
    const char *lists[ND_DEEPEST_NESTING], *at = scanner->at;
    const int outside = scanner->depth;
    int depth = outside;
    do {
        const char *end;
        if (*at == '[') {
            if (depth >= scanner->max_depth) {
                nd_scanner_too_deep(scanner, at);
                return ND_BULK_FAILED;
            }
            lists[depth++] = at;
            end = at = nd_skip_space(at + 1);
            if (*at != ']') continue;
        } else {
            end = nd_numeral_end(at);
        }
        if (!end) break;
        at = pass_separator(scanner, end, &depth);
        if (!at) return ND_BULK_FAILED;
    } while (depth > outside);

    if (depth == outside) {
        scanner->at = at;
        return ND_BULK_PASSED;
    }
    if (!is_stray(at)) {
        nd_scanner_expected(scanner, at, "a value");
        return ND_BULK_FAILED;
    }
    stray->at = at;
    memcpy(stray->lists + outside, lists + outside, (size_t)(depth - outside) * sizeof *lists);
    return ND_BULK_MIXED;
}

/* A walk that holds every list to the length of the first at its depth. */
typedef struct {
    const char *at;
    nd_shape shape;    /* a dimension is -1 until its first list closes */
    nd_shape position; /* of the item that the walk is at */
} measuring;

static nd_status wrong_item(const measuring *walk, const char *found, const char *wanted)
{
    return nd_fail(ND_BAD_ARGUMENT, "the list is ragged: item %s is %s where the first is %s",
                   nd_shape_show(&walk->position).text, found, wanted);
}

/* Counts numerals by their commas, up to the next bracket. */
static const char *count_row(const char *at, int64_t *index)
{
    const char *end = at + strcspn(at, "[]");
    int64_t commas = 0;
    for (; at < end; at++)
        commas += *at == ',';
    *index += commas;
    return end;
}

static nd_status measure_list(measuring *walk)
{
    const int depth = walk->position.rank++;
    int64_t *index = &walk->position.dims[depth], *dim = &walk->shape.dims[depth];
    walk->at = nd_skip_space(walk->at + 1);
    for (*index = 0; *walk->at != ']'; ++*index) {
        if (depth + 1 == walk->shape.rank) {
            walk->at = count_row(walk->at, index);
            if (*walk->at == '[') return wrong_item(walk, "a list", "a number");
        } else {
            if (*walk->at != '[') return wrong_item(walk, "a number", "a list");
            ND_TRY(measure_list(walk));
            walk->at = nd_skip_space(walk->at + 1);
            if (*walk->at == ',') walk->at = nd_skip_space(walk->at + 1);
        }
    }
    walk->position.rank--;
    if (*dim < 0) *dim = *index;
    if (*dim == *index) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "the list is ragged: row %s has length %" PRId64 " where the first has %" PRId64,
                   nd_shape_show(&walk->position).text, *index, *dim);
}

nd_status nd_bulk_shape(const char *text, nd_shape *out)
{
    measuring walk = {.at = text};
    for (const char *at = text; *at == '['; at = nd_skip_space(at + 1)) {
        ND_TRY(nd_shape_append(&walk.shape, 0));
        walk.shape.dims[walk.shape.rank - 1] = -1;
    }
    ND_TRY(measure_list(&walk));
    *out = walk.shape;
    return nd_shape_check(out);
}
