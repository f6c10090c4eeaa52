#include "server/http/headers.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool nd_header_lists(const char *header, const char *word)
{
    while (header) {
        header += strspn(header, " \t,");
        const size_t length = strcspn(header, " \t,;");
        if (length == strlen(word) && !strncasecmp(header, word, length)) return true;
        header = strchr(header, ',');
    }
    return false;
}

bool nd_header_matches(const char *header, const char *tag)
{
    return nd_header_lists(header, "*") || nd_header_lists(header, tag);
}

/* Reads digits if there are any; too many of them saturate. */
static bool read_position(const char **text, uint64_t *out)
{
    if (!isdigit((unsigned char)**text)) return false;
    char *end;
    *out = strtoull(*text, &end, 10);
    *text = end;
    return true;
}

nd_status nd_header_range(const char *header, uint64_t size, nd_range *out)
{
    static const char unit[] = "bytes=";
    *out = (nd_range){.length = size};
    if (!header || strncasecmp(header, unit, strlen(unit))) return nd_ok();

    const char *at = header + strlen(unit);
    uint64_t first = 0, last = UINT64_MAX;
    const bool has_first = read_position(&at, &first);
    if (*at++ != '-') return nd_ok();
    const bool has_last = read_position(&at, &last);
    if (*at || (!has_first && !has_last) || first > last) return nd_ok();

    if (!has_first) {
        first = size - ND_MIN(last, size);
        last = UINT64_MAX;
    }
    if (first >= size)
        return nd_fail(ND_BAD_RANGE, "the range \"%.60s\" holds none of the %" PRIu64 " bytes",
                       header, size);
    *out = (nd_range){true, first, ND_MIN(last, size - 1) - first + 1};
    return nd_ok();
}
