/* The ops on block-sparse rows: choosing them, and moving values to and from dense vectors. */
#include <inttypes.h>

#include "kernels/elementwise/elementwise.h"
#include "server/ops/families.h"
#include "server/ops/sparse/rows.h"

enum { X, INDICES, VALUES };
enum { OUT_DTYPE = ND_PATTERN_ARGUMENT_COUNT };

/* ---- Plans ---- */

/* Plans the task, and gives the shape of its indices and values. */
static nd_status plan_vectors(nd_frame *frame, nd_shape *rows)
{
    nd_sparse_task *task = ND_STATE(nd_sparse_task, frame);
    int64_t count;
    *rows = *nd_input_shape(frame, X);
    ND_TRY(nd_vector_length("x", rows, &count));
    ND_TRY(nd_pattern_from_arguments(frame->arguments, count, &task->pattern));
    /* Empty vectors may be ever so many, and make no rows. */
    task->rows = count ? nd_shape_count(rows) / count : 0;
    task->dense_dtype = task->value_dtype = nd_input_dtype(frame, X);
    rows->dims[rows->rank - 1] = nd_pattern_entries(&task->pattern);
    for (int i = INDICES; i <= VALUES && nd_is_given(frame, i); i++)
        ND_TRY(nd_check_row_shape(frame, i, rows, &task->pattern));
    return nd_ok();
}

static nd_status plan_values(nd_frame *frame, int output, const nd_shape *rows)
{
    const nd_scalar *wanted = &frame->arguments[OUT_DTYPE];
    if (wanted->given) ND_TRY(nd_check_float_dtype("out_dtype", wanted->dtype));
    return nd_plan_output(frame, output, wanted->given ? wanted->dtype : nd_input_dtype(frame, X),
                          rows);
}

static nd_status plan_topk(nd_frame *frame)
{
    nd_shape rows;
    ND_TRY(plan_vectors(frame, &rows));
    ND_TRY(plan_values(frame, 1, &rows));
    return nd_plan_output(frame, 0, ND_I32, &rows);
}

static nd_status plan_gather(nd_frame *frame)
{
    nd_shape rows;
    ND_TRY(plan_vectors(frame, &rows));
    return plan_values(frame, 0, &rows);
}

static nd_status plan_change(nd_frame *frame)
{
    ND_TRY(plan_vectors(frame, &(nd_shape){0}));
    nd_want(frame, VALUES, nd_input_dtype(frame, X));
    return nd_plan_output(frame, 0, nd_input_dtype(frame, X), nd_input_shape(frame, X));
}

/* ---- Reading vectors ---- */

/* Points the task at x, and at the indices or at room for them. */
static nd_status take_vectors(nd_frame *frame, nd_sparse_task *task)
{
    nd_block *indices;
    const int64_t entries = task->rows * nd_pattern_entries(&task->pattern);
    ND_TRY(nd_scratch_block(frame->scratch, entries * sizeof(uint16_t), &indices));
    task->dense = nd_input_data(frame, X);
    task->indices = indices->data;
    if (!nd_is_given(frame, INDICES)) return nd_ok();
    return nd_take_indices(frame->scratch, &frame->inputs[INDICES].tensor, task);
}

static nd_status make_values(nd_frame *frame, int output, nd_sparse_task *task, nd_value *values)
{
    const nd_spec spec = {task->value_dtype, frame->outputs[output].spec.shape};
    ND_TRY(nd_scratch_tensor(frame->scratch, &spec, &values->tensor));
    task->values = nd_tensor_data(&values->tensor);
    return nd_ok();
}

/* Apart from the kernels, which would let a value overflow without a word. */
static nd_status convert_values(nd_frame *frame, int output, nd_value *values)
{
    ND_TRY(nd_value_convert(values, "values", frame->outputs[output].spec.dtype, frame->scratch));
    frame->outputs[output] = values->tensor;
    return nd_ok();
}

static nd_status refuse_nan(nd_scratch *scratch, const nd_check *check, int64_t entry)
{
    const nd_pattern *pattern = check->context;
    double index;
    ND_TRY(nd_fetch_real(scratch, &check->tensor, entry, &index));
    const int64_t row = entry / nd_pattern_entries(pattern);
    return nd_fail(ND_BAD_ARGUMENT, "x: element %" PRId64 " is NaN, which has no magnitude to rank",
                   row * pattern->count + nd_span_of_entry(pattern, entry).start + (int64_t)index);
}

