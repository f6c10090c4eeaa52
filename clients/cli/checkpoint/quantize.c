/* quantize MODEL -o OUT: a model's linear layers to four bits, as bitsandbytes saves them. */
#include <inttypes.h>

#include "clients/cli/checkpoint/config.h"
#include "proto_json/number.h"

enum { NIBBLE_VALUES = 16, BYTE_VALUES = 256 };

typedef struct {
    char state_key[sizeof ND_STATE_KEY + 3];
    numd_tensor quant_map, nested_quant_map;
} quantizer;

/* ---- Which tensors ---- */

static bool is_float_matrix(const nd_stored *tensor)
{
    const nd_spec *spec = &tensor->spec;
    return nd_dtype_is_float(spec->dtype) && spec->shape.rank == 2 && nd_spec_bytes(spec) > 0;
}

static bool matches_any(const char *name, const nd_patterns *patterns)
{
    for (int i = 0; i < patterns->count; i++)
        if (nd_name_matches(name, patterns->items[i])) return true;
    return false;
}

/* For a matrix of floats; NULL if it is quantized. */
static const char *why_kept(const nd_rewrite *job, const char *name)
{
    const nd_options *options = job->run->options;
    if (matches_any(name, &options->keep)) return "by --keep";
    if (options->only.count) return matches_any(name, &options->only) ? NULL : "by --only";
    if (!nd_name_ends_in(name, "weight")) return "not a layer's weight";
    if (job->kind && nd_kind_quantizes(job->kind, name)) return NULL;
    const char *why = nd_why_left_alone(name);
    return why || !job->kind ? why : "not among the layers that its kind quantizes";
}

/* Only --only can choose a weight that would not. A tied head is an embedding too. */
static bool runs_quantized(const nd_rewrite *job, const char *name)
{
    return !job->kind || nd_kind_quantizes(job->kind, name) ||
           (!strcmp(name, "lm_head" ND_WEIGHT_KEY) &&
            cJSON_IsFalse(nd_member(job->config, "tie_word_embeddings")));
}

static void explain(const nd_rewrite *job, const nd_stored *tensor)
{
    if (is_float_matrix(tensor))
        printf("kept %s (%s)\n", tensor->name, why_kept(job, tensor->name));
}

/* A slip in one would quantize what was to be kept. */
static nd_status check_patterns(const nd_checkpoint *in, const char *option,
                                const nd_patterns *list)
{
    for (int p = 0; p < list->count; p++) {
        bool used = false;
        for (size_t i = 0; i < in->count && !used; i++)
            used = is_float_matrix(&in->tensors[i]) &&
                   nd_name_matches(in->tensors[i].name, list->items[p]);
        if (!used)
            return nd_fail(ND_BAD_ARGUMENT,
                           "%s \"%.100s\" matches no matrix of floats; a pattern covers the whole "
                           "name, as in '*.mlp.*'",
                           option, list->items[p]);
    }
    return nd_ok();
}

/* ---- What each becomes ---- */

/* Its length does not depend on offset, which is not known when the file's header is written. */
static nd_text print_state(const nd_rewrite *job, const nd_stored *tensor, double offset)
{
    const nd_options *options = job->run->options;
    const nd_shape shape = nd_rewrite_transposes(job, tensor->name)
                               ? nd_transposed(&tensor->spec.shape)
                               : tensor->spec.shape;
    nd_text json = {0};
    nd_text_print(&json,
                  "{\"quant_type\": \"%s\", \"blocksize\": %" PRId64
                  ", \"dtype\": \"%s\", \"shape\": %s",
                  options->format, options->block_size, nd_torch_dtype(tensor->spec.dtype),
                  nd_shape_show(&shape).text);
    char digits[ND_NUMBER_CAPACITY];
    nd_number_print(ND_F64, &offset, 0, digits);
    if (options->nested)
        nd_text_print(&json,
                      ", \"nested_blocksize\": %d, \"nested_dtype\": \"float32\", "
                      "\"nested_offset\": %*s",
                      ND_NESTED_BLOCK, ND_NUMBER_CAPACITY, digits);
    nd_text_print(&json, "}");
    return json;
}

