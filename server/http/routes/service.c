/* /healthz, /readyz, /v1/info and /v1/snapshots. Only the last waits for the device or a turn. */
#include <inttypes.h>

#include "server/http/claims.h"
#include "server/http/route.h"

static nd_status answer_health(nd_request *request)
{
    nd_text_print(&request->reply.json, "{\"status\": \"ok\"}");
    return nd_ok();
}

static nd_status answer_ready(nd_request *request)
{
    ND_TRY(nd_service_ready(request->service));
    return answer_health(request);
}

static nd_status answer_info(nd_request *request)
{
    const nd_device *device = request->service->registry->memory.device;
    const nd_account *account = &request->client->heap.account;
    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"version\": \"%s\"", ND_VERSION);
    nd_text_member(json, "backend", nd_backend_name(device->backend));
    nd_text_member(json, "device", device->name);
    nd_text_member(json, "client", request->client->name);
    nd_text_item(json, "\"memory_used\": %" PRIu64, (uint64_t)account->used);
    nd_text_item(json, "\"memory_limit\": %" PRIu64, (uint64_t)account->limit);
    nd_text_member(json, "priority", nd_priority_name(request->client->priority));
    nd_text_item(json, "\"limits\": {");
    request->service->print_limits(nd_request_limits(request), json);
    nd_text_print(json, "}}");
    return nd_ok();
}

/* A save takes the client's turn by itself, and only for a part of its time. */
static nd_status answer_save(nd_request *request)
{
    nd_contents saved;
    nd_request_follow_gates(request);
    ND_TRY(nd_snapshots_save(request->service->snapshots, request->client, &saved));
    ND_TRY(nd_runs_save(request->service->runs, request->client, ND_WITHIN_QUOTA));
    nd_text_print(&request->reply.json,
                  "{\"buffers\": %zu, \"optimizers\": %zu, \"pruners\": %zu, \"bytes\": %" PRIu64
                  "}",
                  saved.buffers, saved.optimizers, saved.pruners, saved.bytes);
    return nd_ok();
}

const nd_route nd_service_routes[] = {
    {"GET", "/healthz", answer_health, .ordering = ND_PROBE},
    {"GET", "/readyz", answer_ready, .ordering = ND_PROBE},
    {"GET", "/v1/info", answer_info, ND_NO_KEYS, ND_UNQUEUED},
    {"POST", "/v1/snapshots", answer_save, ND_NO_KEYS, ND_UNQUEUED},
    {0},
};
