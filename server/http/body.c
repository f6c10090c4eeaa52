#include "server/http/body.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/parse.h"

/* A plain body of unknown length is kept in pieces that double in size between these. */
#define SMALLEST_PIECE (4 * ND_KIB)
#define LARGEST_PIECE (64 * ND_MIB)

/* What could never fit is not worth a retry. */
static nd_status check_host(const nd_body *body, uint64_t bytes)
{
    const uint64_t limit = body->options.heap->host.limit;
    if (bytes <= limit) return nd_ok();
    return nd_fail(ND_TOO_LARGE,
                   "reading this body takes more than the client's %s of --host-memory",
                   nd_size_show(limit).text);
}

static nd_status charge_host(void *context, uint64_t bytes)
{
    nd_body *body = context;
    ND_TRY(check_host(body, body->host.bytes + bytes));
    return nd_charge_add(&body->host, bytes);
}

static nd_wire_limits wire_limits(nd_body *body)
{
    const nd_limits *limits = body->options.limits;
    return (nd_wire_limits){body->options.structure, (int)limits->max_nesting, charge_host, body,
                            .allows_packing = true};
}

static nd_status check_length(const nd_body *body, uint64_t length)
{
    const nd_limits *limits = body->options.limits;
    const bool undecided = body->format == ND_FORMAT_NONE && !body->options.plain;
    if (length == ND_UNKNOWN_LENGTH || (undecided && length <= limits->max_json)) return nd_ok();
    if (body->format == ND_FORMAT_JSON && length > limits->max_json)
        return nd_fail(ND_TOO_LARGE,
                       "a JSON body may be at most %s (--max-json); send .npy or safetensors",
                       nd_size_show(limits->max_json).text);
    if (body->format != ND_FORMAT_JSON && length > limits->max_body)
        return nd_fail(ND_TOO_LARGE, "a body may be at most %s (--max-body)",
                       nd_size_show(limits->max_body).text);
    return nd_ok();
}

nd_status nd_check_rank(const nd_shape *shape, const nd_limits *limits)
{
    if ((uint64_t)shape->rank <= limits->max_dimensions) return nd_ok();
    return nd_fail(ND_TOO_LARGE, "a tensor may have at most %d dimensions (--max-dimensions)",
                   (int)limits->max_dimensions);
}

nd_status nd_check_received_packing(nd_matrix_packing packing)
{
    if (packing != ND_PACKED_SYMMETRIC) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "a triangle that is sent is lower or upper; only replies have symmetric");
}

static nd_status make_tensor(nd_body *body, const nd_spec *spec, nd_tensor *out)
{
    ND_TRY(nd_check_rank(&spec->shape, body->options.limits));
    if (body->has_shape && !nd_shape_equal(&spec->shape, &body->described.shape))
        return nd_fail(ND_BAD_ARGUMENT, "the query's shape is %s, but the body's is %s",
                       nd_shape_show(&body->described.shape).text,
                       nd_shape_show(&spec->shape).text);
    out->spec = *spec;
    nd_body_options *options = &body->options;
    const uint64_t bytes = nd_spec_bytes(spec);
    const bool hosted = bytes < options->hosted_bytes;
    if (hosted) options->hosted_bytes -= bytes;
    /* What may lie in a pinned cell is gone by the end of the request, and so may stay in its area.
     */
    if (body->staged.area && options->placement == ND_PINNED && !hosted &&
        bytes >= ND_LEAST_IN_AREA)
        ND_TRY(nd_staged_borrow(&body->staged, options->heap, bytes, &out->block));
    if (out->block) return nd_ok();
    ND_TRY(
        nd_block_new(options->heap, bytes, hosted ? ND_HOSTED : options->placement, &out->block));
    return body->staged.area ? nd_staged_copy(&body->staged, out->block) : nd_ok();
}

/* ---- Binary formats ---- */

static nd_status declare_tensors(void *context, const nd_wire_tensor *tensors, size_t count,
                                 const cJSON *metadata)
{
    nd_body *body = context;
    body->metadata = metadata;
    body->declared = true;
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        ND_TRY(nd_check_received_packing(tensors[i].packing));
        if (body->staged.area && (tensors[i].packing || tensors[i].unsigned_size))
            return nd_fail(ND_BAD_REQUEST,
                           "\"%.100s\" is packed, or has a dtype that must be widened, so it "
                           "cannot be staged; send it",
                           tensors[i].name);
        total += nd_spec_bytes(&tensors[i].spec);
        ND_TRY(check_length(body, total));
    }
    if (count > 1) ND_TRY(charge_host(body, count * ND_TENSOR_RECORD_BYTES));

    for (size_t i = 0; i < count; i++) {
        nd_operand *operand;
        ND_TRY(nd_operands_add(&body->tensors, tensors[i].name, &operand));
        operand->column_major = tensors[i].column_major;
        operand->convert = body->has_dtype;
        operand->dtype = body->described.dtype;
        ND_TRY(make_tensor(body, &tensors[i].spec, &operand->tensor));
    }
    return nd_ok();
}