static nd_status declare_vector(nd_rewrite *job, const nd_stored *tensor, const char *ending,
                                nd_dtype dtype, int64_t length)
{
    return nd_checkpoint_declare(&job->out, tensor, ending, (nd_spec){dtype, {1, {length}}});
}

static nd_status declare_parts(nd_rewrite *job, const nd_stored *tensor)
{
    const quantizer *own = job->converter->context;
    const bool nested = job->run->options->nested;
    const int64_t count = nd_shape_count(&tensor->spec.shape);
    const int64_t blocks = nd_ceil_div(count, job->run->options->block_size);
    nd_text state = print_state(job, tensor, 0);
    nd_status st = nd_text_status(&state);
    if (!st.code) st = declare_vector(job, tensor, own->state_key, ND_U8, (int64_t)state.length);
    nd_text_free(&state);
    ND_TRY(st);
    ND_TRY(nd_checkpoint_declare(&job->out, tensor, "",
                                 (nd_spec){ND_U8, {2, {nd_ceil_div(count, 2), 1}}}));
    ND_TRY(declare_vector(job, tensor, ND_ABSMAX_KEY, nested ? ND_U8 : ND_F32, blocks));
    ND_TRY(declare_vector(job, tensor, ND_QUANT_MAP_KEY, ND_F32, NIBBLE_VALUES));
    if (!nested) return nd_ok();
    ND_TRY(declare_vector(job, tensor, ND_NESTED_QUANT_MAP_KEY, ND_F32, BYTE_VALUES));
    return declare_vector(job, tensor, ND_NESTED_ABSMAX_KEY, ND_F32,
                          nd_ceil_div(blocks, ND_NESTED_BLOCK));
}

static nd_status settle_fate(nd_rewrite *job, const nd_stored *tensor)
{
    if (!is_float_matrix(tensor) || why_kept(job, tensor->name)) return nd_ok();
    if (!runs_quantized(job, tensor->name))
        return nd_fail(ND_BAD_ARGUMENT,
                       "--only chooses it, but a %s model is not known to run with it in four bits",
                       nd_model_type(job->config));
    *nd_fate_of(job, tensor) = ND_CONVERTED;
    return declare_parts(job, tensor);
}

static nd_status plan(nd_rewrite *job)
{
    if (job->config) ND_TRY(nd_config_check(job->config));
    for (size_t i = 0; i < job->in.count; i++) {
        const nd_stored *tensor = &job->in.tensors[i];
        if (nd_marks_quantized(tensor->name))
            return nd_fail(ND_BAD_ARGUMENT, "this is already quantized: it has \"%.200s\"",
                           tensor->name);
        nd_rewrite_note_weight(job, tensor->name, &tensor->spec.shape);
    }
    ND_TRY(nd_rewrite_settle_conv1d(job));
    ND_TRY(check_patterns(&job->in, "--only", &job->run->options->only));
    ND_TRY(check_patterns(&job->in, "--keep", &job->run->options->keep));
    ND_TRY(nd_rewrite_each(job, settle_fate));
    if (job->out.count) return nd_ok();
    if (job->kind)
        return nd_fail(ND_BAD_ARGUMENT,
                       "there is no linear layer of a %s model to quantize, which is the kind that "
                       "its " ND_CONFIG_FILE " names",
                       nd_model_type(job->config));
    return nd_fail(ND_BAD_ARGUMENT, "there is no linear layer's weight to quantize; --only PATTERN "
                                    "chooses other matrices");
}

/* ---- Quantizing ---- */

/* What the daemon decodes each code to, at a scale of 1. */
static nd_status fetch_values(numd_client *client, const char *format, int count, numd_tensor *out)
{
    if (out->data) return nd_ok();
    const bool paired = count == NIBBLE_VALUES;
    uint8_t codes[BYTE_VALUES];
    for (int i = 0; i < BYTE_VALUES; i++)
        codes[i] = (uint8_t)(paired ? 2 * i << 4 | (2 * i + 1) : i);
    numd_call *call;
    ND_TRY(nd_outcome(numd_call_new(client, "dequantize", &call)));
    numd_call_tensor(call, "q", &(numd_tensor){NUMD_U8, 1, {paired ? count / 2 : count}, codes});
    numd_call_text(call, "format", format);
    numd_call_text(call, "scaling", "none");
    nd_status st = nd_outcome(numd_call_run(call));
    if (!st.code) st = nd_outcome(numd_call_take(call, "x", out));
    numd_call_free(call);
    return st;
}

