/* The ops on block-sparse rows: choosing them, and moving values to and from dense vectors. */
#include <inttypes.h>

#include "kernels/elementwise/elementwise.h"
#include "server/engine/op.h"
#include "server/ops/sparse/rows.h"

enum { X, INDICES, VALUES };
enum { OUT_DTYPE = ND_PATTERN_ARGUMENT_COUNT };

/* A call's task, and the shape of its indices and values. */
typedef struct {
    nd_sparse_task task;
    nd_shape shape;
} sparse_call;

/* ---- Inputs ---- */

static nd_status take_vectors(nd_frame *frame, sparse_call *out)
{
    const nd_tensor *x = &frame->inputs[X].tensor;
    int64_t count;
    *out = (sparse_call){.shape = x->spec.shape};
    ND_TRY(nd_vector_length("x", &out->shape, &count));
    ND_TRY(nd_pattern_from_arguments(frame->arguments, count, &out->task.pattern));
    ND_TRY(nd_take_floats(frame->scratch, "x", &frame->inputs[X]));

    /* Empty vectors may be ever so many, and make no rows. */
    out->task.rows = count ? nd_shape_count(&out->shape) / count : 0;
    out->task.dense_dtype = out->task.value_dtype = x->spec.dtype;
    out->task.dense = nd_tensor_data(x);
    out->shape.dims[out->shape.rank - 1] = nd_pattern_entries(&out->task.pattern);
    return nd_ok();
}

static nd_status take_vectors_and_indices(nd_frame *frame, sparse_call *out)
{
    nd_value *given = &frame->inputs[INDICES];
    nd_block *indices;
    ND_TRY(take_vectors(frame, out));
    ND_TRY(nd_check_row_shape("indices", given, &out->shape, &out->task.pattern));
    ND_TRY(nd_indices_narrow(frame->scratch, "indices", given, &out->task.pattern, &indices));
    out->task.indices = indices->data;
    return nd_ok();
}

/* ---- Reading vectors ---- */

static nd_status make_values(nd_frame *frame, sparse_call *call, nd_tensor *values)
{
    const nd_scalar *wanted = &frame->arguments[OUT_DTYPE];
    if (wanted->given) ND_TRY(nd_check_float_dtype("out_dtype", wanted->dtype));
    ND_TRY(
        nd_scratch_tensor(frame->scratch, &(nd_spec){call->task.value_dtype, call->shape}, values));
    call->task.values = nd_tensor_data(values);
    return nd_ok();
}

/* Apart from the kernels, which would let a value overflow without a word. */
static nd_status convert_values(nd_frame *frame, nd_tensor *values)
{
    const nd_scalar *wanted = &frame->arguments[OUT_DTYPE];
    nd_value converted = {*values};
    if (wanted->given) ND_TRY(nd_take_as(frame->scratch, "values", &converted, wanted->dtype));
    *values = converted.tensor;
    return nd_ok();
}

/* NaN counts as the largest magnitude, so if x has any, one is among the values. */
static nd_status refuse_nan(nd_scratch *scratch, const nd_pattern *pattern, const nd_block *indices,
                            const nd_tensor *values)
{
    int64_t slot;
    uint16_t index;
    ND_TRY(nd_find_nan(scratch, values, &slot));
    if (slot < 0) return nd_ok();
    ND_TRY(nd_block_fetch(indices, scratch->stream, slot * sizeof index, &index, sizeof index));
    const int64_t row = slot / nd_pattern_entries(pattern);
    return nd_fail(ND_BAD_ARGUMENT, "x: element %" PRId64 " is NaN, which has no magnitude to rank",
                   row * pattern->count + nd_span_of_entry(pattern, slot).start + index);
}

static nd_status run_topk(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    nd_tensor *values = &frame->outputs[1];
    sparse_call call;
    nd_block *indices;
    ND_TRY(take_vectors(frame, &call));
    ND_TRY(make_values(frame, &call, values));
    ND_TRY(nd_scratch_block(scratch, nd_shape_count(&call.shape) * sizeof(uint16_t), &indices));
    call.task.indices = indices->data;
    ND_TRY(nd_sparse_for(scratch->device)->select(scratch->stream, &call.task));
    ND_TRY(refuse_nan(scratch, &call.task.pattern, indices, values));
    ND_TRY(convert_values(frame, values));
    return nd_indices_widen(scratch, indices, &call.shape, &frame->outputs[0]);
}

