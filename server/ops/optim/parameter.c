#include "server/ops/optim/parameter.h"

#include <stdio.h>

#include "common/element.h"
#include "kernels/layout/layout.h"

static const nd_slot *slots_of(const nd_parameter *parameter)
{
    return nd_slots_of(parameter->definition->algorithm->id);
}

nd_status nd_parameter_open(nd_parameter *parameter, const nd_definition *definition,
                            const char *name, const nd_spec *spec)
{
    if (spec->dtype != ND_F32 && spec->dtype != ND_F16 && spec->dtype != ND_BF16)
        return nd_fail(ND_BAD_ARGUMENT,
                       "the parameter \"%s\" is %s, not f32, f16 or bf16; store it with ?dtype=f32",
                       name, nd_dtype_name(spec->dtype));
    const bool small = nd_shape_count(&spec->shape) < definition->min_8bit_size;
    *parameter = (nd_parameter){definition, *spec, small ? ND_STATE_FP32 : definition->state};
    return nd_ok();
}

/* The slots, with their scales, and the master if there is to be one. */
static unsigned with_companions(const nd_parameter *parameter, unsigned slots)
{
    const bool master = parameter->definition->master && parameter->spec.dtype != ND_F32;
    const unsigned scales = parameter->kind == ND_STATE_FP32 ? 0 : slots;
    return slots << ND_SLOT_ARRAYS | scales << ND_ABSMAX_ARRAYS |
           (unsigned)master << ND_MASTER_ARRAY;
}

unsigned nd_parameter_has(const nd_parameter *parameter)
{
    unsigned arrays = 0;
    for (int array = 0; array < ND_ARRAY_COUNT; array++)
        if (parameter->arrays[array]) arrays |= 1u << array;
    return arrays;
}

unsigned nd_parameter_allows(const nd_parameter *parameter)
{
    unsigned slots = 0;
    for (int slot = 0; slot < ND_MAX_SLOTS; slot++)
        if (slots_of(parameter)[slot].name) slots |= 1u << slot;
    return with_companions(parameter, slots) | 1u << ND_HISTORY_ARRAY;
}

unsigned nd_parameter_needs(const nd_parameter *parameter, const nd_hyper *hyper)
{
    const unsigned slots = nd_slots_in_use(parameter->definition->algorithm->id, hyper);
    const bool history = hyper->percentile_clipping < 100;
    return with_companions(parameter, slots) | (unsigned)history << ND_HISTORY_ARRAY;
}

unsigned nd_parameter_starts_blank(const nd_parameter *parameter)
{
    unsigned slots = 0;
    for (int slot = 0; slot < ND_MAX_SLOTS; slot++)
        if (slots_of(parameter)[slot].from_gradient) slots |= 1u << slot;
    return slots << ND_SLOT_ARRAYS | slots << ND_ABSMAX_ARRAYS | 1u << ND_HISTORY_ARRAY;
}

nd_array_form nd_parameter_form(const nd_parameter *parameter, int array)
{
    const nd_shape *shape = &parameter->spec.shape;
    if (array == ND_MASTER_ARRAY) return (nd_array_form){"master", {ND_F32, *shape}};
    if (array == ND_HISTORY_ARRAY)
        return (nd_array_form){"grad_norm_history", {ND_F32, {1, {ND_HISTORY_LENGTH}}}};

    const bool scales = array >= ND_ABSMAX_ARRAYS;
    const int64_t blocks = nd_ceil_div(nd_shape_count(shape), ND_STATE_BLOCK);
    nd_array_form form = {.spec = {parameter->kind == ND_STATE_FP32 ? ND_F32 : ND_U8, *shape}};
    if (scales)
        form.spec = (nd_spec){ND_F32, {1, {parameter->kind == ND_STATE_STATIC8 ? 1 : blocks}}};
    snprintf(form.name, sizeof form.name, "%s%s", slots_of(parameter)[array % ND_MAX_SLOTS].name,
             scales ? ".absmax" : "");
    return form;
}

static nd_status allocate(nd_parameter *parameter, int array, nd_scratch *scratch, nd_block **out)
{
    const nd_array_form form = nd_parameter_form(parameter, array);
    const nd_placement placement = parameter->definition->paged ? ND_PAGED : ND_RESIDENT;
    ND_TRY(nd_scratch_place(scratch, nd_spec_bytes(&form.spec), placement, out));
    parameter->arrays[array] = nd_block_hold(*out);
    return nd_ok();
}

/* In 8 bits, a value everywhere is the code of one under that scale. */
static nd_status start_array(const nd_parameter *parameter, int array, float value,
                             nd_scratch *scratch)
{
    const nd_block *block = parameter->arrays[array];
    if (array < ND_ABSMAX_ARRAYS && parameter->kind != ND_STATE_FP32) {
        const uint8_t zero = slots_of(parameter)[array].is_unsigned ? ND_UNSIGNED_CODE_OF_ZERO
                                                                    : ND_SIGNED_CODE_OF_ZERO;
        return nd_stream_fill(scratch->stream, block->data, value > 0 ? ND_CODE_OF_ONE : zero,
                              block->bytes);
    }
    return nd_layout_for(scratch->device)
        ->fill_words(scratch->stream, block->data, nd_f32_bits(value), (int64_t)block->bytes / 4);
}

nd_status nd_parameter_add(nd_parameter *parameter, unsigned arrays, double initial_sum,
                           const nd_block *weights, nd_scratch *scratch)
{
    for (int array = 0; array < ND_ARRAY_COUNT; array++) {
        if (!(arrays >> array & 1) || parameter->arrays[array]) continue;
        nd_block *block;
        ND_TRY(allocate(parameter, array, scratch, &block));
        parameter->blank |= nd_parameter_starts_blank(parameter) & 1u << array;
        if (array == ND_MASTER_ARRAY) {
            const nd_cast_task widen = {ND_F32, parameter->spec.dtype,
                                        nd_shape_count(&parameter->spec.shape), block->data,
                                        weights->data};
            ND_TRY(nd_layout_for(scratch->device)->cast(scratch->stream, &widen));
        } else {
            const float value = array == ND_HISTORY_ARRAY ? 0 : (float)initial_sum;
            ND_TRY(start_array(parameter, array, value, scratch));
        }
    }
    return nd_ok();
}

nd_status nd_parameter_adopt(nd_parameter *parameter, int array, nd_block *block,
                             nd_scratch *scratch)
{
    if (block->placement == (parameter->definition->paged ? ND_PAGED : ND_RESIDENT)) {
        parameter->arrays[array] = nd_block_hold(block);
        return nd_ok();
    }
    nd_block *moved;
    ND_TRY(allocate(parameter, array, scratch, &moved));
    return nd_stream_copy(scratch->stream, moved->data, block->data, block->bytes);
}

void nd_parameter_drop(nd_parameter *parameter, unsigned arrays)
{
    for (int array = 0; array < ND_ARRAY_COUNT; array++) {
        if (!(arrays >> array & 1)) continue;
        nd_block_drop(parameter->arrays[array]);
        parameter->arrays[array] = NULL;
    }
    parameter->blank &= ~arrays;
}
