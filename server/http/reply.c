#include "server/http/reply.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/parse.h"
#include "server/core/transfer.h"
#include "server/http/staged.h"

/* Content that cannot be longer than this goes out in one write with its headers; the rest is
 * streamed in pieces of this size. */
#define PIECE_BYTES (256 * ND_KIB)

/* A body that comes from an encoder, or is a long text. It may outlive its request, so it holds
 * everything that it reads. */
struct nd_content {
    nd_format format;
    nd_client *client;
    nd_text text;
    nd_encoder *encoder;
    nd_holdings tensors;
    nd_reader reader;
    nd_area *area;       /* taken, since a tensor may lie there */
    nd_capture *capture; /* held, if the tensors are its own; the source reads it */
    nd_capture_source source;
    bool streaming;  /* and so counted among the client's open requests */
    uint64_t unsent; /* or MHD_SIZE_UNKNOWN */
    nd_meter sent;
    nd_charged_reply charge;
};

void nd_reply_header(nd_reply *reply, const char *name, const char *format, ...)
{
    char value[256];
    va_list values;
    va_start(values, format);
    vsnprintf(value, sizeof value, format, values);
    va_end(values);
    nd_text_append(&reply->headers, name, strlen(name) + 1);
    nd_text_append(&reply->headers, value, strlen(value) + 1);
}

void nd_reply_tag(nd_reply *reply, nd_tag tag)
{
    nd_reply_header(reply, MHD_HTTP_HEADER_ETAG, "%s", tag.text);
    nd_reply_header(reply, MHD_HTTP_HEADER_VARY, MHD_HTTP_HEADER_ACCEPT);
}

void nd_print_spec(nd_text *out, const nd_spec *spec)
{
    nd_text_item(out, "\"dtype\": \"%s\", \"shape\": %s", nd_dtype_name(spec->dtype),
                 nd_shape_show(&spec->shape).text);
}

/* ---- Charging ---- */

static void refund(nd_charged_reply *charge)
{
    if (!charge->client) return;
    nd_account_refund(&charge->client->heap.host, charge->bytes);
    charge->client->long_replies--;
    nd_client_drop(charge->client);
    *charge = (nd_charged_reply){0};
}

nd_status nd_reply_charge(nd_reply *reply, nd_client *client, bool is_read)
{
    const nd_content *content = reply->content;
    const uint64_t bytes = content ? nd_encoder_footprint(content->encoder) +
                                         content->tensors.capacity * sizeof(nd_block *)
                                   : reply->json.length;
    if (bytes <= PIECE_BYTES) return nd_ok();

    /* The memory is in use already, so it is charged even if the reply is then refused. */
    nd_account *host = &client->heap.host;
    const bool may_refuse = client->long_replies++ > 0 && is_read;
    nd_status st = may_refuse ? nd_account_charge(host, bytes) : nd_ok();
    if (st.code || !may_refuse) nd_account_overdraw(host, bytes);
    reply->charge = (nd_charged_reply){nd_client_hold(client), bytes};
    nd_status_locate(&st, "earlier replies have yet to be read");
    return st;
}

/* ---- Content ---- */

static void release_content(nd_content *content)
{
    nd_text_free(&content->text);
    nd_encoder_close(content->encoder);
    nd_reader_close(&content->reader);
    nd_holdings_trim(&content->tensors, 0);
    nd_area_give_back(content->area);
    nd_capture_drop(content->capture);
    if (content->streaming) content->client->requests--;
    refund(&content->charge);
    nd_client_drop(content->client);
    *content = (nd_content){0};
}

static void free_content(void *content)
{
    if (content) release_content(content);
    free(content);
}

nd_status nd_reply_content(nd_reply *reply, nd_client *client, nd_format format, nd_encoder **out)
{
    nd_content *content = reply->content = malloc(sizeof *content);
    if (!content) return nd_no_host_memory();
    *content = (nd_content){.format = format, .client = nd_client_hold(client)};
    ND_TRY(
        nd_encoder_open((nd_tensor_source){&content->reader, nd_reader_read}, &content->encoder));
    *out = content->encoder;
    return nd_ok();
}

nd_status nd_reply_hold(nd_reply *reply, const char *name, const nd_tensor *tensor,
                        nd_encoder_tensor *out)
{
    *out = (nd_encoder_tensor){name, tensor->spec, tensor->block};
    ND_TRY(nd_holdings_add(&reply->content->tensors, nd_block_hold(tensor->block)));
    return nd_reader_prepare(&reply->content->reader, tensor->block);
}

