/* Text as lines and fields. Everything here borrows from the text, which is UTF-8 or any other
 * encoding that keeps ASCII. Its only NUL is the one that ends it. */
#pragma once

#include "common/text.h"

typedef struct {
    const char *start, *end;
} nd_span;

static inline size_t nd_span_length(nd_span span)
{
    return (size_t)(span.end - span.start);
}

/* For a "%.*s" in a message. */
#define ND_SPAN_TEXT(span) (int)ND_MIN(nd_span_length(span), 40), (span).start

/* Both ignore ASCII case. words ends with NULL. */
bool nd_span_starts_with(nd_span span, const char *prefix);
bool nd_span_is_one_of(nd_span span, const char *const *words);
/* Without the blanks around it: spaces, tabs and their no-break kin. */
nd_span nd_span_trim(nd_span span);

typedef struct {
    nd_span text;
    size_t number; /* from 1 */
} nd_line;

/* Moves line on to the next one of *rest, whether that ends in LF, CRLF or CR. False at the end. */
bool nd_line_next(nd_span *rest, nd_line *line);

typedef struct {
    nd_span text; /* trimmed, and without its quotes */
    bool quoted;
} nd_field;

/* Takes the next field off *rest. False once there are no more. A space as the separator stands
 * for any run of blanks. */
bool nd_field_next(nd_span *rest, char separator, nd_field *field);
