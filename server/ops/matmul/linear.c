/* Linear layers, y = x * weight^T + bias, with a dense or a four-bit weight. */
#include <inttypes.h>

#include "kernels/matmul/matmul.h"
#include "server/ops/families.h"
#include "server/ops/quant/packed.h"

enum { X, WEIGHT, BIAS };
enum { PACKED_BIAS = WEIGHT + ND_PACKED_INPUTS };
enum { OUT_FEATURES, FORMAT, BLOCK_SIZE };

static nd_status plan_x(nd_frame *frame, nd_linear_task *task)
{
    const nd_shape *shape = nd_input_shape(frame, X);
    if (shape->rank == 0) return nd_fail(ND_BAD_ARGUMENT, "x must be [..., k], not a scalar");
    const nd_shape leading = nd_shape_prefix(shape, shape->rank - 1);
    *task = (nd_linear_task){.rows = nd_shape_count(&leading),
                             .depth = shape->dims[shape->rank - 1],
                             .dtype = nd_input_dtype(frame, X)};
    return nd_ok();
}

static nd_status plan_y(nd_frame *frame, int bias, const nd_linear_task *task)
{
    nd_shape y = *nd_input_shape(frame, X);
    y.dims[y.rank - 1] = task->outputs;
    ND_TRY(nd_plan_output(frame, 0, task->dtype, &y));
    nd_want(frame, bias, task->dtype);
    const nd_shape *shape = nd_input_shape(frame, bias);
    if (!nd_is_given(frame, bias) || (shape->rank == 1 && shape->dims[0] == task->outputs))
        return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "bias has shape %s and must have [%" PRId64 "], one for each output",
                   nd_shape_show(shape).text, task->outputs);
}

static nd_status multiply(nd_frame *frame, int bias, nd_linear_task *task)
{
    if (task->rows == 0 || task->outputs == 0) return nd_ok();
    task->x = nd_input_data(frame, X);
    task->bias = nd_input_data(frame, bias);
    task->y = nd_output_data(frame, 0);
    const nd_matmul_kernels *kernels = nd_matmul_for(frame->device);
    void *workspace;
    ND_TRY(nd_borrow(frame, kernels->linear_workspace(frame->device, task), &workspace));
    return kernels->linear(frame->stream, task, workspace);
}

static nd_status plan_linear(nd_frame *frame)
{
    nd_linear_task *task = ND_STATE(nd_linear_task, frame);
    const nd_spec given = frame->inputs[WEIGHT].tensor.spec;
    ND_TRY(plan_x(frame, task));
    if (given.shape.rank != 2 || given.shape.dims[1] != task->depth)
        return nd_fail(ND_BAD_ARGUMENT,
                       "weight has shape %s and must have [n, %" PRId64 "], to match x",
                       nd_shape_show(&given.shape).text, task->depth);
    if (given.dtype == ND_I8 || given.dtype == ND_U8)
        return nd_fail(ND_BAD_ARGUMENT, "weight is %s; quantized weights have ops of their own",
                       nd_dtype_name(given.dtype));
    nd_want(frame, WEIGHT, task->dtype);
    task->outputs = given.shape.dims[0];
    return plan_y(frame, BIAS, task);
}

static nd_status enqueue_linear(nd_frame *frame)
{
    nd_linear_task *task = ND_STATE(nd_linear_task, frame);
    task->dense = nd_input_data(frame, WEIGHT);
    return multiply(frame, BIAS, task);
}

static nd_status plan_linear_4bit(nd_frame *frame)
{
    const nd_scalar *arguments = frame->arguments;
    nd_linear_task *task = ND_STATE(nd_linear_task, frame);
    ND_TRY(plan_x(frame, task));
    task->outputs = arguments[OUT_FEATURES].integer;
    const nd_shape shape = {2, {task->outputs, task->depth}};
    const nd_packing packing = {ND_FP4 + arguments[FORMAT].choice, ND_SCALE_BLOCKS,
                                arguments[BLOCK_SIZE].integer};
    ND_TRY(nd_shape_check(&shape));
    nd_status st = nd_packed_plan(frame, WEIGHT, packing, nd_shape_count(&shape), &task->packed);
    nd_status_locate(&st, "a weight of %s", nd_shape_show(&shape).text);
    return st.code ? st : plan_y(frame, PACKED_BIAS, task);
}

static nd_status enqueue_linear_4bit(nd_frame *frame)
{
    nd_linear_task *task = ND_STATE(nd_linear_task, frame);
    ND_TRY(nd_packed_take(frame, WEIGHT, &task->packed));
    return multiply(frame, PACKED_BIAS, task);
}

/* ---- The table ---- */

// clang-format off
#define X_INPUT \
    {"x", "[..., k]: f32, f16 or bf16; any other dtype becomes f32", ND_FLOATS, .reread = true}
#define BIAS_INPUT \
    {"bias", "[n], rounded to the dtype of x", .adapts = true, .optional = true, .reread = true}

static const nd_port outputs[] = {{"y", "[..., n], of the dtype of x"}, {0}};

const nd_op nd_linear_ops[] = {
    {.name = "linear",
     .doc = "Computes x * weight^T + bias. Sums are f32, and y is rounded once.",
     .inputs = (const nd_port[]){
         X_INPUT,
         {"weight", "[n, k], rounded to the dtype of x", .adapts = true, .reread = true},
         BIAS_INPUT, {0}},
     .arguments = (const nd_argument[]){{0}},
     .outputs = outputs,
     .plan = plan_linear, .enqueue = enqueue_linear},
    {.name = "linear_4bit",
     .doc = "Computes x * W^T + bias, where W is [n, k] and quantized to four bits, as by quantize. "
            "W or its 16 values may be rounded to the dtype of x; sums are f32.",
     .inputs = (const nd_port[]){
         X_INPUT,
         {"q", "W's codes in row-major order, two to a byte, the first in the high half; any shape "
               "and dtype is read as its bytes", .adapts = true, .reread = true},
         {"absmax", "f32, the scale of each block of W; or u8, if it is nested", .adapts = true,
          .reread = true},
         {"code", "[16], f32: what the codes stand for, in place of the format's values",
          .adapts = true, .optional = true},
         ND_NESTED_PORTS, BIAS_INPUT, {0}},
     .arguments = (const nd_argument[]){
         {"out_features", ND_ARGUMENT_INTEGER, .min = 0, .max = 0x1p53,
          .doc = "n, the number of rows of W", .absence = ND_REQUIRED},
         {"format", ND_ARGUMENT_CHOICE, {.choice = ND_NF4 - ND_FP4},
          .choices = (const char *const[]){"fp4", "nf4", NULL},
          .doc = "as W was quantized"},
         {"block_size", ND_ARGUMENT_INTEGER, {.integer = 64}, 1 << ND_LEAST_BLOCK_SHIFT,
          1 << ND_MOST_BLOCK_SHIFT, .doc = "as W was quantized: a power of two"},
         {0}},
     .outputs = outputs,
     .plan = plan_linear_4bit, .enqueue = enqueue_linear_4bit},
    {0},
};
// clang-format on
