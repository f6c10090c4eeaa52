#include "server/http/routes/table.h"

#include <string.h>

const nd_route *const nd_routes[] = {nd_op_routes,        nd_step_routes,
                                     nd_buffer_routes,    nd_job_routes,
                                     nd_optimizer_routes, nd_pruner_routes,
                                     nd_snapshot_routes,  nd_client_routes,
                                     nd_service_routes,   nd_inference_routes,
                                     nd_openapi_routes,   nd_metrics_routes,
                                     nd_status_routes,    NULL};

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

static bool method_matches(const nd_route *route, const char *method)
{
    return !strcmp(route->method, strcmp(method, "HEAD") ? method : "GET");
}

static nd_status refuse(nd_request *request, const char *method)
{
    nd_nearest nearest = {.wanted = request->uri.path};
    nd_text allowed = {0};
    for (size_t i = 0; nd_routes[i]; i++) {
        for (const nd_route *route = nd_routes[i]; route->method; route++) {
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
    for (size_t i = 0; nd_routes[i]; i++) {
        for (const nd_route *route = nd_routes[i]; route->method; route++) {
            open_part name;
            if (!method_matches(route, method) ||
                !path_matches(route->path, request->uri.path, &name))
                continue;
            request->route = route;
            request->name = request->uri.path + name.start;
            request->uri.path[name.start + name.length] = '\0';
            return nd_ok();
        }
    }
    return refuse(request, method);
}
