/* The ops that make a tensor where it is needed, and the elementwise product. */
#include <inttypes.h>

#include "kernels/elementwise/elementwise.h"
#include "server/ops/families.h"

enum { OUT_SHAPE, OUT_DTYPE, VALUE };

/* Eight bytes of elements that all hold value. False if dtype loses more than rounding. */
static bool repeat_in_word(nd_dtype dtype, double value, uint64_t *out)
{
    union {
        uint64_t word;
        double f64;
        float f32[2];
        int32_t i32[2];
        uint16_t u16[4];
    } elements = {0};
    bool fits = true;
    for (size_t i = 0; i < sizeof elements / nd_dtype_size(dtype); i++)
        fits &= nd_store_real(dtype, &elements, (int64_t)i, value);
    memcpy(out, &elements, sizeof *out);
    return fits;
}

static nd_status plan_fill(nd_frame *frame)
{
    const nd_dtype dtype = frame->arguments[OUT_DTYPE].dtype;
    const double value = frame->arguments[VALUE].real;
    if (dtype == ND_I64 && fabs(value) >= 0x1p53)
        return nd_fail(ND_BAD_ARGUMENT, "value is read as f64, which rounds integers past 2^53; "
                                        "for i64 its magnitude must be below that");
    if (!repeat_in_word(dtype, value, ND_STATE(uint64_t, frame)))
        return nd_fail(ND_BAD_ARGUMENT, "value is %.10g, which %s cannot hold", value,
                       nd_dtype_name(dtype));
    return nd_plan_output(frame, 0, dtype, &frame->arguments[OUT_SHAPE].shape);
}

static nd_status enqueue_fill(nd_frame *frame)
{
    return nd_elementwise_for(frame->device)
        ->fill(frame->stream, nd_output_data(frame, 0), *ND_STATE(uint64_t, frame),
               (int64_t)nd_spec_bytes(&frame->outputs[0].spec));
}

static nd_status plan_arange(nd_frame *frame)
{
    const nd_dtype dtype = frame->arguments[OUT_DTYPE].dtype;
    const int64_t count = nd_shape_count(&frame->arguments[OUT_SHAPE].shape);
    if (count && !repeat_in_word(dtype, (double)(count - 1), &(uint64_t){0}))
        return nd_fail(ND_BAD_ARGUMENT, "the last element is %" PRId64 ", which %s cannot hold",
                       count - 1, nd_dtype_name(dtype));
    return nd_plan_output(frame, 0, dtype, &frame->arguments[OUT_SHAPE].shape);
}

static nd_status enqueue_arange(nd_frame *frame)
{
    const nd_spec *spec = &frame->outputs[0].spec;
    return nd_elementwise_for(frame->device)
        ->arange(frame->stream, spec->dtype, nd_output_data(frame, 0),
                 nd_shape_count(&spec->shape));
}

static nd_status plan_mul(nd_frame *frame)
{
    const nd_shape *a = nd_input_shape(frame, 0), *b = nd_input_shape(frame, 1);
    if (!nd_shape_equal(a, b))
        return nd_fail(ND_BAD_ARGUMENT, "a has shape %s, but b has %s", nd_shape_show(a).text,
                       nd_shape_show(b).text);
    if (nd_input_dtype(frame, 0) != nd_input_dtype(frame, 1)) {
        nd_want(frame, 0, ND_F32);
        nd_want(frame, 1, ND_F32);
    }
    return nd_plan_output(frame, 0, nd_input_dtype(frame, 0), a);
}

static nd_status enqueue_mul(nd_frame *frame)
{
    const nd_multiply_task task = {nd_input_dtype(frame, 0), nd_input_count(frame, 0),
                                   nd_input_data(frame, 0), nd_input_data(frame, 1),
                                   nd_output_data(frame, 0)};
    return nd_elementwise_for(frame->device)->multiply(frame->stream, &task);
}

// clang-format off
#define SPEC_ARGUMENTS \
    {"out_shape", ND_ARGUMENT_SHAPE, .doc = "the shape of x", .absence = ND_REQUIRED}, \
    {"out_dtype", ND_ARGUMENT_DTYPE, {.dtype = ND_F32}, .doc = "any that can hold the elements"}

static const nd_port no_inputs[] = {{0}}, made_outputs[] = {{"x", "the new tensor"}, {0}};

const nd_op nd_elementwise_ops[] = {
    {.name = "fill",
     .doc = "Makes a tensor of one value.",
     .inputs = no_inputs,
     .arguments = (const nd_argument[]){
         SPEC_ARGUMENTS,
         {"value", ND_ARGUMENT_REAL, .min = -INFINITY, .max = INFINITY, .doc = "of every element"},
         {0}},
     .outputs = made_outputs,
     .plan = plan_fill, .enqueue = enqueue_fill},
    {.name = "arange",
     .doc = "Makes a tensor that counts 0, 1, 2 and so on, in row-major order.",
     .inputs = no_inputs,
     .arguments = (const nd_argument[]){SPEC_ARGUMENTS, {0}},
     .outputs = made_outputs,
     .plan = plan_arange, .enqueue = enqueue_arange},
    {.name = "mul",
     .doc = "Multiplies element by element, in f32.",
     .inputs = (const nd_port[]){{"a", "any shape", ND_FLOATS}, {"b", "the shape of a", ND_FLOATS},
                                 {0}},
     .arguments = (const nd_argument[]){{0}},
     .outputs = (const nd_port[]){{"y", "f16 or bf16 if both are, and otherwise f32"}, {0}},
     .plan = plan_mul, .enqueue = enqueue_mul},
    {0},
};
// clang-format on
