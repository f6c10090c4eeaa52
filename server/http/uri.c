#include "server/http/uri.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"

static nd_status decode(char *text)
{
    char *out = text;
    for (const char *in = text; *in; in++) {
        if (*in != '%') {
            *out++ = *in;
            continue;
        }
        if (!isxdigit((unsigned char)in[1]) || !isxdigit((unsigned char)in[2]))
            return nd_fail(ND_BAD_REQUEST, "\"%.3s\" in the URL is no escape; write %% as %%25",
                           in);
        const char digits[] = {in[1], in[2], '\0'};
        const long byte = strtol(digits, NULL, 16);
        if (byte == 0) return nd_fail(ND_BAD_REQUEST, "the URL holds a NUL (%%00)");
        *out++ = (char)byte;
        in += 2;
    }
    *out = '\0';
    return nd_ok();
}

/* Ends text at the first separator and returns what follows it, or NULL if there is none. */
static char *split(char *text, char separator)
{
    char *at = strchr(text, separator);
    if (at) *at++ = '\0';
    return at;
}

static nd_status add_item(nd_uri *uri, char *item)
{
    char *value = split(item, '=');
    ND_TRY(decode(item));
    if (value) ND_TRY(decode(value));
    if (nd_uri_get(uri, item))
        return nd_fail(ND_BAD_REQUEST, "the query gives \"%.100s\" twice", item);
    if (uri->query_count == ND_MAX_QUERY_KEYS)
        return nd_fail(ND_BAD_REQUEST, "the query has more than %d keys", ND_MAX_QUERY_KEYS);
    uri->query[uri->query_count++] = (nd_query_item){item, value ? value : ""};
    return nd_ok();
}

nd_status nd_uri_parse(char *target, nd_uri *out)
{
    out->path = target;
    out->query_count = 0;
    char *query = split(target, '?');
    ND_TRY(decode(target));
    for (char *item = query, *rest; item; item = rest) {
        rest = split(item, '&');
        if (*item) ND_TRY(add_item(out, item));
    }
    return nd_ok();
}

const char *nd_uri_get(const nd_uri *uri, const char *key)
{
    for (size_t i = 0; i < uri->query_count; i++)
        if (!strcmp(uri->query[i].key, key)) return uri->query[i].value;
    return NULL;
}

nd_status nd_uri_check_keys(const nd_uri *uri, const char *const *keys)
{
    for (size_t i = 0; i < uri->query_count; i++)
        ND_TRY(nd_check_listed(uri->query[i].key, keys, "query key"));
    return nd_ok();
}
