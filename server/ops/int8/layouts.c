/* The ops on stored layouts. Row-major matrices are [..., rows, columns]; in any other layout each
 * is a flat vector, and the call says what shape it stands for. */
#include <inttypes.h>
#include <stdio.h>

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

static nd_status measure_rows(const nd_shape *shape, const nd_scalar *stated, nd_int8_move *task)
{
    ND_TRY(nd_int8_extent_of("a", shape, &task->extent));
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

/* Fills in the source, and the extent of a plain copy. */
static nd_status take_source(nd_frame *frame, nd_int8_move *task, nd_shape *batch)
{
    const nd_tensor *a = &frame->inputs[0].tensor;
    const nd_shape shape = a->spec.shape;
    const nd_int8_layout layout = frame->arguments[ND_INT8_LAYOUT].choice;
    const nd_scalar *stated = &frame->arguments[ND_INT8_MATRIX_SHAPE];
    ND_TRY(layout == ND_ROW ? measure_rows(&shape, stated, task)
                            : measure_flat(&shape, stated, layout, task));
    ND_TRY(nd_int8_take_sums(frame->scratch, "a", &frame->inputs[0]));
    task->dtype = a->spec.dtype;
    task->src = nd_tensor_data(a);
    *batch = nd_shape_prefix(&shape, shape.rank - (layout == ND_ROW ? 2 : 1));
    return nd_ok();
}

static nd_status move_to(nd_frame *frame, nd_int8_move *task, const nd_shape *batch,
                         nd_int8_layout layout)
{
    nd_shape shape = *batch;
    int64_t size;
    task->to = nd_int8_storage_for(layout, task->extent.rows, task->extent.columns);
    ND_TRY(stored_size(task->to, &size));
    if (layout == ND_ROW) ND_TRY(nd_shape_append(&shape, task->to.rows));
    ND_TRY(nd_shape_append(&shape, layout == ND_ROW ? task->to.columns : size));
    ND_TRY(nd_int8_output(frame->scratch, task->dtype, &shape, &frame->outputs[0]));
    if (nd_shape_count(&shape) == 0) return nd_ok();
    task->dst = nd_tensor_data(&frame->outputs[0]);
    return nd_int8_for(frame->scratch->device)->move(frame->scratch->stream, task);
}

nd_status nd_run_convert_layout(nd_frame *frame)
{
    nd_int8_move task = {.transpose = frame->arguments[ND_INT8_TRANSPOSE].flag};
    nd_shape batch;
    ND_TRY(take_source(frame, &task, &batch));
    if (task.transpose)
        task.extent = (nd_int8_extent){task.extent.batches, task.extent.columns, task.extent.rows};
    return move_to(frame, &task, &batch, frame->arguments[ND_INT8_OUT_LAYOUT].choice);
}

/* With no rows nothing would look at the picks, so they are tried on one row of padding. */
static nd_status try_picks(nd_scratch *scratch, nd_int8_move task)
{
    nd_block *row;
    ND_TRY(nd_scratch_block(scratch, task.extent.columns * nd_dtype_size(task.dtype), &row));
    task.extent = (nd_int8_extent){1, 0, task.extent.columns};
    task.to = nd_int8_storage_for(ND_ROW, 1, task.extent.columns);
    task.dst = row->data;
    return nd_int8_for(scratch->device)->move(scratch->stream, &task);
}

nd_status nd_run_int8_columns(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    nd_value *indices = &frame->inputs[1];
    const nd_shape listed = indices->tensor.spec.shape;
    nd_int8_move task = {0};
    nd_shape batch;
    nd_block *first_bad;
    if (listed.rank != 1)
        return nd_fail(ND_BAD_ARGUMENT, "indices must be a vector, but has shape %s",
                       nd_shape_show(&listed).text);
    ND_TRY(take_source(frame, &task, &batch));
    ND_TRY(nd_take_integers(scratch, "indices", indices));
    ND_TRY(nd_take_as(scratch, "indices", indices, ND_I64));
    ND_TRY(nd_first_bad_open(scratch, &first_bad));
    task.picks = nd_tensor_data(&indices->tensor);
    task.source_columns = task.extent.columns;
    task.first_bad = first_bad->data;
    task.extent.columns = listed.dims[0];
    ND_TRY(move_to(frame, &task, &batch, ND_ROW));
    if (frame->outputs[0].block->bytes == 0) ND_TRY(try_picks(scratch, task));

    char why[64];
    snprintf(why, sizeof why, "but a has %" PRId64 " columns", task.source_columns);
    return nd_first_bad_refuse(scratch, first_bad, "indices", &indices->tensor, why);
}
