#include "server/engine/validate.h"

#include <inttypes.h>

#include "kernels/elementwise/elementwise.h"

/* ---- Dtypes ---- */

nd_status nd_take_as(nd_scratch *scratch, const char *name, nd_value *value, nd_dtype dtype)
{
    nd_status st = nd_value_convert(value, dtype, scratch);
    nd_status_locate(&st, "%s", name);
    return st;
}

nd_status nd_take_floats(nd_scratch *scratch, const char *name, nd_value *value)
{
    const nd_dtype dtype = value->tensor.spec.dtype;
    return dtype == ND_F16 || dtype == ND_BF16 ? nd_ok() : nd_take_as(scratch, name, value, ND_F32);
}

nd_status nd_take_integers(nd_scratch *scratch, const char *name, nd_value *value)
{
    const nd_dtype dtype = value->tensor.spec.dtype;
    if (value->untyped || value->tensor.block->bytes == 0)
        return nd_take_as(scratch, name, value, ND_I64);
    if (!nd_dtype_is_float(dtype) && dtype != ND_BOOL) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s must be integers, not %s", name, nd_dtype_name(dtype));
}

nd_status nd_check_float_dtype(const char *name, nd_dtype dtype)
{
    if (nd_dtype_is_float(dtype) && dtype != ND_F64) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s must be f32, f16 or bf16, not %s", name,
                   nd_dtype_name(dtype));
}

/* ---- Work ---- */

nd_status nd_check_work(const char *what, double multiply_adds)
{
    if (multiply_adds <= ND_MOST_WORK) return nd_ok();
    return nd_fail(ND_TOO_LARGE, "%s would take %.3g multiply-adds, and the limit is %.3g", what,
                   multiply_adds, ND_MOST_WORK);
}

/* ---- The first element at fault ---- */

nd_status nd_first_bad_open(nd_scratch *scratch, nd_block **word)
{
    ND_TRY(nd_scratch_block(scratch, sizeof(uint64_t), word));
    return nd_stream_fill(scratch->stream, (*word)->data, 0xff, sizeof(uint64_t));
}

nd_status nd_first_bad_read(nd_scratch *scratch, const nd_block *word, int64_t *out)
{
    return nd_block_fetch(word, scratch->stream, 0, out, sizeof *out);
}

static nd_status fetch_element(nd_scratch *scratch, const nd_tensor *tensor, int64_t i, void *out)
{
    const size_t size = nd_dtype_size(tensor->spec.dtype);
    return nd_block_fetch(tensor->block, scratch->stream, i * size, out, size);
}

/* Room for one element of any dtype. */
typedef union {
    double f64;
    float f32;
    int64_t i64;
    int32_t i32;
    uint16_t u16;
} any_element;

nd_status nd_fetch_real(nd_scratch *scratch, const nd_tensor *tensor, int64_t i, double *out)
{
    any_element element;
    ND_TRY(fetch_element(scratch, tensor, i, &element));
    *out = nd_load_real(tensor->spec.dtype, &element, 0);
    return nd_ok();
}

nd_status nd_first_bad_refuse(nd_scratch *scratch, const nd_block *word, const char *name,
                              const nd_tensor *tensor, const char *why)
{
    int64_t at;
    ND_TRY(nd_first_bad_read(scratch, word, &at));
    if (at < 0) return nd_ok();
    double value;
    ND_TRY(nd_fetch_real(scratch, tensor, at, &value));
    if (isnan(value))
        return nd_fail(ND_BAD_ARGUMENT, "%s: element %" PRId64 " is NaN, %s", name, at, why);
    return nd_fail(ND_BAD_ARGUMENT, "%s: element %" PRId64 " is %.9g, %s", name, at, value, why);
}

/* Runs the task over the tensor, and waits to learn its first bad element. */
static nd_status validate(nd_scratch *scratch, nd_validation_task task, const nd_tensor *tensor,
                          int64_t *first_bad)
{
    nd_block *word;
    ND_TRY(nd_first_bad_open(scratch, &word));
    task.count = nd_shape_count(&tensor->spec.shape);
    task.dtype = tensor->spec.dtype;
    task.src = nd_tensor_data(tensor);
    task.first_bad = word->data;
    ND_TRY(nd_elementwise_for(scratch->device)->validate(scratch->stream, &task));
    return nd_first_bad_read(scratch, word, first_bad);
}

nd_status nd_find_nan(nd_scratch *scratch, const nd_tensor *tensor, int64_t *out)
{
    return validate(scratch, (nd_validation_task){ND_FIND_NAN}, tensor, out);
}

/* ---- Indices ---- */

nd_status nd_indices_narrow_into(nd_scratch *scratch, const char *name, const nd_tensor *given,
                                 const nd_pattern *pattern, uint16_t *out)
{
    const nd_validation_task task = {ND_NARROW_INDICES, .dst = out, .pattern = *pattern};
    int64_t at;
    ND_TRY(validate(scratch, task, given, &at));
    if (at < 0) return nd_ok();

    any_element element;
    ND_TRY(fetch_element(scratch, given, at, &element));
    return nd_fail(ND_BAD_ARGUMENT,
                   "%s: element %" PRId64 " is %" PRId64 ", outside its block of %d; an index "
                   "counts from the start of its block",
                   name, at, nd_load_index(given->spec.dtype, &element, 0),
                   nd_span_of_entry(pattern, at).length);
}

nd_status nd_indices_narrow(nd_scratch *scratch, const char *name, nd_value *indices,
                            const nd_pattern *pattern, nd_block **out)
{
    const nd_tensor *given = &indices->tensor;
    ND_TRY(nd_take_integers(scratch, name, indices));
    ND_TRY(nd_scratch_block(scratch, nd_shape_count(&given->spec.shape) * sizeof(uint16_t), out));
    return nd_indices_narrow_into(scratch, name, given, pattern, (*out)->data);
}

nd_status nd_indices_widen(nd_scratch *scratch, const nd_block *indices, const nd_shape *shape,
                           nd_tensor *out)
{
    ND_TRY(nd_scratch_tensor(scratch, &(nd_spec){ND_I32, *shape}, out));
    const nd_validation_task task = {ND_WIDEN_INDICES, nd_shape_count(shape), .src = indices->data,
                                     .dst = nd_tensor_data(out)};
    return nd_elementwise_for(scratch->device)->validate(scratch->stream, &task);
}
