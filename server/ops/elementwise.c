/* The ops that make a tensor where it is needed, and the elementwise product. */
#include <inttypes.h>

#include "kernels/elementwise/elementwise.h"
#include "server/engine/op.h"
#include "server/engine/validate.h"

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

static nd_spec wanted_spec(const nd_frame *frame)
{
    return (nd_spec){frame->arguments[OUT_DTYPE].dtype, frame->arguments[OUT_SHAPE].shape};
}

static nd_status run_fill(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    const nd_spec spec = wanted_spec(frame);
    const double value = frame->arguments[VALUE].real;
    uint64_t word;
    if (spec.dtype == ND_I64 && fabs(value) >= 0x1p53)
        return nd_fail(ND_BAD_ARGUMENT, "value is read as f64, which rounds integers past 2^53; "
                                        "for i64 its magnitude must be below that");
    if (!repeat_in_word(spec.dtype, value, &word))
        return nd_fail(ND_BAD_ARGUMENT, "value is %.10g, which %s cannot hold", value,
                       nd_dtype_name(spec.dtype));
    ND_TRY(nd_scratch_tensor(scratch, &spec, &frame->outputs[0]));
    const nd_block *x = frame->outputs[0].block;
    return nd_elementwise_for(scratch->device)
        ->fill(scratch->stream, x->data, word, (int64_t)x->bytes);
}

static nd_status run_arange(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    const nd_spec spec = wanted_spec(frame);
    const int64_t count = nd_shape_count(&spec.shape);
    if (count && !repeat_in_word(spec.dtype, (double)(count - 1), &(uint64_t){0}))
        return nd_fail(ND_BAD_ARGUMENT, "the last element is %" PRId64 ", which %s cannot hold",
                       count - 1, nd_dtype_name(spec.dtype));
    ND_TRY(nd_scratch_tensor(scratch, &spec, &frame->outputs[0]));
    return nd_elementwise_for(scratch->device)
        ->arange(scratch->stream, spec.dtype, nd_tensor_data(&frame->outputs[0]), count);
}

static nd_status run_mul(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    const nd_tensor *a = &frame->inputs[0].tensor, *b = &frame->inputs[1].tensor;
    if (!nd_shape_equal(&a->spec.shape, &b->spec.shape))
        return nd_fail(ND_BAD_ARGUMENT, "a has shape %s, but b has %s",
                       nd_shape_show(&a->spec.shape).text, nd_shape_show(&b->spec.shape).text);
    const bool narrow = a->spec.dtype == ND_F16 || a->spec.dtype == ND_BF16;
    const nd_dtype dtype = narrow && a->spec.dtype == b->spec.dtype ? a->spec.dtype : ND_F32;
    ND_TRY(nd_take_as(scratch, "a", &frame->inputs[0], dtype));
    ND_TRY(nd_take_as(scratch, "b", &frame->inputs[1], dtype));
    ND_TRY(nd_scratch_tensor(scratch, &a->spec, &frame->outputs[0]));
    const nd_multiply_task task = {dtype, nd_shape_count(&a->spec.shape), nd_tensor_data(a),
                                   nd_tensor_data(b), nd_tensor_data(&frame->outputs[0])};
    return nd_elementwise_for(scratch->device)->multiply(scratch->stream, &task);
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
     .run = run_fill},
    {.name = "arange",
     .doc = "Makes a tensor that counts 0, 1, 2 and so on, in row-major order.",
     .inputs = no_inputs,
     .arguments = (const nd_argument[]){SPEC_ARGUMENTS, {0}},
     .outputs = made_outputs,
     .run = run_arange},
    {.name = "mul",
     .doc = "Multiplies element by element, in f32.",
     .inputs = (const nd_port[]){{"a", "any shape"}, {"b", "the shape of a"}, {0}},
     .arguments = (const nd_argument[]){{0}},
     .outputs = (const nd_port[]){{"y", "f16 or bf16 if both are, and otherwise f32"}, {0}},
     .run = run_mul},
    {0},
};
// clang-format on
