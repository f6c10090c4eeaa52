/* From floats to their statistics, codes and outliers. */
#include "server/ops/int8/intake.h"
#include "server/ops/int8/ops.h"

static double threshold_of(const nd_frame *frame)
{
    return frame->arguments[ND_INT8_THRESHOLD].real;
}

static nd_status plan_by_row(nd_frame *frame, int output, nd_dtype dtype)
{
    const nd_shape *x = nd_input_shape(frame, 0), rows = nd_shape_prefix(x, x->rank - 1);
    return nd_plan_output(frame, output, dtype, &rows);
}

static nd_status plan_by_column(nd_frame *frame, int output)
{
    const nd_shape *x = nd_input_shape(frame, 0),
                   columns = nd_int8_reshape(x, 2, x->dims[x->rank - 1]);
    return nd_plan_output(frame, output, ND_F32, &columns);
}

/* ---- int8_statistics ---- */

enum { BY_ROW, BY_COLUMN, ROW_OUTLIERS };

nd_status nd_plan_int8_statistics(nd_frame *frame)
{
    ND_TRY(nd_int8_check_rows(frame, 0));
    ND_TRY(plan_by_row(frame, BY_ROW, ND_F32));
    ND_TRY(plan_by_column(frame, BY_COLUMN));
    return plan_by_row(frame, ROW_OUTLIERS, ND_I64);
}

nd_status nd_enqueue_int8_statistics(nd_frame *frame)
{
    nd_int8_quantization task = {.row_absmax = nd_output_data(frame, BY_ROW),
                                 .col_absmax = nd_output_data(frame, BY_COLUMN),
                                 .row_outliers = nd_output_data(frame, ROW_OUTLIERS)};
    return nd_int8_quantize(frame, 0, threshold_of(frame), &task, NULL);
}

/* ---- int8_quantize. The lengths of its lists of outliers depend on the data. ---- */

enum { Q, ROW_ABSMAX, OUTLIER_COLUMNS, Q_COL, COL_ABSMAX, ROWS, COLUMNS, VALUES };

static bool is_double(const nd_frame *frame)
{
    return frame->arguments[ND_INT8_SCHEME].choice == ND_INT8_DOUBLE;
}

static nd_status plan_lists(nd_frame *frame, int64_t length)
{
    if (!is_double(frame)) return nd_plan_vector(frame, OUTLIER_COLUMNS, ND_I64, length);
    ND_TRY(nd_plan_vector(frame, ROWS, ND_I32, length));
    ND_TRY(nd_plan_vector(frame, COLUMNS, ND_I32, length));
    return nd_plan_vector(frame, VALUES, nd_input_dtype(frame, 0), length);
}

nd_status nd_plan_int8_quantize(nd_frame *frame)
{
    ND_TRY(nd_int8_check_rows(frame, 0));
    ND_TRY(nd_plan_output(frame, Q, ND_I8, nd_input_shape(frame, 0)));
    ND_TRY(plan_by_row(frame, ROW_ABSMAX, ND_F32));
    frame->waits = threshold_of(frame) > 0 && nd_input_count(frame, 0) > 0;
    if (is_double(frame)) {
        const nd_int8_extent x = nd_int8_extent_of(frame, 0);
        if (frame->waits && ND_MAX(x.batches * x.rows, x.columns) - 1 > INT32_MAX)
            return nd_fail(ND_TOO_LARGE, "x has over 2^31 rows or columns, too many for the i32 "
                                         "coordinates of its outliers");
        ND_TRY(nd_plan_output(frame, Q_COL, ND_I8, nd_input_shape(frame, 0)));
        ND_TRY(plan_by_column(frame, COL_ABSMAX));
    }
    return frame->waits ? nd_ok() : plan_lists(frame, 0);
}

/* length is an int64_t at that offset of a block. */
static nd_status make_lists(nd_frame *frame, const nd_block *block, size_t offset, int64_t *length)
{
    ND_TRY(nd_block_fetch(block, frame->stream, offset, length, sizeof *length));
    ND_TRY(plan_lists(frame, *length));
    return nd_make_outputs(frame);
}

/* The marks are the daemon's own, so the list has exactly the columns that were counted. */
static nd_status list_columns(nd_frame *frame, nd_int8_marked *marked)
{
    const nd_int8_kernels *kernels = nd_int8_for(frame->device);
    nd_block *count;
    ND_TRY(nd_scratch_block(frame->scratch, sizeof(int64_t), &count));
    marked->count = count->data;
    ND_TRY(kernels->take_out_columns(frame->stream, marked));
    ND_TRY(make_lists(frame, count, 0, &marked->capacity));
    marked->list = nd_output_data(frame, OUTLIER_COLUMNS);
    return marked->capacity ? kernels->take_out_columns(frame->stream, marked) : nd_ok();
}

static nd_status list_triples(nd_frame *frame, nd_int8_triples task)
{
    const nd_int8_kernels *kernels = nd_int8_for(frame->device);
    const size_t last = nd_int8_chunks(task.x.extent) * sizeof(int64_t);
    nd_block *starts;
    int64_t total;
    ND_TRY(nd_scratch_block(frame->scratch, last + sizeof total, &starts));
    task.starts = starts->data;
    ND_TRY(kernels->count_triples(frame->stream, &task));
    ND_TRY(make_lists(frame, starts, last, &total));
    task.rows = nd_output_data(frame, ROWS);
    task.columns = nd_output_data(frame, COLUMNS);
    task.values = nd_output_data(frame, VALUES);
    return total ? kernels->fill_triples(frame->stream, &task) : nd_ok();
}

nd_status nd_enqueue_int8_quantize(nd_frame *frame)
{
    nd_int8_quantization task = {.row_absmax = nd_output_data(frame, ROW_ABSMAX),
                                 .col_absmax = nd_output_data(frame, COL_ABSMAX),
                                 .q_row = nd_output_data(frame, Q),
                                 .q_col = nd_output_data(frame, Q_COL)};
    nd_int8_marked marked;
    const bool marks = frame->waits && !is_double(frame);
    ND_TRY(nd_int8_quantize(frame, 0, threshold_of(frame), &task, marks ? &marked : NULL));
    if (marks) return list_columns(frame, &marked);
    return frame->waits ? list_triples(frame, (nd_int8_triples){task.x}) : nd_ok();
}