nd_status nd_reply_member(nd_reply *reply, const char *name, const nd_tensor *tensor)
{
    nd_encoder *encoder = reply->content->encoder;
    nd_encoder_tensor held;
    ND_TRY(nd_reply_hold(reply, NULL, tensor, &held));
    nd_encoder_quote(encoder, name);
    nd_encoder_print(encoder, ": ");
    nd_encoder_add_tensor(encoder, ND_FORMAT_JSON, &held);
    return nd_ok();
}

nd_status nd_reply_bytes(nd_reply *reply, nd_client *client, const nd_tensor *tensor,
                         nd_matrix_packing packing, uint64_t offset, uint64_t length)
{
    nd_encoder *encoder;
    nd_encoder_tensor held;
    ND_TRY(nd_reply_content(reply, client, ND_FORMAT_RAW, &encoder));
    ND_TRY(nd_reply_hold(reply, NULL, tensor, &held));
    held.packing = packing;
    nd_encoder_add_range(encoder, &held, offset, length);

    const nd_shape *shape = &tensor->spec.shape;
    nd_text dims = {0};
    for (int i = 0; i < shape->rank; i++)
        nd_text_print(&dims, "%s%" PRId64, i ? "," : "", shape->dims[i]);
    const nd_status st = nd_text_status(&dims);
    nd_reply_header(reply, "X-Numd-Dtype", "%s", nd_dtype_name(tensor->spec.dtype));
    if (dims.data) nd_reply_header(reply, "X-Numd-Shape", "%s", dims.data);
    nd_text_free(&dims);
    return st;
}

nd_status nd_reply_tensor(nd_reply *reply, nd_client *client, nd_format format, const char *name,
                          const nd_tensor *tensor)
{
    if (format == ND_FORMAT_RAW)
        return nd_reply_bytes(reply, client, tensor, ND_UNPACKED, 0, tensor->block->bytes);
    nd_encoder *encoder;
    nd_encoder_tensor held;
    ND_TRY(nd_reply_content(reply, client, format, &encoder));
    ND_TRY(nd_reply_hold(reply, name, tensor, &held));
    if (format == ND_FORMAT_SAFETENSORS)
        nd_encoder_add_safetensors(encoder, &held, 1, NULL);
    else
        nd_encoder_add_tensor(encoder, format, &held);
    return nd_ok();
}

nd_status nd_reply_safetensors(nd_reply *reply, nd_client *client, const nd_operands *tensors,
                               const char *const *metadata)
{
    nd_encoder *encoder;
    ND_TRY(nd_reply_content(reply, client, ND_FORMAT_SAFETENSORS, &encoder));
    nd_encoder_tensor *held = calloc(tensors->count + 1, sizeof *held);
    if (!held) return nd_no_host_memory();
    nd_status st = nd_ok();
    for (size_t i = 0; i < tensors->count && !st.code; i++) {
        const nd_named_operand *item = &tensors->items[i];
        st = nd_reply_hold(reply, item->name, &item->operand.tensor, &held[i]);
        held[i].packing = item->operand.packing;
    }
    if (!st.code) nd_encoder_add_safetensors(encoder, held, tensors->count, metadata);
    free(held);
    return st;
}

nd_status nd_reply_capture(nd_reply *reply, nd_client *client, nd_capture *capture,
                           const nd_encoder_tensor *tensors, size_t count,
                           const char *const *metadata)
{
    nd_content *content = reply->content = malloc(sizeof *content);
    if (!content) return nd_no_host_memory();
    *content = (nd_content){ND_FORMAT_SAFETENSORS, nd_client_hold(client),
                            .capture = nd_capture_hold(capture), .source = {capture}};
    ND_TRY(
        nd_encoder_open((nd_tensor_source){&content->source, nd_capture_read}, &content->encoder));
    nd_encoder_add_safetensors(content->encoder, tensors, count, metadata);
    return nd_ok();
}

static nd_status refuse_json(uint64_t max_json)
{
    return nd_fail(
        ND_TOO_LARGE,
        "as JSON the reply is too long for the limit of %s (--max-json); ask for "
        "application/x-npy or application/x-safetensors with Accept, or under /v2 for binary_data",
        nd_size_show(max_json).text);
}

