#include "server/ops/sparse/rows.h"

#include <inttypes.h>

#include "kernels/elementwise/elementwise.h"

/* Sorting spreads out at most so many elements at a time, or one row. */
enum { SORTED_AT_ONCE = 1 << 22 };

nd_status nd_vector_length(const char *name, const nd_shape *shape, int64_t *out)
{
    if (shape->rank == 0)
        return nd_fail(ND_BAD_ARGUMENT, "%s must be vectors, [..., d], and not a scalar", name);
    *out = shape->dims[shape->rank - 1];
    return nd_ok();
}

nd_status nd_pattern_from_arguments(const nd_scalar *arguments, int64_t count, nd_pattern *out)
{
    const nd_scalar *density = &arguments[ND_DENSITY], *kept = &arguments[ND_KEPT];
    const int block = (int)arguments[ND_TOPK_BLOCK].integer;
    if (density->given && kept->given)
        return nd_fail(ND_BAD_ARGUMENT, "give density or k, and not both");
    if (density->real == 0) return nd_fail(ND_BAD_ARGUMENT, "density: it must be above 0");
    *out = kept->given ? nd_pattern_of_count(count, block, kept->integer)
                       : nd_pattern_of_density(count, block, density->real);
    return nd_ok();
}

nd_status nd_check_row_shape(const nd_frame *frame, int input, const nd_shape *wanted,
                             const nd_pattern *pattern)
{
    const nd_shape *shape = nd_input_shape(frame, input);
    if (nd_shape_equal(shape, wanted)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "%s has shape %s and must have %s, for vectors of %" PRId64 " elements with %d "
                   "entries for each block of %d; topk_block, and density or k, must be those that "
                   "the indices were chosen with",
                   frame->op->inputs[input].name, nd_shape_show(shape).text,
                   nd_shape_show(wanted).text, pattern->count, pattern->kept, pattern->block);
}

static nd_status fetch_index(nd_scratch *scratch, const nd_tensor *given, int64_t at, int64_t *out)
{
    nd_any_element element;
    ND_TRY(nd_fetch_element(scratch, given, at, &element));
    *out = nd_load_index(given->spec.dtype, &element, 0);
    return nd_ok();
}

static nd_status refuse_stray(nd_scratch *scratch, const nd_check *check, int64_t at)
{
    int64_t index;
    ND_TRY(fetch_index(scratch, &check->tensor, at, &index));
    return nd_fail(ND_BAD_ARGUMENT,
                   "indices: element %" PRId64 " is %" PRId64 ", outside its block of %d; an index "
                   "counts from the start of its block",
                   at, index, nd_span_of_entry(check->context, at).length);
}

nd_status nd_take_indices(nd_scratch *scratch, const nd_tensor *given, const nd_sparse_task *task)
{
    nd_check check = {.tensor = *given, .refuse = refuse_stray, &task->pattern};
    ND_TRY(nd_check_begin(scratch, &check));
    const nd_validation_task narrowing = {ND_NARROW_INDICES, nd_shape_count(&given->spec.shape),
                                          given->spec.dtype, nd_tensor_data(given),
                                          task->indices,     task->pattern,
                                          check.first_bad};
    ND_TRY(nd_elementwise_for(scratch->device)->validate(scratch->stream, &narrowing));
    return nd_check_end(scratch, &check);
}

nd_status nd_find_bad_entry(nd_scratch *scratch, const nd_sparse_task *task, bool ascending,
                            int64_t *out)
{
    const size_t mark = nd_scratch_mark(scratch);
    nd_check check = {0};
    ND_TRY(nd_check_begin_now(scratch, &check));
    ND_TRY(
        nd_sparse_for(scratch->device)->check(scratch->stream, task, ascending, check.first_bad));
    ND_TRY(nd_check_read(scratch, &check, out));
    return nd_scratch_rewind(scratch, mark);
}

static nd_status refuse_repeat(nd_scratch *scratch, const nd_check *check, int64_t at)
{
    int64_t index;
    ND_TRY(fetch_index(scratch, &check->tensor, at, &index));
    return nd_fail(ND_BAD_ARGUMENT,
                   "indices: element %" PRId64 " is %" PRId64
                   ", which repeats an earlier index of its block",
                   at, index);
}

nd_status nd_check_repeats(nd_scratch *scratch, const nd_sparse_task *task, const nd_tensor *given)
{
    nd_check check = {.tensor = *given, .refuse = refuse_repeat};
    ND_TRY(nd_check_begin(scratch, &check));
    ND_TRY(nd_sparse_for(scratch->device)->check(scratch->stream, task, false, check.first_bad));
    return nd_check_end(scratch, &check);
}

/* Selecting among marks at the indices finds them again, in order. The values, which may be zeros
 * and so cannot be the marks, cross over in the same dense rows. */
static nd_status sort_rows(nd_scratch *scratch, const nd_sparse_task *task, const nd_block *marks,
                           const nd_block *sorted)
{
    const nd_sparse_kernels *kernels = nd_sparse_for(scratch->device);
    nd_stream *stream = scratch->stream;
    nd_sparse_task marking = *task, gathering = *task;
    marking.values = marks->data;
    gathering.indices = sorted->data;
    nd_sparse_task selecting = gathering;
    selecting.values = marks->data;

    const size_t size = nd_dtype_size(task->dense_dtype);
    const int64_t entries = task->rows * nd_pattern_entries(&task->pattern);
    ND_TRY(nd_stream_fill(stream, task->dense, 0, task->rows * task->pattern.count * size));
    ND_TRY(nd_stream_fill(stream, marks->data, 0x3f, entries * size));
    ND_TRY(kernels->scatter(stream, &marking));
    ND_TRY(kernels->select(stream, &selecting));
    ND_TRY(kernels->scatter(stream, task));
    ND_TRY(kernels->gather(stream, &gathering));
    return nd_stream_copy(stream, task->indices, sorted->data, entries * sizeof(uint16_t));
}

nd_status nd_sort_entries(nd_scratch *scratch, const nd_sparse_task *task, const nd_tensor *given,
                          nd_value *values)
{
    nd_block *dense, *marks, *sorted;
    int64_t out_of_order;
    ND_TRY(nd_find_bad_entry(scratch, task, true, &out_of_order));
    if (out_of_order < 0) return nd_ok();
    ND_TRY(nd_check_repeats(scratch, task, given));
    ND_TRY(nd_value_own(values, scratch));

    const nd_dtype dtype = values->tensor.spec.dtype;
    const size_t size = nd_dtype_size(dtype), mark = nd_scratch_mark(scratch);
    const int64_t count = task->pattern.count, entries = nd_pattern_entries(&task->pattern);
    const int64_t most = ND_MIN(task->rows, ND_MAX(SORTED_AT_ONCE / count, 1));
    ND_TRY(nd_scratch_block(scratch, most * count * size, &dense));
    ND_TRY(nd_scratch_block(scratch, most * entries * size, &marks));
    ND_TRY(nd_scratch_block(scratch, most * entries * sizeof(uint16_t), &sorted));
    for (int64_t row = 0; row < task->rows; row += most) {
        const nd_sparse_task part = {task->pattern,
                                     ND_MIN(most, task->rows - row),
                                     dtype,
                                     dtype,
                                     dense->data,
                                     task->indices + row * entries,
                                     (char *)nd_tensor_data(&values->tensor) +
                                         row * entries * size};
        ND_TRY(sort_rows(scratch, &part, marks, sorted));
    }
    return nd_scratch_rewind(scratch, mark);
}
