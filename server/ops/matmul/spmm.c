/* A sparse matrix, given as triples, times a dense one. */
#include <inttypes.h>

#include "kernels/matmul/matmul.h"
#include "server/ops/families.h"

enum { ROWS, COLUMNS, VALUES, B, B_ABSMAX, Y };
enum { OUT_ROWS, TRANSPOSE_B };

static nd_status expect_shape(const nd_frame *frame, int input, nd_shape wanted, const char *why)
{
    const nd_shape *shape = nd_input_shape(frame, input);
    if (nd_shape_equal(shape, &wanted)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s has shape %s and must have %s, %s",
                   frame->op->inputs[input].name, nd_shape_show(shape).text,
                   nd_shape_show(&wanted).text, why);
}

static nd_status plan_b(nd_frame *frame, nd_spmm_task *task)
{
    const nd_spec given = frame->inputs[B].tensor.spec;
    if (given.shape.rank != 2)
        return nd_fail(ND_BAD_ARGUMENT, "b must be a matrix, and has shape %s",
                       nd_shape_show(&given.shape).text);
    task->transposed = frame->arguments[TRANSPOSE_B].flag;
    task->depth = given.shape.dims[task->transposed];
    task->columns = given.shape.dims[!task->transposed];
    if (!nd_is_given(frame, B_ABSMAX)) {
        if (given.dtype != ND_I8) nd_want_floats(frame, B);
        return nd_ok();
    }
    if (given.dtype != ND_I8 && !frame->inputs[B].untyped)
        return nd_fail(ND_BAD_ARGUMENT, "b_absmax is for a b of i8, not %s",
                       nd_dtype_name(given.dtype));
    nd_want(frame, B, ND_I8);
    return expect_shape(frame, B_ABSMAX, (nd_shape){1, {task->columns}},
                        "one for each column of y");
}

static nd_status plan_y(nd_frame *frame, nd_spmm_task *task)
{
    const nd_scalar *stated = &frame->arguments[OUT_ROWS];
    const nd_shape *shape = nd_input_shape(frame, Y);
    task->adds = nd_is_given(frame, Y);
    if (!stated->given && !task->adds)
        return nd_fail(ND_BAD_ARGUMENT, "give out_rows, the number of rows of the sparse matrix, "
                                        "or a y to add to");
    task->rows = stated->given ? stated->integer : shape->rank ? shape->dims[0] : 1;
    task->y_dtype = nd_input_dtype(frame, task->adds ? Y : VALUES);
    const nd_shape wanted = {2, {task->rows, task->columns}};
    if (task->adds) ND_TRY(expect_shape(frame, Y, wanted, "that of the product"));
    return nd_plan_output(frame, 0, task->y_dtype, &wanted);
}

static nd_status plan_spmm(nd_frame *frame)
{
    nd_spmm_task *task = ND_STATE(nd_spmm_task, frame);
    const nd_shape *list = nd_input_shape(frame, VALUES);
    if (list->rank != 1)
        return nd_fail(ND_BAD_ARGUMENT, "values must be a list, and has shape %s",
                       nd_shape_show(list).text);
    task->count = list->dims[0];
    ND_TRY(expect_shape(frame, ROWS, *list, "that of values"));
    ND_TRY(expect_shape(frame, COLUMNS, *list, "that of values"));
    ND_TRY(plan_b(frame, task));
    ND_TRY(plan_y(frame, task));
    frame->waits = true; /* to learn whether the triples need sorting */
    frame->multiply_adds = (double)task->count * (double)task->columns;
    return nd_check_work("this product", frame->multiply_adds);
}