nd_status nd_reply_validate(nd_format format, const nd_spec *spec, uint64_t max_json,
                            uint64_t *planned)
{
    if (format == ND_FORMAT_NPY && spec->dtype == ND_BF16)
        return nd_fail(ND_NOT_ACCEPTABLE, ".npy has no bf16; ask for application/x-safetensors");
    if (format != ND_FORMAT_JSON) return nd_ok();
    /* A name may be escaped to twice its length. */
    const uint64_t data = nd_json_tensor_bounds(spec).most, key = 2 * ND_MAX_BUFFER_NAME;
    if (data > max_json || *planned + data + key > max_json) return refuse_json(max_json);
    *planned += data + key;
    return nd_ok();
}

/* It is too late to refuse work that took effect. Its tensors were validated beforehand, so only
 * the names and shapes around them can pass the limit. */
static uint64_t json_limit(const nd_reply *reply, uint64_t max_json)
{
    return reply->took_effect ? UINT64_MAX : max_json;
}

nd_status nd_reply_measure_json(nd_reply *reply, uint64_t max_json, uint64_t *length)
{
    max_json = json_limit(reply, max_json);
    ND_TRY(nd_encoder_measure(reply->content->encoder, max_json, length));
    return *length > max_json ? refuse_json(max_json) : nd_ok();
}

/* ---- Making the response ---- */

static ssize_t stream_content(void *context, uint64_t position, char *dst, size_t capacity)
{
    nd_content *content = context;
    /* A body of unknown length is asked for once more after its end, which released it. */
    if (!content->sent.add) return MHD_CONTENT_READER_END_OF_STREAM;
    size_t length = content->text.length ? ND_MIN(capacity, content->unsent) : 0;
    if (length) memcpy(dst, content->text.data + position, length);
    if (content->encoder && nd_encoder_read(content->encoder, dst, capacity, &length).code)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    if (content->unsent != MHD_SIZE_UNKNOWN) content->unsent -= length;
    const bool ends = length < capacity || content->unsent == 0;
    content->sent.add(content->sent.context, length, ends);
    /* Before the last bytes leave, so that the caller's next request finds the memory free. */
    if (ends) release_content(content);
    return length ? (ssize_t)length : MHD_CONTENT_READER_END_OF_STREAM;
}

/* Takes over the reply's content and its charge, unless it returns NULL. */
static struct MHD_Response *respond_in_pieces(nd_reply *reply, uint64_t length)
{
    nd_content *content = reply->content;
    content->unsent = length;
    content->charge = reply->charge;
    reply->charge = (nd_charged_reply){0};
    struct MHD_Response *response = MHD_create_response_from_callback(
        length, PIECE_BYTES, stream_content, content, free_content);
    if (response) reply->content = NULL;
    return response;
}

/* A long text goes in pieces only so that the watchdog sees the reader's pace. */
static struct MHD_Response *respond_with_long_text(nd_reply *reply, nd_meter sent)
{
    free_content(reply->content);
    reply->content = reply->json.failed ? NULL : malloc(sizeof *reply->content);
    if (!reply->content) return NULL;
    *reply->content = (nd_content){.text = reply->json, .sent = sent};
    reply->json = (nd_text){0};
    return respond_in_pieces(reply, reply->content->text.length);
}

/* Takes over the text. */
static struct MHD_Response *respond_with_text(nd_text *text, nd_meter sent)
{
    struct MHD_Response *response =
        text->failed
            ? NULL
            : MHD_create_response_from_buffer(text->length, text->data, MHD_RESPMEM_MUST_FREE);
    if (response) {
        sent.add(sent.context, text->length, false);
        *text = (nd_text){0};
    }
    nd_text_free(text);
    return response;
}

void nd_reply_take_area(nd_reply *reply, nd_area *area)
{
    if (reply->content && !reply->content->capture)
        reply->content->area = area;
    else
        nd_area_give_back(area);
}

