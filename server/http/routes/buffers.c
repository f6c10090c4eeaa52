/* /v1/buffers. Handlers named *_in_turn run in the client's turn. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/engine/call.h"
#include "server/http/headers.h"
#include "server/http/route.h"
#include "server/optim/step.h"

enum { INFO, MAP };

// clang-format off
static const nd_argument
    mappable_argument = {"mappable", ND_ARGUMENT_BOOL, .doc = "allows view=map"},
    zeros_argument = {"zeros", ND_ARGUMENT_BOOL,
                      .doc = "stores zeros of that dtype and shape, with no body"},
    move_argument = {"move", ND_ARGUMENT_BOOL, .doc = "renames the buffer that the body names"},
    offset_argument = {"offset", ND_ARGUMENT_INTEGER, .max = 0x1p63, .doc = "in bytes",
                       .absence = ND_REQUIRED},
    triangle_argument = {"triangle", ND_ARGUMENT_CHOICE, .choices = nd_packing_names,
                         .doc = "the raw bytes are that triangle of each matrix, row after row"},
    view_argument = {"view", ND_ARGUMENT_CHOICE,
                     .choices = (const char *const[]){[INFO] = "info", [MAP] = "map", NULL}};
// clang-format on

/* ---- What the routes share ---- */

/* Adds the members that describe a buffer to an open object, and closes it. */
static void finish_info(nd_text *json, const nd_buffer *buffer)
{
    const nd_block *block = buffer->tensor.block;
    nd_text_member(json, "name", buffer->name);
    nd_print_spec(json, &buffer->tensor.spec);
    nd_text_item(json, "\"bytes\": %" PRIu64, block->bytes);
    if (block->part) nd_text_item(json, "\"mappable\": true");
    nd_text_member(json, "optimizer", buffer->bound_to);
    nd_text_print(json, "}");
}

static void print_info(nd_text *json, const nd_buffer *buffer)
{
    nd_text_item(json, "{");
    finish_info(json, buffer);
}

static nd_status answer_info(nd_request *request, const nd_buffer *buffer)
{
    nd_reply_tag(&request->reply, nd_buffer_tag(&request->client->buffers, buffer));
    print_info(&request->reply.json, buffer);
    return nd_ok();
}

static nd_status find_buffer(const nd_request *request, nd_buffer **out)
{
    return nd_buffers_use(&request->client->buffers, request->name, out);
}

static const char *prefix_of(const nd_request *request)
{
    const char *prefix = nd_uri_get(&request->uri, "prefix");
    return prefix ? prefix : "";
}

static nd_status read_packing(const nd_request *request, nd_matrix_packing *out)
{
    nd_scalar triangle;
    ND_TRY(nd_request_scalar(request, &triangle_argument, &triangle));
    *out = triangle.given ? (nd_matrix_packing)(ND_PACKED_LOWER + triangle.choice) : ND_UNPACKED;
    return nd_ok();
}

/* For a request whose body does not describe its tensor. what is the key that makes it so. */
static nd_status read_spec(const nd_request *request, const char *what, nd_spec *out)
{
    const char *dtype = nd_uri_get(&request->uri, "dtype");
    const char *shape = nd_uri_get(&request->uri, "shape");
    if (!shape) return nd_fail(ND_BAD_ARGUMENT, "%s needs a shape, like shape=2,3", what);
    ND_TRY(nd_dtype_parse(dtype ? dtype : "f64", &out->dtype));
    ND_TRY(nd_shape_parse(shape, &out->shape));
    return nd_check_rank(&out->shape, nd_request_limits(request));
}

/* ---- Storing ---- */

typedef struct {
    nd_store_options store;
    bool zeros, move;
} put_options;

static nd_status read_put_options(const nd_request *request, put_options *out)
{
    nd_scalar ttl, mappable, zeros, move;
    ND_TRY(nd_request_scalar(request, &mappable_argument, &mappable));
    ND_TRY(nd_request_scalar(request, &nd_ttl_argument, &ttl));
    ND_TRY(nd_request_scalar(request, &zeros_argument, &zeros));
    ND_TRY(nd_request_scalar(request, &move_argument, &move));
    *out = (put_options){{.ttl = ttl.real, .mappable = mappable.flag}, zeros.flag, move.flag};
    return nd_store_check_options(out->store);
}

static nd_status begin_put(nd_request *request)
{
    put_options options;
    ND_TRY(read_put_options(request, &options));
    if (!options.zeros) return nd_request_expect_tensors(request, ND_RESIDENT);
    if (request->length != 0 || options.move)
        return nd_fail(ND_BAD_REQUEST, "zeros=true takes neither a body nor move");
    return nd_ok();
}

