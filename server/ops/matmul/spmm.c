/* A sparse matrix, given as triples, times a dense one. */
#include <inttypes.h>
#include <stdio.h>

#include "kernels/matmul/matmul.h"
#include "server/engine/op.h"
#include "server/engine/validate.h"

enum { ROWS, COLUMNS, VALUES, B, B_ABSMAX, Y };
enum { OUT_ROWS, TRANSPOSE_B };

static nd_status expect_shape(const char *name, const nd_value *value, nd_shape wanted,
                              const char *why)
{
    const nd_shape *shape = &value->tensor.spec.shape;
    if (nd_shape_equal(shape, &wanted)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%s has shape %s and must have %s, %s", name,
                   nd_shape_show(shape).text, nd_shape_show(&wanted).text, why);
}

/* ---- The dense matrices ---- */

static nd_status take_b(nd_frame *frame, nd_spmm_task *task)
{
    nd_value *b = &frame->inputs[B], *absmax = &frame->inputs[B_ABSMAX];
    const nd_spec given = b->tensor.spec;
    if (given.shape.rank != 2)
        return nd_fail(ND_BAD_ARGUMENT, "b must be a matrix, and has shape %s",
                       nd_shape_show(&given.shape).text);
    task->transposed = frame->arguments[TRANSPOSE_B].flag;
    task->depth = given.shape.dims[task->transposed];
    task->columns = given.shape.dims[!task->transposed];

    if (absmax->tensor.block) {
        if (given.dtype != ND_I8 && !b->untyped)
            return nd_fail(ND_BAD_ARGUMENT, "b_absmax is for a b of i8, not %s",
                           nd_dtype_name(given.dtype));
        ND_TRY(expect_shape("b_absmax", absmax, (nd_shape){1, {task->columns}},
                            "one for each column of y"));
        ND_TRY(nd_take_as(frame->scratch, "b_absmax", absmax, ND_F32));
        ND_TRY(nd_take_as(frame->scratch, "b", b, ND_I8));
        task->b_absmax = nd_tensor_data(&absmax->tensor);
    } else if (given.dtype != ND_I8) {
        ND_TRY(nd_take_floats(frame->scratch, "b", b));
    }
    task->b_dtype = b->tensor.spec.dtype;
    task->b = nd_tensor_data(&b->tensor);
    return nd_ok();
}

static nd_status count_rows(const nd_frame *frame, nd_spmm_task *task)
{
    const nd_scalar *stated = &frame->arguments[OUT_ROWS];
    const nd_value *y = &frame->inputs[Y];
    const nd_shape *shape = &y->tensor.spec.shape;
    task->adds = y->tensor.block;
    if (!stated->given && !task->adds)
        return nd_fail(ND_BAD_ARGUMENT, "give out_rows, the number of rows of the sparse matrix, "
                                        "or a y to add to");
    task->rows = stated->given ? stated->integer : shape->rank ? shape->dims[0] : 1;
    const nd_shape wanted = {2, {task->rows, task->columns}};
    return task->adds ? expect_shape("y", y, wanted, "that of the product")
                      : nd_shape_check(&wanted);
}

static nd_status make_y(nd_frame *frame, nd_spmm_task *task)
{
    nd_tensor *y = &frame->outputs[0];
    if (task->adds) {
        ND_TRY(nd_take_floats(frame->scratch, "y", &frame->inputs[Y]));
        ND_TRY(nd_value_own(&frame->inputs[Y], frame->scratch));
        *y = frame->inputs[Y].tensor;
    } else {
        const nd_dtype dtype = frame->inputs[VALUES].tensor.spec.dtype;
        const nd_spec spec = {dtype, {2, {task->rows, task->columns}}};
        ND_TRY(nd_scratch_tensor(frame->scratch, &spec, y));
    }
    task->y_dtype = y->spec.dtype;
    task->y = nd_tensor_data(y);
    return nd_ok();
}

/* ---- The triples ---- */

static nd_status take_lists(nd_frame *frame, nd_spmm_task *task)
{
    nd_value *inputs = frame->inputs;
    const nd_shape shape = inputs[VALUES].tensor.spec.shape;
    if (shape.rank != 1)
        return nd_fail(ND_BAD_ARGUMENT, "values must be a list, and has shape %s",
                       nd_shape_show(&shape).text);
    task->count = shape.dims[0];
    ND_TRY(expect_shape("rows", &inputs[ROWS], shape, "that of values"));
    ND_TRY(expect_shape("columns", &inputs[COLUMNS], shape, "that of values"));
    ND_TRY(nd_take_integers(frame->scratch, "rows", &inputs[ROWS]));
    ND_TRY(nd_take_integers(frame->scratch, "columns", &inputs[COLUMNS]));
    return nd_take_floats(frame->scratch, "values", &inputs[VALUES]);
}

