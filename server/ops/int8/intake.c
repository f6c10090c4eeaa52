#include "server/ops/int8/intake.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

nd_status nd_int8_check_matrices(const nd_frame *frame, int input)
{
    const nd_shape *shape = nd_input_shape(frame, input);
    if (shape->rank >= 2) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s must be a matrix or a batch of them, but has shape %s",
                   frame->op->inputs[input].name, nd_shape_show(shape).text);
}

nd_status nd_int8_check_rows(const nd_frame *frame, int input)
{
    if (nd_input_shape(frame, input)->rank > 0) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s must have at least one dimension",
                   frame->op->inputs[input].name);
}

nd_status nd_int8_check_vector(const nd_frame *frame, int input, const nd_shape *shape)
{
    const nd_shape *given = nd_input_shape(frame, input);
    const int64_t length = shape->rank ? shape->dims[shape->rank - 1] : 1;
    if (!nd_is_given(frame, input) || nd_shape_equal(given, &(nd_shape){1, {length}}) ||
        nd_shape_equal(given, shape))
        return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s has shape %s, but must have [%" PRId64 "]%s%s",
                   frame->op->inputs[input].name, nd_shape_show(given).text, length,
                   shape->rank != 1 ? " or " : "",
                   shape->rank != 1 ? nd_shape_show(shape).text : "");
}

void nd_int8_want_sums(nd_frame *frame, int input)
{
    if (nd_input_dtype(frame, input) != ND_I8) nd_want(frame, input, ND_I32);
}

nd_shape nd_int8_reshape(const nd_shape *shape, int drop, int64_t length)
{
    nd_shape out = nd_shape_prefix(shape, ND_MAX(shape->rank - drop, 0) + 1);
    out.dims[out.rank - 1] = length;
    return out;
}

nd_int8_extent nd_int8_extent_of(const nd_frame *frame, int input)
{
    const nd_shape *shape = nd_input_shape(frame, input);
    if (shape->rank < 2) return (nd_int8_extent){1, 1, shape->dims[0]};
    const nd_shape batch = nd_shape_prefix(shape, shape->rank - 2);
    return (nd_int8_extent){nd_shape_count(&batch), shape->dims[batch.rank],
                            shape->dims[batch.rank + 1]};
}

nd_int8_vector nd_int8_vector_of(const nd_frame *frame, int input)
{
    const nd_shape *shape = nd_input_shape(frame, input);
    if (!nd_is_given(frame, input)) return (nd_int8_vector){ND_F32};
    return (nd_int8_vector){nd_input_dtype(frame, input), nd_input_data(frame, input),
                            shape->rank > 1 ? shape->dims[shape->rank - 1] : 0};
}

nd_status nd_int8_quantize(nd_frame *frame, int input, double threshold, nd_int8_quantization *task,
                           nd_int8_marked *marked)
{
    const nd_int8_extent extent = nd_int8_extent_of(frame, input);
    task->x.extent = extent;
    task->x.dtype = nd_input_dtype(frame, input);
    task->x.data = nd_input_data(frame, input);
    task->x.limit = threshold > 0 ? fmaxf((float)threshold, FLT_TRUE_MIN) : INFINITY;
    if (marked) {
        void *marks;
        ND_TRY(nd_borrow_zeros(frame, nd_ceil_div(extent.columns, 32) * sizeof(uint32_t), &marks));
        task->marks = marks;
        *marked = (nd_int8_marked){extent.batches * extent.rows, extent.columns, task->marks,
                                   .q = task->q_row};
    }
    if (!task->row_absmax) {
        nd_block *absmax;
        ND_TRY(nd_scratch_block(frame->scratch, extent.batches * extent.rows * sizeof(float),
                                &absmax));
        task->row_absmax = absmax->data;
    }
    nd_check finite;
    ND_TRY(nd_check_input(frame, input, &finite, "but must be finite"));
    task->first_bad = finite.first_bad;
    ND_TRY(nd_int8_for(frame->device)->quantize(frame->stream, task));
    return nd_check_end(frame->scratch, &finite);
}