static nd_status stage_content(nd_reply *reply)
{
    uint64_t offset;
    ND_TRY(nd_stage_reply(reply->content->area, reply->content->encoder, &offset));
    if (offset == ND_NOT_STAGED) return nd_ok();
    nd_reply_header(reply, "X-Numd-Staged-At", "%" PRIu64, offset);
    nd_reply_header(reply, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    return nd_ok();
}

static nd_status respond_with_content(nd_reply *reply, uint64_t max_json, struct MHD_Response **out)
{
    nd_content *content = reply->content;
    ND_TRY(nd_encoder_status(content->encoder));
    if (content->area) ND_TRY(stage_content(reply));
    nd_length_bounds length = nd_encoder_bounds(content->encoder);
    if (content->format == ND_FORMAT_JSON && content->tensors.count && length.most > max_json) {
        if (length.least <= max_json)
            ND_TRY(nd_encoder_measure(content->encoder, max_json, &length.least));
        if (length.least > max_json) return refuse_json(max_json);
        length.most = length.least;
    }

    if (length.most <= PIECE_BYTES) {
        nd_text text = {0};
        nd_status st = nd_text_reserve(&text, length.most)
                           ? nd_encoder_read(content->encoder, text.data, length.most, &text.length)
                           : nd_no_host_memory();
        if (!st.code) *out = respond_with_text(&text, content->sent);
        nd_text_free(&text);
        return st;
    }
    content->streaming = true;
    content->client->requests++;
    *out = respond_in_pieces(reply, length.least == length.most ? length.most : MHD_SIZE_UNKNOWN);
    return nd_ok();
}

void nd_reply_error(nd_reply *reply, const nd_status *error)
{
    nd_text *json = &reply->json;
    nd_text_free(json);
    reply->media_type = NULL;
    nd_text_print(json,
                  reply->flat_error ? "{\"code\": \"%s\", \"error\": "
                                    : "{\"error\": {\"code\": \"%s\", \"message\": ",
                  nd_code_name(error->code));
    nd_text_quote(json, error->message);
    for (size_t i = 0; i < ND_COUNT(error->details) && error->details[i].key; i++)
        nd_text_item(json, "\"%s\": %" PRId64, error->details[i].key, error->details[i].value);
    if (reply->error_members.length && !reply->error_members.failed)
        nd_text_item(json, "%s", reply->error_members.data);
    nd_text_print(json, reply->flat_error ? "}" : "}}");
    reply->status = nd_code_http_status(error->code);
    if (error->code == ND_BUSY || error->code == ND_UNAVAILABLE)
        nd_reply_header(reply, MHD_HTTP_HEADER_RETRY_AFTER, "1");
}

static bool add_headers(struct MHD_Response *response, const nd_text *headers)
{
    bool added = !headers->failed;
    for (size_t at = 0; added && at < headers->length;) {
        const char *name = headers->data + at, *value = name + strlen(name) + 1;
        added = MHD_add_response_header(response, name, value) == MHD_YES;
        at = (size_t)(value - headers->data) + strlen(value) + 1;
    }
    return added;
}

struct MHD_Response *nd_reply_finish(nd_reply *reply, nd_status outcome, uint64_t max_json,
                                     nd_meter sent, unsigned *http_status)
{
    struct MHD_Response *response = NULL;
    nd_format format = ND_FORMAT_NONE;
    if (!outcome.code && reply->content) {
        format = reply->content->format;
        reply->content->sent = sent;
        outcome = respond_with_content(reply, json_limit(reply, max_json), &response);
    }
    if (outcome.code == ND_OUT_OF_MEMORY && reply->took_effect) {
        nd_reply_free(reply);
        return NULL;
    }
    if (outcome.code) nd_reply_error(reply, &outcome);
    if (outcome.code || format == ND_FORMAT_NONE) {
        format = reply->json.length ? ND_FORMAT_JSON : ND_FORMAT_NONE;
        if (reply->json.length && !reply->media_type) nd_text_append(&reply->json, "\n", 1);
        response = reply->json.length > PIECE_BYTES ? respond_with_long_text(reply, sent)
                                                    : respond_with_text(&reply->json, sent);
    }

    if (format != ND_FORMAT_NONE)
        nd_reply_header(reply, MHD_HTTP_HEADER_CONTENT_TYPE, "%s",
                        reply->media_type ? reply->media_type : nd_format_media_type(format));
    if (response && !add_headers(response, &reply->headers)) {
        MHD_destroy_response(response);
        response = NULL;
    }
    *http_status = reply->status ? reply->status : MHD_HTTP_OK;
    nd_reply_free(reply);
    return response;
}

void nd_reply_free(nd_reply *reply)
{
    nd_text_free(&reply->headers);
    nd_text_free(&reply->json);
    nd_text_free(&reply->error_members);
    free_content(reply->content);
    refund(&reply->charge);
    *reply = (nd_reply){0};
}
