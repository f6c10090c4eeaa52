/* Linear layers, y = x * weight^T + bias, with a dense or a four-bit weight. */
#include <inttypes.h>

#include "kernels/matmul/matmul.h"
#include "server/engine/validate.h"
#include "server/ops/quant/packed.h"

enum { X, WEIGHT, BIAS };
enum { PACKED_BIAS = WEIGHT + ND_PACKED_INPUTS };
enum { OUT_FEATURES, FORMAT, BLOCK_SIZE };

static nd_status take_x(nd_frame *frame, nd_linear_task *task)
{
    const nd_tensor *x = &frame->inputs[X].tensor;
    const nd_shape shape = x->spec.shape;
    if (shape.rank == 0) return nd_fail(ND_BAD_ARGUMENT, "x must be [..., k], not a scalar");
    ND_TRY(nd_take_floats(frame->scratch, "x", &frame->inputs[X]));
    const nd_shape leading = nd_shape_prefix(&shape, shape.rank - 1);
    *task = (nd_linear_task){.rows = nd_shape_count(&leading),
                             .depth = shape.dims[shape.rank - 1],
                             .dtype = x->spec.dtype,
                             .x = nd_tensor_data(x)};
    return nd_ok();
}

static nd_status take_bias(nd_scratch *scratch, nd_value *bias, nd_linear_task *task)
{
    const nd_shape *shape = &bias->tensor.spec.shape;
    if (!bias->tensor.block) return nd_ok();
    if (shape->rank != 1 || shape->dims[0] != task->outputs)
        return nd_fail(ND_BAD_ARGUMENT,
                       "bias has shape %s and must have [%" PRId64 "], one for each output",
                       nd_shape_show(shape).text, task->outputs);
    ND_TRY(nd_take_as(scratch, "bias", bias, task->dtype));
    task->bias = nd_tensor_data(&bias->tensor);
    return nd_ok();
}

static nd_status multiply(nd_frame *frame, nd_value *bias, nd_linear_task *task)
{
    nd_scratch *scratch = frame->scratch;
    nd_spec spec = frame->inputs[X].tensor.spec;
    spec.shape.dims[spec.shape.rank - 1] = task->outputs;
    ND_TRY(nd_shape_check(&spec.shape));
    ND_TRY(take_bias(scratch, bias, task));
    ND_TRY(nd_scratch_tensor(scratch, &spec, &frame->outputs[0]));
    if (task->rows == 0 || task->outputs == 0) return nd_ok();
    task->y = nd_tensor_data(&frame->outputs[0]);

    const nd_matmul_kernels *kernels = nd_matmul_for(scratch->device);
    const size_t bytes = kernels->linear_workspace(scratch->device, task);
    nd_block *workspace = NULL;
    if (bytes) ND_TRY(nd_scratch_place(scratch, bytes, ND_RESIDENT, &workspace));
    return kernels->linear(scratch->stream, task, workspace ? workspace->data : NULL);
}

static nd_status run_linear(nd_frame *frame)
{
    nd_value *weight = &frame->inputs[WEIGHT];
    const nd_spec given = weight->tensor.spec;
    nd_linear_task task;
    ND_TRY(take_x(frame, &task));
    if (given.shape.rank != 2 || given.shape.dims[1] != task.depth)
        return nd_fail(ND_BAD_ARGUMENT,
                       "weight has shape %s and must have [n, %" PRId64 "], to match x",
                       nd_shape_show(&given.shape).text, task.depth);
    if (given.dtype == ND_I8 || given.dtype == ND_U8)
        return nd_fail(ND_BAD_ARGUMENT, "weight is %s; quantized weights have ops of their own",
                       nd_dtype_name(given.dtype));
    ND_TRY(nd_take_as(frame->scratch, "weight", weight, task.dtype));
    task.outputs = given.shape.dims[0];
    task.dense = nd_tensor_data(&weight->tensor);
    return multiply(frame, &frame->inputs[BIAS], &task);
}

static nd_status run_linear_4bit(nd_frame *frame)
{
    const nd_scalar *arguments = frame->arguments;
    nd_linear_task task;
    ND_TRY(take_x(frame, &task));
    task.outputs = arguments[OUT_FEATURES].integer;
    const nd_shape shape = {2, {task.outputs, task.depth}};
    const nd_packing packing = {ND_FP4 + arguments[FORMAT].choice, ND_SCALE_BLOCKS,
                                arguments[BLOCK_SIZE].integer};
    ND_TRY(nd_shape_check(&shape));
    nd_status st = nd_packed_take(frame->scratch, &frame->inputs[WEIGHT], packing,
                                  nd_shape_count(&shape), &task.packed);
    if (st.code == ND_BAD_ARGUMENT)
        nd_status_locate(&st, "a weight of %s", nd_shape_show(&shape).text);
    return st.code ? st : multiply(frame, &frame->inputs[PACKED_BIAS], &task);
}

/* ---- The table ---- */

// clang-format off
#define X_INPUT {"x", "[..., k]: f32, f16 or bf16; any other dtype becomes f32", .reread = true}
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
     .run = run_linear},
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
     .run = run_linear_4bit},
    {0},
};
// clang-format on
