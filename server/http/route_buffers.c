/* /v1/buffers. Handlers named *_in_turn run in the client's turn. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "server/http/headers.h"
#include "server/http/routes.h"
#include "server/ops/call.h"

/* ---- What the routes share ---- */

static void print_info(nd_text *json, const char *name, const nd_spec *spec)
{
    nd_text_print(json, "{\"name\": ");
    nd_text_quote(json, name);
    nd_text_print(json, ", ");
    nd_print_spec(json, spec);
    nd_text_print(json, ", \"bytes\": %" PRIu64 "}", nd_spec_bytes(spec));
}

static nd_status answer_info(nd_request *request, const nd_buffer *buffer)
{
    nd_reply_header(&request->reply, MHD_HTTP_HEADER_ETAG, "%s",
                    nd_buffer_tag(&request->client->buffers, buffer).text);
    print_info(&request->reply.json, buffer->name, &buffer->tensor.spec);
    return nd_ok();
}

/* buffer may be NULL, which matches nothing. */
static nd_status check_match(const nd_request *request, const nd_buffer *buffer)
{
    const char *wanted = nd_request_header(request, MHD_HTTP_HEADER_IF_MATCH);
    const nd_buffers *buffers = &request->client->buffers;
    if (!wanted || (buffer && nd_header_matches(wanted, nd_buffer_tag(buffers, buffer).text)))
        return nd_ok();
    return nd_fail(ND_CHANGED, "the buffer \"%s\" has changed since it had the ETag in If-Match",
                   request->name);
}

static nd_status find_buffer(const nd_request *request, nd_buffer **out)
{
    ND_TRY(nd_buffers_use(&request->client->buffers, request->name, out));
    return check_match(request, *out);
}

static nd_status check_name(nd_request *request)
{
    return nd_check_buffer_name(request->name);
}

static const char *prefix_of(const nd_request *request)
{
    const char *prefix = nd_uri_get(&request->uri, "prefix");
    return prefix ? prefix : "";
}

/* ---- Storing ---- */

typedef struct {
    nd_store_options store;
    bool zeros, move;
} put_options;

static nd_status read_put_options(const nd_request *request, put_options *out)
{
    nd_scalar ttl, zeros, move;
    ND_TRY(nd_request_scalar(request, &nd_ttl_argument, &ttl));
    ND_TRY(nd_request_scalar(request, &(nd_argument){"zeros", ND_ARGUMENT_BOOL}, &zeros));
    ND_TRY(nd_request_scalar(request, &(nd_argument){"move", ND_ARGUMENT_BOOL}, &move));
    const char *absent = nd_request_header(request, MHD_HTTP_HEADER_IF_NONE_MATCH);
    if (absent && strcmp(absent, "*"))
        return nd_fail(ND_BAD_REQUEST, "when storing, If-None-Match can only be *");
    *out = (put_options){{.ttl = ttl.real, .create_only = absent != NULL}, zeros.flag, move.flag};
    return nd_ok();
}

static nd_status begin_put(nd_request *request)
{
    put_options options;
    ND_TRY(check_name(request));
    ND_TRY(read_put_options(request, &options));
    if (!options.zeros) return nd_request_expect_tensors(request, ND_RESIDENT);
    if (request->length != 0 || options.move)
        return nd_fail(ND_BAD_REQUEST, "zeros=true takes neither a body nor move");
    return nd_ok();
}

static nd_status describe_zeros(const nd_request *request, nd_spec *out)
{
    const char *dtype = nd_uri_get(&request->uri, "dtype");
    const char *shape = nd_uri_get(&request->uri, "shape");
    if (!shape) return nd_fail(ND_BAD_ARGUMENT, "zeros=true needs a shape, like shape=2,3");
    ND_TRY(nd_dtype_parse(dtype ? dtype : "f64", &out->dtype));
    ND_TRY(nd_shape_parse(shape, &out->shape));
    return nd_check_rank(&out->shape, nd_request_limits(request));
}

static nd_status put_in_turn(nd_request *request, const put_options *options,
                             nd_named_operand *item)
{
    nd_client *client = request->client;
    const nd_buffer *old = nd_buffers_peek(&client->buffers, request->name);
    ND_TRY(check_match(request, old));
    request->reply.status = old ? MHD_HTTP_OK : MHD_HTTP_CREATED;
    ND_TRY(options->move ? nd_store_move(client, item->name, item->operand.buffer, options->store)
                         : nd_store_put(client, item, 1, options->store));
    return answer_info(request, nd_buffers_peek(&client->buffers, request->name));
}

