/* The ops quantize and dequantize. */
#include "server/engine/validate.h"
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

static nd_spec vector_of(nd_dtype dtype, int64_t count)
{
    return (nd_spec){dtype, {1, {count}}};
}

/* ---- quantize ---- */

typedef struct {
    nd_frame *frame;
    const nd_quant_kernels *kernels;
    nd_block *first_bad, *workspace;
} quantizer;

static nd_status add_output(const quantizer *job, int output, nd_spec spec)
{
    return nd_scratch_tensor(job->frame->scratch, &spec, &job->frame->outputs[output]);
}

static void *output_data(const quantizer *job, int output)
{
    return nd_tensor_data(&job->frame->outputs[output]);
}

static nd_status encode(const quantizer *job, nd_dtype dtype, const void *x, const nd_quantized *to)
{
    if (to->count == 0) return nd_ok();
    return job->kernels->encode(job->frame->scratch->stream, dtype, x, to, job->first_bad->data,
                                job->workspace->data);
}

/* Replaces the output absmax, which tensor points to, with its codes. */
static nd_status nest(const quantizer *job, const nd_quantized *tensor, nd_dtype dtype)
{
    nd_scratch *scratch = job->frame->scratch;
    nd_nested nested = {nd_nested_plan(tensor)};
    nd_quantized *centred = &nested.centred;
    ND_TRY(add_output(job, ABSMAX, vector_of(ND_U8, centred->count)));
    ND_TRY(add_output(job, NESTED_ABSMAX, vector_of(ND_F32, nd_quantized_blocks(centred))));
    ND_TRY(add_output(job, NESTED_OFFSET, (nd_spec){ND_F32}));
    centred->codes = output_data(job, ABSMAX);
    centred->absmax = output_data(job, NESTED_ABSMAX);
    nested.offset = output_data(job, NESTED_OFFSET);
    if (tensor->count == 0) return nd_stream_fill(scratch->stream, nested.offset, 0, sizeof(float));

    ND_TRY(job->kernels->centre(scratch->stream, centred->count, tensor->absmax, nested.offset,
                                job->workspace->data));
    ND_TRY(encode(job, ND_F32, tensor->absmax, centred));
    ND_TRY(nd_values_take(scratch, "nested_code", &(nd_value){0}, centred));
    return job->kernels->cap(scratch->stream, &nested, dtype);
}

/* The parts of fp4 look like those of nf4, which linear_4bit assumes, so they include what their
 * codes stand for. */
static nd_status add_fp4_values(const quantizer *job)
{
    float values[ND_NIBBLE_VALUES];
    for (int code = 0; code < ND_NIBBLE_VALUES; code++)
        values[code] = nd_quantized_value(&(nd_quantized){ND_FP4}, code);
    ND_TRY(add_output(job, VALUES, vector_of(ND_F32, ND_NIBBLE_VALUES)));
    return nd_block_send(job->frame->outputs[VALUES].block, job->frame->scratch->stream, 0, values,
                         sizeof values);
}

/* Checks the call. *out has no codes or absmax yet. */
static nd_status plan_quantize(nd_frame *frame, nd_quantized *out)
{
    const nd_packing packing = packing_of(frame);
    nd_value *x = &frame->inputs[X], *code = &frame->inputs[CODE];
    ND_TRY(nd_packing_plan(packing, nd_shape_count(&x->tensor.spec.shape), out));
    if (frame->arguments[NESTED].flag && packing.scaling != ND_SCALE_BLOCKS)
        return nd_fail(ND_BAD_ARGUMENT, "nested is only for scaling \"block\"");
    if (code->tensor.block && packing.format != ND_DYNAMIC8)
        return nd_fail(ND_BAD_ARGUMENT, "code is only for the format \"dynamic8\"; four-bit "
                                        "formats are quantized by their own values");
    if (code->tensor.block) ND_TRY(nd_values_take(frame->scratch, "code", code, out));
    return nd_take_floats(frame->scratch, "x", x);
}

static nd_status run_quantize(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    const nd_tensor *x = &frame->inputs[X].tensor;
    nd_quantized to;
    ND_TRY(plan_quantize(frame, &to));

    quantizer job = {frame, nd_quant_for(scratch->device)};
    if (to.format == ND_FP4) ND_TRY(add_fp4_values(&job));
    ND_TRY(nd_first_bad_open(scratch, &job.first_bad));
    ND_TRY(nd_scratch_place(scratch, ND_QUANT_WORKSPACE, ND_RESIDENT, &job.workspace));
    ND_TRY(add_output(&job, Q,
                      to.format == ND_DYNAMIC8 ? (nd_spec){ND_U8, x->spec.shape}
                                               : vector_of(ND_U8, nd_quantized_bytes(&to))));
    to.codes = output_data(&job, Q);
    if (frame->arguments[SCALING].choice != ND_SCALE_NOTHING) {
        ND_TRY(add_output(&job, ABSMAX, vector_of(ND_F32, nd_quantized_blocks(&to))));
        to.absmax = output_data(&job, ABSMAX);
    }
    ND_TRY(encode(&job, x->spec.dtype, nd_tensor_data(x), &to));
    ND_TRY(nd_first_bad_refuse(scratch, job.first_bad, "x", x,
                               "and only finite values can be quantized"));
    return frame->arguments[NESTED].flag ? nest(&job, &to, x->spec.dtype) : nd_ok();
}

/* ---- dequantize ---- */

/* Sixteen values are those of four-bit codes, and beside them fp4 and nf4 decode alike. */
static nd_packing decoded_packing(const nd_frame *frame)
{
    const nd_tensor *code = &frame->inputs[ND_PACKED_CODE].tensor;
    nd_packing packing = packing_of(frame);
    if (!frame->arguments[FORMAT].given && code->block &&
        nd_shape_count(&code->spec.shape) == ND_NIBBLE_VALUES)
        packing.format = ND_NF4;
    return packing;
}

static nd_shape decoded_shape(const nd_frame *frame, nd_quant_format format)
{
    const nd_value *q = &frame->inputs[ND_PACKED_Q];
    if (frame->arguments[OUT_SHAPE].given) return frame->arguments[OUT_SHAPE].shape;
    if (format == ND_DYNAMIC8) return q->tensor.spec.shape;
    const int64_t bytes =
        q->untyped ? nd_shape_count(&q->tensor.spec.shape) : (int64_t)q->tensor.block->bytes;
    return (nd_shape){1, {2 * bytes}};
}

static nd_status run_dequantize(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    const nd_packing packing = decoded_packing(frame);
    const nd_spec spec = {frame->arguments[OUT_DTYPE].dtype, decoded_shape(frame, packing.format)};
    nd_quantized from;
    ND_TRY(nd_check_float_dtype("out_dtype", spec.dtype));
    ND_TRY(nd_packed_take(scratch, frame->inputs, packing, nd_shape_count(&spec.shape), &from));
    ND_TRY(nd_scratch_tensor(scratch, &spec, &frame->outputs[0]));
    if (from.count == 0) return nd_ok();
    return nd_quant_for(scratch->device)
        ->decode(scratch->stream, &from, spec.dtype, nd_tensor_data(&frame->outputs[0]));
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
         {"x", "n finite elements, of any shape; dtypes other than f16 and bf16 are read as f32"},
         {"code", "[256], f32, ascending: for dynamic8, values to use in place of the signed "
                  "dynamic book", .optional = true},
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
     .run = run_quantize},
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
     .run = run_dequantize},
    {0},
};
// clang-format on
