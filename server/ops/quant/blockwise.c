/* The ops quantize and dequantize. */
#include "server/ops/families.h"
#include "server/ops/quant/packed.h"

/* Both ops start with the same three arguments. */
enum { FORMAT, BLOCK_SIZE, SCALING, NESTED, OUT_SHAPE = NESTED, OUT_DTYPE };
enum { X, CODE };
enum { Q, ABSMAX, NESTED_ABSMAX, NESTED_OFFSET, VALUES };

static nd_packing packing_of(const nd_frame *frame)
{
    const nd_scalar *arguments = frame->arguments;
    return (nd_packing){arguments[FORMAT].choice, arguments[SCALING].choice,
                        arguments[BLOCK_SIZE].integer};
}

/* ---- quantize ---- */

static nd_status plan_quantize(nd_frame *frame)
{
    nd_quantized *to = ND_STATE(nd_quantized, frame);
    const nd_packing packing = packing_of(frame);
    const bool nested = frame->arguments[NESTED].flag;
    ND_TRY(nd_packing_plan(packing, nd_input_count(frame, X), to));
    if (nested && packing.scaling != ND_SCALE_BLOCKS)
        return nd_fail(ND_BAD_ARGUMENT, "nested is only for scaling \"block\"");
    if (nd_is_given(frame, CODE) && to->format != ND_DYNAMIC8)
        return nd_fail(ND_BAD_ARGUMENT, "code is only for the format \"dynamic8\"; four-bit "
                                        "formats are quantized by their own values");
    ND_TRY(nd_values_plan(frame, CODE, to->format));

    if (packing.scaling != ND_SCALE_NOTHING)
        ND_TRY(nd_plan_vector(frame, ABSMAX, nested ? ND_U8 : ND_F32, nd_quantized_blocks(to)));
    if (nested) {
        const nd_quantized centred = nd_nested_plan(to);
        ND_TRY(nd_plan_vector(frame, NESTED_ABSMAX, ND_F32, nd_quantized_blocks(&centred)));
        ND_TRY(nd_plan_output(frame, NESTED_OFFSET, ND_F32, &(nd_shape){0}));
    }
    /* The parts of fp4 look like those of nf4, which linear_4bit assumes, so they include what
     * their codes stand for. */
    if (to->format == ND_FP4) ND_TRY(nd_plan_vector(frame, VALUES, ND_F32, ND_NIBBLE_VALUES));
    return to->format == ND_DYNAMIC8 ? nd_plan_output(frame, Q, ND_U8, nd_input_shape(frame, X))
                                     : nd_plan_vector(frame, Q, ND_U8, nd_quantized_bytes(to));
}

/* Quantizes the tensor's absmax in turn. */
static nd_status nest(nd_frame *frame, const nd_quantized *tensor, uint64_t *first_bad,
                      void *workspace)
{
    const nd_quant_kernels *kernels = nd_quant_for(frame->device);
    nd_nested nested = {nd_nested_plan(tensor), nd_output_data(frame, NESTED_OFFSET)};
    nd_quantized *centred = &nested.centred;
    centred->codes = nd_output_data(frame, ABSMAX);
    centred->absmax = nd_output_data(frame, NESTED_ABSMAX);
    ND_TRY(
        kernels->centre(frame->stream, centred->count, tensor->absmax, nested.offset, workspace));
    ND_TRY(kernels->encode(frame->stream, ND_F32, tensor->absmax, centred, first_bad, workspace));
    ND_TRY(nd_values_take(frame, -1, centred));
    return kernels->cap(frame->stream, &nested, nd_input_dtype(frame, X));
}

