#include "server/ops/int8/intake.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

/* ---- Shapes ---- */

nd_status nd_int8_extent_of(const char *name, const nd_shape *shape, nd_int8_extent *out)
{
    if (shape->rank < 2)
        return nd_fail(ND_BAD_ARGUMENT, "%s must be a matrix or a batch of them, but has shape %s",
                       name, nd_shape_show(shape).text);
    const nd_shape batch = nd_shape_prefix(shape, shape->rank - 2);
    *out = (nd_int8_extent){nd_shape_count(&batch), shape->dims[batch.rank],
                            shape->dims[batch.rank + 1]};
    return nd_ok();
}

nd_status nd_int8_rows_of(const char *name, const nd_shape *shape, nd_int8_extent *out)
{
    if (shape->rank == 0)
        return nd_fail(ND_BAD_ARGUMENT, "%s must have at least one dimension", name);
    *out = (nd_int8_extent){1, 1, shape->dims[0]};
    return shape->rank == 1 ? nd_ok() : nd_int8_extent_of(name, shape, out);
}

nd_shape nd_int8_reshape(const nd_shape *shape, int drop, int64_t length)
{
    nd_shape out = nd_shape_prefix(shape, ND_MAX(shape->rank - drop, 0) + 1);
    out.dims[out.rank - 1] = length;
    return out;
}

nd_status nd_int8_output(nd_scratch *scratch, nd_dtype dtype, const nd_shape *shape, nd_tensor *out)
{
    ND_TRY(nd_shape_check(shape));
    return nd_scratch_tensor(scratch, &(nd_spec){dtype, *shape}, out);
}

/* ---- Inputs ---- */

nd_status nd_int8_take_codes(nd_scratch *scratch, const char *name, nd_value *value)
{
    if (!value->untyped) ND_TRY(nd_take_integers(scratch, name, value));
    return nd_take_as(scratch, name, value, ND_I8);
}

nd_status nd_int8_take_sums(nd_scratch *scratch, const char *name, nd_value *value)
{
    if (value->tensor.spec.dtype == ND_I8) return nd_ok();
    if (!value->untyped) ND_TRY(nd_take_integers(scratch, name, value));
    return nd_take_as(scratch, name, value, ND_I32);
}

nd_status nd_int8_take_vector(nd_scratch *scratch, const char *name, nd_value *value,
                              const nd_shape *shape, nd_int8_vector *out)
{
    const nd_tensor *tensor = &value->tensor;
    *out = (nd_int8_vector){ND_F32};
    if (!tensor->block) return nd_ok();
    const int64_t length = shape->rank ? shape->dims[shape->rank - 1] : 1;
    const bool shared = nd_shape_equal(&tensor->spec.shape, &(nd_shape){1, {length}});
    if (!shared && !nd_shape_equal(&tensor->spec.shape, shape))
        return nd_fail(ND_BAD_ARGUMENT, "%s has shape %s, but must have [%" PRId64 "]%s%s", name,
                       nd_shape_show(&tensor->spec.shape).text, length,
                       shape->rank != 1 ? " or " : "",
                       shape->rank != 1 ? nd_shape_show(shape).text : "");
    ND_TRY(nd_take_floats(scratch, name, value));
    *out = (nd_int8_vector){tensor->spec.dtype, nd_tensor_data(tensor), shared ? 0 : length};
    return nd_ok();
}

/* ---- Quantizers ---- */

nd_status nd_int8_quantizer_open(nd_scratch *scratch, const char *name, nd_value *x,
                                 double threshold, nd_int8_quantizer *out)
{
    const nd_shape shape = x->tensor.spec.shape;
    *out = (nd_int8_quantizer){.name = name, .x = &x->tensor};
    nd_int8_extent extent = {0};
    ND_TRY(nd_int8_rows_of(name, &shape, &extent));
    ND_TRY(nd_take_floats(scratch, name, x));

    const nd_shape rows = nd_shape_prefix(&shape, shape.rank - 1);
    ND_TRY(nd_int8_output(scratch, ND_F32, &rows, &out->row_absmax));
    ND_TRY(nd_first_bad_open(scratch, &out->first_bad));
    const float limit = threshold > 0 ? fmaxf((float)threshold, FLT_TRUE_MIN) : INFINITY;
    out->task =
        (nd_int8_quantization){{extent, x->tensor.spec.dtype, nd_tensor_data(&x->tensor), limit},
                               out->first_bad->data,
                               nd_tensor_data(&out->row_absmax)};
    return nd_ok();
}

bool nd_int8_seeks_outliers(const nd_int8_quantizer *quantizer)
{
    return isfinite(quantizer->task.x.limit) && nd_int8_elements(quantizer->task.x.extent) > 0;
}

nd_status nd_int8_quantizer_mark(nd_scratch *scratch, nd_int8_quantizer *quantizer,
                                 nd_int8_marked *out)
{
    nd_int8_quantization *task = &quantizer->task;
    const nd_int8_extent extent = task->x.extent;
    const size_t bytes = nd_ceil_div(extent.columns, 32) * sizeof(uint32_t);
    nd_block *marks;
    ND_TRY(nd_scratch_place(scratch, bytes, ND_RESIDENT, &marks));
    task->marks = marks->data;
    *out = (nd_int8_marked){extent.batches * extent.rows, extent.columns, task->marks,
                            .q = task->q_row};
    return nd_stream_fill(scratch->stream, task->marks, 0, bytes);
}

nd_status nd_int8_quantizer_verdict(nd_scratch *scratch, const nd_int8_quantizer *quantizer)
{
    return nd_first_bad_refuse(scratch, quantizer->first_bad, quantizer->name, quantizer->x,
                               "but must be finite");
}
