#include "server/http/request.h"

#include <poll.h>
#include <strings.h>

#include "common/parse.h"

const char *nd_request_header(const nd_request *request, const char *name)
{
    return MHD_lookup_connection_value(request->connection, MHD_HEADER_KIND, name);
}

nd_status nd_request_scalar(const nd_request *request, const nd_argument *argument, nd_scalar *out)
{
    const char *text = nd_uri_get(&request->uri, argument->name);
    *out = argument->fallback;
    return text ? nd_argument_from_text(argument, text, out) : nd_ok();
}

const nd_limits *nd_request_limits(const nd_request *request)
{
    return &request->service->registry->limits;
}

int nd_connection_socket(struct MHD_Connection *connection)
{
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

static bool has_hung_up(void *connection)
{
    return poll(&(struct pollfd){nd_connection_socket(connection), POLLRDHUP}, 1, 0) > 0;
}

nd_waiter nd_request_waiter(const nd_request *request)
{
    return (nd_waiter){has_hung_up, request->connection};
}

void nd_request_take_turn(nd_request *request)
{
    nd_place_take(&request->place, &request->client->queue);
    nd_place_await_turn(&request->place);
}

nd_status nd_request_take_area(nd_request *request)
{
    const char *id = nd_request_header(request, "X-Numd-Staging");
    return id ? nd_area_take(&request->client->heap, id, &request->area) : nd_ok();
}

static nd_status find_staged_data(const nd_request *request, nd_staged_data *out)
{
    const char *text = nd_request_header(request, "X-Numd-Staged-Bytes");
    int64_t bytes = 0;
    if (!text) return nd_ok();
    if (!request->area)
        return nd_fail(ND_BAD_REQUEST,
                       "X-Numd-Staged-Bytes needs X-Numd-Staging, to name the area");
    const uint64_t most = nd_area_bytes(request->area);
    if (nd_parse_integer(text, &bytes).code || (uint64_t)bytes > most)
        return nd_fail(ND_BAD_REQUEST,
                       "X-Numd-Staged-Bytes must be from 0 to the area's %zu, not \"%.40s\"",
                       (size_t)most, text);
    *out = (nd_staged_data){request->area, (uint64_t)bytes};
    return nd_ok();
}

/* options has what the route decides, and gets the rest from the request. */
static nd_status expect_body(nd_request *request, nd_body_options options)
{
    const char *encoding = nd_request_header(request, MHD_HTTP_HEADER_CONTENT_ENCODING);
    if (encoding && strcasecmp(encoding, "identity"))
        return nd_fail(ND_BAD_REQUEST, "the body is encoded as %.40s; send it as it is", encoding);
    if (nd_request_header(request, MHD_HTTP_HEADER_CONTENT_RANGE))
        return nd_fail(ND_BAD_REQUEST, "a body cannot have a Content-Range; to write a part of a "
                                       "buffer, PATCH it with ?offset=BYTES");
    const char *type = nd_request_header(request, MHD_HTTP_HEADER_CONTENT_TYPE);
    options.heap = &request->client->heap;
    options.limits = nd_request_limits(request);
    options.structure = options.limits->max_structure + request->extra_structure;
    if (request->may_be_host_call) options.hosted_bytes = options.limits->max_host_call;
    options.length = request->length;
    options.uri = &request->uri;
    if (options.declared == ND_FORMAT_NONE) options.declared = nd_format_from_media_type(type);
    if (options.plain && options.declared != ND_FORMAT_NONE && options.declared != ND_FORMAT_RAW)
        return nd_fail(ND_BAD_REQUEST, "this route takes raw bytes, not %.60s", type);
    ND_TRY(find_staged_data(request, &request->body.staged));
    return nd_body_open(&request->body, &options);
}

nd_status nd_request_expect_tensors(nd_request *request, nd_placement placement)
{
    return expect_body(request, (nd_body_options){.placement = placement});
}

nd_status nd_request_expect_bytes(nd_request *request, nd_triangles triangles, uint64_t offset)
{
    return expect_body(
        request, (nd_body_options){.placement = ND_RESIDENT, .plain = true, triangles, offset});
}

nd_status nd_request_expect_inference(nd_request *request, nd_placement placement,
                                      uint64_t header_length)
{
    const nd_format format = header_length ? ND_FORMAT_INFERENCE : ND_FORMAT_JSON;
    return expect_body(request, (nd_body_options){.placement = placement,
                                                  .declared = format,
                                                  .header_length = header_length});
}

nd_status nd_request_accept(const nd_request *request, nd_format otherwise, nd_format *out)
{
    ND_TRY(nd_format_from_accept(nd_request_header(request, MHD_HTTP_HEADER_ACCEPT), out));
    if (*out == ND_FORMAT_NONE) *out = otherwise;
    if (*out == ND_FORMAT_NONE) *out = ND_FORMAT_JSON;
    return nd_ok();
}
