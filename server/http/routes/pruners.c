/* /v1/pruners. Whatever carries tensors is a call of one of the pruner's ops. */
#include "server/http/routes/ops.h"
#include "server/prune/pruner.h"

static nd_status get_in_turn(nd_request *request)
{
    nd_pruner *pruner;
    ND_TRY(nd_pruner_find(request->client, request->name, &pruner));
    nd_pruner_print(pruner, &request->reply.json);
    return nd_ok();
}

static nd_status list_in_turn(nd_request *request)
{
    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"pruners\": [");
    ND_EACH_RESOURCE (item, &request->client->resources, ND_PRUNERS)
        nd_pruner_print((const nd_pruner *)item, json);
    nd_text_print(json, "]}");
    return nd_ok();
}

static nd_status delete_in_turn(nd_request *request)
{
    nd_pruner *pruner;
    ND_TRY(nd_pruner_find(request->client, request->name, &pruner));
    nd_resources_remove(&request->client->resources, &pruner->resource);
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_ok();
}

static nd_status begin(nd_request *request, nd_placement placement)
{
    ND_TRY(nd_begin_call(request, request->route->op, request->name));
    return nd_request_expect_tensors(request, placement);
}

static nd_status begin_call(nd_request *request)
{
    return begin(request, ND_RESIDENT);
}

/* Gradients are read once, so a body that would crowd the quota can as well wait in host memory. */
static nd_status begin_gradients(nd_request *request)
{
    const nd_heap *heap = &request->client->heap;
    const bool crowds = request->length > nd_account_room(&heap->account) / 2 &&
                        request->length <= nd_heap_paged_room(heap);
    return begin(request, crowds ? ND_PAGED : ND_RESIDENT);
}

const nd_route nd_pruner_routes[] = {
    {"GET", "/v1/pruners", list_in_turn, ND_NO_KEYS},
    {"GET", "/v1/pruners/{name}", get_in_turn, ND_NO_KEYS, .subject = ND_ABOUT_PRUNER},
    {"DELETE", "/v1/pruners/{name}", delete_in_turn, ND_NO_KEYS, .subject = ND_ABOUT_PRUNER},
    {"PUT", "/v1/pruners/{name}", nd_answer_call, begin_call, .ordering = ND_QUEUED,
     .subject = ND_ABOUT_PRUNER, .op = &nd_pruner_define_op},
    {"POST", "/v1/pruners/{name}/gradients", nd_answer_call, begin_gradients, .ordering = ND_QUEUED,
     .subject = ND_ABOUT_PRUNER, .op = &nd_pruner_gradients_op},
    {"POST", "/v1/pruners/{name}/prune", nd_answer_call, begin_call, .ordering = ND_QUEUED,
     .subject = ND_ABOUT_PRUNER, .op = &nd_pruner_prune_op},
    {"POST", "/v1/pruners/{name}/solve", nd_answer_call, begin_call, .ordering = ND_QUEUED,
     .subject = ND_ABOUT_PRUNER, .op = &nd_pruner_solve_op},
    {"POST", "/v1/pruners/{name}/terms", nd_answer_call, begin_call, .ordering = ND_QUEUED,
     .subject = ND_ABOUT_PRUNER, .op = &nd_pruner_terms_op},
    {0},
};