static nd_status refuse_sent_data(void)
{
    return nd_fail(ND_BAD_REQUEST,
                   "X-Numd-Staged-Bytes says that the data is staged, but the body has some");
}

static nd_status write_tensor(void *context, size_t index, const void *bytes, size_t length)
{
    nd_body *body = context;
    if (body->staged.area) return refuse_sent_data();
    return nd_writer_append(&body->writer, body->tensors.items[index].operand.tensor.block, bytes,
                            length);
}

/* Spares the sender a long upload that cannot fit, whatever its header turns out to say. */
static nd_status check_quota(const nd_body *body)
{
    const nd_body_options *options = &body->options;
    nd_account *account = &options->heap->account;
    const uint64_t longest_header =
        ND_MAX(options->structure, options->header_length) + ND_SNIFF_BYTES;
    const uint64_t used = account->used, limit = account->limit;
    if (options->length == ND_UNKNOWN_LENGTH || options->placement == ND_PAGED ||
        options->placement == ND_HOST ||
        options->length <= longest_header + limit - ND_MIN(used, limit))
        return nd_ok();
    ND_TRY(nd_account_charge(account, options->length));
    nd_account_refund(account, options->length);
    return nd_ok();
}

static nd_status start_decoder(nd_body *body)
{
    const uint64_t max_json = body->options.limits->max_json;
    if (body->options.header_length > max_json)
        return nd_fail(ND_TOO_LARGE, "the JSON before the tensors may be at most %s (--max-json)",
                       nd_size_show(max_json).text);
    if (body->format == ND_FORMAT_RAW && !body->has_dtype)
        return nd_fail(ND_BAD_ARGUMENT, "a raw body needs dtype in the query, beside shape");
    const nd_decoder_options options = {.format = body->format,
                                        .raw_spec = body->described,
                                        .header_length = body->options.header_length,
                                        .length = body->staged.area ? ND_UNKNOWN_LENGTH
                                                                    : body->options.length,
                                        .limits = wire_limits(body),
                                        .sink = {body, declare_tensors, write_tensor}};
    ND_TRY(nd_decoder_open(&options, &body->decoder));
    return body->format == ND_FORMAT_RAW ? nd_ok() : check_quota(body);
}

/* ---- JSON ---- */

typedef struct {
    nd_writer *writer;
    nd_block *block;
} json_destination;

static nd_status write_json_values(void *context, const void *bytes, size_t length)
{
    const json_destination *to = context;
    return nd_writer_append(to->writer, to->block, bytes, length);
}

nd_status nd_body_take_values(nd_body *body, const nd_json_tensor *tensor, nd_operand *out)
{
    ND_TRY(make_tensor(body, &tensor->spec, &out->tensor));
    json_destination to = {&body->writer, out->tensor.block};
    nd_status st = nd_json_tensor_read(tensor, write_json_values, &to);
    if (!st.code) st = nd_writer_finish(&body->writer);
    nd_writer_close(&body->writer);
    return st;
}

nd_status nd_body_take_json(nd_body *body, const cJSON *node, bool adapts, nd_operand *out)
{
    nd_json_tensor tensor;
    const nd_dtype fallback = body->has_dtype && !adapts ? body->described.dtype : ND_F64;
    ND_TRY(nd_json_tensor_describe(node, fallback, &tensor));
    if (tensor.buffer && body->has_shape)
        return nd_fail(ND_BAD_ARGUMENT, "the query's shape describes a body, not a buffer");
    if (tensor.buffer) return nd_operand_name_buffer(out, tensor.buffer);

    out->untyped = adapts && !tensor.typed;
    return nd_body_take_values(body, &tensor, out);
}

/* ---- Plain bytes ---- */

static nd_status add_piece(nd_body *body, uint64_t bytes)
{
    nd_block *piece;
    ND_TRY(nd_block_new(body->options.heap, bytes, body->options.placement, &piece));
    body->piece_room = bytes;
    return nd_holdings_add(&body->pieces, piece);
}

/* Gives the bytes that the first length of a plain body come to, once they are unpacked. */
static nd_status measure_plain(const nd_body *body, uint64_t length, uint64_t *out)
{
    const nd_triangles *triangles = &body->options.triangles;
    const uint64_t offset = body->options.offset;
    if (triangles->packing && (offset > triangles->bytes || length > triangles->bytes - offset))
        return nd_fail(ND_BAD_ARGUMENT,
                       "%" PRIu64 " bytes at offset %" PRIu64
                       " run past the end of the triangles, which have %" PRIu64,
                       length, offset, triangles->bytes);
    *out = nd_unpacked_offset(triangles, offset + length) - nd_unpacked_offset(triangles, offset);
    return check_length(body, *out);
}

