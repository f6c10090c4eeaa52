/* Bodies in the wire formats. However a body is cut into pieces, it gives the same tensors or
 * the same refusal; and whatever is read survives being written and read again in every format. */
#include "clients/c/tensor_list.h"
#include "proto_json/json_tensor.h"
#include "tests/fuzz/fuzz.h"

#define MOST_BYTES (64 * ND_KIB)

static uint64_t choices;

/* Without the body's length, only the sink can refuse a huge tensor. */
static nd_status declare_if_small(void *filler, const nd_wire_tensor *tensors, size_t count,
                                  const cJSON *metadata)
{
    for (size_t i = 0; i < count; i++) {
        REQUIRE_OK(nd_shape_check(&tensors[i].spec.shape));
        if (nd_spec_bytes(&tensors[i].spec) > MOST_BYTES) return nd_fail(ND_TOO_LARGE, "too large");
    }
    return nd_list_filler_sink(filler).declare(filler, tensors, count, metadata);
}

/* In pieces of at most longest bytes, or with 0 whole. */
static nd_status decode(nd_decoder_options options, const nd_text *body, size_t longest,
                        nd_tensor_list *out)
{
    nd_list_filler filler = {.list = out};
    options.limits = ND_DEFAULT_WIRE_LIMITS;
    options.sink = nd_list_filler_sink(&filler);
    options.sink.declare = declare_if_small;
    nd_decoder *decoder;
    nd_status st = nd_decoder_open(&options, &decoder);
    for (size_t at = 0, length; !st.code && at < body->length; at += length) {
        length = longest ? 1 + choose(&choices, longest) : body->length;
        length = ND_MIN(length, body->length - at);
        st = nd_decoder_feed(decoder, body->data + at, length);
    }
    if (!st.code) st = nd_decoder_finish(decoder);
    nd_decoder_close(decoder);
    return st;
}

static void require_same(const numd_tensor *a, const numd_tensor *b)
{
    const nd_spec spec = nd_spec_of(a), other = nd_spec_of(b);
    REQUIRE(nd_spec_equal(&spec, &other));
    REQUIRE(spec.dtype == ND_BOOL ? same_values(&spec, a->data, b->data)
                                  : !memcmp(a->data, b->data, nd_spec_bytes(&spec)));
}

static void require_same_items(const nd_named_tensor *a, const nd_named_tensor *b)
{
    REQUIRE(b && !strcmp(a->name, b->name) && a->column_major == b->column_major);
    require_same(&a->tensor, &b->tensor);
}

/* In any order. */
static void require_same_lists(const nd_tensor_list *a, const nd_tensor_list *b)
{
    REQUIRE(a->count == b->count);
    for (size_t i = 0; i < a->count; i++)
        require_same_items(&a->items[i], nd_tensor_list_find(b, a->items[i].name));
}

/* Closes the encoder. What it writes is as long as it said. */
static nd_text drain(nd_encoder *encoder)
{
    REQUIRE_OK(nd_encoder_status(encoder));
    const nd_length_bounds bounds = nd_encoder_bounds(encoder);
    uint64_t measured;
    REQUIRE_OK(nd_encoder_measure(encoder, UINT64_MAX, &measured));
    nd_text body = {0};
    char piece[200];
    for (size_t capacity = 0, length = 0; length == capacity;) {
        capacity = 1 + choose(&choices, sizeof piece);
        REQUIRE_OK(nd_encoder_read(encoder, piece, capacity, &length));
        nd_text_append(&body, piece, length);
    }
    REQUIRE(body.length == measured && bounds.least <= measured && measured <= bounds.most);
    nd_encoder_close(encoder);
    return body;
}

static nd_text encode(nd_format format, const numd_tensor *tensor)
{
    nd_encoder *encoder;
    REQUIRE_OK(nd_encoder_open(nd_memory_source(), &encoder));
    const nd_encoder_tensor source = nd_memory_tensor("", tensor);
    nd_encoder_add_tensor(encoder, format, &source);
    return drain(encoder);
}

static nd_status append(void *text, const void *bytes, size_t length)
{
    nd_text_append(text, bytes, length);
    return nd_ok();
}

/* The caller frees *out whatever the outcome. */
static bool read_json_tensor(const cJSON *node, nd_dtype dtype, numd_tensor *out)
{
    nd_json_tensor found;
    if (!accepted(nd_json_tensor_describe(node, dtype, &found)) || found.buffer) return false;
    nd_text bytes = text_of("", 0);
    const bool read = accepted(nd_json_tensor_read(&found, append, &bytes));
    REQUIRE(!read || bytes.length == nd_spec_bytes(&found.spec));
    *out = nd_tensor_of(&found.spec);
    out->data = bytes.data;
    return read;
}

static void through_json(const numd_tensor *tensor)
{
    const nd_spec spec = nd_spec_of(tensor);
    if (nd_json_tensor_bounds(&spec).least > MOST_BYTES) return;
    nd_text body = encode(ND_FORMAT_JSON, tensor);
    nd_json json;
    numd_tensor back = {0};
    REQUIRE_OK(nd_json_parse(&body, ND_DEFAULT_WIRE_LIMITS, &json));
    REQUIRE(read_json_tensor(json.root, ND_F64, &back));
    const nd_spec got = nd_spec_of(&back);
    REQUIRE(nd_spec_equal(&spec, &got) && same_values(&spec, tensor->data, back.data));
    numd_tensor_free(&back);
    nd_json_free(&json);
}

