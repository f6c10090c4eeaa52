#include "common/shape.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Far beyond any memory, and far enough below 2^63 for sums of a few sizes in bytes. */
#define MAX_ELEMENTS ((int64_t)1 << 56)

nd_status nd_shape_append(nd_shape *shape, int64_t dim)
{
    if (dim < 0) return nd_fail(ND_BAD_ARGUMENT, "a dimension is negative (%" PRId64 ")", dim);
    if (shape->rank == ND_MAX_RANK)
        return nd_fail(ND_TOO_LARGE, "a tensor may have at most %d dimensions", ND_MAX_RANK);
    shape->dims[shape->rank++] = dim;
    return nd_ok();
}

static const char *skip_spaces(const char *text)
{
    return text + strspn(text, " ");
}

nd_status nd_shape_parse(const char *text, nd_shape *out)
{
    nd_shape shape = {0};
    const char *at = skip_spaces(text);
    const char *closer = *at == '[' ? "]" : *at == '(' ? ")" : "";
    at = skip_spaces(at + strlen(closer));
    while (isdigit((unsigned char)at[*at == '-'])) {
        char *end;
        errno = 0;
        ND_TRY(nd_shape_append(&shape, strtoll(at, &end, 10)));
        if (errno) return nd_fail(ND_TOO_LARGE, "shape \"%.100s\" is too large to count", text);
        at = skip_spaces(end);
        if (*at != ',') break;
        at = skip_spaces(at + 1);
    }
    if (strcmp(at, closer))
        return nd_fail(ND_BAD_ARGUMENT, "shape \"%.100s\" is not a list of whole numbers like 2,3",
                       text);
    *out = shape;
    return nd_shape_check(out);
}

nd_status nd_shape_check(const nd_shape *shape)
{
    int64_t span = 1;
    for (int i = 0; i < shape->rank; i++) {
        if (__builtin_mul_overflow(span, ND_MAX(shape->dims[i], 1), &span) || span > MAX_ELEMENTS)
            return nd_fail(ND_TOO_LARGE, "shape %s is too large to count",
                           nd_shape_show(shape).text);
    }
    return nd_ok();
}

int64_t nd_shape_count(const nd_shape *shape)
{
    int64_t count = 1;
    for (int i = 0; i < shape->rank; i++)
        count *= shape->dims[i];
    return count;
}

nd_shape nd_shape_prefix(const nd_shape *shape, int rank)
{
    nd_shape prefix = *shape;
    prefix.rank = rank;
    return prefix;
}

bool nd_shape_equal(const nd_shape *a, const nd_shape *b)
{
    return a->rank == b->rank && !memcmp(a->dims, b->dims, a->rank * sizeof a->dims[0]);
}

uint64_t nd_spec_bytes(const nd_spec *spec)
{
    return (uint64_t)nd_shape_count(&spec->shape) * nd_dtype_size(spec->dtype);
}

bool nd_spec_equal(const nd_spec *a, const nd_spec *b)
{
    return a->dtype == b->dtype && nd_shape_equal(&a->shape, &b->shape);
}

nd_shape_text nd_shape_show(const nd_shape *shape)
{
    nd_shape_text shown = {"["};
    size_t length = 1;
    for (int i = 0; i < shape->rank; i++)
        length += snprintf(shown.text + length, sizeof shown.text - length, "%s%" PRId64,
                           i ? ", " : "", shape->dims[i]);
    shown.text[length] = ']';
    return shown;
}
