#include "tests/unit/proto_json/fixtures.h"

void received_free(received *got)
{
    for (size_t i = 0; i < got->count; i++)
        free((char *)got->tensors[i].name);
    free(got->tensors);
    nd_text_free(&got->data);
    nd_text_free(&got->metadata);
    *got = (received){0};
}

void assert_spec(const nd_spec *spec, nd_dtype dtype, const char *shape)
{
    const nd_shape_text shown = nd_shape_show(&spec->shape);
    assert_string_equal(nd_dtype_name(spec->dtype), nd_dtype_name(dtype));
    assert_string_equal(shown.text, shape);
}

void assert_bytes(const nd_text *text, const void *wanted, size_t length)
{
    assert_int_equal(text->length, length);
    if (length) assert_memory_equal(text->data, wanted, length);
}

static nd_status declare(void *context, const nd_wire_tensor *tensors, size_t count,
                         const cJSON *metadata)
{
    received *got = context;
    assert_false(got->declared);
    *got = (received){.declared = true, .count = count};
    got->tensors = calloc(count + 1, sizeof *tensors);
    assert_non_null(got->tensors);
    for (size_t i = 0; i < count; i++) {
        assert_ok(nd_shape_check(&tensors[i].spec.shape));
        got->tensors[i] = tensors[i];
        if (tensors[i].name) got->tensors[i].name = strdup(tensors[i].name);
    }
    got->current_end = count ? nd_spec_bytes(&tensors[0].spec) : 0;
    for (const cJSON *item = metadata ? metadata->child : NULL; item; item = item->next)
        nd_text_print(&got->metadata, "%s=%s;", item->string, item->valuestring);
    return nd_ok();
}

/* Every tensor before that one must be whole. */
static void advance_to(received *got, size_t index)
{
    assert_true(index >= got->current && index < got->count);
    while (got->current < index) {
        assert_int_equal(got->data.length, got->current_end);
        got->current_end += nd_spec_bytes(&got->tensors[++got->current].spec);
    }
}

static nd_status write_tensor(void *context, size_t index, const void *bytes, size_t length)
{
    received *got = context;
    advance_to(got, index);
    assert_true(length > 0 && got->data.length + length <= got->current_end);
    nd_text_append(&got->data, bytes, length);
    return nd_ok();
}

static nd_status write_only_tensor(void *context, const void *bytes, size_t length)
{
    return write_tensor(context, 0, bytes, length);
}

static void assert_complete(received *got)
{
    assert_true(got->declared);
    if (got->count) advance_to(got, got->count - 1);
    assert_int_equal(got->data.length, got->current_end);
}

nd_status decode_with(nd_decoder_options options, const nd_text *body, size_t piece, received *got)
{
    received_free(got);
    options.sink = (nd_tensor_sink){got, declare, write_tensor};
    nd_decoder *decoder;
    nd_status st = nd_decoder_open(&options, &decoder);
    for (size_t at = 0; !st.code && at < body->length; at += piece)
        st = nd_decoder_feed(decoder, body->data + at, ND_MIN(piece, body->length - at));
    if (!st.code) st = nd_decoder_finish(decoder);
    nd_decoder_close(decoder);
    if (!st.code) assert_complete(got);
    return st;
}

nd_status decode(nd_format format, const nd_text *body, size_t piece, received *got)
{
    const nd_decoder_options options = {
        .format = format, .length = body->length, .limits = ND_DEFAULT_WIRE_LIMITS};
    return decode_with(options, body, piece, got);
}

nd_status parse_bytes(const void *bytes, size_t length, nd_wire_limits limits, nd_json *out)
{
    /* No spare room, so that a sanitizer sees any read past the NUL. */
    nd_text text = {.data = calloc(length + 1, 1), .length = length, .capacity = length + 1};
    assert_non_null(text.data);
    memcpy(text.data, bytes, length);
    const nd_status st = nd_json_parse(&text, limits, out);
    assert_null(text.data);
    return st;
}

static nd_status read_json_tensor(const cJSON *node, received *got)
{
    nd_json_tensor tensor;
    ND_TRY(nd_json_tensor_describe(node, ND_F64, &tensor));
    if (tensor.buffer) return nd_fail(ND_NOT_FOUND, "buffer %s", tensor.buffer);
    ND_TRY(declare(got, &(nd_wire_tensor){.spec = tensor.spec}, 1, NULL));
    ND_TRY(nd_json_tensor_read(&tensor, write_only_tensor, got));
    assert_complete(got);
    return nd_ok();
}

nd_status decode_json(const char *text, size_t length, received *got)
{
    received_free(got);
    nd_json json;
    nd_status st = parse_bytes(text, length, ND_DEFAULT_WIRE_LIMITS, &json);
    if (!st.code) st = read_json_tensor(json.root, got);
    nd_json_free(&json);
    return st;
}

static nd_status read_memory(void *context, const void *handle, uint64_t offset, void *dst,
                             size_t length)
{
    (void)context;
    assert_true(length > 0);
    memcpy(dst, (const char *)handle + offset, length);
    return nd_ok();
}

nd_encoder *open_encoder(void)
{
    nd_encoder *encoder;
    assert_ok(nd_encoder_open((nd_tensor_source){.read = read_memory}, &encoder));
    return encoder;
}

nd_text drain(nd_encoder *encoder, size_t piece)
{
    uint64_t measured = 0;
    assert_ok(nd_encoder_measure(encoder, UINT64_MAX, &measured));
    nd_text body = {0};
    char *buffer = malloc(piece);
    assert_non_null(buffer);
    for (size_t length = piece; length == piece;) {
        assert_ok(nd_encoder_read(encoder, buffer, piece, &length));
        nd_text_append(&body, buffer, length);
    }
    free(buffer);

    const nd_length_bounds bounds = nd_encoder_bounds(encoder);
    assert_in_range(body.length, bounds.least, bounds.most);
    assert_int_equal(body.length, measured);
    nd_encoder_close(encoder);
    return body;
}

nd_text encode(nd_format format, const nd_encoder_tensor *tensor, size_t piece)
{
    nd_encoder *encoder = open_encoder();
    if (format == ND_FORMAT_SAFETENSORS)
        nd_encoder_add_safetensors(encoder, tensor, 1, NULL);
    else
        nd_encoder_add_tensor(encoder, format, tensor);
    return drain(encoder, piece);
}
