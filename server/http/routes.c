#include "server/http/routes.h"

#include <string.h>

static const nd_route *const resources[] = {nd_op_routes, nd_buffer_routes, nd_job_routes,
                                            nd_service_routes};

/* *name is where the pattern's "*" begins in path, or NULL. */
static bool path_matches(const char *pattern, const char *path, const char **name)
{
    const char *star = strchr(pattern, '*');
    *name = NULL;
    if (!star) return !strcmp(pattern, path);
    if (strncmp(pattern, path, star - pattern)) return false;
    *name = path + (star - pattern);
    return true;
}

static bool method_matches(const nd_route *route, const char *method)
{
    return !strcmp(route->method, strcmp(method, "HEAD") ? method : "GET");
}

static nd_status refuse(nd_request *request, const char *method)
{
    nd_nearest nearest = {.wanted = request->uri.path};
    nd_text allowed = {0};
    for (size_t i = 0; i < ND_COUNT(resources); i++) {
        for (const nd_route *route = resources[i]; route->method; route++) {
            nd_nearest_offer(&nearest, route->path);
            if (path_matches(route->path, request->uri.path, &request->name))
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
    for (size_t i = 0; i < ND_COUNT(resources); i++) {
        for (const nd_route *route = resources[i]; route->method; route++) {
            if (!method_matches(route, method) ||
                !path_matches(route->path, request->uri.path, &request->name))
                continue;
            request->route = route;
            return nd_ok();
        }
    }
    return refuse(request, method);
}