static nd_status save_state(nd_rewrite *job, const nd_stored *tensor, const numd_call *call)
{
    const quantizer *own = job->converter->context;
    const numd_tensor *offset = numd_call_output(call, "nested_offset");
    if (job->run->options->nested && (!offset || numd_tensor_bytes(offset) != sizeof(float)))
        return nd_fail(ND_INTERNAL, "the daemon's reply has no nested_offset");
    nd_text json = print_state(job, tensor, offset ? *(const float *)offset->data : 0);
    nd_status st = nd_text_status(&json);
    if (!st.code)
        st = nd_rewrite_save(job, nd_key_of(tensor->name, own->state_key),
                             &(numd_tensor){NUMD_U8, 1, {(int64_t)json.length}, json.data});
    nd_text_free(&json);
    return st;
}

static nd_status save_parts(nd_rewrite *job, const nd_stored *tensor, const numd_call *call)
{
    quantizer *own = job->converter->context;
    const nd_invocation *run = job->run;
    const char *name = tensor->name;
    ND_TRY(fetch_values(run->client, run->options->format, NIBBLE_VALUES, &own->quant_map));
    ND_TRY(nd_rewrite_save(job, nd_key_of(name, ""), numd_call_output(call, "q")));
    ND_TRY(nd_rewrite_save(job, nd_key_of(name, ND_ABSMAX_KEY), numd_call_output(call, "absmax")));
    ND_TRY(nd_rewrite_save(job, nd_key_of(name, ND_QUANT_MAP_KEY), &own->quant_map));
    ND_TRY(save_state(job, tensor, call));
    if (!run->options->nested) return nd_ok();
    ND_TRY(fetch_values(run->client, "dynamic8", BYTE_VALUES, &own->nested_quant_map));
    ND_TRY(nd_rewrite_save(job, nd_key_of(name, ND_NESTED_QUANT_MAP_KEY), &own->nested_quant_map));
    return nd_rewrite_save(job, nd_key_of(name, ND_NESTED_ABSMAX_KEY),
                           numd_call_output(call, "nested_absmax"));
}

static nd_status convert(nd_rewrite *job, const nd_stored *tensor)
{
    const nd_options *options = job->run->options;
    numd_call *call = NULL;
    numd_tensor x;
    nd_status st = nd_checkpoint_load(&job->in, tensor, &x);
    if (!st.code && nd_rewrite_transposes(job, tensor->name)) st = nd_transpose(&x);
    if (!st.code) st = nd_outcome(numd_call_new(job->run->client, "quantize", &call));
    if (!st.code) {
        numd_call_tensor(call, "x", &x);
        numd_call_text(call, "format", options->format);
        numd_call_number(call, "block_size", (double)options->block_size);
        numd_call_text(call, "nested", options->nested ? "true" : "false");
        st = nd_outcome(numd_call_run(call));
    }
    if (!st.code) st = save_parts(job, tensor, call);
    numd_call_free(call);
    numd_tensor_free(&x);
    return st;
}

nd_status nd_command_quantize(const nd_invocation *run)
{
    quantizer own = {0};
    snprintf(own.state_key, sizeof own.state_key, ND_STATE_KEY "%s", run->options->format);
    const nd_converter converter = {"quantized",
                                    plan,
                                    convert,
                                    nd_config_add_quantization,
                                    explain,
                                    &own,
                                    .without_config =
                                        "no model's " ND_CONFIG_FILE
                                        " is beside the input, so layers were chosen by their "
                                        "names, and transformers may not run the result"};
    const nd_status st = nd_rewrite_run(run, &converter);
    numd_tensor_free(&own.quant_map);
    numd_tensor_free(&own.nested_quant_map);
    return st;
}
