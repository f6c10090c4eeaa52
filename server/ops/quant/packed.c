#include "server/ops/quant/packed.h"

#include <inttypes.h>

/* For four-bit data. That of eight-bit data is the data's own. */
enum { NESTED_BLOCK_SHIFT = 8 };

/* ---- Blocks ---- */

nd_status nd_packing_plan(nd_packing packing, int64_t count, nd_quantized *out)
{
    *out = (nd_quantized){packing.format, ND_ONE_BLOCK_SHIFT, count};
    if (packing.scaling != ND_SCALE_BLOCKS) {
        if (!packing.block_size) return nd_ok();
        return nd_fail(ND_BAD_ARGUMENT, "block_size is only for scaling \"block\"; leave it out");
    }
    const bool bytes = packing.format == ND_DYNAMIC8;
    const int64_t least = (bytes ? 2 : 1) << ND_LEAST_BLOCK_SHIFT, most = 1 << ND_MOST_BLOCK_SHIFT;
    const int64_t size = packing.block_size ? packing.block_size : bytes ? most : 64;
    if (size < least || size > most || size & (size - 1))
        return nd_fail(ND_BAD_ARGUMENT,
                       "block_size is %" PRId64 ", and for %d-bit codes must be a power of two "
                       "from %" PRId64 " to %" PRId64,
                       size, bytes ? 8 : 4, least, most);
    out->block_shift = __builtin_ctzll((uint64_t)size);
    return nd_ok();
}

nd_quantized nd_nested_plan(const nd_quantized *tensor)
{
    const int shift = tensor->format == ND_DYNAMIC8 ? tensor->block_shift : NESTED_BLOCK_SHIFT;
    return (nd_quantized){ND_DYNAMIC8, shift, nd_quantized_blocks(tensor)};
}

/* ---- Values ---- */

/* A book may repeat a value, as those that are padded with zeros do. A four-bit table is in the
 * order of its codes, whatever that is. */
static nd_status check_values(const char *name, const float *values, int count)
{
    for (int i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            return nd_fail(ND_BAD_ARGUMENT, "%s must be finite, but element %d is %s", name, i,
                           isnan(values[i]) ? "NaN" : "infinite");
        if (count == ND_BYTE_VALUES && i > 0 && values[i] < values[i - 1])
            return nd_fail(ND_BAD_ARGUMENT,
                           "%s must be ascending, but element %d is %.9g and follows %.9g", name, i,
                           values[i], values[i - 1]);
    }
    return nd_ok();
}

static bool are_values_of(nd_quant_format format, const float *values)
{
    for (int code = 0; code < ND_NIBBLE_VALUES; code++)
        if (nd_f32_bits(values[code]) !=
            nd_f32_bits(nd_quantized_value(&(nd_quantized){format}, code)))
            return false;
    return true;
}

static nd_status place_values(nd_frame *frame, const float *values, int count, nd_quantized *tensor)
{
    void *copy;
    ND_TRY(nd_borrow(frame, count * sizeof *values, &copy));
    tensor->values = copy;
    /* A copy from pageable memory has read its source by the time it returns. */
    return nd_stream_copy(frame->stream, copy, values, count * sizeof *values);
}

nd_status nd_values_plan(nd_frame *frame, int input, nd_quant_format format)
{
    if (!nd_is_given(frame, input)) return nd_ok();
    const bool bytes = format == ND_DYNAMIC8;
    const int count = bytes ? ND_BYTE_VALUES : ND_NIBBLE_VALUES;
    nd_want(frame, input, ND_F32);
    frame->waits = true;
    if (nd_input_count(frame, input) == count) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s has %" PRId64 " values, and %d-bit codes need %d",
                   frame->op->inputs[input].name, nd_input_count(frame, input), bytes ? 8 : 4,
                   count);
}

nd_status nd_values_take(nd_frame *frame, int input, nd_quantized *tensor)
{
    const bool bytes = tensor->format == ND_DYNAMIC8;
    const int count = bytes ? ND_BYTE_VALUES : ND_NIBBLE_VALUES;
    if (input < 0 || !nd_is_given(frame, input))
        return bytes ? place_values(frame, nd_dynamic8_values(), count, tensor) : nd_ok();

    const nd_tensor *code = &frame->inputs[input].tensor;
    float values[ND_BYTE_VALUES];
    ND_TRY(
        nd_block_fetch(code->block, frame->stream, code->offset, values, count * sizeof *values));
    ND_TRY(check_values(frame->op->inputs[input].name, values, count));
    /* The kernels hold the formats' own values, so those need no copy. */
    for (nd_quant_format format = ND_FP4; !bytes && format <= ND_NF4; format++) {
        if (!are_values_of(format, values)) continue;
        tensor->format = format;
        return nd_ok();
    }
    return place_values(frame, values, count, tensor);
}

/* ---- Codes and scales ---- */

static nd_status want_bytes(nd_frame *frame, int input)
{
    ND_TRY(nd_want_integers(frame, input));
    nd_want(frame, input, ND_U8);
    return nd_ok();
}

