/* dequantize MODEL -o OUT: the four-bit and int8 layers that bitsandbytes saves, back to floats. */
#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "clients/cli/checkpoint/config.h"

enum { MOST_PARTS = 5, MOST_STATE_BYTES = 1 << 16 };

/* A quantized weight, as a call that decodes it. */
typedef struct {
    const char *format; /* NULL for int8 */
    nd_spec decoded;
    int64_t block_size;
    bool nested;
    double nested_offset;
    struct {
        const char *input;
        const nd_stored *tensor;
    } parts[MOST_PARTS];
    int part_count;
    const nd_stored *description; /* its state or its layout; may be NULL */
} packed_weight;

static nd_status add_part(const nd_checkpoint *in, nd_key key, const char *input,
                          packed_weight *out)
{
    const nd_stored *tensor = nd_checkpoint_find(in, key);
    if (!tensor) return nd_fail(ND_BAD_ARGUMENT, "its %s is not in this file", key.ending + 1);
    out->parts[out->part_count].input = input;
    out->parts[out->part_count++].tensor = tensor;
    return nd_ok();
}

/* ---- Four bits ---- */

static nd_status read_nesting(const cJSON *state, packed_weight *out)
{
    const cJSON *offset = nd_member(state, "nested_offset");
    const cJSON *block = nd_member(state, "nested_blocksize");
    out->nested = offset || block;
    if (!out->nested) return nd_ok();
    out->nested_offset = cJSON_GetNumberValue(offset);
    if (fabs(out->nested_offset) <= FLT_MAX && cJSON_GetNumberValue(block) == ND_NESTED_BLOCK)
        return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "expected a finite nested_offset, and a nested_blocksize of %d",
                   ND_NESTED_BLOCK);
}

static nd_status read_fields(const cJSON *state, packed_weight *out)
{
    const char *format = cJSON_GetStringValue(nd_member(state, "quant_type"));
    const char *dtype = cJSON_GetStringValue(nd_member(state, "dtype"));
    const cJSON *block_size = nd_member(state, "blocksize"), *shape = nd_member(state, "shape");
    if (!format || strcmp(format, out->format) || !dtype || !block_size || !shape)
        return nd_fail(ND_BAD_ARGUMENT, "expected quant_type \"%s\", blocksize, dtype and shape",
                       out->format);
    ND_TRY(nd_dtype_parse(dtype, &out->decoded.dtype));
    ND_TRY(nd_json_shape(shape, &out->decoded.shape));
    ND_TRY(nd_json_integer(block_size, &out->block_size));
    return read_nesting(state, out);
}

static nd_status read_state(const nd_checkpoint *in, packed_weight *out)
{
    const uint64_t bytes = nd_spec_bytes(&out->description->spec);
    char raw[MOST_STATE_BYTES];
    if (bytes > sizeof raw) return nd_fail(ND_TOO_LARGE, "it has %" PRIu64 " bytes", bytes);
    ND_TRY(nd_checkpoint_read(in, out->description, 0, raw, bytes));
    nd_text text = {0};
    nd_json json;
    nd_text_append(&text, raw, bytes);
    nd_status st = nd_json_parse(&text, ND_DEFAULT_WIRE_LIMITS, &json);
    if (!st.code) st = read_fields(json.root, out);
    nd_json_free(&json);
    return st;
}

static nd_status take_four_bits(const nd_checkpoint *in, const nd_stored *weight,
                                packed_weight *out)
{
    nd_status st = read_state(in, out);
    nd_status_locate(&st, "its quant_state");
    if (st.code) return st;
    const uint64_t bytes = nd_spec_bytes(&weight->spec);
    if (bytes != (uint64_t)nd_ceil_div(nd_shape_count(&out->decoded.shape), 2))
        return nd_fail(ND_BAD_ARGUMENT, "its %" PRIu64 " bytes are not the codes of shape %s",
                       bytes, nd_shape_show(&out->decoded.shape).text);

    const char *name = weight->name;
    ND_TRY(add_part(in, nd_key_of(name, ""), "q", out));
    ND_TRY(add_part(in, nd_key_of(name, ND_ABSMAX_KEY), "absmax", out));
    ND_TRY(add_part(in, nd_key_of(name, ND_QUANT_MAP_KEY), "code", out));
    if (!out->nested) return nd_ok();
    ND_TRY(add_part(in, nd_key_of(name, ND_NESTED_ABSMAX_KEY), "nested_absmax", out));
    return add_part(in, nd_key_of(name, ND_NESTED_QUANT_MAP_KEY), "nested_code", out);
}

/* ---- Int8 ---- */

/* Of a tensor whose name has that ending, and its sibling with another. */
static nd_key sibling_key(const char *name, const char *ending, const char *other)
{
    return (nd_key){name, strlen(name) - strlen(ending), other};
}

static bool is_int8(const nd_checkpoint *in, const nd_stored *weight)
{
    return weight->spec.dtype == ND_I8 && nd_name_matches(weight->name, "*" ND_WEIGHT_KEY) &&
           nd_checkpoint_find(in, sibling_key(weight->name, ND_WEIGHT_KEY, ND_ROW_ABSMAX_KEY));
}

static nd_status take_int8(const nd_checkpoint *in, const nd_stored *weight, packed_weight *out)
{
    const char *name = weight->name;
    uint8_t layout = 0;
    out->decoded = (nd_spec){ND_F16, weight->spec.shape};
    out->description = nd_checkpoint_find(in, sibling_key(name, ND_WEIGHT_KEY, ND_LAYOUT_KEY));
    if (out->description && nd_spec_bytes(&out->description->spec))
        ND_TRY(nd_checkpoint_read(in, out->description, 0, &layout, sizeof layout));
    if (layout)
        return nd_fail(ND_BAD_ARGUMENT, "its weight_format is %d, and only 0 (rows) can be read",
                       layout);
    ND_TRY(add_part(in, nd_key_of(name, ""), "q", out));
    return add_part(in, sibling_key(name, ND_WEIGHT_KEY, ND_ROW_ABSMAX_KEY), "row_absmax", out);
}

