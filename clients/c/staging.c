#include "clients/c/staging.h"

#include <inttypes.h>
#include <stdio.h>

#include "clients/c/parallel.h"
#include "common/clock.h"

#define SMALLEST_AREA (4 * ND_MIB)
#define LARGEST_AREA (256 * ND_MIB)
/* A daemon that was not near is asked again after this long. */
#define PAUSE_SECONDS 30
#define SWEEP_SECONDS 1

/* ---- Areas ---- */

static uint64_t limit_of(const cJSON *offer)
{
    int64_t limit = 0;
    nd_reply_integer(cJSON_GetObjectItemCaseSensitive(offer, "limits"), "host", &limit);
    return ND_MIN((uint64_t)ND_MAX(limit, 0), LARGEST_AREA);
}

/* Replaces the connection's area. An offer that cannot be mapped shows that the daemon is not near,
 * whereas a refusal shows only that it has no room at present. */
static numd_status renew_area(numd_client *client, int connection, uint64_t bytes)
{
    nd_area *area = &client->areas[connection];
    nd_area_close(area);
    nd_json offer = {0};
    nd_request request = {connection, "POST", .accept = ND_FORMAT_JSON, .body = "", .json = &offer};
    nd_text_print(&request.target, "/v1/staging?bytes=%" PRIu64, bytes);
    const numd_status status = nd_request_send(client, &request);
    if (!status) client->largest_area = nd_area_open(offer.root, area) ? limit_of(offer.root) : 0;
    nd_json_free(&offer);
    return status;
}

/* There are four sizes to each doubling, so that growing requests need few new areas. */
static uint64_t roomy(uint64_t bytes)
{
    uint64_t step = SMALLEST_AREA;
    while (8 * step < bytes)
        step *= 2;
    return nd_round_up((int64_t)bytes, (int64_t)step);
}

/* Returns NULL if the connection cannot have so large an area. The tensors are then sent, and that
 * request reports any failure which lasts. */
static nd_area *find_area(numd_client *client, int connection, uint64_t bytes, uint64_t largest)
{
    nd_area *area = &client->areas[connection];
    nd_area_close_if_gone(area);
    if (area->bytes < bytes) renew_area(client, connection, ND_MIN(roomy(bytes), largest));
    if (area->bytes < bytes) return NULL;
    nd_area_widen(area, bytes);
    return area;
}

numd_status nd_prepare_staging(numd_client *client, uint64_t bytes)
{
    if (!client->may_stage) return NUMD_OK;
    const double now = nd_now();
    if (now >= client->next_sweep) {
        for (int i = 0; i < ND_MAX_CONNECTIONS; i++)
            nd_area_close_if_gone(&client->areas[i]);
        client->next_sweep = now + SWEEP_SECONDS;
    }
    if (bytes < ND_STAGED_BYTES || nd_is_near(client) || now < client->next_probe) return NUMD_OK;
    /* Mapping an area is the only sure test. A small one costs a distant daemon little. */
    const numd_status status = renew_area(client, 0, SMALLEST_AREA);
    if (status == NUMD_CONNECTION) return status;
    if (!nd_is_near(client)) client->next_probe = now + PAUSE_SECONDS;
    return NUMD_OK;
}

/* ---- Requests ---- */

/* Gives the body's tensors in their order. Their handles are their data. */
static bool get_tensor(const nd_request *request, size_t index, nd_encoder_range *out)
{
    if (request->encoder) return nd_encoder_get_range(request->encoder, index, out);
    *out = (nd_encoder_range){request->body, 0, request->length};
    return index == 0 && request->content_type == ND_FORMAT_RAW && request->length > 0;
}

/* Returns where the body's tensors end in an area, and copies them there unless it is NULL. */
static uint64_t lay_out(const nd_request *request, nd_area *area, int threads)
{
    uint64_t end = 0;
    nd_encoder_range tensor;
    for (size_t i = 0; get_tensor(request, i, &tensor); i++) {
        const uint64_t at = nd_area_align(end);
        if (area)
            nd_parallel_copy(threads, nd_area_range(area, at, tensor.length),
                             (const char *)tensor.handle + tensor.offset, tensor.length);
        end = at + tensor.length;
    }
    return end;
}

