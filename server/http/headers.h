/* The values of the standard headers that numd honours. A header that is absent is NULL. */
#pragma once

#include "common/status.h"

/* Whether a comma-separated header lists word, as Prefer lists respond-async. */
bool nd_header_lists(const char *header, const char *word);

/* Whether an If-Match or If-None-Match header holds "*" or entity tags, and nothing else. */
bool nd_header_is_tag_list(const char *header);
/* Whether such a header has "*" or the tag, which is in its quotes, or is empty for none. Only the
 * second counts the header's weak tags. */
bool nd_header_matches(const char *header, const char *tag);
bool nd_header_matches_weakly(const char *header, const char *tag);

typedef struct {
    bool partial;
    uint64_t offset, length;
} nd_range;

/* The part of size bytes that a Range header asks for. As HTTP prescribes, anything but one
 * well-formed byte range means the whole; one that starts past the end is bad_range. */
nd_status nd_header_range(const char *header, uint64_t size, nd_range *out);
