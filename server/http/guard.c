#include "server/http/guard.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static bool origin_is_host(const nd_provenance *from)
{
    const char *authority = strstr(from->origin, "://");
    return authority && from->host && !strcasecmp(authority + strlen("://"), from->host);
}

nd_status nd_guard_origin(const nd_provenance *from)
{
    /* The browser's own verdict holds even where a proxy has rewritten Host. "none" is the user's
     * typing, and "same-site" includes every other port of localhost. */
    const char *site = from->fetch_site;
    if (site && !strcmp(site, "same-origin")) return nd_ok();
    if ((!site || !strcmp(site, "none")) && (!from->origin || origin_is_host(from))) return nd_ok();
    return nd_fail(ND_FORBIDDEN, "a browser sent this for another site, which a daemon without "
                                 "tokens does not serve");
}

/* Copies the host without its port, and without the dot that may end a name. */
static void host_of(const char *authority, char *out, size_t capacity)
{
    size_t length = authority[0] == '[' ? strcspn(++authority, "]") : strcspn(authority, ":");
    if (length && authority[length - 1] == '.') length--;
    snprintf(out, capacity, "%.*s", (int)length, authority);
}

/* Browsers never look up an address, localhost or a name under it. */
static bool cannot_be_rebound(const char *host)
{
    struct in6_addr address;
    const char *dot = strrchr(host, '.');
    return !strcasecmp(dot ? dot + 1 : host, "localhost") ||
           inet_pton(AF_INET, host, &address) == 1 || inet_pton(AF_INET6, host, &address) == 1;
}

nd_status nd_guard_host(const nd_provenance *from, const char *listen)
{
    if (!from->host || !*from->host) return nd_ok();
    char host[NI_MAXHOST], own[NI_MAXHOST];
    host_of(from->host, host, sizeof host);
    if (cannot_be_rebound(host)) return nd_ok();
    host_of(listen, own, sizeof own);
    if (!strcasecmp(host, own)) return nd_ok();
    return nd_fail(ND_FORBIDDEN,
                   "the Host \"%.100s\" is not this daemon's; use localhost, or behind a proxy "
                   "give the daemon tokens or --insecure",
                   host);
}