static nd_status enqueue_topk(nd_frame *frame)
{
    nd_sparse_task *task = ND_STATE(nd_sparse_task, frame);
    const nd_elementwise_kernels *elementwise = nd_elementwise_for(frame->device);
    const int64_t count = nd_shape_count(&frame->outputs[0].spec.shape);
    nd_value values = {0};
    ND_TRY(take_vectors(frame, task));
    ND_TRY(make_values(frame, 1, task, &values));
    ND_TRY(nd_sparse_for(frame->device)->select(frame->stream, task));
    const nd_validation_task widening = {ND_WIDEN_INDICES, count, .src = task->indices,
                                         nd_output_data(frame, 0)};
    ND_TRY(elementwise->validate(frame->stream, &widening));

    /* NaN counts as the largest magnitude, so if x has any, one is among the values. */
    nd_check check = {.tensor = frame->outputs[0], .refuse = refuse_nan, &task->pattern};
    ND_TRY(nd_check_begin(frame->scratch, &check));
    const nd_validation_task search = {ND_FIND_NAN, count, task->value_dtype, task->values,
                                       .first_bad = check.first_bad};
    ND_TRY(elementwise->validate(frame->stream, &search));
    ND_TRY(nd_check_end(frame->scratch, &check));
    return convert_values(frame, 1, &values);
}

static nd_status enqueue_gather(nd_frame *frame)
{
    nd_sparse_task *task = ND_STATE(nd_sparse_task, frame);
    nd_value values = {0};
    ND_TRY(take_vectors(frame, task));
    ND_TRY(make_values(frame, 0, task, &values));
    ND_TRY(nd_sparse_for(frame->device)->gather(frame->stream, task));
    return convert_values(frame, 0, &values);
}

/* ---- Changing vectors ---- */

static nd_status enqueue_scatter(nd_frame *frame)
{
    nd_sparse_task *task = ND_STATE(nd_sparse_task, frame);
    ND_TRY(nd_output_from(frame, 0, X));
    ND_TRY(take_vectors(frame, task));
    ND_TRY(nd_check_repeats(frame->scratch, task, &frame->inputs[INDICES].tensor));
    task->values = nd_input_data(frame, VALUES);
    return nd_sparse_for(frame->device)->scatter(frame->stream, task);
}

static nd_status enqueue_zero(nd_frame *frame)
{
    nd_sparse_task *task = ND_STATE(nd_sparse_task, frame);
    ND_TRY(nd_output_from(frame, 0, X));
    ND_TRY(take_vectors(frame, task));
    return nd_sparse_for(frame->device)->zero(frame->stream, task);
}

/* ---- The table ---- */

// clang-format off
#define X_INPUT {"x", "[..., d]; each vector is cut into blocks of topk_block", ND_FLOATS}
#define INDICES_INPUT \
    {"indices", "[..., entries], integers that count from the start of their block", ND_INTEGERS, \
     .adapts = true}
#define VALUES_OUTPUT \
    {"values", "[..., entries]: the elements of x at the indices", .in_place = true}

static const nd_argument reading_arguments[] = {
    ND_PATTERN_ARGUMENTS(ND_REQUIRED),
    {"out_dtype", ND_ARGUMENT_DTYPE, .doc = "of values: f32, f16 or bf16; by default that of x",
     .absence = ND_INFERRED},
    {0},
};
static const nd_argument changing_arguments[] = {ND_PATTERN_ARGUMENTS(ND_REQUIRED), {0}};
static const nd_port changed_outputs[] = {
    {"x", "a copy of x, with the change", .in_place = true}, {0}};

const nd_op nd_sparse_ops[] = {
    {.name = "block_topk",
     .doc = "Finds the largest magnitudes of each block. Of equal ones, the lower index wins.",
     .inputs = (const nd_port[]){X_INPUT, {0}},
     .arguments = reading_arguments,
     .outputs = (const nd_port[]){
         {"indices",
          "[..., entries], i32: from the start of their block, and ascending within it"},
         VALUES_OUTPUT, {0}},
     .plan = plan_topk, .enqueue = enqueue_topk},
    {.name = "sparse_gather",
     .doc = "Reads x at the indices.",
     .inputs = (const nd_port[]){X_INPUT, INDICES_INPUT, {0}},
     .arguments = reading_arguments,
     .outputs = (const nd_port[]){VALUES_OUTPUT, {0}},
     .plan = plan_gather, .enqueue = enqueue_gather},
    {.name = "sparse_scatter",
     .doc = "Sets x to the values at the indices, which must not repeat within a block.",
     .inputs = (const nd_port[]){
         X_INPUT, INDICES_INPUT,
         {"values", "[..., entries], rounded to the dtype of x", .adapts = true}, {0}},
     .arguments = changing_arguments,
     .outputs = changed_outputs,
     .plan = plan_change, .enqueue = enqueue_scatter},
    {.name = "sparse_zero",
     .doc = "Sets x to zero at the indices.",
     .inputs = (const nd_port[]){X_INPUT, INDICES_INPUT, {0}},
     .arguments = changing_arguments,
     .outputs = changed_outputs,
     .plan = plan_change, .enqueue = enqueue_zero},
    {0},
};
// clang-format on
