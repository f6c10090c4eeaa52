/* A request's target, split first and then percent-decoded once. libmicrohttpd's own decoding
 * would cut a name at %00 and turn a query's + into a space. */
#pragma once

#include "common/status.h"

enum { ND_MAX_QUERY_KEYS = 48 };

typedef struct {
    const char *key, *value;
} nd_query_item;

/* Points into the target that it was parsed from. */
typedef struct {
    char *path;
    nd_query_item query[ND_MAX_QUERY_KEYS];
    size_t query_count;
} nd_uri;

/* Decodes target in place. Bad escapes, NUL and repeated keys are refused. */
nd_status nd_uri_parse(char *target, nd_uri *out);
/* NULL if the key is absent, "" if it has no value. */
const char *nd_uri_get(const nd_uri *uri, const char *key);
/* Refuses any key but these, which end with NULL. */
nd_status nd_uri_check_keys(const nd_uri *uri, const char *const *keys);
