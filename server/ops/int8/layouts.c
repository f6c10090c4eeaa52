/* The ops on stored layouts. Row-major matrices are [..., rows, columns]; in any other layout each
 * is a flat vector, and the call says what shape it stands for. */
#include <inttypes.h>

#include "server/ops/int8/intake.h"
#include "server/ops/int8/ops.h"

const char *const nd_int8_layout_names[] = {"row",        "col",        "col32",
                                            "col_turing", "col_ampere", NULL};

static nd_status stored_size(nd_int8_storage storage, int64_t *out)
{
    ND_TRY(nd_shape_check(&(nd_shape){2, {storage.rows, storage.columns}}));
    *out = storage.rows * storage.columns;
    return nd_ok();
}

static nd_status measure_rows(const nd_frame *frame, const nd_scalar *stated, nd_int8_move *task)
{
    ND_TRY(nd_int8_check_matrices(frame, 0));
    task->extent = nd_int8_extent_of(frame, 0);
    task->from = nd_int8_storage_for(ND_ROW, task->extent.rows, task->extent.columns);
    const nd_shape matrix = {2, {task->extent.rows, task->extent.columns}};
    if (!stated->given || nd_shape_equal(&stated->shape, &matrix)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "matrix_shape is %s, but a holds matrices of %s",
                   nd_shape_show(&stated->shape).text, nd_shape_show(&matrix).text);
}

static nd_status measure_flat(const nd_shape *shape, const nd_scalar *stated, nd_int8_layout layout,
                              nd_int8_move *task)
{
    const char *name = nd_int8_layout_names[layout];
    if (!stated->given || stated->shape.rank != 2)
        return nd_fail(ND_BAD_ARGUMENT, "the layout %s needs matrix_shape, as [rows, columns]",
                       name);
    const int64_t rows = stated->shape.dims[0], columns = stated->shape.dims[1];
    int64_t size;
    task->from = nd_int8_storage_for(layout, rows, columns);
    ND_TRY(stored_size(task->from, &size));
    if (shape->rank == 0 || shape->dims[shape->rank - 1] != size)
        return nd_fail(ND_BAD_ARGUMENT,
                       "a has shape %s, but matrices of %s in %s are [..., %" PRId64 "]",
                       nd_shape_show(shape).text, nd_shape_show(&stated->shape).text, name, size);
    const nd_shape batch = nd_shape_prefix(shape, shape->rank - 1);
    task->extent = (nd_int8_extent){nd_shape_count(&batch), rows, columns};
    return nd_ok();
}

/* Fills in how the source is stored, and the extent of a plain copy. */
static nd_status plan_source(nd_frame *frame, nd_int8_move *task)
{
    const nd_int8_layout layout = frame->arguments[ND_INT8_LAYOUT].choice;
    const nd_scalar *stated = &frame->arguments[ND_INT8_MATRIX_SHAPE];
    nd_int8_want_sums(frame, 0);
    task->dtype = nd_input_dtype(frame, 0);
    return layout == ND_ROW ? measure_rows(frame, stated, task)
                            : measure_flat(nd_input_shape(frame, 0), stated, layout, task);
}

static nd_status plan_result(nd_frame *frame, nd_int8_move *task, nd_int8_layout layout)
{
    const nd_shape *a = nd_input_shape(frame, 0);
    const bool from_rows = frame->arguments[ND_INT8_LAYOUT].choice == ND_ROW;
    nd_shape shape = nd_shape_prefix(a, a->rank - (from_rows ? 2 : 1));
    int64_t size;
    task->to = nd_int8_storage_for(layout, task->extent.rows, task->extent.columns);
    ND_TRY(stored_size(task->to, &size));
    if (layout == ND_ROW) ND_TRY(nd_shape_append(&shape, task->to.rows));
    ND_TRY(nd_shape_append(&shape, layout == ND_ROW ? task->to.columns : size));
    return nd_plan_output(frame, 0, task->dtype, &shape);
}

nd_status nd_plan_convert_layout(nd_frame *frame)
{
    nd_int8_move *task = ND_STATE(nd_int8_move, frame);
    ND_TRY(plan_source(frame, task));
    task->transpose = frame->arguments[ND_INT8_TRANSPOSE].flag;
    if (task->transpose)
        task->extent =
            (nd_int8_extent){task->extent.batches, task->extent.columns, task->extent.rows};
    return plan_result(frame, task, frame->arguments[ND_INT8_OUT_LAYOUT].choice);
}

nd_status nd_enqueue_convert_layout(nd_frame *frame)
{
    nd_int8_move *task = ND_STATE(nd_int8_move, frame);
    task->src = nd_input_data(frame, 0);
    task->dst = nd_output_data(frame, 0);
    if (frame->outputs[0].block->bytes == 0) return nd_ok();
    return nd_int8_for(frame->device)->move(frame->stream, task);
}

nd_status nd_plan_int8_columns(nd_frame *frame)
{
    nd_int8_move *task = ND_STATE(nd_int8_move, frame);
    const nd_shape *listed = nd_input_shape(frame, 1);
    if (listed->rank != 1)
        return nd_fail(ND_BAD_ARGUMENT, "indices must be a vector, but has shape %s",
                       nd_shape_show(listed).text);
    ND_TRY(plan_source(frame, task));
    nd_want(frame, 1, ND_I64);
    task->source_columns = task->extent.columns;
    task->extent.columns = listed->dims[0];
    return plan_result(frame, task, ND_ROW);
}

nd_status nd_enqueue_int8_columns(nd_frame *frame)
{
    nd_int8_move *task = ND_STATE(nd_int8_move, frame);
    nd_check in_range;
    ND_TRY(
        nd_check_input(frame, 1, &in_range, "but a has %" PRId64 " columns", task->source_columns));
    task->src = nd_input_data(frame, 0);
    task->dst = nd_output_data(frame, 0);
    task->picks = nd_input_data(frame, 1);
    task->first_bad = in_range.first_bad;
    if (frame->outputs[0].block->bytes == 0) {
        /* With no rows nothing would look at the picks, so they are tried on one row of padding. */
        task->extent = (nd_int8_extent){1, 0, task->extent.columns};
        task->to = nd_int8_storage_for(ND_ROW, 1, task->extent.columns);
        ND_TRY(nd_borrow(frame, task->extent.columns * nd_dtype_size(task->dtype), &task->dst));
    }
    ND_TRY(nd_int8_for(frame->device)->move(frame->stream, task));
    return nd_check_end(frame->scratch, &in_range);
}
