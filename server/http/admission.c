#include "server/http/admission.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "server/http/headers.h"
#include "server/http/route.h"

/* What a client may have open however many others have: enough for one striped transfer. */
#define FAIR_REQUESTS 8

/* ---- Web pages ---- */

static bool origin_is_host(const char *origin, const char *host)
{
    const char *authority = strstr(origin, "://");
    return authority && host && !strcasecmp(authority + strlen("://"), host);
}

static nd_status check_origin(const nd_request *request, const char *host)
{
    const char *origin = nd_request_header(request, MHD_HTTP_HEADER_ORIGIN);
    /* The browser's own verdict holds even where a proxy has rewritten Host. "none" is the user's
     * typing, and "same-site" includes every other port of localhost. */
    const char *site = nd_request_header(request, "Sec-Fetch-Site");
    if (site && !strcmp(site, "same-origin")) return nd_ok();
    if ((!site || !strcmp(site, "none")) && (!origin || origin_is_host(origin, host)))
        return nd_ok();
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

/* A site that points its own name at loopback shares the daemon's origin, and only Host tells. */
static nd_status check_host(const char *header, const char *listen)
{
    if (!header || !*header) return nd_ok();
    char host[NI_MAXHOST], own[NI_MAXHOST];
    host_of(header, host, sizeof host);
    if (cannot_be_rebound(host)) return nd_ok();
    host_of(listen, own, sizeof own);
    if (!strcasecmp(host, own)) return nd_ok();
    return nd_fail(ND_FORBIDDEN,
                   "the Host \"%.100s\" is not this daemon's; use localhost, or behind a proxy "
                   "give the daemon tokens or --insecure",
                   host);
}

nd_status nd_admission_guard(const nd_request *request)
{
    const nd_service *service = request->service;
    if (nd_access_has_tokens(service->access)) return nd_ok();
    const char *host = nd_request_header(request, MHD_HTTP_HEADER_HOST);
    if (service->loopback) ND_TRY(check_host(host, service->loopback));

    /* Following a link to a route that has no client changes nothing, and tells the site nothing.
     */
    const bool link = request->route && request->route->ordering == ND_PROBE &&
                      nd_header_lists(nd_request_header(request, "Sec-Fetch-Dest"), "document");
    return link ? nd_ok() : check_origin(request, host);
}

/* ---- Callers ---- */

static const char *bearer_token(const char *authorization)
{
    static const char scheme[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme))) return NULL;
    const char *token = authorization + strlen(scheme);
    return token + strspn(token, " ");
}

nd_status nd_admission_identify(nd_request *request)
{
    const char *token = bearer_token(nd_request_header(request, MHD_HTTP_HEADER_AUTHORIZATION));
    const nd_status st =
        nd_access_identify(request->service->access, token,
                           nd_request_header(request, "X-Numd-Client"), &request->caller);
    if (st.code != ND_UNAUTHORIZED) return st;
    nd_reply_free(&request->reply); /* Allow would tell which routes there are */
    nd_reply_header(&request->reply, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer realm=\"numd\"");
    request->closes = true;
    return st;
}

nd_status nd_admission_authorize(const nd_request *request)
{
    const nd_caller *caller = &request->caller;
    if (caller->role == ND_MONITOR && request->route->ordering != ND_MONITORING)
        return nd_fail(ND_FORBIDDEN, "the client \"%s\" is a monitor, and may not use this route",
                       caller->name);
    if (request->route->ordering == ND_ADMINISTRATIVE && caller->role != ND_ADMIN)
        return nd_fail(ND_FORBIDDEN, "this route is for admins, and the client \"%s\" is not one",
                       caller->name);
    return nd_ok();
}

nd_status nd_admission_enter(nd_request *request)
{
    nd_service *service = request->service;
    const nd_limits *limits = nd_request_limits(request);
    const char *name = request->caller.name;
    ND_TRY(nd_snapshots_check(service->snapshots, name));
    ND_TRY(nd_registry_client(service->registry, name, &request->client));
    const unsigned requests = ++request->client->requests;
    if (requests > FAIR_REQUESTS &&
        nd_watchdog_count_busy(service->watchdog) > limits->busy_connections) {
        /* Keeping the connection would mean reading the body, and there is no memory for that. */
        request->closes = true;
        return nd_fail(ND_BUSY,
                       "as many requests are open as --host-memory allows for, and this client has "
                       "%u of them; finish some, or read their replies",
                       requests - 1);
    }
    if (requests > limits->max_client_connections)
        return nd_fail(ND_BUSY, "this client has %zu requests open (--max-client-connections)",
                       (size_t)limits->max_client_connections);
    nd_client_set_terms(request->client, &request->caller.terms);

    /* Idle connections must not keep out its requests, nor the steps that wait beside those. */
    const size_t most_extra = limits->max_client_connections + request->client->jobs.deferral_limit;
    bool keep;
    const nd_status st = nd_watch_claim(request->watch, name, most_extra, &keep);
    request->closes |= !keep;
    return st;
}