static nd_status put_in_turn(nd_request *request, const put_options *options,
                             nd_named_operand *item)
{
    nd_client *client = request->client;
    ND_TRY(nd_preconditions_check(&request->preconditions, client, request->name, NULL));
    const nd_buffer *old = nd_buffers_peek(&client->buffers, request->name);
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
    nd_status st = options.zeros ? read_spec(request, "zeros=true", &item.operand.tensor.spec)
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
    for (size_t i = 0; i < body->tensors.count; i++) {
        char **name = &body->tensors.items[i].name;
        ND_TRY(add_prefix(prefix_of(request), name));
        ND_TRY(nd_preconditions_check(&request->preconditions, request->client, *name, NULL));
    }

    ND_TRY(nd_store_put(request->client, body->tensors.items, body->tensors.count, options.store));

    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"buffers\": [");
    for (size_t i = 0; i < body->tensors.count; i++)
        print_info(json, nd_buffers_peek(&request->client->buffers, body->tensors.items[i].name));
    nd_text_print(json, "]}");
    return nd_ok();
}

/* ---- Changing ---- */

typedef struct {
    uint64_t offset;
    nd_matrix_packing packing;
    nd_spec spec; /* A packed body is unpacked as it arrives, before the buffer can be looked up. */
} patch_options;

static nd_status read_patch_options(const nd_request *request, patch_options *out)
{
    nd_scalar offset;
    ND_TRY(nd_request_scalar(request, &offset_argument, &offset));
    if (!offset.given) return nd_fail(ND_BAD_ARGUMENT, "PATCH needs ?offset=BYTES");
    *out = (patch_options){(uint64_t)offset.integer};
    ND_TRY(read_packing(request, &out->packing));
    if (out->packing) {
        ND_TRY(nd_check_received_packing(out->packing));
        ND_TRY(read_spec(request, "triangle", &out->spec));
        return nd_check_packable(&out->spec.shape);
    }
    if (!nd_uri_get(&request->uri, "dtype") && !nd_uri_get(&request->uri, "shape")) return nd_ok();
    return nd_fail(ND_BAD_REQUEST, "PATCH takes dtype and shape only beside triangle");
}

static nd_status begin_patch(nd_request *request)
{
    patch_options options;
    ND_TRY(read_patch_options(request, &options));
    return nd_request_expect_bytes(request, nd_triangles_of(&options.spec, options.packing),
                                   options.offset);
}

