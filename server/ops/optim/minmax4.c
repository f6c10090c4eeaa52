/* The ops of MicroAdam's quantizer: four-bit codes, spread evenly over each block's range. */
#include <float.h>
#include <inttypes.h>

#include "kernels/optim/microadam/microadam.h"
#include "server/engine/op.h"
#include "server/engine/validate.h"

/* The three parts are the outputs of one op and the first inputs of the other. */
enum { CODES, LO, HI, ADDEND };
enum { QUANT_BLOCK, ALPHA, OUT_SHAPE, OUT_DTYPE };

static const char *const part_names[] = {"codes", "lo", "hi"};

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

static nd_status run_quantize(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    const nd_tensor *x = &frame->inputs[0].tensor;
    ND_TRY(nd_take_floats(scratch, "x", &frame->inputs[0]));
    nd_minmax4 coded = sized(frame, nd_shape_count(&x->spec.shape));
    for (int part = CODES; part <= HI; part++) {
        const nd_spec spec = part_spec(&coded, part);
        ND_TRY(nd_scratch_tensor(scratch, &spec, &frame->outputs[part]));
    }
    if (coded.count == 0) return nd_ok();
    coded.codes = nd_tensor_data(&frame->outputs[CODES]);
    coded.lo = nd_tensor_data(&frame->outputs[LO]);
    coded.hi = nd_tensor_data(&frame->outputs[HI]);

    const nd_microadam_kernels *kernels = nd_microadam_for(scratch->device);
    nd_block *word, *workspace;
    ND_TRY(nd_first_bad_open(scratch, &word));
    ND_TRY(nd_scratch_place(scratch, kernels->encode_workspace(scratch->device, &coded),
                            ND_RESIDENT, &workspace));
    ND_TRY(kernels->encode(scratch->stream, x->spec.dtype, nd_tensor_data(x), &coded, word->data,
                           workspace->data));
    return nd_first_bad_refuse(scratch, word, "x", x, "and a block's range must be finite in bf16");
}

/* Finds the output's spec, and converts the addend to it. */
static nd_status take_addend(nd_frame *frame, nd_spec *out)
{
    const nd_scalar *shape = &frame->arguments[OUT_SHAPE], *dtype = &frame->arguments[OUT_DTYPE];
    nd_value *addend = &frame->inputs[ADDEND];
    if (dtype->given) ND_TRY(nd_check_float_dtype("out_dtype", dtype->dtype));
    if (!addend->tensor.block) {
        const nd_shape flat = {1, {2 * nd_shape_count(&frame->inputs[CODES].tensor.spec.shape)}};
        *out = (nd_spec){dtype->given ? dtype->dtype : ND_F32, shape->given ? shape->shape : flat};
        return nd_ok();
    }
    if (shape->given && !nd_shape_equal(&shape->shape, &addend->tensor.spec.shape))
        return nd_fail(ND_BAD_ARGUMENT, "out_shape is %s, but addend has shape %s",
                       nd_shape_show(&shape->shape).text,
                       nd_shape_show(&addend->tensor.spec.shape).text);
    ND_TRY(dtype->given ? nd_take_as(frame->scratch, "addend", addend, dtype->dtype)
                        : nd_take_floats(frame->scratch, "addend", addend));
    *out = addend->tensor.spec;
    return nd_ok();
}

static nd_status take_part(nd_frame *frame, const nd_minmax4 *coded, int part)
{
    nd_value *value = &frame->inputs[part];
    const nd_spec wanted = part_spec(coded, part);
    if (!nd_shape_equal(&value->tensor.spec.shape, &wanted.shape))
        return nd_fail(ND_BAD_ARGUMENT,
                       "%s has shape %s and must have %s, for %" PRId64 " elements in blocks of "
                       "%" PRId64 "; out_shape and quant_block must be those that were quantized",
                       part_names[part], nd_shape_show(&value->tensor.spec.shape).text,
                       nd_shape_show(&wanted.shape).text, coded->count,
                       frame->arguments[QUANT_BLOCK].integer);
    if (part == CODES) ND_TRY(nd_take_integers(frame->scratch, part_names[part], value));
    return nd_take_as(frame->scratch, part_names[part], value, wanted.dtype);
}

static nd_status run_dequantize(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    nd_spec spec;
    ND_TRY(take_addend(frame, &spec));
    nd_minmax4 coded = sized(frame, nd_shape_count(&spec.shape));
    for (int part = CODES; part <= HI; part++)
        ND_TRY(take_part(frame, &coded, part));
    ND_TRY(nd_scratch_tensor(scratch, &spec, &frame->outputs[0]));
    if (coded.count == 0) return nd_ok();
    coded.codes = nd_tensor_data(&frame->inputs[CODES].tensor);
    coded.lo = nd_tensor_data(&frame->inputs[LO].tensor);
    coded.hi = nd_tensor_data(&frame->inputs[HI].tensor);

    const nd_block *addend = frame->inputs[ADDEND].tensor.block;
    return nd_microadam_for(scratch->device)
        ->decode(scratch->stream, &coded, (float)frame->arguments[ALPHA].real, spec.dtype,
                 addend ? addend->data : NULL, nd_tensor_data(&frame->outputs[0]));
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
     .inputs = (const nd_port[]){{"x", "n elements, of any shape"}, {0}},
     .arguments = (const nd_argument[]){QUANT_BLOCK_ARGUMENT, {0}},
     .outputs = (const nd_port[]){PARTS(.adapts = false), {0}},
     .run = run_quantize},
    {.name = "minmax4_dequantize",
     .doc = "Decodes what minmax4_quantize gave: x = addend + alpha * the decoded values.",
     .inputs = (const nd_port[]){
         PARTS(.adapts = true), {"addend", "n elements; zeros by default", .optional = true}, {0}},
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
     .run = run_dequantize},
    {0},
};
// clang-format on