static nd_status put_buffer(nd_request *request)
{
    put_options options;
    ND_TRY(read_put_options(request, &options));
    nd_named_operand item = {.name = (char *)request->name};
    nd_status st = options.zeros ? describe_zeros(request, &item.operand.tensor.spec)
                                 : nd_body_take_only(&request->body, false, &item.operand);
    nd_body_close(&request->body);
    if (!st.code && options.move && (!item.operand.buffer || item.operand.convert))
        st = nd_fail(ND_BAD_ARGUMENT, "move=true takes the body {\"buffer\": NAME}, and no dtype");
    if (!st.code) {
        nd_place_await_turn(&request->place);
        st = put_in_turn(request, &options, &item);
    }
    nd_operand_free(&item.operand);
    return st;
}

static nd_status begin_checkpoint(nd_request *request)
{
    put_options options;
    ND_TRY(read_put_options(request, &options));
    return nd_request_expect_tensors(request, ND_RESIDENT);
}

static nd_status add_prefix(const char *prefix, char **name)
{
    nd_text joined = {0};
    nd_text_print(&joined, "%s%s", prefix, *name);
    free(*name);
    *name = joined.data;
    ND_TRY(nd_text_status(&joined));
    return nd_check_buffer_name(*name);
}

static nd_status checkpoint_in_turn(nd_request *request)
{
    nd_body *body = &request->body;
    put_options options;
    ND_TRY(read_put_options(request, &options));
    if (body->format != ND_FORMAT_SAFETENSORS)
        return nd_fail(ND_BAD_REQUEST, "this route takes a safetensors file; PUT /v1/buffers/NAME "
                                       "stores one tensor in any format");
    for (size_t i = 0; i < body->tensor_count; i++)
        ND_TRY(add_prefix(prefix_of(request), &body->tensors[i].name));

    ND_TRY(nd_store_put(request->client, body->tensors, body->tensor_count, options.store));

    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"buffers\": [");
    for (size_t i = 0; i < body->tensor_count; i++) {
        if (i) nd_text_print(json, ", ");
        print_info(json, body->tensors[i].name, &body->tensors[i].operand.tensor.spec);
    }
    nd_text_print(json, "]}");
    return nd_ok();
}

/* ---- Changing ---- */

static nd_status read_offset(const nd_request *request, uint64_t *out)
{
    static const nd_argument offset = {"offset", ND_ARGUMENT_INTEGER, .max = 0x1p63};
    nd_scalar value;
    ND_TRY(nd_request_scalar(request, &offset, &value));
    if (!value.given) return nd_fail(ND_BAD_ARGUMENT, "PATCH needs ?offset=BYTES");
    *out = (uint64_t)value.integer;
    return nd_ok();
}

static nd_status begin_patch(nd_request *request)
{
    uint64_t offset;
    ND_TRY(check_name(request));
    ND_TRY(read_offset(request, &offset));
    return nd_request_expect_bytes(request);
}

static nd_status patch_in_turn(nd_request *request)
{
    uint64_t offset;
    nd_buffer *buffer;
    ND_TRY(read_offset(request, &offset));
    ND_TRY(find_buffer(request, &buffer));
    ND_TRY(nd_store_patch(request->client, buffer, offset, request->body.received,
                          &request->body.pieces));
    return answer_info(request, buffer);
}

static nd_status delete_in_turn(nd_request *request)
{
    nd_buffer *buffer;
    ND_TRY(find_buffer(request, &buffer));
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_store_delete(request->client, buffer);
}

/* ---- Reading ---- */

static nd_status answer_raw(nd_request *request, const nd_tensor *tensor, const char *tag)
{
    nd_reply *reply = &request->reply;
    const uint64_t size = tensor->block->bytes;
    const char *unless_changed = nd_request_header(request, MHD_HTTP_HEADER_IF_RANGE);
    const bool whole = unless_changed && strcmp(unless_changed, tag);
    nd_range range;
    const nd_status st = nd_header_range(
        whole ? NULL : nd_request_header(request, MHD_HTTP_HEADER_RANGE), size, &range);
    if (st.code) {
        nd_reply_header(reply, MHD_HTTP_HEADER_CONTENT_RANGE, "bytes */%" PRIu64, size);
        return st;
    }
    nd_reply_header(reply, MHD_HTTP_HEADER_ACCEPT_RANGES, "bytes");
    if (range.partial) {
        reply->status = MHD_HTTP_PARTIAL_CONTENT;
        nd_reply_header(reply, MHD_HTTP_HEADER_CONTENT_RANGE,
                        "bytes %" PRIu64 "-%" PRIu64 "/%" PRIu64, range.offset,
                        range.offset + range.length - 1, size);
    }
    return nd_reply_bytes(reply, request->client, tensor, range.offset, range.length);
}

