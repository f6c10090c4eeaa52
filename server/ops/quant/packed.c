#include "server/ops/quant/packed.h"

#include <inttypes.h>

#include "server/engine/validate.h"

/* For four-bit data. That of eight-bit data is the data's own. */
enum { NESTED_BLOCK_SHIFT = 8 };

static bool is_given(const nd_value *value)
{
    return value->tensor.block;
}

static int64_t count_of(const nd_value *value)
{
    return nd_shape_count(&value->tensor.spec.shape);
}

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

static nd_status place_values(nd_scratch *scratch, const float *values, int count,
                              nd_quantized *tensor)
{
    nd_block *copy;
    ND_TRY(nd_scratch_place(scratch, count * sizeof *values, ND_RESIDENT, &copy));
    tensor->values = copy->data;
    /* A copy from pageable memory has read its source by the time it returns. */
    return nd_stream_copy(scratch->stream, copy->data, values, copy->bytes);
}

nd_status nd_values_take(nd_scratch *scratch, const char *name, nd_value *code,
                         nd_quantized *tensor)
{
    const bool bytes = tensor->format == ND_DYNAMIC8;
    const int count = bytes ? ND_BYTE_VALUES : ND_NIBBLE_VALUES;
    if (!is_given(code))
        return bytes ? place_values(scratch, nd_dynamic8_values(), count, tensor) : nd_ok();

    if (count_of(code) != count)
        return nd_fail(ND_BAD_ARGUMENT, "%s has %" PRId64 " values, and %d-bit codes need %d", name,
                       count_of(code), bytes ? 8 : 4, count);
    float values[ND_BYTE_VALUES];
    ND_TRY(nd_take_as(scratch, name, code, ND_F32));
    ND_TRY(nd_block_fetch(code->tensor.block, scratch->stream, 0, values, count * sizeof *values));
    ND_TRY(check_values(name, values, count));
    /* The kernels hold the formats' own values, so those need no copy. */
    for (nd_quant_format format = ND_FP4; !bytes && format <= ND_NF4; format++) {
        if (!are_values_of(format, values)) continue;
        tensor->format = format;
        return nd_ok();
    }
    return place_values(scratch, values, count, tensor);
}

/* ---- Codes and scales ---- */

static nd_status take_bytes(nd_scratch *scratch, const char *name, nd_value *value)
{
    if (!value->untyped) ND_TRY(nd_take_integers(scratch, name, value));
    return nd_take_as(scratch, name, value, ND_U8);
}

static nd_status take_codes(nd_scratch *scratch, nd_value *q, nd_quantized *tensor)
{
    if (tensor->format == ND_DYNAMIC8 || q->untyped) ND_TRY(take_bytes(scratch, "q", q));
    const nd_block *block = q->tensor.block;
    tensor->codes = block->data;
    if (block->bytes == (uint64_t)nd_quantized_bytes(tensor)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "q holds %" PRIu64 " bytes (%s %s), but %" PRId64 " elements of %d bits take "
                   "%" PRId64 "; the shape and format must be those that were quantized",
                   block->bytes, nd_dtype_name(q->tensor.spec.dtype),
                   nd_shape_show(&q->tensor.spec.shape).text, tensor->count,
                   tensor->format == ND_DYNAMIC8 ? 8 : 4, nd_quantized_bytes(tensor));
}

static nd_status check_scale_count(const char *name, const nd_value *scales,
                                   const nd_quantized *tensor)
{
    const int64_t blocks = nd_quantized_blocks(tensor);
    if (count_of(scales) == blocks) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "%s has %" PRId64 " values, but %" PRId64 " elements in blocks of %" PRId64
                   " need %" PRId64 "; block_size and scaling must be those that were quantized",
                   name, count_of(scales), tensor->count,
                   tensor->block_shift == ND_ONE_BLOCK_SHIFT ? tensor->count
                                                             : (int64_t)1 << tensor->block_shift,
                   blocks);
}

static nd_status take_scales(nd_scratch *scratch, const char *name, nd_value *scales,
                             nd_quantized *tensor)
{
    ND_TRY(check_scale_count(name, scales, tensor));
    ND_TRY(nd_take_as(scratch, name, scales, ND_F32));
    tensor->absmax = nd_tensor_data(&scales->tensor);
    return nd_ok();
}

static nd_status take_nested(nd_scratch *scratch, nd_value *inputs, nd_quantized *tensor)
{
    nd_value *absmax = &inputs[ND_PACKED_ABSMAX], *offset = &inputs[ND_PACKED_NESTED_OFFSET];
    if (!is_given(&inputs[ND_PACKED_NESTED_ABSMAX]) || !is_given(offset))
        return nd_fail(ND_BAD_ARGUMENT, "a nested absmax, which is u8, needs both nested_absmax "
                                        "and nested_offset");
    if (count_of(offset) != 1)
        return nd_fail(ND_BAD_ARGUMENT, "nested_offset must be one number, but has shape %s",
                       nd_shape_show(&offset->tensor.spec.shape).text);
    nd_nested nested = {nd_nested_plan(tensor)};
    ND_TRY(check_scale_count("absmax", absmax, tensor));
    ND_TRY(take_bytes(scratch, "a nested absmax", absmax));
    ND_TRY(
        take_scales(scratch, "nested_absmax", &inputs[ND_PACKED_NESTED_ABSMAX], &nested.centred));
    ND_TRY(nd_take_as(scratch, "nested_offset", offset, ND_F32));
    ND_TRY(nd_values_take(scratch, "nested_code", &inputs[ND_PACKED_NESTED_CODE], &nested.centred));
    if (tensor->count == 0) return nd_ok();
    nested.centred.codes = nd_tensor_data(&absmax->tensor);
    nested.offset = nd_tensor_data(&offset->tensor);

    nd_block *expanded;
    ND_TRY(nd_scratch_place(scratch, nested.centred.count * sizeof(float), ND_RESIDENT, &expanded));
    tensor->absmax = expanded->data;
    return nd_quant_for(scratch->device)->expand(scratch->stream, &nested, tensor->absmax);
}

nd_status nd_packed_take(nd_scratch *scratch, nd_value inputs[ND_PACKED_INPUTS], nd_packing packing,
                         int64_t count, nd_quantized *out)
{
    nd_value *absmax = &inputs[ND_PACKED_ABSMAX];
    ND_TRY(nd_packing_plan(packing, count, out));
    ND_TRY(take_codes(scratch, &inputs[ND_PACKED_Q], out));
    ND_TRY(nd_values_take(scratch, "code", &inputs[ND_PACKED_CODE], out));

    if (is_given(absmax) && packing.scaling == ND_SCALE_NOTHING)
        return nd_fail(ND_BAD_ARGUMENT, "absmax is not for scaling \"none\"; leave it out");
    if (!is_given(absmax) && packing.scaling != ND_SCALE_NOTHING)
        return nd_fail(ND_BAD_ARGUMENT, "the input absmax is missing; only scaling \"none\" "
                                        "does without it");
    bool nested = is_given(absmax) && absmax->tensor.spec.dtype == ND_U8;
    for (int i = ND_PACKED_NESTED_ABSMAX; i < ND_PACKED_INPUTS; i++)
        nested |= is_given(&inputs[i]);
    if (!nested) return is_given(absmax) ? take_scales(scratch, "absmax", absmax, out) : nd_ok();
    if (packing.scaling != ND_SCALE_BLOCKS)
        return nd_fail(ND_BAD_ARGUMENT, "a nested absmax is only for scaling \"block\"");
    return take_nested(scratch, inputs, out);
}
