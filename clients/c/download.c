/* A download asks for the buffer's first bytes, which is all of a small one. Their reply tells the
 * dtype, the shape and the version; the rest then comes in ranges of that same version. */
#include <inttypes.h>
#include <stdio.h>

#include "clients/c/buffers.h"
#include "clients/c/matrices.h"
#include "clients/c/request.h"
#include "clients/c/staging.h"
#include "clients/c/stripes.h"
#include "clients/c/tensor.h"

#define OPENING_BYTES (4 * ND_MIB)
#define WHOLE UINT64_MAX
#define STRIPED_ATTEMPTS 3

typedef struct {
    numd_client *client;
    const char *name;
    numd_tensor tensor;
    bool allocates; /* otherwise tensor is the caller's, and the buffer must match it */
    nd_matrix_packing packing;
    nd_triangles triangles; /* of tensor, once it is known */
    char if_match[16 + sizeof((nd_reply_head *)0)->etag];
    nd_meter meter;
    uint64_t room; /* that a staging area should have for the opening reply */
} download;

/* One request's share of the tensor. The opening one is the one that starts at 0. */
typedef struct {
    download *down;
    uint64_t at, end; /* in the bytes that travel */
} range;

static numd_status make_room(download *down, const nd_spec *found)
{
    if (down->allocates) {
        numd_tensor_free(&down->tensor);
        down->tensor = nd_tensor_of(found);
        return numd_tensor_alloc(&down->tensor);
    }
    const nd_spec wanted = nd_spec_of(&down->tensor);
    if (nd_spec_equal(found, &wanted)) return NUMD_OK;
    return nd_error_raise(NUMD_INVALID, "buffer \"%s\" is %s %s, but the destination is %s %s",
                          down->name, nd_dtype_name(found->dtype),
                          nd_shape_show(&found->shape).text, nd_dtype_name(wanted.dtype),
                          nd_shape_show(&wanted.shape).text);
}

static numd_status begin_range(void *context, const nd_reply_head *head)
{
    range *part = context;
    download *down = part->down;
    const bool partial = head->status == 206;
    if (part->at > 0)
        return partial ? NUMD_OK : nd_error_raise(NUMD_BAD_REPLY, "the server ignored a Range");

    nd_spec spec = {0};
    ND_CLIENT_TRY(nd_reply_head_spec(head, &spec));
    ND_CLIENT_TRY(make_room(down, &spec));
    if (down->packing)
        ND_CLIENT_TRY(nd_error_adopt(nd_check_packable(&spec.shape), NUMD_BAD_REPLY));
    down->triangles = nd_triangles_of(&spec, down->packing);
    down->meter.total = down->triangles.bytes;
    part->end = partial ? ND_MIN(part->end, down->meter.total) : down->meter.total;
    if (partial && !head->etag[0])
        return nd_error_raise(NUMD_BAD_REPLY, "the server sent a range without an ETag");
    snprintf(down->if_match, sizeof down->if_match, "If-Match: %s", head->etag);
    return NUMD_OK;
}

static nd_status write_unpacked(void *cursor, const void *bytes, size_t length)
{
    char **next = cursor;
    *next = mempcpy(*next, bytes, length);
    return nd_ok();
}

static numd_status write_range(void *context, const void *bytes, size_t length)
{
    range *part = context;
    if (length > part->end - part->at)
        return nd_error_raise(NUMD_BAD_REPLY, "the server sent more bytes than were asked for");
    const nd_triangles *triangles = &part->down->triangles;
    char *next = (char *)part->down->tensor.data + nd_unpacked_offset(triangles, part->at);
    nd_unpack(triangles, part->at, bytes, length, write_unpacked, &next);
    part->at += length;
    return NUMD_OK;
}

/* Only a range that is not packed asks to be staged. */
static void *place_of_range(void *context, uint64_t *length)
{
    range *part = context;
    char *place = (char *)part->down->tensor.data + part->at;
    *length = part->end - part->at;
    part->at = part->end;
    return *length ? place : NULL;
}