static nd_status get_in_turn(nd_request *request)
{
    const char *view = nd_uri_get(&request->uri, "view");
    if (view && strcmp(view, "info"))
        return nd_fail(ND_BAD_ARGUMENT, "unknown view \"%.40s\"; the only one is info", view);
    nd_buffer *buffer;
    ND_TRY(find_buffer(request, &buffer));
    if (view) return answer_info(request, buffer);

    nd_format format;
    ND_TRY(nd_request_accept(request, ND_FORMAT_JSON, &format));
    const nd_tag tag = nd_buffer_tag(&request->client->buffers, buffer);
    nd_reply_header(&request->reply, MHD_HTTP_HEADER_ETAG, "%s", tag.text);
    if (format == ND_FORMAT_RAW) return answer_raw(request, &buffer->tensor, tag.text);
    return nd_reply_tensor(&request->reply, request->client, format, buffer->name, &buffer->tensor);
}

static nd_status answer_checkpoint(nd_request *request, nd_buffer *const *buffers, size_t count)
{
    nd_encoder *encoder;
    ND_TRY(nd_reply_content(&request->reply, request->client, ND_FORMAT_SAFETENSORS, &encoder));
    nd_encoder_tensor *held = calloc(count + 1, sizeof *held);
    if (!held) return nd_no_host_memory();
    nd_status st = nd_ok();
    for (size_t i = 0; i < count && !st.code; i++) {
        const char *name = buffers[i]->name + strlen(prefix_of(request));
        const bool mid_character = ((unsigned char)*name & 0xc0) == 0x80;
        if (mid_character || !strcmp(name, "__metadata__"))
            st = nd_fail(ND_BAD_ARGUMENT, "without the prefix, \"%s\" is no name for a tensor",
                         buffers[i]->name);
        else
            st = nd_reply_hold(&request->reply, name, &buffers[i]->tensor, &held[i]);
    }
    if (!st.code) nd_encoder_add_safetensors(encoder, held, count, NULL);
    free(held);
    return st;
}

static nd_status answer_list(nd_request *request, nd_buffer *const *buffers, size_t count)
{
    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"buffers\": [");
    for (size_t i = 0; i < count; i++) {
        if (i) nd_text_print(json, ", ");
        print_info(json, buffers[i]->name, &buffers[i]->tensor.spec);
    }
    nd_text_print(json, "]}");
    return nd_ok();
}

static nd_status list_in_turn(nd_request *request)
{
    nd_format format;
    ND_TRY(nd_request_accept(request, ND_FORMAT_JSON, &format));
    if (format != ND_FORMAT_JSON && format != ND_FORMAT_SAFETENSORS)
        return nd_fail(ND_NOT_ACCEPTABLE, "a list of buffers comes as JSON or as safetensors");
    nd_buffer **buffers;
    size_t count;
    ND_TRY(nd_buffers_list(&request->client->buffers, prefix_of(request), &buffers, &count));
    const nd_status st = format == ND_FORMAT_JSON ? answer_list(request, buffers, count)
                                                  : answer_checkpoint(request, buffers, count);
    free(buffers);
    return st;
}

const nd_route nd_buffer_routes[] = {
    {"GET", "/v1/buffers/*", get_in_turn, check_name, ND_KEYS("view")},
    {"PUT", "/v1/buffers/*", put_buffer, begin_put,
     ND_KEYS("dtype", "shape", "zeros", "ttl", "move"), ND_QUEUED},
    {"PATCH", "/v1/buffers/*", patch_in_turn, begin_patch, ND_KEYS("offset")},
    {"DELETE", "/v1/buffers/*", delete_in_turn, check_name, ND_NO_KEYS},
    {"GET", "/v1/buffers", list_in_turn, ND_KEYS("prefix")},
    {"POST", "/v1/buffers", checkpoint_in_turn, begin_checkpoint,
     ND_KEYS("prefix", "dtype", "ttl")},
    {0},
};
