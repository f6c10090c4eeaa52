/* Integer products, their way back to floats, and LLM.int8, which is both. */
#include <inttypes.h>

#include "server/ops/int8/intake.h"
#include "server/ops/int8/ops.h"

static nd_status check_depth(int64_t depth)
{
    if (depth <= ND_INT8_MAX_DEPTH) return nd_ok();
    return nd_fail(ND_TOO_LARGE,
                   "the inner dimension is %" PRId64 ", but a sum of over %d products could "
                   "overflow i32; split it",
                   depth, ND_INT8_MAX_DEPTH);
}

static nd_status multiply(nd_scratch *scratch, const nd_int8_product *task)
{
    const nd_int8_kernels *kernels = nd_int8_for(scratch->device);
    if (nd_int8_elements(task->result.extent) == 0) return nd_ok();
    nd_block *workspace;
    ND_TRY(nd_scratch_place(scratch, kernels->product_workspace(task), ND_RESIDENT, &workspace));
    return kernels->multiply(scratch->stream, task, workspace->data);
}

/* ---- int8_matmul ---- */

enum { A, B, ROW_SCALE };
enum { TRANSPOSE_A, TRANSPOSE_B, PRODUCT_DTYPE };

/* Fills in all but the result's dtype, data and scale. *shape is the result's. */
static nd_status take_operands(nd_frame *frame, nd_int8_product *task, nd_shape *shape)
{
    const nd_tensor *a = &frame->inputs[A].tensor, *b = &frame->inputs[B].tensor;
    const nd_shape a_shape = a->spec.shape, b_shape = b->spec.shape;
    const bool turn_a = frame->arguments[TRANSPOSE_A].flag;
    const bool turn_b = frame->arguments[TRANSPOSE_B].flag;
    nd_int8_extent left, right;
    ND_TRY(nd_int8_extent_of("a", &a_shape, &left));
    ND_TRY(nd_int8_extent_of("b", &b_shape, &right));

    const nd_shape a_batch = nd_shape_prefix(&a_shape, a_shape.rank - 2);
    const nd_shape b_batch = nd_shape_prefix(&b_shape, b_shape.rank - 2);
    if (b_batch.rank > 0 && !nd_shape_equal(&a_batch, &b_batch))
        return nd_fail(ND_BAD_ARGUMENT, "b has batch dimensions %s, but must have a's, %s, or none",
                       nd_shape_show(&b_batch).text, nd_shape_show(&a_batch).text);
    const int64_t depth = turn_a ? left.rows : left.columns;
    const int64_t b_depth = turn_b ? right.columns : right.rows;
    if (depth != b_depth)
        return nd_fail(ND_BAD_ARGUMENT, "a has %" PRId64 " %s, but b has %" PRId64 " %s", depth,
                       turn_a ? "rows" : "columns", b_depth, turn_b ? "columns" : "rows");
    ND_TRY(check_depth(depth));
    ND_TRY(nd_int8_take_codes(frame->scratch, "a", &frame->inputs[A]));
    ND_TRY(nd_int8_take_codes(frame->scratch, "b", &frame->inputs[B]));

    const nd_int8_extent extent = {left.batches, turn_a ? left.columns : left.rows,
                                   turn_b ? right.rows : right.columns};
    *task = (nd_int8_product){{extent},
                              depth,
                              {nd_tensor_data(a), turn_a ? ND_COL : ND_ROW},
                              {nd_tensor_data(b), turn_b ? ND_ROW : ND_COL, b_batch.rank == 0}};
    *shape = nd_int8_reshape(&a_shape, 2, extent.rows);
    return nd_shape_append(shape, extent.columns);
}

static nd_status choose_product_dtype(const nd_frame *frame, nd_dtype *out)
{
    const nd_scalar *wanted = &frame->arguments[PRODUCT_DTYPE];
    const bool scaled = frame->inputs[ROW_SCALE].tensor.block;
    *out = wanted->given ? wanted->dtype : scaled ? ND_I8 : ND_I32;
    if (*out == ND_I8 || (*out == ND_I32 && !scaled)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "out_dtype must be %s, not %s",
                   scaled ? "i8 with row_scale" : "i32 or i8", nd_dtype_name(*out));
}

/* No code stands for NaN, which an infinite scale would make of a sum of 0. */
static nd_status check_row_scale(nd_scratch *scratch, nd_value *row_scale)
{
    nd_int8_quantizer quantizer;
    ND_TRY(nd_int8_quantizer_open(scratch, "row_scale", row_scale, 0, &quantizer));
    ND_TRY(nd_int8_for(scratch->device)->quantize(scratch->stream, &quantizer.task));
    return nd_int8_quantizer_verdict(scratch, &quantizer);
}

nd_status nd_run_int8_matmul(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    nd_value *row_scale = &frame->inputs[ROW_SCALE];
    nd_int8_product task;
    nd_shape shape;
    ND_TRY(take_operands(frame, &task, &shape));
    ND_TRY(choose_product_dtype(frame, &task.result.dtype));
    const nd_shape rows = nd_shape_prefix(&shape, shape.rank - 1);
    ND_TRY(nd_int8_take_vector(scratch, "row_scale", row_scale, &rows, &task.result.row_scale));
    if (task.result.row_scale.data) ND_TRY(check_row_scale(scratch, row_scale));
    ND_TRY(nd_int8_output(scratch, task.result.dtype, &shape, &frame->outputs[0]));
    task.result.data = nd_tensor_data(&frame->outputs[0]);
    return multiply(scratch, &task);
}

/* ---- int8_dequantize ---- */