static void count_progress(const nd_request *request, bool inbound, uint64_t bytes)
{
    nd_meter *meter = request->meter;
    if (meter && !meter->is_manual && meter->inbound == inbound) meter->done += bytes;
}

static numd_status receive_from(nd_area *area, uint64_t at, const nd_request *request, int threads)
{
    const nd_receiver *receiver = &request->receiver;
    void *place;
    for (uint64_t length;
         receiver->next_place && (place = receiver->next_place(receiver->context, &length));) {
        const char *tensor = nd_area_range(area, at, length);
        if (!tensor)
            return nd_error_raise(NUMD_BAD_REPLY,
                                  "the reply's tensors lie outside its staging area");
        nd_parallel_copy(threads, place, tensor, length);
        count_progress(request, true, length);
        at = nd_area_align(at + length);
    }
    return NUMD_OK;
}

/* Leaves the request as it is, so that it can still be sent. */
static numd_status send_through(numd_client *client, nd_area *area, const nd_request *request,
                                nd_reply_head *head)
{
    char extent_header[48];
    const uint64_t extent = lay_out(request, area, client->connections);
    const nd_text *header = request->encoder ? nd_encoder_text(request->encoder) : NULL;
    if (extent && request->meter) {
        count_progress(request, false, request->length - (header ? header->length : 0));
        /* Until the request has left, cancelling is sure to keep it from taking effect. */
        ND_CLIENT_TRY(nd_meter_check(client, request));
    }
    nd_request staged = *request;
    staged.target = (nd_text){.failed = request->target.failed};
    nd_text_append(&staged.target, request->target.data, request->target.length);
    staged.head = head;
    staged.once = true; /* the first attempt's reply may be overwriting the inputs */
    staged.staging_headers[0] = area->header;
    if (extent) {
        snprintf(extent_header, sizeof extent_header, "X-Numd-Staged-Bytes: %" PRIu64, extent);
        staged.staging_headers[1] = extent_header;
        staged.encoder = NULL;
        staged.body = header ? header->data : "";
        staged.length = header ? header->length : 0;
    }
    ND_CLIENT_TRY(nd_request_send(client, &staged));
    return head->is_staged ? receive_from(area, head->staged_at, request, client->connections)
                           : NUMD_OK;
}

/* Returns NULL if the request is better sent. */
static nd_area *area_for(numd_client *client, const nd_request *request)
{
    const uint64_t largest = client->largest_area;
    if (largest == 0) return NULL;
    if (request->encoder && (request->content_type != ND_FORMAT_SAFETENSORS ||
                             !nd_encoder_has_only_ranges(request->encoder)))
        return NULL;
    const uint64_t extent = lay_out(request, NULL, 0);
    const uint64_t bytes = ND_MAX(extent, ND_MIN(request->reply_bytes, largest));
    if (bytes < ND_STAGED_BYTES || bytes > largest) return NULL;
    return find_area(client, request->connection, bytes, largest);
}

numd_status nd_request_stage(numd_client *client, nd_request *request)
{
    nd_area *area = area_for(client, request);
    if (!area) return nd_request_send(client, request);

    nd_reply_head head = {0};
    const numd_status status = send_through(client, area, request, &head);
    /* The area is gone, or it may be taking the very room that the request lacks. */
    const bool is_hindered =
        nd_is_crowded(status) || (status == NUMD_REFUSED && numd_error_detail("staging", 0));
    /* Unless the daemon has answered, it may yet write to the area. */
    if (is_hindered || (status && status != NUMD_REFUSED)) nd_area_close(area);
    const bool may_repeat = !request->once && !request->encoder;
    if (is_hindered || (status == NUMD_CONNECTION && !head.status && may_repeat))
        return nd_request_send(client, request);
    if (request->head) *request->head = head;
    nd_text_free(&request->target);
    return status;
}
