/* A body is a lead (.npy only), the header's length, the header, and the data; a raw one is just
 * data, and an inference request starts at its header. Each stage before the data is gathered whole
 * and then read. */
#include "proto_json/decoder.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/parse.h"
#include "proto_json/inference.h"
#include "proto_json/npy.h"
#include "proto_json/safetensors.h"
#include "proto_json/triangles.h"
#include "proto_json/widen.h"

#define BLOCK_BYTES 16384

typedef enum { STAGE_LEAD, STAGE_LENGTH, STAGE_HEADER, STAGE_DATA } stage;

struct nd_decoder {
    nd_decoder_options options;
    stage stage;
    nd_text gathered;
    uint64_t wanted;     /* by this stage, before the data */
    uint64_t received;   /* of the whole body */
    uint64_t data_bytes; /* of all tensors */
    uint64_t data_start;

    nd_wire_tensor single;
    nd_safetensors_header safetensors;
    nd_inference_header inference;
    const nd_wire_tensor *tensors; /* in one of those three */
    size_t current;
    uint64_t consumed; /* of the current tensor's bytes in the body */

    bool big_endian;
    uint8_t split[8]; /* the start of an element to convert that the last piece cut */
    size_t split_bytes;
};

static const char *format_name(const nd_decoder *decoder)
{
    if (decoder->options.format == ND_FORMAT_INFERENCE) return "inference";
    return decoder->options.format == ND_FORMAT_NPY ? ".npy" : "safetensors";
}

/* For data of `actual` bytes, or of at least that many if the body goes on. */
static nd_status wrong_data_length(const nd_decoder *decoder, uint64_t actual, bool at_least)
{
    const char *fault = actual < decoder->data_bytes ? "is truncated" : "has trailing bytes";
    const char *bound = at_least ? "at least " : "";
    const nd_spec *spec = &decoder->single.spec;
    if (decoder->options.format == ND_FORMAT_RAW)
        return nd_fail(ND_BAD_REQUEST, "the body has %s%" PRIu64 " bytes, but %s %s takes %" PRIu64,
                       bound, actual, nd_dtype_name(spec->dtype), nd_shape_show(&spec->shape).text,
                       decoder->data_bytes);
    return nd_fail(ND_BAD_REQUEST,
                   "the %s body %s: its header describes %" PRIu64 " bytes of data, but %s%" PRIu64
                   " follow",
                   format_name(decoder), fault, decoder->data_bytes, bound, actual);
}

static nd_status truncated_header(const nd_decoder *decoder, uint64_t length)
{
    return nd_fail(ND_BAD_REQUEST,
                   "the %s body is truncated: it ends inside its header, after %" PRIu64 " bytes",
                   format_name(decoder), length);
}

static nd_status begin_data(nd_decoder *decoder, const nd_wire_tensor *tensors, size_t count,
                            const cJSON *metadata)
{
    const nd_decoder_options *options = &decoder->options;
    decoder->stage = STAGE_DATA;
    decoder->tensors = tensors;
    decoder->data_start = decoder->received;
    for (size_t i = 0; i < count; i++)
        if (__builtin_add_overflow(decoder->data_bytes, nd_wire_bytes(&tensors[i]),
                                   &decoder->data_bytes))
            return nd_fail(ND_TOO_LARGE, "the tensors' bytes cannot be counted in 64 bits");
    if (options->length != ND_UNKNOWN_LENGTH &&
        options->length - decoder->data_start != decoder->data_bytes)
        return wrong_data_length(decoder, options->length - decoder->data_start, false);
    return options->sink.declare(options->sink.context, tensors, count, metadata);
}

static void begin_stage(nd_decoder *decoder, stage next, uint64_t wanted)
{
    decoder->stage = next;
    decoder->wanted = wanted;
    decoder->gathered.length = 0;
}

static nd_status read_lead(nd_decoder *decoder)
{
    size_t length_bytes = 0;
    ND_TRY(nd_npy_read_lead((const uint8_t *)decoder->gathered.data, &length_bytes));
    begin_stage(decoder, STAGE_LENGTH, length_bytes);
    return nd_ok();
}

