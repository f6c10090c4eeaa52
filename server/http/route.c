#include "server/http/route.h"

#include <string.h>

nd_protocol nd_protocol_of(const char *target)
{
    const bool is_v2 = !strncmp(target, "/v2", 3) && strchr("/?", target[3]);
    return is_v2 ? ND_INFERENCE_PROTOCOL : ND_NATIVE_PROTOCOL;
}

/* The part of a path that a pattern leaves open. */
typedef struct {
    size_t start, length;
} open_part;

static bool path_matches(const char *pattern, const char *path, open_part *out)
{
    const size_t fixed = strcspn(pattern, "*{");
    if (strncmp(pattern, path, fixed)) return false;
    const char *rest = pattern + fixed;
    *out = (open_part){fixed, *rest ? strcspn(path + fixed, *rest == '*' ? "" : "/") : 0};
    return !strcmp(rest + strcspn(rest, "/"), path + fixed + out->length);
}

const nd_route *nd_route_for(const nd_service *service, const char *method, const char *path)
{
    for (const nd_route *const *rows = service->routes; *rows; rows++)
        for (const nd_route *route = *rows; route->method; route++)
            if (!strcmp(route->method, method) && path_matches(route->path, path, &(open_part){0}))
                return route;
    return NULL;
}

static nd_status refuse(nd_request *request, const char *method)
{
    nd_nearest nearest = {.wanted = request->uri.path};
    nd_text allowed = {0};
    for (const nd_route *const *rows = request->service->routes; *rows; rows++) {
        for (const nd_route *route = *rows; route->method; route++) {
            nd_nearest_offer(&nearest, route->path);
            if (path_matches(route->path, request->uri.path, &(open_part){0}))
                nd_text_print(&allowed, "%s%s", allowed.length ? ", " : "", route->method);
        }
    }
    if (!allowed.data) return nd_nearest_refuse(&nearest, ND_NOT_FOUND, "route");

    nd_reply_header(&request->reply, MHD_HTTP_HEADER_ALLOW, "%s", allowed.data);
    const nd_status st = nd_fail(ND_METHOD_NOT_ALLOWED, "%.100s takes %s, not %.20s",
                                 request->uri.path, allowed.data, method);
    nd_text_free(&allowed);
    return st;
}

nd_status nd_route_find(nd_request *request, const char *method)
{
    char *path = request->uri.path;
    open_part name;
    request->route = nd_route_for(request->service, strcmp(method, "HEAD") ? method : "GET", path);
    if (!request->route || !path_matches(request->route->path, path, &name))
        return refuse(request, method);
    request->name = path + name.start;
    path[name.start + name.length] = '\0';
    return nd_ok();
}

nd_status nd_route_check_name(const nd_route *route, const char *name)
{
    switch (route->subject) {
    case ND_ABOUT_BUFFER: return nd_check_buffer_name(name);
    case ND_ABOUT_OPTIMIZER: return nd_check_label(name, "optimizer");
    case ND_ABOUT_PRUNER: return nd_check_label(name, "pruner");
    default: return nd_ok();
    }
}

nd_status nd_route_check_query(const nd_route *route, const nd_uri *uri)
{
    const char *keys[ND_MAX_QUERY_KEYS + 1] = {0}, **next = keys;
    if (!route->keys && !route->arguments) return nd_ok();
    for (size_t i = 0; route->keys && route->keys[i]; i++)
        *next++ = route->keys[i];
    for (size_t i = 0; route->arguments && route->arguments[i]; i++)
        *next++ = route->arguments[i]->name;
    return nd_uri_check_keys(uri, keys);
}
