/* Growing text, and the nearest valid name for a misspelt one. */
#pragma once

#include "common/status.h"
#include "common/utf8.h"

ND_BEGIN_C

/* A growing run of bytes, always followed by a NUL once it holds any. Start it at {0}.
 * A failed allocation is remembered and later appends do nothing, so check once, at the end. */
typedef struct {
    char *data;
    size_t length, capacity;
    bool failed;
} nd_text;

/* Makes room for extra more bytes. False if there is none to be had. */
bool nd_text_reserve(nd_text *text, size_t extra);
void nd_text_append(nd_text *text, const void *bytes, size_t length);
void nd_text_print(nd_text *text, const char *format, ...) ND_PRINTF(2);
/* Appends string, which must be UTF-8, as a JSON string with its quotes. */
void nd_text_quote(nd_text *text, const char *string);

/* These three write JSON as a stream. Each puts a comma before what it appends, unless that starts
 * the text, a list or an object, or follows a key and its ": ". Close with nd_text_print. */
void nd_text_item(nd_text *text, const char *format, ...) ND_PRINTF(2);
void nd_text_string(nd_text *text, const char *string);
/* Appends a member whose value is a string, or nothing if that is NULL. The key is not escaped. */
void nd_text_member(nd_text *text, const char *key, const char *string);

nd_status nd_text_status(const nd_text *text);
/* Leaves it empty and ready for use. */
void nd_text_free(nd_text *text);

/* Finds the closest of the names offered to it. Start it at {.wanted = the misspelt name}. */
typedef struct {
    const char *wanted;
    const char *best; /* borrowed; NULL until a name is offered */
    size_t distance;
} nd_nearest;

void nd_nearest_offer(nd_nearest *nearest, const char *name);
/* "unknown <what> "x"; the nearest valid one is "y"". */
nd_status nd_nearest_refuse(const nd_nearest *nearest, nd_code code, const char *what);
/* Refuses a name in those words, as bad_request, unless it is among the valid ones, which end with
 * NULL. */
nd_status nd_check_listed(const char *name, const char *const *valid, const char *what);

ND_END_C