static nd_status read_length(nd_decoder *decoder)
{
    const nd_decoder_options *options = &decoder->options;
    uint64_t length = 0;
    memcpy(&length, decoder->gathered.data, decoder->gathered.length);
    if (!length) return nd_fail(ND_BAD_REQUEST, "the %s header is empty", format_name(decoder));
    if (length > options->limits.structure)
        return nd_fail(ND_TOO_LARGE,
                       "the %s header claims %" PRIu64 " bytes, past the limit of %s; is the body "
                       "in that format?",
                       format_name(decoder), length, nd_size_show(options->limits.structure).text);
    if (options->length < decoder->received || options->length - decoder->received < length)
        return truncated_header(decoder, options->length);
    begin_stage(decoder, STAGE_HEADER, length);
    return nd_ok();
}

static nd_status parse_header(nd_decoder *decoder)
{
    nd_text *text = &decoder->gathered;
    const nd_wire_limits limits = decoder->options.limits;
    switch (decoder->options.format) {
    case ND_FORMAT_NPY: return nd_npy_read_header(text, &decoder->single, &decoder->big_endian);
    case ND_FORMAT_INFERENCE: return nd_inference_read_header(text, limits, &decoder->inference);
    default: return nd_safetensors_read_header(text, limits, &decoder->safetensors);
    }
}

static nd_status read_header(nd_decoder *decoder)
{
    const nd_safetensors_header *file = &decoder->safetensors;
    const nd_inference_header *request = &decoder->inference;
    nd_status st = parse_header(decoder);
    nd_text_free(&decoder->gathered);
    nd_status_locate(&st, "%s header", format_name(decoder));
    if (st.code) return st;
    if (decoder->options.format == ND_FORMAT_SAFETENSORS)
        return begin_data(decoder, file->tensors, file->count, file->metadata);
    if (decoder->options.format == ND_FORMAT_INFERENCE)
        return begin_data(decoder, request->tensors, request->count, request->json.root);
    return begin_data(decoder, &decoder->single, 1, NULL);
}

/* Takes no more than the stage still wants. */
static nd_status gather(nd_decoder *decoder, const uint8_t *bytes, size_t length)
{
    const nd_wire_limits *limits = &decoder->options.limits;
    if (limits->charge) ND_TRY(limits->charge(limits->context, length));
    nd_text_append(&decoder->gathered, bytes, length);
    ND_TRY(nd_text_status(&decoder->gathered));
    decoder->received += length;
    if (decoder->gathered.length < decoder->wanted) return nd_ok();
    if (decoder->stage == STAGE_LEAD) return read_lead(decoder);
    return decoder->stage == STAGE_LENGTH ? read_length(decoder) : read_header(decoder);
}

typedef union {
    uint8_t bytes[BLOCK_BYTES];
    uint16_t of2[BLOCK_BYTES / 2];
    uint32_t of4[BLOCK_BYTES / 4];
    uint64_t of8[BLOCK_BYTES / 8];
} element_block;

static void swap_elements(element_block *block, size_t count, size_t size)
{
    for (size_t i = 0; i < count; i++) {
        switch (size) {
        case 2: block->of2[i] = __builtin_bswap16(block->of2[i]); break;
        case 4: block->of4[i] = __builtin_bswap32(block->of4[i]); break;
        default: block->of8[i] = __builtin_bswap64(block->of8[i]); break;
        }
    }
}

/* Passes on the next bytes of the current tensor. */
static nd_status write_plain(void *context, const void *bytes, size_t length)
{
    const nd_decoder *decoder = context;
    const nd_tensor_sink *sink = &decoder->options.sink;
    return length ? sink->write(sink->context, decoder->current, bytes, length) : nd_ok();
}

/* The same for big-endian or unsigned elements. length is at most half a block, which leaves room
 * to widen them. */
