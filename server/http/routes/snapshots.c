/* /v1/snapshots. A save takes the client's turn by itself, and only for a part of its time. */
#include <inttypes.h>

#include "server/http/route.h"

static nd_status answer_save(nd_request *request)
{
    nd_contents saved;
    ND_TRY(nd_snapshots_save(request->service->snapshots, request->client, &saved));
    nd_text_print(&request->reply.json,
                  "{\"buffers\": %zu, \"optimizers\": %zu, \"pruners\": %zu, \"bytes\": %" PRIu64
                  "}",
                  saved.buffers, saved.optimizers, saved.pruners, saved.bytes);
    return nd_ok();
}

const nd_route nd_snapshot_routes[] = {
    {"POST", "/v1/snapshots", answer_save, ND_NO_KEYS, ND_UNQUEUED},
    {0},
};
