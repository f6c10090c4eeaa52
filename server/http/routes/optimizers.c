/* /v1/optimizers, all but stepping. Handlers named *_in_turn run in the client's turn. */
#include "server/http/route.h"
#include "server/optim/state_file.h"
#include "server/optim/step.h"

/* Ten tensors, each with the longest name, and a group of its own. */
#define HEADER_BYTES_PER_PARAMETER (8 * ND_KIB)

static const nd_argument paged_argument = {"paged", ND_ARGUMENT_BOOL};

static nd_status get_in_turn(nd_request *request)
{
    nd_optimizer *optimizer;
    ND_TRY(nd_optimizer_find(request->client, request->name, &optimizer));
    nd_reply_tag(&request->reply, nd_optimizer_tag(&optimizer->id));
    nd_optimizer_print(optimizer, &request->reply.json);
    return nd_ok();
}

static nd_status list_in_turn(nd_request *request)
{
    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"optimizers\": [");
    ND_EACH_RESOURCE (item, &request->client->resources, ND_OPTIMIZERS)
        nd_optimizer_print((const nd_optimizer *)item, json);
    nd_text_print(json, "], \"algorithms\": ");
    nd_algorithms_describe(json);
    nd_text_print(json, "}");
    return nd_ok();
}

static nd_status delete_in_turn(nd_request *request)
{
    nd_optimizer *optimizer;
    ND_TRY(nd_optimizer_find(request->client, request->name, &optimizer));
    nd_optimizer_delete(request->client, optimizer);
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_ok();
}

static nd_status withdraw_in_turn(nd_request *request)
{
    nd_scalar worker;
    nd_optimizer *optimizer;
    ND_TRY(nd_request_scalar(request, nd_worker_argument, &worker));
    ND_TRY(nd_optimizer_find(request->client, request->name, &optimizer));
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_worker_withdraw(optimizer, &worker);
}

static void choose_put_status(nd_request *request)
{
    const bool exists = nd_optimizer_peek(request->client, request->name) != NULL;
    request->reply.status = exists ? MHD_HTTP_OK : MHD_HTTP_CREATED;
}

static nd_status begin_define(nd_request *request)
{
    return nd_request_expect_tensors(request, ND_RESIDENT);
}

static nd_status define_in_turn(nd_request *request)
{
    choose_put_status(request);
    nd_definition definition;
    nd_status st =
        nd_definition_read(request->body.json.root, &request->client->heap.records, &definition);
    if (!st.code) st = nd_optimizer_define(request->client, request->name, &definition);
    nd_definition_free(&definition);
    return st.code ? st : get_in_turn(request);
}

static nd_status set_groups_in_turn(nd_request *request)
{
    ND_TRY(nd_optimizer_set_groups(request->client, request->name, request->body.json.root));
    return get_in_turn(request);
}

static nd_status export_in_turn(nd_request *request)
{
    nd_scalar with_parameters;
    nd_format format;
    nd_optimizer *optimizer;
    ND_TRY(nd_request_scalar(request, nd_return_argument, &with_parameters));
    ND_TRY(nd_request_accept(request, ND_FORMAT_SAFETENSORS, &format));
    if (format != ND_FORMAT_SAFETENSORS)
        return nd_fail(ND_NOT_ACCEPTABLE, "an optimizer's state comes only as safetensors");
    ND_TRY(nd_optimizer_find(request->client, request->name, &optimizer));

    nd_state_file file = {0};
    nd_status st = nd_state_file_export(request->client, optimizer, with_parameters.given, &file);
    if (!st.code)
        st = nd_reply_safetensors(&request->reply, request->client, &file.tensors, file.metadata);
    nd_state_file_free(&file);
    return st;
}

static nd_status begin_import(nd_request *request)
{
    nd_scalar paged;
    ND_TRY(nd_request_scalar(request, &paged_argument, &paged));
    /* Whatever could be exported must come back, however many parameters it has. */
    const nd_limits *limits = nd_request_limits(request);
    request->extra_structure = limits->max_buffers * HEADER_BYTES_PER_PARAMETER;
    return nd_request_expect_tensors(request, paged.flag ? ND_PAGED : ND_RESIDENT);
}

static nd_status import_in_turn(nd_request *request)
{
    nd_body *body = &request->body;
    if (body->format != ND_FORMAT_SAFETENSORS)
        return nd_fail(ND_BAD_REQUEST, "this route takes the safetensors file that GET gives");
    nd_scalar paged;
    ND_TRY(nd_request_scalar(request, &paged_argument, &paged));
    choose_put_status(request);
    ND_TRY(nd_state_file_import(request->client, request->name, body->metadata, &body->tensors,
                                paged));
    return get_in_turn(request);
}

const nd_route nd_optimizer_routes[] = {
    {"GET", "/v1/optimizers", list_in_turn, ND_NO_KEYS},
    {"PUT", "/v1/optimizers/{name}", define_in_turn, begin_define, ND_NO_KEYS,
     .subject = ND_ABOUT_OPTIMIZER},
    {"GET", "/v1/optimizers/{name}", get_in_turn, ND_NO_KEYS, .subject = ND_ABOUT_OPTIMIZER},
    {"DELETE", "/v1/optimizers/{name}", delete_in_turn, ND_NO_KEYS, .subject = ND_ABOUT_OPTIMIZER},
    {"PUT", "/v1/optimizers/{name}/groups", set_groups_in_turn, begin_define, ND_NO_KEYS,
     .subject = ND_ABOUT_OPTIMIZER},
    {"DELETE", "/v1/optimizers/{name}/waiting", withdraw_in_turn, ND_KEYS("worker"),
     .subject = ND_ABOUT_OPTIMIZER},
    {"GET", "/v1/optimizers/{name}/state", export_in_turn, ND_KEYS("return"),
     .subject = ND_ABOUT_OPTIMIZER},
    {"PUT", "/v1/optimizers/{name}/state", import_in_turn, begin_import, ND_KEYS("paged"),
     .subject = ND_ABOUT_OPTIMIZER},
    {0},
};