static nd_status write_converted(nd_decoder *decoder, const uint8_t *bytes, size_t length)
{
    const nd_wire_tensor *tensor = &decoder->tensors[decoder->current];
    const size_t size = nd_wire_element_size(tensor), held = decoder->split_bytes + length;
    const size_t count = held / size;
    element_block block, wide;
    memcpy(mempcpy(block.bytes, decoder->split, decoder->split_bytes), bytes, length);
    decoder->split_bytes = held % size;
    memcpy(decoder->split, block.bytes + count * size, decoder->split_bytes);

    if (decoder->big_endian) swap_elements(&block, count, size);
    if (!tensor->unsigned_size) return write_plain(decoder, &block, count * size);
    nd_status st = nd_widen(size, &block, count, decoder->consumed / size, &wide);
    if (tensor->name) nd_status_locate(&st, "%.100s", tensor->name);
    return st.code ? st : write_plain(decoder, &wide, count * nd_dtype_size(tensor->spec.dtype));
}

/* Data must not go past the last tensor. */
static nd_status deliver(nd_decoder *decoder, const uint8_t *bytes, size_t length)
{
    while (length) {
        const nd_wire_tensor *tensor = &decoder->tensors[decoder->current];
        const uint64_t size = nd_wire_bytes(tensor);
        size_t part = ND_MIN(length, size - decoder->consumed);
        if (tensor->unsigned_size || (decoder->big_endian && nd_wire_element_size(tensor) > 1)) {
            part = ND_MIN(part, BLOCK_BYTES / 2);
            ND_TRY(write_converted(decoder, bytes, part));
        } else {
            const nd_triangles triangles = nd_triangles_of(&tensor->spec, tensor->packing);
            ND_TRY(nd_unpack(&triangles, decoder->consumed, bytes, part, write_plain, decoder));
        }
        bytes += part;
        length -= part;
        decoder->consumed += part;
        if (decoder->consumed == size) {
            decoder->current++;
            decoder->consumed = 0;
        }
    }
    return nd_ok();
}

nd_status nd_decoder_feed(nd_decoder *decoder, const void *bytes, size_t length)
{
    const uint8_t *at = bytes;
    while (length && decoder->stage != STAGE_DATA) {
        const size_t part = ND_MIN(length, decoder->wanted - decoder->gathered.length);
        ND_TRY(gather(decoder, at, part));
        at += part;
        length -= part;
    }
    if (!length) return nd_ok();

    decoder->received += length;
    const uint64_t data = decoder->received - decoder->data_start;
    if (data > decoder->data_bytes) return wrong_data_length(decoder, data, true);
    return deliver(decoder, at, length);
}

nd_status nd_decoder_finish(nd_decoder *decoder)
{
    if (decoder->stage != STAGE_DATA) return truncated_header(decoder, decoder->received);
    const uint64_t data = decoder->received - decoder->data_start;
    return data == decoder->data_bytes ? nd_ok() : wrong_data_length(decoder, data, false);
}

static nd_status begin_body(nd_decoder *decoder)
{
    switch (decoder->options.format) {
    case ND_FORMAT_NPY: begin_stage(decoder, STAGE_LEAD, ND_NPY_LEAD_BYTES); return nd_ok();
    case ND_FORMAT_SAFETENSORS:
        begin_stage(decoder, STAGE_LENGTH, ND_SAFETENSORS_LENGTH_BYTES);
        return nd_ok();
    case ND_FORMAT_RAW:
        decoder->single.spec = decoder->options.raw_spec;
        ND_TRY(nd_shape_check(&decoder->single.spec.shape));
        return begin_data(decoder, &decoder->single, 1, NULL);
    case ND_FORMAT_INFERENCE:
        if (decoder->options.length < decoder->options.header_length)
            return truncated_header(decoder, decoder->options.length);
        begin_stage(decoder, STAGE_HEADER, decoder->options.header_length);
        return nd_ok();
    default: return nd_fail(ND_INTERNAL, "only binary formats are decoded as they arrive");
    }
}

nd_status nd_decoder_open(const nd_decoder_options *options, nd_decoder **out)
{
    *out = NULL;
    nd_decoder *decoder = calloc(1, sizeof *decoder);
    if (!decoder) return nd_no_host_memory();
    decoder->options = *options;
    const nd_status st = begin_body(decoder);
    if (st.code)
        nd_decoder_close(decoder);
    else
        *out = decoder;
    return st;
}

void nd_decoder_close(nd_decoder *decoder)
{
    if (!decoder) return;
    nd_text_free(&decoder->gathered);
    nd_safetensors_free(&decoder->safetensors);
    nd_inference_free(&decoder->inference);
    free(decoder);
}
