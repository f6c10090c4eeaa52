/* The ops of MicroAdam's quantizer: four-bit codes, spread evenly over each block's range. */
#include <float.h>
#include <inttypes.h>

#include "kernels/optim/microadam/microadam.h"
#include "server/ops/families.h"

/* The three parts are the outputs of one op and the first inputs of the other. */
enum { CODES, LO, HI, ADDEND };
enum { QUANT_BLOCK, ALPHA, OUT_SHAPE, OUT_DTYPE };

/* A block longer than the tensor is the tensor, which keeps its arithmetic from overflowing. */
static nd_minmax4 sized(const nd_frame *frame, int64_t count)
{
    return (nd_minmax4){count, ND_MIN(frame->arguments[QUANT_BLOCK].integer, ND_MAX(count, 1))};
}

static nd_spec part_spec(const nd_minmax4 *coded, int part)
{
    if (part == CODES) return (nd_spec){ND_U8, {1, {nd_ceil_div(coded->count, 2)}}};
    return (nd_spec){ND_BF16, {1, {nd_ceil_div(coded->count, coded->block)}}};
}

static nd_status plan_quantize(nd_frame *frame)
{
    const nd_minmax4 coded = sized(frame, nd_input_count(frame, 0));
    for (int part = CODES; part <= HI; part++) {
        const nd_spec spec = part_spec(&coded, part);
        ND_TRY(nd_plan_output(frame, part, spec.dtype, &spec.shape));
    }
    return nd_ok();
}

static nd_status enqueue_quantize(nd_frame *frame)
{
    nd_minmax4 coded = sized(frame, nd_input_count(frame, 0));
    if (coded.count == 0) return nd_ok();
    coded.codes = nd_output_data(frame, CODES);
    coded.lo = nd_output_data(frame, LO);
    coded.hi = nd_output_data(frame, HI);

    const nd_microadam_kernels *kernels = nd_microadam_for(frame->device);
    nd_check finite;
    void *workspace;
    ND_TRY(nd_borrow(frame, kernels->encode_workspace(frame->device, &coded), &workspace));
    ND_TRY(nd_check_input(frame, 0, &finite, "and a block's range must be finite in bf16"));
    ND_TRY(kernels->encode(frame->stream, nd_input_dtype(frame, 0), nd_input_data(frame, 0), &coded,
                           finite.first_bad, workspace));
    return nd_check_end(frame->scratch, &finite);
}

static nd_status plan_x(nd_frame *frame)
{
    const nd_scalar *shape = &frame->arguments[OUT_SHAPE], *dtype = &frame->arguments[OUT_DTYPE];
    if (dtype->given) ND_TRY(nd_check_float_dtype("out_dtype", dtype->dtype));
    if (!nd_is_given(frame, ADDEND)) {
        const nd_shape flat = {1, {2 * nd_input_count(frame, CODES)}};
        return nd_plan_output(frame, 0, dtype->given ? dtype->dtype : ND_F32,
                              shape->given ? &shape->shape : &flat);
    }
    const nd_shape *addend = nd_input_shape(frame, ADDEND);
    if (shape->given && !nd_shape_equal(&shape->shape, addend))
        return nd_fail(ND_BAD_ARGUMENT, "out_shape is %s, but addend has shape %s",
                       nd_shape_show(&shape->shape).text, nd_shape_show(addend).text);
    if (dtype->given) nd_want(frame, ADDEND, dtype->dtype);
    return nd_plan_output(frame, 0, nd_input_dtype(frame, ADDEND), addend);
}

static nd_status plan_dequantize(nd_frame *frame)
{
    ND_TRY(plan_x(frame));
    const nd_minmax4 coded = sized(frame, nd_shape_count(&frame->outputs[0].spec.shape));
    for (int part = CODES; part <= HI; part++) {
        const nd_spec wanted = part_spec(&coded, part);
        if (!nd_shape_equal(nd_input_shape(frame, part), &wanted.shape))
            return nd_fail(
                ND_BAD_ARGUMENT,
                "%s has shape %s and must have %s, for %" PRId64 " elements in blocks of "
                "%" PRId64 "; out_shape and quant_block must be those that were quantized",
                frame->op->inputs[part].name, nd_shape_show(nd_input_shape(frame, part)).text,
                nd_shape_show(&wanted.shape).text, coded.count,
                frame->arguments[QUANT_BLOCK].integer);
        if (part == CODES) ND_TRY(nd_want_integers(frame, part));
        nd_want(frame, part, wanted.dtype);
    }
    return nd_ok();
}

static nd_status enqueue_dequantize(nd_frame *frame)
{
    const nd_spec *x = &frame->outputs[0].spec;
    nd_minmax4 coded = sized(frame, nd_shape_count(&x->shape));
    if (coded.count == 0) return nd_ok();
    coded.codes = nd_input_data(frame, CODES);
    coded.lo = nd_input_data(frame, LO);
    coded.hi = nd_input_data(frame, HI);
    return nd_microadam_for(frame->device)
        ->decode(frame->stream, &coded, (float)frame->arguments[ALPHA].real, x->dtype,
                 nd_input_data(frame, ADDEND), nd_output_data(frame, 0));
}

// clang-format off
#define PARTS(...) \
    {"codes", "[ceil(n / 2)], u8: two to a byte, the first in the high half", __VA_ARGS__}, \
    {"lo", "[blocks], bf16: each block's minimum, rounded down", __VA_ARGS__}, \
    {"hi", "[blocks], bf16: each block's maximum, rounded up", __VA_ARGS__}
#define QUANT_BLOCK_ARGUMENT \
    {"quant_block", ND_ARGUMENT_INTEGER, {.integer = 100000}, .min = 1, .max = INFINITY, \
     .doc = "how many consecutive elements share a range"}

const nd_op nd_minmax4_ops[] = {
    {.name = "minmax4_quantize",
     .doc = "Rounds each element to one of 16 even steps from its block's minimum to its maximum.",
     .inputs = (const nd_port[]){{"x", "n elements, of any shape", ND_FLOATS}, {0}},
     .arguments = (const nd_argument[]){QUANT_BLOCK_ARGUMENT, {0}},
     .outputs = (const nd_port[]){PARTS(.adapts = false), {0}},
     .plan = plan_quantize, .enqueue = enqueue_quantize},
    {.name = "minmax4_dequantize",
     .doc = "Decodes what minmax4_quantize gave: x = addend + alpha * the decoded values.",
     .inputs = (const nd_port[]){
         PARTS(.adapts = true),
         {"addend", "n elements; zeros by default", ND_FLOATS, .optional = true}, {0}},
     .arguments = (const nd_argument[]){
         QUANT_BLOCK_ARGUMENT,
         {"alpha", ND_ARGUMENT_REAL, {.real = 1}, .min = -FLT_MAX, .max = FLT_MAX,
          .doc = "multiplies the decoded values"},
         {"out_shape", ND_ARGUMENT_SHAPE, .absence = ND_INFERRED,
          .doc = "by default that of addend, or else a vector of two elements for each byte"},
         {"out_dtype", ND_ARGUMENT_DTYPE, .absence = ND_INFERRED,
          .doc = "f32, f16 or bf16; by default that of addend, or else f32"},
         {0}},
     .outputs = (const nd_port[]){{"x", "rounded after the product and after the sum"}, {0}},
     .plan = plan_dequantize, .enqueue = enqueue_dequantize},
    {0},
};
// clang-format on