nd_status nd_run_int8_dequantize(nd_frame *frame)
{
    enum { Q, ROW_ABSMAX, COL_ABSMAX, BIAS };
    nd_scratch *scratch = frame->scratch;
    nd_value *inputs = frame->inputs;
    const nd_tensor *q = &inputs[Q].tensor;
    const nd_shape shape = q->spec.shape;
    nd_int8_result result = {.dtype = frame->arguments[0].dtype};
    ND_TRY(nd_check_float_dtype("out_dtype", result.dtype));
    ND_TRY(nd_int8_rows_of("q", &shape, &result.extent));
    if (!inputs[ROW_ABSMAX].tensor.block && !inputs[COL_ABSMAX].tensor.block)
        return nd_fail(ND_BAD_ARGUMENT, "q needs row_absmax, col_absmax or both");

    const nd_shape rows = nd_shape_prefix(&shape, shape.rank - 1);
    const nd_shape columns = nd_int8_reshape(&shape, 2, result.extent.columns);
    ND_TRY(
        nd_int8_take_vector(scratch, "row_absmax", &inputs[ROW_ABSMAX], &rows, &result.row_scale));
    ND_TRY(nd_int8_take_vector(scratch, "col_absmax", &inputs[COL_ABSMAX], &columns,
                               &result.col_scale));
    ND_TRY(nd_int8_take_vector(scratch, "bias", &inputs[BIAS], &columns, &result.bias));
    ND_TRY(nd_int8_take_sums(scratch, "q", &inputs[Q]));
    ND_TRY(nd_int8_output(scratch, result.dtype, &shape, &frame->outputs[0]));
    result.data = nd_tensor_data(&frame->outputs[0]);
    if (nd_shape_count(&shape) == 0) return nd_ok();
    return nd_int8_for(scratch->device)
        ->dequantize(scratch->stream, &result, q->spec.dtype, nd_tensor_data(q));
}

/* ---- linear_int8 ---- */

enum { X, W, W_ABSMAX, BIAS };

/* Fills in all but what comes of quantizing x. The rows of every batch make one matrix. */
static nd_status take_layer(nd_frame *frame, nd_int8_extent x, nd_int8_product *task)
{
    nd_scratch *scratch = frame->scratch;
    nd_value *inputs = frame->inputs;
    const nd_tensor *w = &inputs[W].tensor;
    if (w->spec.shape.rank != 2 || w->spec.shape.dims[1] != x.columns)
        return nd_fail(ND_BAD_ARGUMENT,
                       "q has shape %s, but must be [n, %" PRId64 "] to match the rows of x",
                       nd_shape_show(&w->spec.shape).text, x.columns);
    ND_TRY(check_depth(x.columns));
    ND_TRY(nd_int8_take_codes(scratch, "q", &inputs[W]));

    const nd_shape columns = nd_shape_prefix(&w->spec.shape, 1);
    const nd_spec *given = &inputs[X].tensor.spec;
    *task = (nd_int8_product){{{1, x.batches * x.rows, columns.dims[0]}, given->dtype},
                              x.columns,
                              .b = {nd_tensor_data(w), ND_ROW}};
    nd_int8_result *result = &task->result;
    ND_TRY(nd_int8_take_vector(scratch, "row_absmax", &inputs[W_ABSMAX], &columns,
                               &result->col_scale));
    ND_TRY(nd_int8_take_vector(scratch, "bias", &inputs[BIAS], &columns, &result->bias));
    const nd_shape shape = nd_int8_reshape(&given->shape, 1, columns.dims[0]);
    ND_TRY(nd_int8_output(scratch, result->dtype, &shape, &frame->outputs[0]));
    result->data = nd_tensor_data(&frame->outputs[0]);
    return nd_ok();
}

/* The list has room for every column, so the host need not wait to learn its length. */
static nd_status quantize_with_outliers(nd_scratch *scratch, nd_int8_quantizer *quantizer,
                                        nd_int8_product *task)
{
    const nd_int8_kernels *kernels = nd_int8_for(scratch->device);
    nd_int8_marked marked;
    nd_block *list;
    ND_TRY(nd_int8_quantizer_mark(scratch, quantizer, &marked));
    ND_TRY(nd_scratch_place(scratch, (1 + task->depth) * sizeof(int64_t), ND_RESIDENT, &list));
    marked.count = list->data;
    marked.list = marked.count + 1;
    marked.capacity = task->depth;
    task->result.outliers = (nd_int8_outliers){marked.list, marked.count, task->depth,
                                               quantizer->task.x.data, task->b.data};
    ND_TRY(kernels->quantize(scratch->stream, &quantizer->task));
    return kernels->take_out_columns(scratch->stream, &marked);
}

nd_status nd_run_linear_int8(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    nd_int8_quantizer quantizer;
    nd_int8_product task;
    nd_block *codes;
    ND_TRY(nd_int8_quantizer_open(scratch, "x", &frame->inputs[X],
                                  frame->arguments[ND_INT8_THRESHOLD].real, &quantizer));
    const nd_int8_extent extent = quantizer.task.x.extent;
    ND_TRY(take_layer(frame, extent, &task));
    ND_TRY(nd_scratch_place(scratch, nd_int8_elements(extent), ND_RESIDENT, &codes));
    quantizer.task.q_row = codes->data;
    task.a = (nd_int8_operand){codes->data, ND_ROW};
    task.result.row_scale = (nd_int8_vector){ND_F32, quantizer.task.row_absmax};

    if (nd_int8_seeks_outliers(&quantizer))
        ND_TRY(quantize_with_outliers(scratch, &quantizer, &task));
    else
        ND_TRY(nd_int8_for(scratch->device)->quantize(scratch->stream, &quantizer.task));
    ND_TRY(multiply(scratch, &task));
    return nd_int8_quantizer_verdict(scratch, &quantizer);
}