static nd_status run_gather(nd_frame *frame)
{
    sparse_call call;
    ND_TRY(take_vectors_and_indices(frame, &call));
    ND_TRY(make_values(frame, &call, &frame->outputs[0]));
    ND_TRY(nd_sparse_for(frame->scratch->device)->gather(frame->scratch->stream, &call.task));
    return convert_values(frame, &frame->outputs[0]);
}

/* ---- Changing vectors ---- */

/* Points the task at an output that starts as x. */
static nd_status copy_vectors(nd_frame *frame, nd_sparse_task *task)
{
    ND_TRY(nd_value_own(&frame->inputs[X], frame->scratch));
    frame->outputs[0] = frame->inputs[X].tensor;
    task->dense = nd_tensor_data(&frame->outputs[0]);
    return nd_ok();
}

static nd_status run_scatter(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    nd_value *values = &frame->inputs[VALUES];
    sparse_call call;
    ND_TRY(take_vectors_and_indices(frame, &call));
    ND_TRY(nd_check_row_shape("values", values, &call.shape, &call.task.pattern));
    ND_TRY(nd_refuse_repeats(scratch, &call.task, &frame->inputs[INDICES].tensor));
    ND_TRY(nd_take_as(scratch, "values", values, call.task.value_dtype));
    call.task.values = nd_tensor_data(&values->tensor);
    ND_TRY(copy_vectors(frame, &call.task));
    return nd_sparse_for(scratch->device)->scatter(scratch->stream, &call.task);
}

static nd_status run_zero(nd_frame *frame)
{
    sparse_call call;
    ND_TRY(take_vectors_and_indices(frame, &call));
    ND_TRY(copy_vectors(frame, &call.task));
    return nd_sparse_for(frame->scratch->device)->zero(frame->scratch->stream, &call.task);
}

/* ---- The table ---- */

// clang-format off
#define X_INPUT {"x", "[..., d]; each vector is cut into blocks of topk_block"}
#define INDICES_INPUT \
    {"indices", "[..., slots], integers that count from the start of their block", .adapts = true}
#define VALUES_OUTPUT {"values", "[..., slots]: the elements of x at the indices"}

static const nd_argument reading_arguments[] = {
    ND_PATTERN_ARGUMENTS(ND_REQUIRED),
    {"out_dtype", ND_ARGUMENT_DTYPE, .doc = "of values: f32, f16 or bf16; by default that of x",
     .absence = ND_INFERRED},
    {0},
};
static const nd_argument changing_arguments[] = {ND_PATTERN_ARGUMENTS(ND_REQUIRED), {0}};
static const nd_port changed_outputs[] = {{"x", "a copy of x, with the change"}, {0}};

const nd_op nd_sparse_ops[] = {
    {.name = "block_topk",
     .doc = "Finds the largest magnitudes of each block. Of equal ones, the lower index wins.",
     .inputs = (const nd_port[]){X_INPUT, {0}},
     .arguments = reading_arguments,
     .outputs = (const nd_port[]){
         {"indices", "[..., slots], i32: from the start of their block, and ascending within it"},
         VALUES_OUTPUT, {0}},
     .run = run_topk},
    {.name = "sparse_gather",
     .doc = "Reads x at the indices.",
     .inputs = (const nd_port[]){X_INPUT, INDICES_INPUT, {0}},
     .arguments = reading_arguments,
     .outputs = (const nd_port[]){VALUES_OUTPUT, {0}},
     .run = run_gather},
    {.name = "sparse_scatter",
     .doc = "Sets x to the values at the indices, which must not repeat within a block.",
     .inputs = (const nd_port[]){
         X_INPUT, INDICES_INPUT,
         {"values", "[..., slots], rounded to the dtype of x", .adapts = true}, {0}},
     .arguments = changing_arguments,
     .outputs = changed_outputs,
     .run = run_scatter},
    {.name = "sparse_zero",
     .doc = "Sets x to zero at the indices.",
     .inputs = (const nd_port[]){X_INPUT, INDICES_INPUT, {0}},
     .arguments = changing_arguments,
     .outputs = changed_outputs,
     .run = run_zero},
    {0},
};
// clang-format on
