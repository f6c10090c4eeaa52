/* /v1/staging. */
#include <inttypes.h>

#include "server/core/areas.h"
#include "server/http/route.h"

enum { HOST, DEVICE };

// clang-format off
static const nd_argument
    bytes_argument = {"bytes", ND_ARGUMENT_INTEGER, .min = 1, .max = 0x1p48,
                      .doc = "the least that the area is to hold", .absence = ND_REQUIRED},
    memory_argument = {"memory", ND_ARGUMENT_CHOICE,
                       .choices = (const char *const[]){[HOST] = "host", [DEVICE] = "device", NULL},
                       .doc = "where the area lies"};
// clang-format on

static nd_status offer_area(nd_request *request)
{
    nd_scalar bytes, memory;
    ND_TRY(nd_request_scalar(request, &bytes_argument, &bytes));
    ND_TRY(nd_request_scalar(request, &memory_argument, &memory));
    if (!bytes.given) return nd_fail(ND_BAD_ARGUMENT, "a staging area needs ?bytes=SIZE");

    nd_heap *heap = &request->client->heap;
    const nd_device *device = heap->memory->device;
    const bool on_device = memory.choice == DEVICE;
    nd_mapping mapping;
    ND_TRY(nd_area_offer(heap, on_device, (uint64_t)bytes.integer, &mapping));

    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"id\": \"%s\"", mapping.slab.text);
    nd_text_item(json, "\"bytes\": %" PRIu64, mapping.slab_bytes);
    nd_text_member(json, "kind", (on_device ? device : nd_serial_cpu())->shared_kind);
    nd_text_member(json, "socket", request->service->map_socket);
    nd_text_member(json, "ticket", mapping.ticket);
    nd_text_member(json, "device_uuid", device->uuid);
    /* Tensors that would pass --max-body in one request may still fit in stripes. */
    const uint64_t max_body = nd_request_limits(request)->max_body;
    const uint64_t of_host = nd_areas_limit(heap, false), of_device = nd_areas_limit(heap, true);
    nd_text_item(json, "\"limits\": {\"host\": %" PRIu64 ", \"device\": %" PRIu64 "}}",
                 ND_MIN(of_host, max_body), ND_MIN(of_device, max_body));
    request->reply.status = MHD_HTTP_CREATED;
    return nd_ok();
}

const nd_route nd_staging_routes[] = {
    {"POST", "/v1/staging", offer_area, ND_ARGUMENTS(&bytes_argument, &memory_argument),
     .ordering = ND_UNQUEUED},
    {0},
};