static nd_status plan_codes(nd_frame *frame, int input, const nd_quantized *tensor)
{
    const nd_spec *q = &frame->inputs[input].tensor.spec;
    if (tensor->format == ND_DYNAMIC8 || frame->inputs[input].untyped)
        ND_TRY(want_bytes(frame, input));
    if (nd_spec_bytes(q) == (uint64_t)nd_quantized_bytes(tensor)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "q holds %" PRIu64 " bytes (%s %s), but %" PRId64 " elements of %d bits take "
                   "%" PRId64 "; the shape and format must be those that were quantized",
                   nd_spec_bytes(q), nd_dtype_name(q->dtype), nd_shape_show(&q->shape).text,
                   tensor->count, tensor->format == ND_DYNAMIC8 ? 8 : 4,
                   nd_quantized_bytes(tensor));
}

static nd_status check_scale_count(const nd_frame *frame, int input, const nd_quantized *tensor)
{
    const int64_t blocks = nd_quantized_blocks(tensor);
    if (nd_input_count(frame, input) == blocks) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "%s has %" PRId64 " values, but %" PRId64 " elements in blocks of %" PRId64
                   " need %" PRId64
                   "; format, block_size and scaling must be those that were quantized",
                   frame->op->inputs[input].name, nd_input_count(frame, input), tensor->count,
                   tensor->block_shift == ND_ONE_BLOCK_SHIFT ? tensor->count
                                                             : (int64_t)1 << tensor->block_shift,
                   blocks);
}

static nd_status plan_nested(nd_frame *frame, int first, const nd_quantized *tensor)
{
    const int absmax = first + ND_PACKED_ABSMAX, offset = first + ND_PACKED_NESTED_OFFSET;
    const nd_quantized centred = nd_nested_plan(tensor);
    if (!nd_is_given(frame, first + ND_PACKED_NESTED_ABSMAX) || !nd_is_given(frame, offset))
        return nd_fail(ND_BAD_ARGUMENT, "a nested absmax, which is u8, needs both nested_absmax "
                                        "and nested_offset");
    if (nd_input_count(frame, offset) != 1)
        return nd_fail(ND_BAD_ARGUMENT, "nested_offset must be one number, but has shape %s",
                       nd_shape_show(nd_input_shape(frame, offset)).text);
    ND_TRY(check_scale_count(frame, absmax, tensor));
    if (want_bytes(frame, absmax).code)
        return nd_fail(ND_BAD_ARGUMENT, "a nested absmax must be integers, not %s",
                       nd_dtype_name(nd_input_dtype(frame, absmax)));
    ND_TRY(check_scale_count(frame, first + ND_PACKED_NESTED_ABSMAX, &centred));
    return nd_values_plan(frame, first + ND_PACKED_NESTED_CODE, centred.format);
}

nd_status nd_packed_plan(nd_frame *frame, int first, nd_packing packing, int64_t count,
                         nd_quantized *out)
{
    const int absmax = first + ND_PACKED_ABSMAX;
    const bool scaled = nd_is_given(frame, absmax);
    ND_TRY(nd_packing_plan(packing, count, out));
    ND_TRY(plan_codes(frame, first + ND_PACKED_Q, out));
    ND_TRY(nd_values_plan(frame, first + ND_PACKED_CODE, out->format));
    if (scaled && packing.scaling == ND_SCALE_NOTHING)
        return nd_fail(ND_BAD_ARGUMENT, "absmax is not for scaling \"none\"; leave it out");
    if (!scaled && packing.scaling != ND_SCALE_NOTHING)
        return nd_fail(ND_BAD_ARGUMENT, "the input absmax is missing; only scaling \"none\" "
                                        "does without it");

    bool nested = scaled && nd_input_dtype(frame, absmax) == ND_U8;
    for (int i = ND_PACKED_NESTED_ABSMAX; i < ND_PACKED_INPUTS; i++)
        nested |= nd_is_given(frame, first + i);
    if (nested && packing.scaling != ND_SCALE_BLOCKS)
        return nd_fail(ND_BAD_ARGUMENT, "a nested absmax is only for scaling \"block\"");
    if (nested) return plan_nested(frame, first, out);
    nd_want(frame, absmax, ND_F32);
    return scaled ? check_scale_count(frame, absmax, out) : nd_ok();
}

nd_status nd_packed_take(nd_frame *frame, int first, nd_quantized *tensor)
{
    tensor->codes = nd_input_data(frame, first + ND_PACKED_Q);
    tensor->absmax = nd_input_data(frame, first + ND_PACKED_ABSMAX);
    ND_TRY(nd_values_take(frame, first + ND_PACKED_CODE, tensor));
    if (!nd_is_given(frame, first + ND_PACKED_NESTED_ABSMAX)) return nd_ok();

    nd_nested nested = {nd_nested_plan(tensor),
                        nd_input_data(frame, first + ND_PACKED_NESTED_OFFSET)};
    nested.centred.codes = nd_input_data(frame, first + ND_PACKED_ABSMAX);
    nested.centred.absmax = nd_input_data(frame, first + ND_PACKED_NESTED_ABSMAX);
    ND_TRY(nd_values_take(frame, first + ND_PACKED_NESTED_CODE, &nested.centred));
    if (tensor->count == 0) return nd_ok();
    void *expanded;
    ND_TRY(nd_borrow(frame, nested.centred.count * sizeof(float), &expanded));
    tensor->absmax = expanded;
    return nd_quant_for(frame->device)->expand(frame->stream, &nested, tensor->absmax);
}
