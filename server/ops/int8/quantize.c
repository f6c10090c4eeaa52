/* From floats to their statistics, codes and outliers. */
#include "server/ops/int8/intake.h"
#include "server/ops/int8/ops.h"

static nd_status open_quantizer(nd_frame *frame, nd_int8_quantizer *out)
{
    return nd_int8_quantizer_open(frame->scratch, "x", &frame->inputs[0],
                                  frame->arguments[ND_INT8_THRESHOLD].real, out);
}

static nd_status add_col_absmax(nd_scratch *scratch, nd_int8_quantizer *quantizer, nd_tensor *out)
{
    const nd_shape *shape = &quantizer->x->spec.shape;
    const nd_shape columns = nd_int8_reshape(shape, 2, quantizer->task.x.extent.columns);
    ND_TRY(nd_int8_output(scratch, ND_F32, &columns, out));
    quantizer->task.col_absmax = nd_tensor_data(out);
    return nd_ok();
}

static nd_status quantize(nd_scratch *scratch, const nd_int8_quantizer *quantizer)
{
    ND_TRY(nd_int8_for(scratch->device)->quantize(scratch->stream, &quantizer->task));
    return nd_int8_quantizer_verdict(scratch, quantizer);
}

nd_status nd_run_int8_statistics(nd_frame *frame)
{
    enum { ROW_ABSMAX, COL_ABSMAX, ROW_OUTLIERS };
    nd_tensor *outputs = frame->outputs;
    nd_int8_quantizer quantizer;
    ND_TRY(open_quantizer(frame, &quantizer));
    outputs[ROW_ABSMAX] = quantizer.row_absmax;
    ND_TRY(add_col_absmax(frame->scratch, &quantizer, &outputs[COL_ABSMAX]));
    ND_TRY(nd_int8_output(frame->scratch, ND_I64, &quantizer.row_absmax.spec.shape,
                          &outputs[ROW_OUTLIERS]));
    quantizer.task.row_outliers = nd_tensor_data(&outputs[ROW_OUTLIERS]);
    return quantize(frame->scratch, &quantizer);
}

enum { Q, ROW_ABSMAX, OUTLIER_COLUMNS, Q_COL, COL_ABSMAX, ROWS, COLUMNS, VALUES };

static nd_status make_list(nd_scratch *scratch, nd_dtype dtype, int64_t length, nd_tensor *out)
{
    return nd_int8_output(scratch, dtype, &(nd_shape){1, {length}}, out);
}

/* The marks are the daemon's own, so the list has exactly the columns that were counted. */
static nd_status quantize_vectorwise(nd_scratch *scratch, nd_int8_quantizer *quantizer,
                                     nd_tensor *list)
{
    const nd_int8_kernels *kernels = nd_int8_for(scratch->device);
    if (!nd_int8_seeks_outliers(quantizer)) {
        ND_TRY(make_list(scratch, ND_I64, 0, list));
        return quantize(scratch, quantizer);
    }
    nd_int8_marked marked;
    nd_block *count;
    ND_TRY(nd_int8_quantizer_mark(scratch, quantizer, &marked));
    ND_TRY(nd_scratch_block(scratch, sizeof(int64_t), &count));
    marked.count = count->data;
    ND_TRY(quantize(scratch, quantizer));
    ND_TRY(kernels->take_out_columns(scratch->stream, &marked));
    ND_TRY(nd_block_fetch(count, scratch->stream, 0, &marked.capacity, sizeof marked.capacity));
    ND_TRY(make_list(scratch, ND_I64, marked.capacity, list));
    marked.list = nd_tensor_data(list);
    return marked.capacity ? kernels->take_out_columns(scratch->stream, &marked) : nd_ok();
}

static nd_status count_triples(nd_scratch *scratch, nd_int8_triples *task, int64_t *total)
{
    const nd_int8_extent extent = task->x.extent;
    if (ND_MAX(extent.batches * extent.rows, extent.columns) - 1 > INT32_MAX)
        return nd_fail(ND_TOO_LARGE, "x has over 2^31 rows or columns, too many for the i32 "
                                     "coordinates of its outliers");
    const size_t last = nd_int8_chunks(extent) * sizeof *total;
    nd_block *starts;
    ND_TRY(nd_scratch_block(scratch, last + sizeof *total, &starts));
    task->starts = starts->data;
    ND_TRY(nd_int8_for(scratch->device)->count_triples(scratch->stream, task));
    return nd_block_fetch(starts, scratch->stream, last, total, sizeof *total);
}

static nd_status quantize_double(nd_scratch *scratch, nd_int8_quantizer *quantizer,
                                 nd_tensor *outputs)
{
    ND_TRY(add_col_absmax(scratch, quantizer, &outputs[COL_ABSMAX]));
    ND_TRY(nd_scratch_tensor(scratch, &outputs[Q].spec, &outputs[Q_COL]));
    quantizer->task.q_col = nd_tensor_data(&outputs[Q_COL]);
    ND_TRY(quantize(scratch, quantizer));

    nd_int8_triples task = {quantizer->task.x};
    int64_t total = 0;
    if (nd_int8_seeks_outliers(quantizer)) ND_TRY(count_triples(scratch, &task, &total));
    ND_TRY(make_list(scratch, ND_I32, total, &outputs[ROWS]));
    ND_TRY(make_list(scratch, ND_I32, total, &outputs[COLUMNS]));
    ND_TRY(make_list(scratch, task.x.dtype, total, &outputs[VALUES]));
    task.rows = nd_tensor_data(&outputs[ROWS]);
    task.columns = nd_tensor_data(&outputs[COLUMNS]);
    task.values = nd_tensor_data(&outputs[VALUES]);
    return total ? nd_int8_for(scratch->device)->fill_triples(scratch->stream, &task) : nd_ok();
}

nd_status nd_run_int8_quantize(nd_frame *frame)
{
    nd_tensor *outputs = frame->outputs;
    nd_int8_quantizer quantizer;
    ND_TRY(open_quantizer(frame, &quantizer));
    outputs[ROW_ABSMAX] = quantizer.row_absmax;
    ND_TRY(nd_int8_output(frame->scratch, ND_I8, &quantizer.x->spec.shape, &outputs[Q]));
    quantizer.task.q_row = nd_tensor_data(&outputs[Q]);
    if (frame->arguments[ND_INT8_SCHEME].choice == ND_INT8_DOUBLE)
        return quantize_double(frame->scratch, &quantizer, outputs);
    return quantize_vectorwise(frame->scratch, &quantizer, &outputs[OUTLIER_COLUMNS]);
}
