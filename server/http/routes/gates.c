/* /v1/optimizers/NAME/gate, and the way of a step through a gate. */
#include "server/http/routes/gates.h"

#include <inttypes.h>
#include <stdio.h>

#include "server/http/claims.h"
#include "server/http/route.h"
#include "server/optim/optimizer.h"

const nd_argument nd_gate_argument = {"gate", ND_ARGUMENT_INTEGER, .min = 1, .max = UINT32_MAX};

/* The page gets the reply that the work would have had without a gate. */
static void report(const nd_work *work, nd_gate_page *page)
{
    nd_reply reply = {.status = MHD_HTTP_OK};
    const nd_status st = nd_answer_work(work, &reply);
    if (st.code) nd_reply_error(&reply, &st);
    page->status = reply.status;
    snprintf(page->text, sizeof page->text, "%s", reply.json.failed ? "" : reply.json.data);
    nd_reply_free(&reply);
}

nd_status nd_dispatch_gated(nd_request *request, uint32_t number,
                            nd_status (*rehearse)(nd_http_work *work))
{
    nd_gates *gates = &request->client->gates;
    const nd_key key = nd_optimizer_key(request->name, ND_ALONE);
    const char *owner = nd_request_owner(request);
    nd_body_close(&request->body);
    nd_place_await_turn(&request->place);
    if (!nd_gate_has_had(gates, &key, owner, number)) {
        ND_TRY(rehearse(request->work));
        ND_TRY(nd_gate_hold(gates, &key, owner,
                            (nd_gated_work){&request->work->work, number, report}));
        request->work = NULL;
    }
    request->reply.took_effect = true;
    request->reply.status = MHD_HTTP_ACCEPTED;
    nd_text_print(&request->reply.json, "{\"gate\": %" PRIu32 "}", number);
    return nd_ok();
}

static nd_status open_in_turn(nd_request *request)
{
    const nd_key key = nd_optimizer_key(request->name, ND_ALONE);
    nd_mapping page;
    ND_TRY(nd_optimizer_find(request->client, request->name, &(nd_optimizer *){NULL}));
    ND_TRY(nd_gate_open(&request->client->gates, &key, nd_request_owner(request), &page));

    nd_text *json = &request->reply.json;
    nd_text_print(json, "{");
    nd_text_member(json, "socket", request->service->map_socket);
    nd_text_member(json, "ticket", page.ticket);
    nd_text_print(json, "}");
    nd_reply_header(&request->reply, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    return nd_ok();
}

const nd_route nd_gate_routes[] = {
    {"PUT", "/v1/optimizers/{name}/gate", open_in_turn, ND_NO_KEYS},
    {0},
};