/* ---- Either ---- */

/* *out has no parts if the tensor is not a quantized weight. */
static nd_status describe(const nd_rewrite *job, const nd_stored *weight, packed_weight *out)
{
    static const char *const state_keys[] = {ND_STATE_KEY "nf4", ND_STATE_KEY "fp4"};
    *out = (packed_weight){0};
    for (size_t i = 0; i < ND_COUNT(state_keys) && !out->format; i++) {
        out->description = nd_checkpoint_find(&job->in, nd_key_of(weight->name, state_keys[i]));
        if (out->description) out->format = state_keys[i] + strlen(ND_STATE_KEY);
    }
    if (out->format)
        ND_TRY(take_four_bits(&job->in, weight, out));
    else if (is_int8(&job->in, weight))
        ND_TRY(take_int8(&job->in, weight, out));
    if (job->run->options->dtype != ND_DTYPE_COUNT) out->decoded.dtype = job->run->options->dtype;
    if (out->decoded.shape.rank == 2 || !out->part_count || !nd_has_conv1d_name(weight->name))
        return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "shape %s is not a matrix's",
                   nd_shape_show(&out->decoded.shape).text);
}

static nd_status settle_fates(nd_rewrite *job, const nd_stored *tensor)
{
    packed_weight weight;
    ND_TRY(describe(job, tensor, &weight));
    const nd_shape shape =
        weight.part_count ? nd_transposed(&weight.decoded.shape) : tensor->spec.shape;
    nd_rewrite_note_weight(job, tensor->name, &shape);
    if (!weight.part_count) return nd_ok();
    for (int i = 0; i < weight.part_count; i++)
        *nd_fate_of(job, weight.parts[i].tensor) = ND_ABSORBED;
    if (weight.description) *nd_fate_of(job, weight.description) = ND_ABSORBED;
    *nd_fate_of(job, tensor) = ND_CONVERTED;
    return nd_ok();
}

static nd_status declare(nd_rewrite *job, const nd_stored *tensor)
{
    const nd_fate fate = *nd_fate_of(job, tensor);
    if (fate == ND_COPIED && nd_marks_quantized(tensor->name))
        return nd_fail(ND_BAD_ARGUMENT,
                       "this file has no nf4, fp4 or int8 weight that it belongs to");
    if (fate != ND_CONVERTED) return nd_ok();
    packed_weight weight;
    ND_TRY(describe(job, tensor, &weight));
    if (nd_rewrite_transposes(job, tensor->name))
        weight.decoded.shape = nd_transposed(&weight.decoded.shape);
    return nd_checkpoint_declare(&job->out, tensor, "", weight.decoded);
}

static nd_status plan(nd_rewrite *job)
{
    ND_TRY(nd_rewrite_each(job, settle_fates));
    ND_TRY(nd_rewrite_settle_conv1d(job));
    ND_TRY(nd_rewrite_each(job, declare));
    return job->out.count ? nd_ok() : nd_fail(ND_BAD_ARGUMENT, "nothing in it is quantized");
}

/* The caller frees *out whatever the outcome. */
static nd_status decode(numd_client *client, const packed_weight *weight, const numd_tensor *parts,
                        numd_tensor *out)
{
    numd_call *call;
    float offset = (float)weight->nested_offset;
    ND_TRY(nd_outcome(
        numd_call_new(client, weight->format ? "dequantize" : "int8_dequantize", &call)));
    for (int i = 0; i < weight->part_count; i++)
        numd_call_tensor(call, weight->parts[i].input, &parts[i]);
    numd_call_text(call, "out_dtype", nd_dtype_name(weight->decoded.dtype));
    if (weight->format) {
        numd_call_text(call, "format", weight->format);
        numd_call_number(call, "block_size", (double)weight->block_size);
        numd_call_text(call, "out_shape", nd_shape_show(&weight->decoded.shape).text);
    }
    if (weight->nested)
        numd_call_tensor(call, "nested_offset", &(numd_tensor){NUMD_F32, .data = &offset});
    nd_status st = nd_outcome(numd_call_run(call));
    if (!st.code) st = nd_outcome(numd_call_take(call, "x", out));
    numd_call_free(call);
    return st;
}

static nd_status convert(nd_rewrite *job, const nd_stored *tensor)
{
    packed_weight weight;
    numd_tensor parts[MOST_PARTS] = {0}, decoded = {0};
    nd_status st = describe(job, tensor, &weight);
    for (int i = 0; !st.code && i < weight.part_count; i++)
        st = nd_checkpoint_load(&job->in, weight.parts[i].tensor, &parts[i]);
    if (!st.code) st = decode(job->run->client, &weight, parts, &decoded);
    if (!st.code && nd_rewrite_transposes(job, tensor->name)) st = nd_transpose(&decoded);
    if (!st.code) st = nd_rewrite_save(job, nd_key_of(tensor->name, ""), &decoded);
    for (int i = 0; i < MOST_PARTS; i++)
        numd_tensor_free(&parts[i]);
    numd_tensor_free(&decoded);
    return st;
}

nd_status nd_command_dequantize(const nd_invocation *run)
{
    return nd_rewrite_run(
        run, &(nd_converter){"dequantized", plan, convert, nd_config_drop_quantization});
}
