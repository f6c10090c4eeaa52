/* A large tensor goes up in pieces, into a temporary that is renamed once it is whole. So the
 * buffer it replaces is untouched until then, whatever becomes of this process. */
#include <inttypes.h>
#include <stdio.h>

#include "clients/c/buffers.h"
#include "clients/c/request.h"
#include "clients/c/staging.h"
#include "clients/c/stripes.h"
#include "clients/c/tensor.h"
#include "clients/c/tensor_list.h"

typedef struct {
    numd_client *client;
    const char *name;
    const numd_tensor *tensor;
    nd_matrix_packing packing;
    nd_meter meter;
} upload;

static void add_spec_to_query(nd_text *target, const numd_tensor *tensor)
{
    nd_target_query(target, "", "dtype", "", numd_dtype_name(tensor->dtype));
    const nd_spec spec = nd_spec_of(tensor);
    nd_target_query(target, "", "shape", "", nd_shape_show(&spec.shape).text);
}

/* A PUT whose query describes tensor. Its body is empty so far. */
static nd_request put_request(const char *name, const numd_tensor *tensor)
{
    nd_request request = nd_buffer_request("PUT", name);
    add_spec_to_query(&request.target, tensor);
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
    ND_CLIENT_TRY(nd_request_stage(client, &request));
    nd_meter_finish(client, &meter);
    return NUMD_OK;
}

/* The piece is packed as it is sent. */
static numd_status send_packed(const upload *up, nd_request *request, uint64_t offset)
{
    nd_encoder_tensor tensor = nd_memory_tensor(NULL, up->tensor);
    tensor.packing = up->packing;
    nd_target_query(&request->target, "", "triangle", "", nd_packing_name(up->packing));
    add_spec_to_query(&request->target, up->tensor);
    nd_status st = nd_encoder_open(nd_memory_source(), &request->encoder);
    if (!st.code) {
        nd_encoder_add_range(request->encoder, &tensor, offset, request->length);
        st = nd_encoder_status(request->encoder);
    }
    const numd_status status =
        st.code ? nd_error_adopt(st, NUMD_INVALID) : nd_request_send(up->client, request);
    nd_text_free(&request->target);
    nd_encoder_close(request->encoder);
    return status;
}

static numd_status send_piece(void *context, int connection, uint64_t offset, uint64_t length)
{
    upload *up = context;
    nd_request request = nd_buffer_request("PATCH", up->name);
    nd_text_print(&request.target, "?offset=%" PRIu64, offset);
    request.connection = connection;
    request.content_type = ND_FORMAT_RAW;
    request.length = length;
    request.meter = &up->meter;
    if (up->packing) return send_packed(up, &request, offset);
    request.body = (const char *)up->tensor->data + offset;
    return nd_request_stage(up->client, &request);
}

static numd_status fill(numd_client *client, const char *name, const numd_tensor *tensor,
                        nd_matrix_packing packing)
{
    nd_request create = put_request(name, tensor);
    nd_text_print(&create.target, "&zeros=true&ttl=%d", ND_TEMPORARY_SECONDS);
    create.once = true; /* a late first copy would wipe the pieces */
    ND_CLIENT_TRY(nd_request_send(client, &create));

    const nd_spec spec = nd_spec_of(tensor);
    upload up = {client, name, tensor, packing, {.total = nd_triangles_of(&spec, packing).bytes}};
    ND_CLIENT_TRY(nd_stripes_run(client, 0, up.meter.total, send_piece, &up));
    return nd_meter_conclude(client, &up.meter);
}

numd_status nd_temporary_upload(numd_client *client, const numd_tensor *tensor,
                                nd_matrix_packing packing, nd_temporary *out)
{
    ND_CLIENT_TRY(nd_temporary_name(out));
    const numd_status status = fill(client, out->name, tensor, packing);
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
    const uint64_t bytes = numd_tensor_bytes(tensor);
    ND_CLIENT_TRY(nd_prepare_staging(client, bytes));
    if (nd_worth_striping(client, bytes) && !nd_stages_whole(client, bytes)) {
        ND_CLIENT_TRY(try_name(client, name));
        ND_CLIENT_TRY(nd_temporary_upload(client, tensor, ND_UNPACKED, &temporary));
    }
    if (!temporary.name[0]) return put_whole(client, name, tensor);

    const numd_status status = commit(client, &temporary, name);
    if (status) nd_temporary_discard(client, &temporary);
    return status;
}