static nd_status write_plain(void *context, const void *unpacked, size_t length)
{
    nd_body *body = context;
    const char *bytes = unpacked;
    while (length > 0) {
        if (body->piece_room == 0)
            ND_TRY(add_piece(body, ND_MIN(ND_MAX(body->received, SMALLEST_PIECE), LARGEST_PIECE)));
        const size_t taken = ND_MIN(length, body->piece_room);
        ND_TRY(nd_writer_append(&body->writer, body->pieces.blocks[body->pieces.count - 1], bytes,
                                taken));
        body->piece_room -= taken;
        bytes += taken;
        length -= taken;
    }
    return nd_ok();
}

static nd_status feed_plain(nd_body *body, const void *bytes, size_t length)
{
    if (body->staged.area) return refuse_sent_data();
    ND_TRY(measure_plain(body, body->received, &body->plain_bytes));
    const uint64_t offset = body->options.offset + body->received - length;
    return nd_unpack(&body->options.triangles, offset, bytes, length, write_plain, body);
}

static nd_status take_staged_plain(nd_body *body)
{
    if (body->options.triangles.packing)
        return nd_fail(ND_BAD_REQUEST, "packed triangles cannot be staged; send them");
    body->plain_bytes = body->staged.bytes;
    ND_TRY(check_length(body, body->plain_bytes));
    ND_TRY(add_piece(body, body->plain_bytes));
    return nd_staged_copy(&body->staged, body->pieces.blocks[0]);
}

static nd_status open_plain(nd_body *body)
{
    if (body->staged.area) return take_staged_plain(body);
    const bool known = body->options.length != ND_UNKNOWN_LENGTH;
    uint64_t bytes;
    ND_TRY(measure_plain(body, known ? body->options.length : 0, &bytes));
    return known ? add_piece(body, bytes) : nd_ok();
}

static bool starts_like_a_number(const nd_body *body)
{
    const size_t length = ND_MIN(body->received, ND_SNIFF_BYTES);
    for (size_t i = 0; i < length; i++)
        if (!body->head[i] || !strchr("0123456789+-.eE", body->head[i])) return false;
    return length >= sizeof(float);
}

/* Raw bytes can start anyhow, so this asks for more than nd_format_sniff does. */
static bool starts_like_a_tensor_file(const nd_body *body)
{
    const size_t length = ND_MIN(body->received, ND_SNIFF_BYTES);
    const nd_format format = nd_format_sniff(body->head, length);
    if (format == ND_FORMAT_SAFETENSORS) return !memcmp(body->head + 4, "\0\0\0", 4);
    if (format != ND_FORMAT_JSON) return format == ND_FORMAT_NPY;
    for (size_t i = 0; i < length; i++)
        if (body->head[i] >= 0x80) return false;
    return length >= strlen("[0]") && (body->head[0] == '[' || body->head[0] == '{');
}

/* Other routes read such a body as a tensor, and here its text or header would become elements. */
static nd_status check_plain(const nd_body *body)
{
    if (body->options.declared == ND_FORMAT_RAW) return nd_ok();
    if (!starts_like_a_number(body) && !starts_like_a_tensor_file(body)) return nd_ok();
    return nd_fail(ND_BAD_REQUEST,
                   "this route takes raw bytes, and the body starts like JSON, .npy or "
                   "safetensors; if it is raw, send Content-Type: application/octet-stream");
}

/* ---- From the first byte to the last ---- */

static nd_status start_format(nd_body *body, nd_format format)
{
    const uint64_t length = body->options.length;
    body->format = format;
    ND_TRY(check_length(body, length));
    if (format == ND_FORMAT_NONE) return nd_ok();
    if (format != ND_FORMAT_JSON) return start_decoder(body);
    if (length == ND_UNKNOWN_LENGTH) return nd_ok();
    /* This reserves only addresses. The memory is used, and charged, as the text arrives. */
    ND_TRY(check_host(body, length));
    nd_text_reserve(&body->text, length);
    return nd_text_status(&body->text);
}

static nd_status feed_format(nd_body *body, const void *bytes, size_t length)
{
    if (body->decoder) return nd_decoder_feed(body->decoder, bytes, length);
    ND_TRY(charge_host(body, length));
    nd_text_append(&body->text, bytes, length);
    return nd_text_status(&body->text);
}

static nd_status sniff(nd_body *body, size_t head_length)
{
    const nd_format format = nd_format_sniff(body->head, head_length);
    if (format == ND_FORMAT_NONE)
        return nd_fail(ND_BAD_REQUEST,
                       "the body does not start like JSON, .npy or safetensors; for raw bytes, "
                       "send Content-Type: application/octet-stream with ?dtype=&shape=");
    ND_TRY(start_format(body, format));
    ND_TRY(check_length(body, body->received));
    return feed_format(body, body->head, head_length);
}

