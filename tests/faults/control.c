/* The routes under /test, by which a test works the hooks. A connection has a thread to itself, and
 * one that has used these is spared from then on, so it can watch while others' calls fail. */
#include <inttypes.h>

#include "server/http/route.h"
#include "server/http/server.h"
#include "tests/faults/faults.h"

__typeof__(nd_route_find) __wrap_nd_route_find, __real_nd_route_find;

static nd_status arm(nd_request *request)
{
    static const nd_argument at = {"at", ND_ARGUMENT_INTEGER, .max = INT32_MAX};
    static const nd_argument lasting = {"lasting", ND_ARGUMENT_BOOL};
    nd_scalar number, lasts;
    ND_TRY(nd_request_scalar(request, &at, &number));
    ND_TRY(nd_request_scalar(request, &lasting, &lasts));
    nd_text_quote(&request->reply.json, faults_first() ? faults_first() : "");
    faults_arm(number.integer, lasts.flag);
    return nd_ok();
}

static nd_status print_ledger(nd_request *request)
{
    const nd_memory *memory = &request->service->registry->memory;
    nd_text_print(&request->reply.json,
                  "{\"total\": %" PRIu64 ", \"host\": %" PRIu64 ", \"paged\": %" PRIu64
                  ", \"blocks\": %" PRId64 "}",
                  (uint64_t)memory->total.used, (uint64_t)memory->host.used,
                  (uint64_t)memory->paged.used, faults_device_blocks());
    return nd_ok();
}

static nd_status list_routes(nd_request *request)
{
    nd_text *json = &request->reply.json;
    nd_text_print(json, "[");
    for (size_t i = 0; nd_routes[i]; i++)
        for (const nd_route *route = nd_routes[i]; route->method; route++)
            nd_text_item(json, "\"%s %s\"", route->method, route->path);
    nd_text_print(json, "]");
    return nd_ok();
}

static nd_status break_device(nd_request *request)
{
    faults_break_device();
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_ok();
}

static nd_status print_waits(nd_request *request)
{
    const faults_wait_counts counts = faults_count_waits();
    nd_text_print(&request->reply.json, "{\"waits\": %" PRId64 ", \"flights\": %" PRId64 "}",
                  counts.waits, counts.flights);
    return nd_ok();
}

static nd_status hold_flights(nd_request *request)
{
    faults_hold_flights(nd_uri_get(&request->uri, "release") == NULL);
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_ok();
}

static const nd_route controls[] = {
    {"POST", "/test/arm", arm, .ordering = ND_PROBE}, /* replies with what failed before */
    {"GET", "/test/ledger", print_ledger, .ordering = ND_PROBE},
    {"GET", "/test/routes", list_routes, .ordering = ND_PROBE},
    {"GET", "/test/waits", print_waits, .ordering = ND_PROBE},
    {"POST", "/test/hold", hold_flights, .ordering = ND_PROBE},
    {"POST", "/test/break", break_device, .ordering = ND_PROBE},
};

nd_status __wrap_nd_route_find(nd_request *request, const char *method)
{
    for (size_t i = 0; i < ND_COUNT(controls); i++) {
        if (strcmp(request->uri.path, controls[i].path)) continue;
        faults_spare_thread();
        request->route = &controls[i];
        return nd_ok();
    }
    return __real_nd_route_find(request, method);
}