static nd_status patch_in_turn(nd_request *request)
{
    const nd_body *body = &request->body;
    patch_options options;
    nd_buffer *buffer;
    ND_TRY(read_patch_options(request, &options));
    ND_TRY(find_buffer(request, &buffer));
    const nd_spec *spec = &buffer->tensor.spec;
    if (options.packing && !nd_spec_equal(&options.spec, spec))
        return nd_fail(ND_BAD_ARGUMENT, "the triangles are of %s %s, but the buffer is %s %s",
                       nd_dtype_name(options.spec.dtype), nd_shape_show(&options.spec.shape).text,
                       nd_dtype_name(spec->dtype), nd_shape_show(&spec->shape).text);
    ND_TRY(nd_store_patch(request->client, buffer,
                          nd_unpacked_offset(&body->options.triangles, options.offset),
                          body->plain_bytes, &body->pieces));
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

static nd_status answer_raw(nd_request *request, const nd_tensor *tensor, nd_matrix_packing packing,
                            const char *tag)
{
    nd_reply *reply = &request->reply;
    if (packing) ND_TRY(nd_check_packable(&tensor->spec.shape));
    const uint64_t size = nd_triangles_of(&tensor->spec, packing).bytes;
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
    return nd_reply_bytes(reply, request->client, tensor, packing, range.offset, range.length);
}

static nd_status answer_map(nd_request *request, const nd_buffer *buffer)
{
    const nd_block *block = buffer->tensor.block;
    if (!block->part)
        return nd_fail(ND_CONFLICT, "\"%s\" is not mappable; store it with ?mappable=true",
                       buffer->name);
    nd_mapping mapping;
    ND_TRY(nd_part_issue_ticket(block->part, &mapping));

    const nd_device *device = request->client->stream->device;
    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"kind\": \"%s\"", device->shared_kind);
    nd_text_member(json, "socket", request->service->map_socket);
    nd_text_member(json, "ticket", mapping.ticket);
    nd_text_member(json, "slab", mapping.slab.text);
    nd_text_item(json, "\"slab_bytes\": %" PRIu64, mapping.slab_bytes);
    nd_text_item(json, "\"offset\": %" PRIu64, mapping.offset);
    nd_text_member(json, "device_uuid", device->uuid);
    finish_info(json, buffer);
    nd_reply_header(&request->reply, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    return nd_ok();
}

static nd_status get_in_turn(nd_request *request)
{
    nd_scalar view;
    nd_matrix_packing packing;
    nd_buffer *buffer;
    ND_TRY(nd_request_scalar(request, &view_argument, &view));
    ND_TRY(read_packing(request, &packing));
    ND_TRY(find_buffer(request, &buffer));
    if (view.given) return (view.choice == MAP ? answer_map : answer_info)(request, buffer);

    nd_format format;
    ND_TRY(nd_request_accept(request, ND_FORMAT_JSON, &format));
    if (packing && format != ND_FORMAT_RAW)
        return nd_fail(ND_NOT_ACCEPTABLE,
                       "a triangle comes as raw bytes; ask for application/octet-stream");
    const nd_tag tag = nd_buffer_tag(&request->client->buffers, buffer);
    nd_reply_tag(&request->reply, tag);
    if (format == ND_FORMAT_RAW) return answer_raw(request, &buffer->tensor, packing, tag.text);
    return nd_reply_tensor(&request->reply, request->client, format, buffer->name, &buffer->tensor);
}

static nd_status add_to_checkpoint(nd_request *request, nd_buffer *buffer, nd_operands *out)
{
    if (!buffer->bound_to && nd_names_gradient(request->client, buffer->name)) return nd_ok();
    const char *name = buffer->name + strlen(prefix_of(request));
    const bool mid_character = ((unsigned char)*name & 0xc0) == 0x80;
    if (mid_character || !strcmp(name, "__metadata__"))
        return nd_fail(ND_BAD_ARGUMENT, "without the prefix, \"%s\" is no name for a tensor",
                       buffer->name);
    nd_buffer_touch(buffer);
    return nd_operands_hold(out, name, &buffer->tensor);
}

static nd_buffer *next_listed(const nd_request *request, const nd_buffer *previous)
{
    return nd_buffers_next(&request->client->buffers, prefix_of(request), previous);
}

static nd_status answer_checkpoint(nd_request *request)
{
    nd_operands tensors = {0};
    nd_status st = nd_ok();
    for (nd_buffer *buffer = NULL; !st.code && (buffer = next_listed(request, buffer));)
        st = add_to_checkpoint(request, buffer, &tensors);
    if (!st.code) st = nd_reply_safetensors(&request->reply, request->client, &tensors, NULL);
    nd_operands_free(&tensors);
    return st;
}

static nd_status list_in_turn(nd_request *request)
{
    nd_format format;
    ND_TRY(nd_request_accept(request, ND_FORMAT_JSON, &format));
    if (format == ND_FORMAT_SAFETENSORS) return answer_checkpoint(request);
    if (format != ND_FORMAT_JSON)
        return nd_fail(ND_NOT_ACCEPTABLE, "a list of buffers comes as JSON or as safetensors");
    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"buffers\": [");
    for (const nd_buffer *buffer = NULL; (buffer = next_listed(request, buffer));)
        print_info(json, buffer);
    nd_text_print(json, "]}");
    return nd_ok();
}

const nd_route nd_buffer_routes[] = {
    {"GET", "/v1/buffers/*", get_in_turn, ND_ARGUMENTS(&view_argument, &triangle_argument),
     .subject = ND_ABOUT_BUFFER},
    {"PUT", "/v1/buffers/*", put_buffer, begin_put,
     ND_ARGUMENTS(&zeros_argument, &nd_ttl_argument, &mappable_argument, &move_argument),
     ND_KEYS("dtype", "shape"), ND_QUEUED, .subject = ND_ABOUT_BUFFER},
    {"PATCH", "/v1/buffers/*", patch_in_turn, begin_patch,
     ND_ARGUMENTS(&offset_argument, &triangle_argument), ND_KEYS("dtype", "shape"),
     .subject = ND_ABOUT_BUFFER},
    {"DELETE", "/v1/buffers/*", delete_in_turn, ND_NO_KEYS, .subject = ND_ABOUT_BUFFER},
    {"GET", "/v1/buffers", list_in_turn, ND_KEYS("prefix")},
    {"POST", "/v1/buffers", checkpoint_in_turn, begin_checkpoint,
     ND_ARGUMENTS(&nd_ttl_argument, &mappable_argument), ND_KEYS("prefix", "dtype"),
     .subject = ND_ABOUT_STORED},
    {0},
};
