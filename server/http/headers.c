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

typedef struct {
    const char *text; /* "*", or a tag in its quotes */
    size_t length;
    bool weak;
} listed_tag;

/* Moves *list past its next item. False at the end, where **list is NUL, or at a malformed item. */
static bool read_tag(const char **list, listed_tag *out)
{
    *list += strspn(*list, " \t,");
    const bool weak = !strncmp(*list, "W/\"", 3);
    const char *first = weak ? *list + 2 : *list;
    const char *last = *first == '"' ? strchr(first + 1, '"') : *first == '*' ? first : NULL;
    if (!last) return false;
    const char *rest = last + 1 + strspn(last + 1, " \t");
    if (*rest && *rest != ',') return false;
    *out = (listed_tag){first, (size_t)(last + 1 - first), weak};
    *list = rest;
    return true;
}

bool nd_header_is_tag_list(const char *header)
{
    bool any = false;
    for (listed_tag item; read_tag(&header, &item);)
        any = true;
    return any && !*header;
}

static bool has_tag(const char *header, const char *tag, bool weakly)
{
    for (listed_tag item; read_tag(&header, &item);) {
        const bool same = item.length == strlen(tag) && !strncmp(item.text, tag, item.length);
        if (*item.text == '*' || (same && (weakly || !item.weak))) return true;
    }
    return false;
}

bool nd_header_matches(const char *header, const char *tag)
{
    return has_tag(header, tag, false);
}

bool nd_header_matches_weakly(const char *header, const char *tag)
{
    return has_tag(header, tag, true);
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
