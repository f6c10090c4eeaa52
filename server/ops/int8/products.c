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

static nd_status multiply(nd_frame *frame, const nd_int8_product *task)
{
    const nd_int8_kernels *kernels = nd_int8_for(frame->device);
    if (nd_int8_elements(task->result.extent) == 0) return nd_ok();
    void *workspace;
    ND_TRY(nd_borrow(frame, kernels->product_workspace(task), &workspace));
    return kernels->multiply(frame->stream, task, workspace);
}

/* ---- int8_matmul ---- */

enum { A, B, ROW_SCALE };
enum { TRANSPOSE_A, TRANSPOSE_B, PRODUCT_DTYPE };

/* Fills in the task's sizes and layouts. */
static nd_status plan_operands(nd_frame *frame, nd_int8_product *task)
{
    ND_TRY(nd_int8_check_matrices(frame, A));
    ND_TRY(nd_int8_check_matrices(frame, B));
    const nd_shape *a = nd_input_shape(frame, A), *b = nd_input_shape(frame, B);
    const nd_shape a_batch = nd_shape_prefix(a, a->rank - 2),
                   b_batch = nd_shape_prefix(b, b->rank - 2);
    if (b_batch.rank > 0 && !nd_shape_equal(&a_batch, &b_batch))
        return nd_fail(ND_BAD_ARGUMENT, "b has batch dimensions %s, but must have a's, %s, or none",
                       nd_shape_show(&b_batch).text, nd_shape_show(&a_batch).text);

    const bool turn_a = frame->arguments[TRANSPOSE_A].flag;
    const bool turn_b = frame->arguments[TRANSPOSE_B].flag;
    const nd_int8_extent left = nd_int8_extent_of(frame, A), right = nd_int8_extent_of(frame, B);
    const int64_t depth = turn_a ? left.rows : left.columns;
    const int64_t b_depth = turn_b ? right.columns : right.rows;
    if (depth != b_depth)
        return nd_fail(ND_BAD_ARGUMENT, "a has %" PRId64 " %s, but b has %" PRId64 " %s", depth,
                       turn_a ? "rows" : "columns", b_depth, turn_b ? "columns" : "rows");
    nd_want(frame, A, ND_I8);
    nd_want(frame, B, ND_I8);
    const nd_int8_extent extent = {left.batches, turn_a ? left.columns : left.rows,
                                   turn_b ? right.rows : right.columns};
    *task = (nd_int8_product){{extent},
                              depth,
                              {NULL, turn_a ? ND_COL : ND_ROW},
                              {NULL, turn_b ? ND_ROW : ND_COL, b_batch.rank == 0}};
    return check_depth(depth);
}

nd_status nd_plan_int8_matmul(nd_frame *frame)
{
    nd_int8_product *task = ND_STATE(nd_int8_product, frame);
    ND_TRY(plan_operands(frame, task));
    const nd_scalar *wanted = &frame->arguments[PRODUCT_DTYPE];
    const bool scaled = nd_is_given(frame, ROW_SCALE);
    const nd_dtype dtype = task->result.dtype = wanted->given ? wanted->dtype
                                                : scaled      ? ND_I8
                                                              : ND_I32;
    if (dtype != ND_I8 && (dtype != ND_I32 || scaled))
        return nd_fail(ND_BAD_ARGUMENT, "out_dtype must be %s, not %s",
                       scaled ? "i8 with row_scale" : "i32 or i8", nd_dtype_name(dtype));

    nd_shape shape = nd_int8_reshape(nd_input_shape(frame, A), 2, task->result.extent.rows);
    ND_TRY(nd_int8_check_vector(frame, ROW_SCALE, &shape));
    ND_TRY(nd_shape_append(&shape, task->result.extent.columns));
    return nd_plan_output(frame, 0, dtype, &shape);
}

nd_status nd_enqueue_int8_matmul(nd_frame *frame)
{
    nd_int8_product *task = ND_STATE(nd_int8_product, frame);
    task->a.data = nd_input_data(frame, A);
    task->b.data = nd_input_data(frame, B);
    task->result.row_scale = nd_int8_vector_of(frame, ROW_SCALE);
    task->result.data = nd_output_data(frame, 0);
    /* Only for its check: no code stands for NaN, which an infinite scale makes of a sum of 0. */
    if (task->result.row_scale.data)
        ND_TRY(nd_int8_quantize(frame, ROW_SCALE, 0, &(nd_int8_quantization){0}, NULL));
    return multiply(frame, task);
}

/* ---- int8_dequantize ---- */

enum { Q, ROW_ABSMAX, COL_ABSMAX, BIAS };