static void through_binary(nd_format format, const numd_tensor *tensor)
{
    nd_text body = encode(format, tensor);
    nd_tensor_list back = {0};
    const nd_decoder_options options = {
        .format = format, .raw_spec = nd_spec_of(tensor), .length = body.length};
    REQUIRE_OK(decode(options, &body, 9, &back));
    REQUIRE(back.count == 1);
    require_same(tensor, &back.items[0].tensor);
    nd_tensor_list_clear(&back);
    nd_text_free(&body);
}

static void through_each_format(const numd_tensor *tensor)
{
    if (numd_tensor_bytes(tensor) > MOST_BYTES) return;
    through_json(tensor);
    through_binary(ND_FORMAT_RAW, tensor);
    if (tensor->dtype != NUMD_BF16) through_binary(ND_FORMAT_NPY, tensor);
}

static void through_safetensors(const nd_tensor_list *list)
{
    nd_encoder_tensor *tensors = calloc(list->count + 1, sizeof *tensors);
    REQUIRE(tensors);
    for (size_t i = 0; i < list->count; i++)
        tensors[i] = nd_memory_tensor(list->items[i].name, &list->items[i].tensor);
    nd_encoder *encoder;
    REQUIRE_OK(nd_encoder_open(nd_memory_source(), &encoder));
    nd_encoder_add_safetensors(encoder, tensors, list->count, NULL);
    nd_text body = drain(encoder);
    nd_tensor_list back = {0};
    REQUIRE_OK(decode((nd_decoder_options){ND_FORMAT_SAFETENSORS, .length = body.length}, &body, 0,
                      &back));
    require_same_lists(list, &back);
    nd_tensor_list_clear(&back);
    nd_text_free(&body);
    free(tensors);
}

static void try_binary(nd_decoder_options options, const nd_text *body)
{
    nd_tensor_list whole = {0}, cut = {0}, unsized = {0};
    options.length = body->length;
    const nd_status st = decode(options, body, 0, &whole);
    const nd_status cut_st = decode(options, body, 1 + choose(&choices, 40), &cut);
    REQUIRE(st.code == cut_st.code && !strcmp(st.message, cut_st.message));
    options.length = ND_UNKNOWN_LENGTH;
    REQUIRE(accepted(decode(options, body, 100, &unsized)) == accepted(st));
    if (!st.code) {
        REQUIRE(cut.count == whole.count && unsized.count == whole.count);
        for (size_t i = 0; i < whole.count; i++) {
            require_same_items(&whole.items[i], &cut.items[i]);
            require_same_items(&whole.items[i], &unsized.items[i]);
            through_each_format(&whole.items[i].tensor);
        }
        if (options.format == ND_FORMAT_SAFETENSORS) through_safetensors(&whole);
    }
    nd_tensor_list_clear(&whole);
    nd_tensor_list_clear(&cut);
    nd_tensor_list_clear(&unsized);
}

/* Reads a node, and all below it, as everything that a node can be. */
static void try_node(const cJSON *node)
{
    numd_tensor tensor = {0};
    if (read_json_tensor(node, (nd_dtype)choose(&choices, ND_DTYPE_COUNT), &tensor))
        through_each_format(&tensor);
    numd_tensor_free(&tensor);

    int64_t integers[3];
    double reals[3];
    size_t count, real_count;
    nd_shape shape;
    if (accepted(nd_json_integer(node, integers)))
        REQUIRE((double)integers[0] == node->valuedouble);
    if (accepted(nd_json_shape(node, &shape))) REQUIRE_OK(nd_shape_check(&shape));
    const bool has_reals = accepted(nd_json_reals(node, reals, ND_COUNT(reals), &real_count));
    if (accepted(nd_json_integers(node, integers, ND_COUNT(integers), &count))) {
        REQUIRE(has_reals && count == real_count);
        for (size_t i = 0; i < count; i++)
            REQUIRE((double)integers[i] == reals[i]);
    }
    for (const cJSON *child = node->child; child; child = child->next)
        try_node(child);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    choices = hash_of(data, size);
    nd_text body = text_of(data, size);
    nd_format_sniff(data, ND_MIN(size, ND_SNIFF_BYTES));
    try_binary((nd_decoder_options){ND_FORMAT_NPY}, &body);
    try_binary((nd_decoder_options){ND_FORMAT_SAFETENSORS}, &body);
    const uint8_t *line_end = memchr(data, '\n', size); /* stands for the header that says so */
    if (line_end)
        try_binary((nd_decoder_options){ND_FORMAT_INFERENCE,
                                        .header_length = (uint64_t)(line_end + 1 - data)},
                   &body);
    if (size <= 64) { /* any bytes are a raw body, so longer ones would only cost time */
        const nd_dtype dtype = (nd_dtype)choose(&choices, ND_DTYPE_COUNT);
        const nd_spec spec = {dtype, {1, {(int64_t)(size / nd_dtype_size(dtype))}}};
        try_binary((nd_decoder_options){ND_FORMAT_RAW, .raw_spec = spec}, &body);
    }
    nd_json json;
    if (accepted(nd_json_parse(&body, ND_DEFAULT_WIRE_LIMITS, &json))) try_node(json.root);
    nd_json_free(&json);
    return 0;
}
