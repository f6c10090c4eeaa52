/* A large tensor goes up in pieces, into a temporary that is renamed once it is whole. So the
 * buffer it replaces is untouched until then, whatever becomes of this process. */
#include <inttypes.h>
#include <stdio.h>

#include "clients/c/buffers.h"
#include "clients/c/request.h"
#include "clients/c/stripes.h"
#include "clients/c/tensor.h"

typedef struct {
    numd_client *client;
    const char *name;
    const char *bytes;
    nd_meter meter;
} upload;

/* A PUT whose query describes tensor. Its body is empty so far. */
static nd_request put_request(const char *name, const numd_tensor *tensor)
{
    nd_request request = nd_buffer_request("PUT", name);
    nd_text_print(&request.target, "?dtype=%s&shape=%%5B", numd_dtype_name(tensor->dtype));
    for (int i = 0; i < tensor->rank; i++)
        nd_text_print(&request.target, "%s%" PRId64, i ? "," : "", tensor->shape[i]);
    nd_text_print(&request.target, "%%5D");
    request.body = "";
    return request;
}

static numd_status put_whole(numd_client *client, const char *name, const numd_tensor *tensor)
{
    nd_meter meter = {.total = numd_tensor_bytes(tensor)};
    nd_request request = put_request(name, tensor);
    request.content_type = ND_FORMAT_RAW;
    if (meter.total) request.body = tensor->data;
    request.length = meter.total;
    request.meter = &meter;
    ND_CLIENT_TRY(nd_request_send(client, &request));
    nd_meter_finish(client, &meter);
    return NUMD_OK;
}

static numd_status send_piece(void *context, int connection, uint64_t offset, uint64_t length)
{
    upload *up = context;
    nd_request request = nd_buffer_request("PATCH", up->name);
    nd_text_print(&request.target, "?offset=%" PRIu64, offset);
    request.connection = connection;
    request.content_type = ND_FORMAT_RAW;
    request.body = up->bytes + offset;
    request.length = length;
    request.meter = &up->meter;
    return nd_request_send(up->client, &request);
}

static numd_status fill(numd_client *client, const char *name, const numd_tensor *tensor)
{
    nd_request create = put_request(name, tensor);
    nd_text_print(&create.target, "&zeros=true&ttl=%d", ND_TEMPORARY_SECONDS);
    create.once = true; /* a late first copy would wipe the pieces */
    ND_CLIENT_TRY(nd_request_send(client, &create));

    upload up = {client, name, tensor->data, {.total = numd_tensor_bytes(tensor)}};
    ND_CLIENT_TRY(nd_stripes_run(client, 0, up.meter.total, send_piece, &up));
    if (up.meter.cancelled) return nd_error_raise(NUMD_CANCELLED, "the transfer was cancelled");
    nd_meter_finish(client, &up.meter);
    return NUMD_OK;
}

bool nd_is_crowded(numd_status status)
{
    return nd_error_is(status, ND_QUOTA_EXCEEDED) || nd_error_is(status, ND_OUT_OF_MEMORY) ||
           nd_error_is(status, ND_BUSY) || nd_error_is(status, ND_TOO_LARGE);
}

numd_status nd_temporary_upload(numd_client *client, const numd_tensor *tensor, nd_temporary *out)
{
    ND_CLIENT_TRY(nd_temporary_name(out));
    const numd_status status = fill(client, out->name, tensor);
    if (status) nd_temporary_discard(client, out);
    return nd_is_crowded(status) ? NUMD_OK : status;
}

static numd_status commit(numd_client *client, const nd_temporary *temporary, const char *name)
{
    char body[sizeof temporary->name + 16];
    nd_request request = nd_buffer_request("PUT", name);
    nd_text_print(&request.target, "?move=true");
    request.content_type = ND_FORMAT_JSON;
    request.body = body;
    request.length = snprintf(body, sizeof body, "{\"buffer\": \"%s\"}", temporary->name);
    request.once = true; /* a repeat would report that the temporary is missing */
    return nd_request_send(client, &request);
}

/* So that a bad name is refused before the tensor has travelled, not after. */
static numd_status try_name(numd_client *client, const char *name)
{
    numd_tensor present;
    const numd_status status = numd_describe(client, name, &present);
    return nd_error_is(status, ND_NOT_FOUND) ? NUMD_OK : status;
}

numd_status numd_put(numd_client *client, const char *name, const numd_tensor *tensor)
{
    ND_CLIENT_TRY(nd_buffer_check(client, name));
    ND_CLIENT_TRY(nd_tensor_check(tensor));
    nd_temporary temporary = {0};
    if (nd_worth_striping(client, numd_tensor_bytes(tensor))) {
        ND_CLIENT_TRY(try_name(client, name));
        ND_CLIENT_TRY(nd_temporary_upload(client, tensor, &temporary));
    }
    if (!temporary.name[0]) return put_whole(client, name, tensor);

    const numd_status status = commit(client, &temporary, name);
    if (status) nd_temporary_discard(client, &temporary);
    return status;
}
