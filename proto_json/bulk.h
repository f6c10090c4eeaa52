/* Lists of numbers that stay text: checking their syntax, finding their shape, walking them. */
#pragma once

#include "common/shape.h"
#include "proto_json/numeral.h"
#include "proto_json/scanner.h"

/* What kept a list from being bulk: a null, a string or an object. */
typedef struct {
    const char *at;
    const char *lists[ND_DEEPEST_NESTING]; /* by depth, the brackets of those that hold it */
} nd_stray;

typedef enum { ND_BULK_PASSED, ND_BULK_MIXED, ND_BULK_FAILED } nd_bulk_verdict;

/* Passes over the list that the scanner is at, if it is bulk. If it is mixed, the scanner stays
 * where it is and *stray is filled in. */
nd_bulk_verdict nd_bulk_scan(nd_scanner *scanner, nd_stray *stray);

/* The rest take text that has passed nd_bulk_scan. */

/* Fails with bad_argument if the list is ragged. The result has passed nd_shape_check. */
nd_status nd_bulk_shape(const char *text, nd_shape *out);

/* Reads the first numeral from at on, of which there must be one. Go on from out->end. */
static inline void nd_bulk_next(const char *at, nd_numeral *out)
{
    while (*at == ',' || *at <= ' ' || *at == '[' || *at == ']')
        at++;
    nd_numeral_read(at, out);
}
