#include "server/engine/op.h"

#include <stdarg.h>
#include <stdio.h>

void nd_want_floats(nd_frame *frame, int input)
{
    const nd_dtype dtype = nd_input_dtype(frame, input);
    if (dtype != ND_F16 && dtype != ND_BF16) nd_want(frame, input, ND_F32);
}

nd_status nd_want_integers(nd_frame *frame, int input)
{
    const nd_dtype dtype = nd_input_dtype(frame, input);
    if (!nd_dtype_is_float(dtype) && dtype != ND_BOOL) return nd_ok();
    if (!frame->inputs[input].untyped && nd_input_count(frame, input) > 0)
        return nd_fail(ND_BAD_ARGUMENT, "%s must be integers, not %s",
                       frame->op->inputs[input].name, nd_dtype_name(dtype));
    nd_want(frame, input, ND_I64);
    return nd_ok();
}

nd_status nd_plan_output(nd_frame *frame, int output, nd_dtype dtype, const nd_shape *shape)
{
    frame->outputs[output].spec = (nd_spec){dtype, *shape};
    frame->planned[output] = true;
    return nd_shape_check(shape);
}

nd_status nd_plan_vector(nd_frame *frame, int output, nd_dtype dtype, int64_t length)
{
    return nd_plan_output(frame, output, dtype, &(nd_shape){1, {length}});
}

nd_status nd_check_float_dtype(const char *name, nd_dtype dtype)
{
    if (nd_dtype_is_float(dtype) && dtype != ND_F64) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s must be f32, f16 or bf16, not %s", name,
                   nd_dtype_name(dtype));
}

nd_status nd_check_work(const char *what, double multiply_adds)
{
    if (multiply_adds <= ND_MOST_WORK) return nd_ok();
    return nd_fail(ND_TOO_LARGE, "%s would take %.3g multiply-adds, and the limit is %.3g", what,
                   multiply_adds, ND_MOST_WORK);
}

nd_status nd_make_outputs(nd_frame *frame)
{
    for (int i = 0; frame->op->outputs[i].name; i++) {
        nd_tensor *output = &frame->outputs[i];
        if (frame->planned[i] && !output->block && !frame->op->outputs[i].in_place)
            ND_TRY(nd_scratch_block(frame->scratch, nd_spec_bytes(&output->spec), &output->block));
    }
    return nd_ok();
}

nd_status nd_output_from(nd_frame *frame, int output, int input)
{
    nd_value *value = &frame->inputs[input];
    nd_tensor *placed = &frame->outputs[output];
    if (placed->block) {
        ND_TRY(nd_stream_copy(frame->stream, nd_tensor_data(placed), nd_tensor_data(&value->tensor),
                              placed->block->bytes));
        value->tensor = *placed;
        return nd_ok();
    }
    ND_TRY(nd_value_own(value, frame->scratch));
    *placed = value->tensor;
    return nd_ok();
}

nd_status nd_output_set(nd_frame *frame, int output, const void *values)
{
    const nd_block *block = frame->outputs[output].block;
    /* A copy from pageable memory to the device has read its source by the time it returns. */
    if (!block->on_host) return nd_stream_copy(frame->stream, block->data, values, block->bytes);
    memcpy(block->data, values, block->bytes);
    return nd_ok();
}

nd_status nd_borrow(nd_frame *frame, uint64_t bytes, void **out)
{
    nd_block *block;
    ND_TRY(nd_scratch_place(frame->scratch, bytes, ND_RESIDENT, &block));
    *out = block->data;
    return nd_ok();
}

nd_status nd_borrow_zeros(nd_frame *frame, uint64_t bytes, void **out)
{
    ND_TRY(nd_borrow(frame, bytes, out));
    return nd_stream_fill(frame->stream, *out, 0, bytes);
}

nd_status nd_check_input(nd_frame *frame, int input, nd_check *out, const char *why, ...)
{
    *out = (nd_check){frame->op->inputs[input].name, frame->inputs[input].tensor};
    va_list arguments;
    va_start(arguments, why);
    vsnprintf(out->why, sizeof out->why, why, arguments);
    va_end(arguments);
    return nd_check_begin(frame->scratch, out);
}