nd_status nd_plan_int8_dequantize(nd_frame *frame)
{
    const nd_shape *shape = nd_input_shape(frame, Q);
    ND_TRY(nd_check_float_dtype("out_dtype", frame->arguments[0].dtype));
    ND_TRY(nd_int8_check_rows(frame, Q));
    if (!nd_is_given(frame, ROW_ABSMAX) && !nd_is_given(frame, COL_ABSMAX))
        return nd_fail(ND_BAD_ARGUMENT, "q needs row_absmax, col_absmax or both");

    const nd_shape rows = nd_shape_prefix(shape, shape->rank - 1);
    const nd_shape columns = nd_int8_reshape(shape, 2, shape->dims[shape->rank - 1]);
    ND_TRY(nd_int8_check_vector(frame, ROW_ABSMAX, &rows));
    ND_TRY(nd_int8_check_vector(frame, COL_ABSMAX, &columns));
    ND_TRY(nd_int8_check_vector(frame, BIAS, &columns));
    nd_int8_want_sums(frame, Q);
    return nd_plan_output(frame, 0, frame->arguments[0].dtype, shape);
}

nd_status nd_enqueue_int8_dequantize(nd_frame *frame)
{
    const nd_int8_result result = {nd_int8_extent_of(frame, Q),
                                   frame->arguments[0].dtype,
                                   .data = nd_output_data(frame, 0),
                                   .row_scale = nd_int8_vector_of(frame, ROW_ABSMAX),
                                   .col_scale = nd_int8_vector_of(frame, COL_ABSMAX),
                                   .bias = nd_int8_vector_of(frame, BIAS)};
    if (nd_input_count(frame, Q) == 0) return nd_ok();
    return nd_int8_for(frame->device)
        ->dequantize(frame->stream, &result, nd_input_dtype(frame, Q), nd_input_data(frame, Q));
}

/* ---- linear_int8 ---- */

enum { X, W, W_ABSMAX }; /* and then BIAS */

nd_status nd_plan_linear_int8(nd_frame *frame)
{
    ND_TRY(nd_int8_check_rows(frame, X));
    const nd_shape *x = nd_input_shape(frame, X), *w = nd_input_shape(frame, W);
    const int64_t depth = x->dims[x->rank - 1];
    if (w->rank != 2 || w->dims[1] != depth)
        return nd_fail(ND_BAD_ARGUMENT,
                       "q has shape %s, but must be [n, %" PRId64 "] to match the rows of x",
                       nd_shape_show(w).text, depth);
    const nd_shape columns = nd_shape_prefix(w, 1), y = nd_int8_reshape(x, 1, w->dims[0]);
    ND_TRY(check_depth(depth));
    ND_TRY(nd_int8_check_vector(frame, W_ABSMAX, &columns));
    ND_TRY(nd_int8_check_vector(frame, BIAS, &columns));
    nd_want(frame, W, ND_I8);
    return nd_plan_output(frame, 0, nd_input_dtype(frame, X), &y);
}

/* The list has room for every column, so the host need not wait to learn its length. */
static nd_status list_outliers(nd_frame *frame, nd_int8_marked *marked, nd_int8_product *task)
{
    void *list;
    ND_TRY(nd_borrow(frame, (1 + task->depth) * sizeof(int64_t), &list));
    marked->count = list;
    marked->list = marked->count + 1;
    marked->capacity = task->depth;
    task->result.outliers = (nd_int8_outliers){marked->list, marked->count, task->depth,
                                               nd_input_data(frame, X), task->b.data};
    return nd_int8_for(frame->device)->take_out_columns(frame->stream, marked);
}

/* The rows of every batch make one matrix. */
nd_status nd_enqueue_linear_int8(nd_frame *frame)
{
    const nd_int8_extent x = nd_int8_extent_of(frame, X);
    const double threshold = frame->arguments[ND_INT8_THRESHOLD].real;
    const bool marks = threshold > 0 && nd_int8_elements(x) > 0;
    nd_int8_marked marked;
    void *codes;
    ND_TRY(nd_borrow(frame, nd_int8_elements(x), &codes));
    nd_int8_quantization quantization = {.q_row = codes};
    ND_TRY(nd_int8_quantize(frame, X, threshold, &quantization, marks ? &marked : NULL));

    const nd_int8_result result = {{1, x.batches * x.rows, nd_input_shape(frame, W)->dims[0]},
                                   nd_input_dtype(frame, X),
                                   .data = nd_output_data(frame, 0),
                                   .row_scale = {ND_F32, quantization.row_absmax},
                                   .col_scale = nd_int8_vector_of(frame, W_ABSMAX),
                                   .bias = nd_int8_vector_of(frame, BIAS)};
    nd_int8_product task = {result, x.columns, {codes, ND_ROW}, {nd_input_data(frame, W), ND_ROW}};
    if (marks) ND_TRY(list_outliers(frame, &marked, &task));
    return multiply(frame, &task);
}
