/* The values of the standard headers that numd honours. A header that is absent is NULL. */
#pragma once

#include "common/status.h"

/* Whether a comma-separated header lists word, as Prefer lists respond-async. */
bool nd_header_lists(const char *header, const char *word);
/* Whether an If-Match or If-None-Match header names the entity tag, or is "*". */
bool nd_header_matches(const char *header, const char *tag);

typedef struct {
    bool partial;
    uint64_t offset, length;
} nd_range;

/* The part of size bytes that a Range header asks for. As HTTP prescribes, anything but one
 * well-formed byte range means the whole; one that starts past the end is bad_range. */
nd_status nd_header_range(const char *header, uint64_t size, nd_range *out);
