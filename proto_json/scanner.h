/* A place in JSON text, and the words for what is wrong there.
 *
 * A status is too large to return for every token, so the functions that take a scanner return
 * false or NULL and leave the reason in its status. */
#pragma once

#include "common/status.h"

/* Caps the nesting limit, and with it the depth of recursion. */
#define ND_DEEPEST_NESTING 200

typedef struct {
    const char *start, *at, *end; /* *end is a NUL */
    int depth, max_depth;
    nd_status status;
} nd_scanner;

static inline bool nd_is_space(char c)
{
    return c <= ' ' && (c == ' ' || c == '\n' || c == '\r' || c == '\t');
}

static inline const char *nd_skip_space(const char *at)
{
    while (nd_is_space(*at))
        at++;
    return at;
}

/* Fails with the line and column of at. */
void nd_scanner_fail(nd_scanner *scanner, const char *at, nd_status st);
/* Says what is at `at` in place of what was wanted, with a hint if it is a common slip. */
void nd_scanner_expected(nd_scanner *scanner, const char *at, const char *wanted);
/* For the bracket at `at`, which goes past max_depth. */
void nd_scanner_too_deep(nd_scanner *scanner, const char *at);

/* Passes over the string whose quote the scanner is at. The caller ends the result with
 * cJSON_free. */
char *nd_scanner_string(nd_scanner *scanner);