bool nd_body_reads_key(const char *key)
{
    return !strcmp(key, "dtype") || !strcmp(key, "shape");
}

nd_status nd_body_open(nd_body *body, const nd_body_options *options)
{
    body->options = *options;
    body->host.account = &options->heap->host;
    if (options->plain) return open_plain(body);
    const char *dtype = nd_uri_get(options->uri, "dtype"),
               *shape = nd_uri_get(options->uri, "shape");
    body->has_dtype = dtype != NULL;
    body->has_shape = shape != NULL;
    if (dtype) ND_TRY(nd_dtype_parse(dtype, &body->described.dtype));
    if (shape) ND_TRY(nd_shape_parse(shape, &body->described.shape));

    /* Clients set a Content-Type once for all their requests, those without a body included. */
    const bool raw = options->declared == ND_FORMAT_RAW;
    const bool decided = raw ? body->has_shape : options->length != 0;
    if (body->staged.area && !(decided && (raw || options->declared == ND_FORMAT_SAFETENSORS)))
        return nd_fail(ND_BAD_REQUEST, "a body whose data is staged must be a safetensors header, "
                                       "or raw with a shape, and Content-Type must say which");
    return start_format(body, decided ? options->declared : ND_FORMAT_NONE);
}

nd_status nd_body_feed(nd_body *body, const void *bytes, size_t length)
{
    if (!body->options.heap) return nd_ok();
    const uint64_t before = body->received;
    body->received += length;
    ND_TRY(check_length(body, body->received));
    if (body->format != ND_FORMAT_NONE) return feed_format(body, bytes, length);

    const size_t held = ND_MIN(before, ND_SNIFF_BYTES);
    const size_t taken = ND_MIN(length, ND_SNIFF_BYTES - held);
    memcpy(body->head + held, bytes, taken);
    if (body->options.plain) return feed_plain(body, bytes, length);
    if (body->received < ND_SNIFF_BYTES) return nd_ok();
    ND_TRY(sniff(body, ND_SNIFF_BYTES));
    return feed_format(body, (const char *)bytes + taken, length - taken);
}

nd_status nd_body_finish(nd_body *body)
{
    if (body->format == ND_FORMAT_NONE && body->received > 0)
        ND_TRY(body->options.plain ? check_plain(body) : sniff(body, body->received));
    if (body->format == ND_FORMAT_JSON)
        return nd_json_parse(&body->text, wire_limits(body), &body->json);
    if (body->staged.area && (body->declared || !body->decoder))
        return nd_staged_finish(&body->staged);
    if (body->decoder) ND_TRY(nd_decoder_finish(body->decoder));
    return nd_writer_finish(&body->writer);
}

void nd_body_close(nd_body *body)
{
    if (!body->options.heap) return;
    nd_writer_close(&body->writer); /* first: a copy into a block may be under way */
    if (body->staged.area) nd_area_wait(body->staged.area);
    nd_decoder_close(body->decoder);
    nd_operands_free(&body->tensors);
    nd_holdings_trim(&body->pieces, 0);
    nd_text_free(&body->text);
    nd_json_free(&body->json);
    nd_charge_refund(&body->host);
    *body = (nd_body){0};
}

/* ---- Taking tensors out ---- */

bool nd_body_is_one_tensor(const nd_body *body)
{
    if (body->format != ND_FORMAT_JSON) return nd_format_holds_one(body->format);
    const cJSON *root = body->json.root;
    return !cJSON_IsObject(root) || nd_json_member(root, "data") || nd_json_member(root, "buffer");
}

void nd_body_take_binary(nd_body *body, size_t index, nd_operand *out)
{
    *out = body->tensors.items[index].operand;
    body->tensors.items[index].operand = (nd_operand){0};
}

nd_status nd_body_take_only(nd_body *body, bool adapts, nd_operand *out)
{
    if (body->format == ND_FORMAT_NONE)
        return nd_fail(ND_BAD_REQUEST, "the body is empty, and a tensor is needed");
    if (body->format == ND_FORMAT_JSON) {
        ND_TRY(nd_body_take_json(body, body->json.root, adapts, out));
        out->convert = body->has_dtype && !out->untyped;
        out->dtype = body->described.dtype;
        return nd_ok();
    }
    if (body->tensors.count != 1)
        return nd_fail(ND_BAD_ARGUMENT,
                       "the body holds %zu tensors where one is needed; POST /v1/buffers stores "
                       "a whole file",
                       body->tensors.count);
    nd_body_take_binary(body, 0, out);
    return nd_ok();
}