static nd_status enqueue_quantize(nd_frame *frame)
{
    nd_quantized *to = ND_STATE(nd_quantized, frame);
    const bool nested = frame->arguments[NESTED].flag;
    if (nd_is_given(frame, CODE)) ND_TRY(nd_values_take(frame, CODE, to));
    if (to->format == ND_FP4) {
        float values[ND_NIBBLE_VALUES];
        for (int code = 0; code < ND_NIBBLE_VALUES; code++)
            values[code] = nd_quantized_value(to, code);
        ND_TRY(nd_output_set(frame, VALUES, values));
    }
    if (to->count == 0) return nested ? nd_output_set(frame, NESTED_OFFSET, &(float){0}) : nd_ok();

    void *workspace, *absmax = nd_output_data(frame, ABSMAX);
    nd_check finite;
    /* The word after the workspace takes what nesting finds, which the check of x has found first.
     */
    ND_TRY(nd_borrow(frame, ND_QUANT_WORKSPACE + sizeof(uint64_t), &workspace));
    if (nested) ND_TRY(nd_borrow(frame, nd_quantized_blocks(to) * sizeof(float), &absmax));
    to->codes = nd_output_data(frame, Q);
    to->absmax = absmax;
    ND_TRY(nd_check_input(frame, X, &finite, "and only finite values can be quantized"));
    ND_TRY(nd_quant_for(frame->device)
               ->encode(frame->stream, nd_input_dtype(frame, X), nd_input_data(frame, X), to,
                        finite.first_bad, workspace));
    ND_TRY(nd_check_end(frame->scratch, &finite));
    return nested ? nest(frame, to, (uint64_t *)((char *)workspace + ND_QUANT_WORKSPACE), workspace)
                  : nd_ok();
}

/* ---- dequantize ---- */

static nd_shape decoded_shape(const nd_frame *frame, nd_quant_format format)
{
    const nd_value *q = &frame->inputs[ND_PACKED_Q];
    if (frame->arguments[OUT_SHAPE].given) return frame->arguments[OUT_SHAPE].shape;
    if (format == ND_DYNAMIC8) return q->tensor.spec.shape;
    const int64_t bytes =
        q->untyped ? nd_input_count(frame, ND_PACKED_Q) : (int64_t)nd_spec_bytes(&q->tensor.spec);
    return (nd_shape){1, {2 * bytes}};
}

static nd_status plan_dequantize(nd_frame *frame)
{
    nd_packing packing = packing_of(frame);
    /* Sixteen values are those of four-bit codes, and beside them fp4 and nf4 decode alike. */
    if (!frame->arguments[FORMAT].given && nd_is_given(frame, ND_PACKED_CODE) &&
        nd_input_count(frame, ND_PACKED_CODE) == ND_NIBBLE_VALUES)
        packing.format = ND_NF4;
    const nd_shape shape = decoded_shape(frame, packing.format);
    ND_TRY(nd_check_float_dtype("out_dtype", frame->arguments[OUT_DTYPE].dtype));
    ND_TRY(nd_plan_output(frame, 0, frame->arguments[OUT_DTYPE].dtype, &shape));
    return nd_packed_plan(frame, 0, packing, nd_shape_count(&shape), ND_STATE(nd_quantized, frame));
}

static nd_status enqueue_dequantize(nd_frame *frame)
{
    nd_quantized *from = ND_STATE(nd_quantized, frame);
    ND_TRY(nd_packed_take(frame, 0, from));
    if (from->count == 0) return nd_ok();
    return nd_quant_for(frame->device)
        ->decode(frame->stream, from, frame->outputs[0].spec.dtype, nd_output_data(frame, 0));
}

// clang-format off
static const char *const formats[] = {
    [ND_DYNAMIC8] = "dynamic8", [ND_FP4] = "fp4", [ND_NF4] = "nf4", NULL};
static const char *const scalings[] = {
    [ND_SCALE_BLOCKS] = "block", [ND_SCALE_TENSOR] = "tensor", [ND_SCALE_NOTHING] = "none", NULL};