static nd_status take_triples(nd_frame *frame, nd_spmm_task *task)
{
    nd_check rows, columns, order = {0};
    void *triples;
    ND_TRY(nd_borrow(frame, task->count * sizeof(nd_triple), &triples));
    ND_TRY(nd_check_input(frame, ROWS, &rows, "outside the %" PRId64 " rows of the sparse matrix",
                          task->rows));
    ND_TRY(nd_check_input(frame, COLUMNS, &columns,
                          "outside the %" PRId64 " columns of the sparse matrix", task->depth));
    ND_TRY(nd_check_begin_now(frame->scratch, &order));
    task->triples = triples;
    const nd_triples_task taking = {task->count,
                                    task->rows,
                                    task->depth,
                                    nd_input_dtype(frame, ROWS),
                                    nd_input_dtype(frame, COLUMNS),
                                    nd_input_dtype(frame, VALUES),
                                    nd_input_data(frame, ROWS),
                                    nd_input_data(frame, COLUMNS),
                                    nd_input_data(frame, VALUES),
                                    task->triples,
                                    {[ND_BAD_ROW] = rows.first_bad,
                                     [ND_BAD_COLUMN] = columns.first_bad,
                                     [ND_OUT_OF_ORDER] = order.first_bad}};
    ND_TRY(nd_matmul_for(frame->device)->take_triples(frame->stream, &taking));

    int64_t out_of_order;
    ND_TRY(nd_check_end(frame->scratch, &rows));
    ND_TRY(nd_check_end(frame->scratch, &columns));
    ND_TRY(nd_check_read(frame->scratch, &order, &out_of_order));
    task->ordered = out_of_order < 0;
    return nd_ok();
}

static nd_status enqueue_spmm(nd_frame *frame)
{
    nd_spmm_task *task = ND_STATE(nd_spmm_task, frame);
    nd_tensor *y = &frame->outputs[0];
    ND_TRY(take_triples(frame, task));
    ND_TRY(task->adds ? nd_output_from(frame, 0, Y)
                      : nd_scratch_block(frame->scratch, nd_spec_bytes(&y->spec), &y->block));
    if (task->rows == 0 || task->columns == 0) return nd_ok();
    task->b_dtype = nd_input_dtype(frame, B);
    task->b = nd_input_data(frame, B);
    task->b_absmax = nd_input_data(frame, B_ABSMAX);
    task->y = nd_tensor_data(y);

    const nd_matmul_kernels *kernels = nd_matmul_for(frame->device);
    void *workspace;
    ND_TRY(nd_borrow(frame, kernels->spmm_workspace(task), &workspace));
    return kernels->spmm(frame->stream, task, workspace);
}

// clang-format off
const nd_op nd_spmm_ops[] = {
    {.name = "spmm",
     .doc = "Multiplies a sparse [m, k] matrix by a dense one. The sparse one is a list of (row, "
            "column, value) in any order, whose duplicates add up. Sums are f32.",
     .inputs = (const nd_port[]){
         {"rows", "[count], integers from 0 and below m", ND_INTEGERS, .adapts = true},
         {"columns", "[count], integers from 0 and below k", ND_INTEGERS, .adapts = true},
         {"values", "[count]: f32, f16 or bf16; any other dtype becomes f32", ND_FLOATS},
         {"b", "[k, n], or with transpose_b [n, k]: f32, f16, bf16 or i8", .adapts = true,
          .reread = true},
         {"b_absmax", "[n], for a b of i8: column j of the product is scaled by b_absmax[j] / 127",
          ND_ONLY_F32, .adapts = true, .optional = true},
         {"y", "[m, n], to which the product is added", ND_FLOATS, .adapts = true, .optional = true},
         {0}},
     .arguments = (const nd_argument[]){
         {"out_rows", ND_ARGUMENT_INTEGER, .min = 0, .max = 0x1p53,
          .doc = "m; needed unless the input y is given", .absence = ND_INFERRED},
         {"transpose_b", ND_ARGUMENT_BOOL, .doc = "multiply by the transpose of b"},
         {0}},
     .outputs = (const nd_port[]){
         {"y", "[m, n], of the dtype of the input y, or else of values", .in_place = true}, {0}},
     .plan = plan_spmm, .enqueue = enqueue_spmm},
    {0},
};
// clang-format on