static numd_status fetch_range(range *part, int connection)
{
    download *down = part->down;
    char header[64];
    snprintf(header, sizeof header, "Range: bytes=%" PRIu64 "-%" PRIu64, part->at, part->end - 1);
    nd_request request = nd_buffer_request("GET", down->name);
    if (down->packing)
        nd_target_query(&request.target, "", "triangle", "", nd_packing_name(down->packing));
    request.connection = connection;
    request.accept = ND_FORMAT_RAW;
    request.headers[0] = part->end == WHOLE ? NULL : header;
    request.headers[1] = part->at == 0 ? NULL : down->if_match;
    request.meter = &down->meter;
    request.receiver = (nd_receiver){part, begin_range, write_range, place_of_range};
    if (!down->packing) request.reply_bytes = part->at == 0 ? down->room : part->end - part->at;
    ND_CLIENT_TRY(nd_request_stage(down->client, &request));
    if (part->at == part->end) return NUMD_OK;
    return nd_error_raise(NUMD_BAD_REPLY, "the server sent fewer bytes than were asked for");
}

static numd_status fetch_piece(void *context, int connection, uint64_t offset, uint64_t length)
{
    range part = {context, offset, offset + length};
    return fetch_range(&part, connection);
}

static numd_status attempt(download *down, uint64_t opening_bytes)
{
    range opening = {down, 0, opening_bytes};
    down->meter.done = 0;
    ND_CLIENT_TRY(fetch_range(&opening, 0));
    const uint64_t rest = down->meter.total - opening.end;
    ND_CLIENT_TRY(nd_prepare_staging(down->client, down->meter.total));
    if (!down->packing && nd_stages_whole(down->client, rest))
        ND_CLIENT_TRY(fetch_piece(down, 0, opening.end, rest));
    else if (rest)
        ND_CLIENT_TRY(
            nd_stripes_run(down->client, opening.end, down->meter.total, fetch_piece, down));
    nd_meter_finish(down->client, &down->meter);
    return NUMD_OK;
}

/* Chooses how many bytes to ask for first, or WHOLE. A buffer of unknown size is not worth a new
 * staging area, but it may as well use one that is there. */
static uint64_t plan_opening(download *down, uint64_t known_bytes)
{
    const numd_client *client = down->client;
    if (!nd_is_near(client)) return client->connections > 1 ? OPENING_BYTES : WHOLE;
    if (down->allocates) {
        down->room = ND_MIN(client->areas[0].bytes, ND_WHOLE_BYTES);
        return ND_MAX(down->room, ND_STAGED_BYTES);
    }
    down->room = nd_stages_whole(client, known_bytes) ? known_bytes : 0;
    return down->room ? WHOLE : ND_STAGED_BYTES;
}

/* One plain request is the last resort. It always sees one version, it needs no further
 * connection, and it can fetch an empty tensor, which has no range. */
static numd_status fetch(download *down)
{
    const uint64_t known_bytes = down->allocates ? 0 : numd_tensor_bytes(&down->tensor);
    down->meter.inbound = true;
    ND_CLIENT_TRY(nd_prepare_staging(down->client, known_bytes));
    const uint64_t opening_bytes = plan_opening(down, known_bytes);
    for (int i = 0; i < STRIPED_ATTEMPTS && opening_bytes != WHOLE; i++) {
        const numd_status status = attempt(down, opening_bytes);
        if (nd_error_is(status, ND_BAD_RANGE) || nd_error_is(status, ND_BUSY)) break;
        if (!nd_error_is(status, ND_CHANGED)) return status;
    }
    return attempt(down, WHOLE);
}

numd_status nd_download(numd_client *client, const char *name, nd_matrix_packing packing,
                        numd_tensor *out)
{
    download down = {.client = client, .name = name, .allocates = true, packing};
    const numd_status status = fetch(&down);
    if (!status && packing == ND_PACKED_SYMMETRIC)
        nd_mirror_lower(&down.tensor, client->connections);
    if (status)
        numd_tensor_free(&down.tensor);
    else
        *out = down.tensor;
    return status;
}

numd_status numd_get(numd_client *client, const char *name, numd_tensor *out)
{
    ND_REQUIRE(out);
    *out = (numd_tensor){0};
    ND_CLIENT_TRY(nd_buffer_check(client, name));
    return nd_download(client, name, ND_UNPACKED, out);
}

numd_status numd_get_into(numd_client *client, const char *name, const numd_tensor *into)
{
    ND_CLIENT_TRY(nd_buffer_check(client, name));
    ND_CLIENT_TRY(nd_tensor_check(into));
    download down = {.client = client, .name = name, .tensor = *into};
    return fetch(&down);
}