#define FORMAT_ROW "format", ND_ARGUMENT_CHOICE, {.choice = ND_DYNAMIC8}, .choices = formats
#define BLOCK_ARGUMENTS \
    {"block_size", ND_ARGUMENT_INTEGER, .min = 1 << ND_LEAST_BLOCK_SHIFT, \
     .max = 1 << ND_MOST_BLOCK_SHIFT, .absence = ND_INFERRED, \
     .doc = "how many consecutive elements share a scale: a power of two, from 64 for dynamic8; " \
            "by default 4096 for dynamic8, and 64 for fp4 and nf4"}, \
    {"scaling", ND_ARGUMENT_CHOICE, {.choice = ND_SCALE_BLOCKS}, .choices = scalings, \
     .doc = "a scale for each block, one for the whole tensor, or none"}

const nd_op nd_blockwise_ops[] = {
    {.name = "quantize",
     .doc = "Divides each block of x by its largest magnitude, and codes each element as the "
            "nearest of 256 or 16 values, in the formats of bitsandbytes.",
     .inputs = (const nd_port[]){
         {"x", "n finite elements, of any shape; dtypes other than f16 and bf16 are read as f32",
          ND_FLOATS},
         {"code", "[256], f32, ascending: for dynamic8, values to use in place of the signed "
                  "dynamic codebook", .optional = true},
         {0}},
     .arguments = (const nd_argument[]){
         {FORMAT_ROW, .doc = "dynamic8 takes a byte for each element; fp4 and nf4 take four bits"},
         BLOCK_ARGUMENTS,
         {"nested", ND_ARGUMENT_BOOL, .doc = "quantizes absmax too, to a byte for each block"},
         {0}},
     .outputs = (const nd_port[]){
         {"q", "u8: for dynamic8, in the shape of x; for fp4 and nf4, [ceil(n / 2)], two codes to "
               "a byte, the first in the high half"},
         {"absmax", "[blocks], f32: each block's largest magnitude; u8 codes with nested, and "
                    "absent with scaling none", .optional = true},
         {"nested_absmax", "f32, with nested: the scale of every 256 codes in absmax, or for "
                           "dynamic8 of every block_size", .optional = true},
         {"nested_offset", "[], f32, with nested: the mean of the blocks' largest magnitudes",
          .optional = true},
         {"code", "[16], f32, for fp4: what each code stands for", .optional = true},
         {0}},
     .plan = plan_quantize, .enqueue = enqueue_quantize},
    {.name = "dequantize",
     .doc = "Decodes what quantize or bitsandbytes gave: each element is its code's value times "
            "its block's absmax.",
     .inputs = (const nd_port[]){
         {"q", "u8 codes; for fp4 and nf4, a tensor of any shape and dtype is read as its bytes",
          .adapts = true},
         {"absmax", "[blocks], f32, or u8 if it is nested; needed unless scaling is none",
          .adapts = true, .optional = true},
         {"code", "f32: what each code stands for, in place of the format's own values; 256 "
                  "ascending for dynamic8, or any 16 for fp4 and nf4",
          .adapts = true, .optional = true},
         ND_NESTED_PORTS,
         {0}},
     .arguments = (const nd_argument[]){
         {FORMAT_ROW, .absence = ND_INFERRED,
          .doc = "as it was quantized; by default four bits if code has 16 values, and otherwise "
                 "dynamic8"},
         BLOCK_ARGUMENTS,
         {"out_shape", ND_ARGUMENT_SHAPE, .absence = ND_INFERRED,
          .doc = "the shape that was quantized; by default that of q for dynamic8, and otherwise "
                 "a vector of two elements for each byte"},
         {"out_dtype", ND_ARGUMENT_DTYPE, {.dtype = ND_F32}, .doc = "f32, f16 or bf16"},
         {0}},
     .outputs = (const nd_port[]){{"x", "worked out in f32, and then rounded to out_dtype"}, {0}},
     .plan = plan_dequantize, .enqueue = enqueue_dequantize},
    {0},
};
// clang-format on