static nd_status refuse_outside(nd_scratch *scratch, const nd_block *word, const char *name,
                                const nd_tensor *indices, int64_t limit)
{
    char why[80];
    snprintf(why, sizeof why, "outside the %" PRId64 " %s of the sparse matrix", limit, name);
    return nd_first_bad_refuse(scratch, word, name, indices, why);
}

static nd_status take_triples(nd_frame *frame, nd_spmm_task *task)
{
    nd_scratch *scratch = frame->scratch;
    const nd_tensor *rows = &frame->inputs[ROWS].tensor, *columns = &frame->inputs[COLUMNS].tensor;
    const nd_tensor *values = &frame->inputs[VALUES].tensor;
    nd_block *triples, *words[ND_TRIPLE_FINDINGS];
    ND_TRY(nd_scratch_place(scratch, task->count * sizeof(nd_triple), ND_RESIDENT, &triples));
    task->triples = triples->data;
    nd_triples_task taking = {task->count,
                              task->rows,
                              task->depth,
                              rows->spec.dtype,
                              columns->spec.dtype,
                              values->spec.dtype,
                              nd_tensor_data(rows),
                              nd_tensor_data(columns),
                              nd_tensor_data(values),
                              task->triples};
    for (int kind = 0; kind < ND_TRIPLE_FINDINGS; kind++) {
        ND_TRY(nd_first_bad_open(scratch, &words[kind]));
        taking.findings[kind] = words[kind]->data;
    }
    ND_TRY(nd_matmul_for(scratch->device)->take_triples(scratch->stream, &taking));

    int64_t out_of_order;
    ND_TRY(refuse_outside(scratch, words[ND_BAD_ROW], "rows", rows, task->rows));
    ND_TRY(refuse_outside(scratch, words[ND_BAD_COLUMN], "columns", columns, task->depth));
    ND_TRY(nd_first_bad_read(scratch, words[ND_OUT_OF_ORDER], &out_of_order));
    task->ordered = out_of_order < 0;
    return nd_ok();
}

static nd_status run_spmm(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    nd_spmm_task task = {0};
    ND_TRY(take_lists(frame, &task));
    ND_TRY(take_b(frame, &task));
    ND_TRY(count_rows(frame, &task));
    ND_TRY(nd_check_work("this product", (double)task.count * (double)task.columns));
    ND_TRY(take_triples(frame, &task));
    ND_TRY(make_y(frame, &task));
    if (task.rows == 0 || task.columns == 0) return nd_ok();

    const nd_matmul_kernels *kernels = nd_matmul_for(scratch->device);
    nd_block *workspace;
    ND_TRY(nd_scratch_place(scratch, kernels->spmm_workspace(&task), ND_RESIDENT, &workspace));
    return kernels->spmm(scratch->stream, &task, workspace->data);
}

// clang-format off
const nd_op nd_spmm_ops[] = {
    {.name = "spmm",
     .doc = "Multiplies a sparse [m, k] matrix by a dense one. The sparse one is a list of (row, "
            "column, value) in any order, whose duplicates add up. Sums are f32.",
     .inputs = (const nd_port[]){
         {"rows", "[count], integers from 0 and below m", .adapts = true},
         {"columns", "[count], integers from 0 and below k", .adapts = true},
         {"values", "[count]: f32, f16 or bf16; any other dtype becomes f32"},
         {"b", "[k, n], or with transpose_b [n, k]: f32, f16, bf16 or i8", .adapts = true,
          .reread = true},
         {"b_absmax", "[n], for a b of i8: column j of the product is scaled by b_absmax[j] / 127",
          .adapts = true, .optional = true},
         {"y", "[m, n], to which the product is added", .adapts = true, .optional = true},
         {0}},
     .arguments = (const nd_argument[]){
         {"out_rows", ND_ARGUMENT_INTEGER, .min = 0, .max = 0x1p53,
          .doc = "m; needed unless the input y is given", .absence = ND_INFERRED},
         {"transpose_b", ND_ARGUMENT_BOOL, .doc = "multiply by the transpose of b"},
         {0}},
     .outputs = (const nd_port[]){
         {"y", "[m, n], of the dtype of the input y, or else of values"}, {0}},
     .run = run_spmm},
    {0},
};
// clang-format on
