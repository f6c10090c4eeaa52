#include "clients/c/exchange.h"

#include "clients/c/staging.h"

/* libcurl sends a body of up to this size in one write with the headers, if it has it whole. */
#define SHORT_BODY_BYTES (32 * ND_KIB)

static nd_status attach_body(nd_request *request, nd_encoder *encoder, nd_text *whole)
{
    if (!encoder) {
        request->content_type = ND_FORMAT_JSON;
        request->body = "{}";
        request->length = 2;
        return nd_ok();
    }
    const nd_length_bounds bounds = nd_encoder_bounds(encoder);
    request->length = bounds.most;
    if (bounds.least != bounds.most)
        ND_TRY(nd_encoder_measure(encoder, UINT64_MAX, &request->length));
    if (request->length > SHORT_BODY_BYTES) {
        request->encoder = encoder;
        return nd_ok();
    }
    if (!nd_text_reserve(whole, request->length)) return nd_no_host_memory();
    request->body = whole->data;
    return nd_encoder_read(encoder, whole->data, request->length, &whole->length);
}

typedef struct {
    nd_decoder *decoder;
    const nd_tensor_list *tensors; /* as the decoder has declared them */
    size_t staged;                 /* so many of them have been taken from an area */
} reply;

static numd_status feed_reply(void *context, const void *bytes, size_t length)
{
    const reply *in = context;
    return nd_error_adopt(nd_decoder_feed(in->decoder, bytes, length), NUMD_BAD_REPLY);
}

static void *next_place(void *context, uint64_t *length)
{
    reply *in = context;
    while (in->staged < in->tensors->count) {
        const numd_tensor *tensor = &in->tensors->items[in->staged++].tensor;
        *length = numd_tensor_bytes(tensor);
        if (*length) return tensor->data;
    }
    return NULL;
}

static numd_status parse_results(const cJSON *metadata, nd_json *out)
{
    const char *results = nd_reply_string(metadata, "numd");
    if (!results) return nd_error_raise(NUMD_BAD_REPLY, "the daemon's reply holds only tensors");
    nd_text text = {0};
    nd_text_print(&text, "%s", results);
    if (!text.failed) return nd_reply_parse(&text, out);
    nd_text_free(&text);
    return nd_error_no_memory();
}

static numd_status receive_tensors(numd_client *client, nd_request *request,
                                   nd_tensor_list *outputs)
{
    nd_list_filler filler = {.list = outputs};
    nd_decoder_options options = {.format = ND_FORMAT_SAFETENSORS,
                                  .length = ND_UNKNOWN_LENGTH,
                                  .limits = ND_DEFAULT_WIRE_LIMITS,
                                  .sink = nd_list_filler_sink(&filler)};
    options.limits.allows_packing = true;
    nd_decoder *decoder;
    ND_CLIENT_TRY(nd_error_adopt(nd_decoder_open(&options, &decoder), NUMD_INVALID));
    reply in = {decoder, outputs};
    request->receiver = (nd_receiver){&in, .write = feed_reply, next_place};
    numd_status status = nd_request_stage(client, request);
    /* Of a staged reply, the decoder sees only the header. */
    if (!status && !in.staged) status = nd_error_adopt(nd_decoder_finish(decoder), NUMD_BAD_REPLY);
    if (!status && request->json) status = parse_results(filler.metadata, request->json);
    nd_decoder_close(decoder);
    return status;
}

numd_status nd_exchange(numd_client *client, nd_request request, nd_encoder *body,
                        nd_tensor_list *outputs)
{
    nd_text whole = {0};
    numd_status status = nd_error_adopt(attach_body(&request, body, &whole), NUMD_INVALID);
    nd_meter meter = {.total = request.length};
    if (!request.meter) request.meter = &meter;
    request.accept = outputs ? ND_FORMAT_SAFETENSORS : ND_FORMAT_JSON;
    if (!status)
        status = outputs ? receive_tensors(client, &request, outputs)
                         : nd_request_stage(client, &request);
    nd_text_free(&request.target);
    nd_text_free(&whole);
    return status;
}
