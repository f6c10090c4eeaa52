/* The ops that sum a tensor up: its quantiles, a histogram, and the clipping of a gradient. */
#include <inttypes.h>
#include <stdio.h>

#include "kernels/optim/first_order/first_order.h"
#include "kernels/stats/stats.h"
#include "server/engine/op.h"
#include "server/engine/validate.h"

/* ---- Quantiles ---- */

enum { NUM_QUANTILES, OFFSET };

typedef struct {
    int wanted;
    double shares[ND_MOST_QUANTILES]; /* of x that lies below each quantile */
} quantile_levels;

/* Fewer quantiles are a selection from the full number. */
static quantile_levels choose_levels(const nd_scalar *arguments)
{
    quantile_levels levels = {(int)arguments[NUM_QUANTILES].integer};
    const double offset = arguments[OFFSET].given ? arguments[OFFSET].real : 0.5 / levels.wanted;
    const int steps = ND_MOST_QUANTILES - 1;
    for (int j = 0; j < levels.wanted; j++) {
        const int step = steps * j / (levels.wanted - 1);
        levels.shares[j] = offset + step * (1 - 2 * offset) / steps;
    }
    return levels;
}

static double rank_at(double share, int64_t count)
{
    return round(share * (double)(count - 1));
}

static nd_status estimate_by_chunks(nd_scratch *scratch, const nd_tensor *x,
                                    const quantile_levels *levels, nd_block *out)
{
    nd_quantiles_task task = {x->spec.dtype, nd_shape_count(&x->spec.shape), nd_tensor_data(x),
                              levels->wanted, .quantiles = out->data};
    for (int j = 0; j < task.wanted; j++)
        task.ranks[j] = (uint16_t)rank_at(levels->shares[j], nd_chunk_length(task.count));
    nd_block *partials, *first_bad;
    ND_TRY(nd_scratch_block(scratch, sizeof(double) * nd_partial_count(task.count) * task.wanted,
                            &partials));
    ND_TRY(nd_first_bad_open(scratch, &first_bad));
    task.partials = partials->data;
    task.first_bad = first_bad->data;
    ND_TRY(nd_stats_for(scratch->device)->quantiles(scratch->stream, &task));
    return nd_first_bad_refuse(scratch, first_bad, "x", x, "and quantiles take finite values");
}

/* What is needed to count the elements of x below some keys, again and again. */
typedef struct {
    nd_scratch *scratch;
    const nd_tensor *x;
    const quantile_levels *levels;
    nd_block *bins;
} ranking;

/* below[j] becomes the number of elements whose key is under keys[j] + raise. Keys ascend. */
static nd_status count_below(const ranking *r, const uint32_t *keys, uint32_t raise, double *below)
{
    nd_stream *stream = r->scratch->stream;
    nd_bins_task task = {r->x->spec.dtype, nd_shape_count(&r->x->spec.shape), nd_tensor_data(r->x),
                         .bins = r->bins->data};
    for (int j = 0; j < ND_MOST_QUANTILES; j++)
        task.pivots[j] = j < r->levels->wanted ? keys[j] + raise : UINT32_MAX;
    uint64_t bins[ND_BINS], sum = 0;
    ND_TRY(nd_stream_fill(stream, task.bins, 0, sizeof bins));
    ND_TRY(nd_stats_for(r->scratch->device)->count_bins(stream, &task));
    ND_TRY(nd_block_fetch(r->bins, stream, 0, bins, sizeof bins));
    for (int j = 0; j < ND_MOST_QUANTILES; j++)
        below[j] = (double)(sum += bins[j]);
    return nd_ok();
}

/* Whether each estimate is about as near its rank as chance leaves it, when x is in random order.
 */
static nd_status judge_estimates(const ranking *r, const nd_block *estimates, bool *good)
{
    float values[ND_MOST_QUANTILES];
    uint32_t keys[ND_MOST_QUANTILES];
    double below[ND_MOST_QUANTILES], at_most[ND_MOST_QUANTILES];
    ND_TRY(nd_block_fetch(estimates, r->scratch->stream, 0, values, estimates->bytes));
    for (int j = 0; j < r->levels->wanted; j++)
        keys[j] = nd_key_of(values[j]);
    ND_TRY(count_below(r, keys, 0, below));
    ND_TRY(count_below(r, keys, 1, at_most));
    const double count = (double)nd_shape_count(&r->x->spec.shape);
    *good = true;
    for (int j = 0; j < r->levels->wanted; j++) {
        const double p = r->levels->shares[j], leeway = 0.001 + 0.02 * sqrt(p * (1 - p));
        *good &= below[j] <= (p + leeway) * count && at_most[j] >= (p - leeway) * count;
    }
    return nd_ok();
}

/* The element at a rank has the greatest key with at most that many below it. Each pass over x
 * finds one more bit of every quantile's key. */
static nd_status select_exactly(const ranking *r, nd_block *out)
{
    const int64_t count = nd_shape_count(&r->x->spec.shape);
    uint32_t keys[ND_MOST_QUANTILES] = {0};
    for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
        double below[ND_MOST_QUANTILES];
        ND_TRY(count_below(r, keys, bit, below));
        for (int j = 0; j < r->levels->wanted; j++)
            if (below[j] <= rank_at(r->levels->shares[j], count)) keys[j] |= bit;
    }
    float values[ND_MOST_QUANTILES];
    for (int j = 0; j < r->levels->wanted; j++)
        values[j] = nd_value_of_key(keys[j]);
    return nd_block_send(out, r->scratch->stream, 0, values, out->bytes);
}

static nd_status run_quantiles(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    const nd_tensor *x = &frame->inputs[0].tensor;
    const int64_t count = nd_shape_count(&x->spec.shape);
    if (count < ND_MOST_QUANTILES)
        return nd_fail(ND_BAD_ARGUMENT, "x has %" PRId64 " elements, and an estimate takes %d",
                       count, ND_MOST_QUANTILES);
    const quantile_levels levels = choose_levels(frame->arguments);
    ND_TRY(nd_take_floats(scratch, "x", &frame->inputs[0]));
    ND_TRY(
        nd_scratch_tensor(scratch, &(nd_spec){ND_F32, {1, {levels.wanted}}}, &frame->outputs[0]));
    nd_block *out = frame->outputs[0].block;
    ND_TRY(estimate_by_chunks(scratch, x, &levels, out));
    if (count <= ND_QUANTILE_CHUNK) return nd_ok();

    ranking r = {scratch, x, &levels};
    bool good;
    ND_TRY(nd_scratch_place(scratch, sizeof(uint64_t) * ND_BINS, ND_RESIDENT, &r.bins));
    ND_TRY(judge_estimates(&r, out, &good));
    return good ? nd_ok() : select_exactly(&r, out);
}

/* ---- The histogram ---- */

enum { HISTOGRAM, ROWS, COLUMNS, VALUES };

/* An input of indices along one dimension of the histogram. */
typedef struct {
    int input;
    const char *name;
    nd_axis *axis;
    nd_block *first_bad;
} index_input;

static nd_status take_indices(nd_frame *frame, index_input *in)
{
    const nd_tensor *given = &frame->inputs[in->input].tensor;
    const nd_shape *wanted = &frame->inputs[VALUES].tensor.spec.shape;
    if (!nd_shape_equal(&given->spec.shape, wanted))
        return nd_fail(ND_BAD_ARGUMENT, "%s has shape %s, but values has %s", in->name,
                       nd_shape_show(&given->spec.shape).text, nd_shape_show(wanted).text);
    ND_TRY(nd_take_integers(frame->scratch, in->name, &frame->inputs[in->input]));
    ND_TRY(nd_first_bad_open(frame->scratch, &in->first_bad));
    const int64_t bound = frame->inputs[HISTOGRAM].tensor.spec.shape.dims[in->input - ROWS];
    *in->axis = (nd_axis){given->spec.dtype, nd_tensor_data(given), bound, in->first_bad->data};
    return nd_ok();
}

static nd_status refuse_stray_index(nd_frame *frame, const index_input *in)
{
    char why[64];
    snprintf(why, sizeof why, "outside the histogram's %" PRId64 " %s", in->axis->bound, in->name);
    return nd_first_bad_refuse(frame->scratch, in->first_bad, in->name,
                               &frame->inputs[in->input].tensor, why);
}

/* Resident even in a small call, since it takes atomics. */
static nd_status zeroed_workspace(nd_scratch *scratch, uint64_t bytes, nd_block **out)
{
    ND_TRY(nd_scratch_place(scratch, bytes, ND_RESIDENT, out));
    return nd_stream_fill(scratch->stream, (*out)->data, 0, bytes);
}

static nd_status add_entries(nd_frame *frame, nd_histogram_task *task)
{
    nd_scratch *scratch = frame->scratch;
    const nd_tensor *values = &frame->inputs[VALUES].tensor;
    const int64_t cells = task->rows.bound * task->columns.bound;
    nd_block *scales, *sums;
    ND_TRY(nd_take_floats(scratch, "values", &frame->inputs[VALUES]));
    ND_TRY(zeroed_workspace(scratch, cells * sizeof *task->scales, &scales));
    ND_TRY(zeroed_workspace(scratch, cells * sizeof *task->sums, &sums));
    task->bits = nd_fixed_bits(task->count);
    task->dtype = values->spec.dtype;
    task->values = nd_tensor_data(values);
    task->scales = scales->data;
    task->sums = sums->data;
    task->cells = nd_tensor_data(&frame->outputs[0]);
    return nd_stats_for(scratch->device)->histogram(scratch->stream, task);
}

static nd_status run_histogram(nd_frame *frame)
{
    nd_value *histogram = &frame->inputs[HISTOGRAM];
    if (histogram->tensor.spec.shape.rank != 2)
        return nd_fail(ND_BAD_ARGUMENT, "histogram must be a matrix, not of shape %s",
                       nd_shape_show(&histogram->tensor.spec.shape).text);
    nd_histogram_task task = {.count = nd_shape_count(&frame->inputs[VALUES].tensor.spec.shape)};
    index_input rows = {ROWS, "rows", &task.rows};
    index_input columns = {COLUMNS, "columns", &task.columns};
    ND_TRY(take_indices(frame, &rows));
    ND_TRY(take_indices(frame, &columns));
    ND_TRY(nd_take_as(frame->scratch, "histogram", histogram, ND_F32));
    ND_TRY(nd_value_own(histogram, frame->scratch));
    frame->outputs[0] = histogram->tensor;
    if (task.count == 0) return nd_ok();
    ND_TRY(add_entries(frame, &task));
    ND_TRY(refuse_stray_index(frame, &rows));
    return refuse_stray_index(frame, &columns);
}

/* ---- Percentile clipping: the device measures, and the host does the little that is left ---- */

enum { GRAD, HISTORY };
enum { STEP, PERCENTILE };

static const nd_spec history_spec = {ND_F32, {1, {ND_HISTORY_LENGTH}}};

static nd_status fetch_history(nd_frame *frame, float *out)
{
    const nd_tensor *given = &frame->inputs[HISTORY].tensor;
    if (!nd_shape_equal(&given->spec.shape, &history_spec.shape))
        return nd_fail(ND_BAD_ARGUMENT, "history must have shape [%d], not %s", ND_HISTORY_LENGTH,
                       nd_shape_show(&given->spec.shape).text);
    ND_TRY(nd_take_as(frame->scratch, "history", &frame->inputs[HISTORY], ND_F32));
    ND_TRY(nd_block_fetch(given->block, frame->scratch->stream, 0, out, given->block->bytes));
    for (int i = 0; i < ND_HISTORY_LENGTH; i++)
        if (!(out[i] >= 0))
            return nd_fail(ND_BAD_ARGUMENT, "history: element %d is %g, which is no squared norm",
                           i, out[i]);
    return nd_ok();
}

/* Either slip would quietly start the history again. */
static nd_status take_history(nd_frame *frame, float *out)
{
    const nd_scalar *step = &frame->arguments[STEP];
    const bool has_history = frame->inputs[HISTORY].tensor.block;
    if (has_history && !step->given)
        return nd_fail(ND_BAD_ARGUMENT, "a history needs the argument step, counted from 1");
    if (step->integer == 1) return nd_ok();
    if (has_history) return fetch_history(frame, out);
    return nd_fail(ND_BAD_ARGUMENT, "step %" PRId64 " needs the history that the step before gave",
                   step->integer);
}

static nd_status measure_norm(nd_scratch *scratch, nd_value *grad, double *out)
{
    ND_TRY(nd_take_floats(scratch, "grad", grad));
    nd_block *found, *workspace;
    nd_step_verdict verdict;
    ND_TRY(nd_scratch_place(scratch, sizeof verdict, ND_RESIDENT, &found));
    const nd_step_tensor tensor = {.count = nd_shape_count(&grad->tensor.spec.shape),
                                   .grad_dtype = grad->tensor.spec.dtype,
                                   .grad = nd_tensor_data(&grad->tensor),
                                   .step = 1};
    const nd_step_task task = {.tensors = &tensor,
                               .count = 1,
                               .grad_scale = 1,
                               .check = true,
                               .only_measures = true,
                               .verdict = found->data};
    const nd_first_order_kernels *kernels = nd_first_order_for(scratch->device);
    ND_TRY(nd_scratch_place(scratch, kernels->workspace(scratch->device, &task), ND_RESIDENT,
                            &workspace));
    ND_TRY(kernels->step(scratch->stream, &task, workspace->data));
    ND_TRY(nd_block_fetch(found, scratch->stream, 0, &verdict, sizeof verdict));
    *out = verdict.grad_norm;
    if (verdict.non_finite < 0) return nd_ok();
    return nd_fail(ND_NON_FINITE_GRADIENT, "grad holds NaN or an infinity");
}

static nd_status send_output(nd_scratch *scratch, const nd_spec *spec, const float *values,
                             nd_tensor *out)
{
    ND_TRY(nd_scratch_tensor(scratch, spec, out));
    return nd_block_send(out->block, scratch->stream, 0, values, out->block->bytes);
}

static nd_status run_clipping(nd_frame *frame)
{
    float history[ND_HISTORY_LENGTH];
    double norm;
    ND_TRY(take_history(frame, history));
    ND_TRY(measure_norm(frame->scratch, &frame->inputs[GRAD], &norm));
    const nd_clipping clipping = nd_clip_by_history(
        history, frame->arguments[STEP].integer, (int)frame->arguments[PERCENTILE].integer, norm);
    const float scalars[] = {clipping.factor, (float)norm, clipping.clip};
    for (size_t i = 0; i < ND_COUNT(scalars); i++)
        ND_TRY(send_output(frame->scratch, &(nd_spec){ND_F32}, &scalars[i], &frame->outputs[i]));
    return send_output(frame->scratch, &history_spec, history, &frame->outputs[ND_COUNT(scalars)]);
}

/* ---- The table ---- */

// clang-format off
const nd_op nd_stats_ops[] = {
    {.name = "estimate_quantiles",
     .doc = "Averages the quantiles of each whole chunk of 4,096 elements. If x is shorter, or its "
            "order puts that estimate off, it gives the exact quantiles.",
     .inputs = (const nd_port[]){{"x", "any shape; at least 256 elements, all finite"}, {0}},
     .arguments = (const nd_argument[]){
         {"num_quantiles", ND_ARGUMENT_INTEGER, {.integer = ND_MOST_QUANTILES}, 2,
          ND_MOST_QUANTILES, .doc = "fewer than 256 are picked evenly from the 256"},
         {"offset", ND_ARGUMENT_REAL, .min = 0, .max = 0.5, .absence = ND_INFERRED,
          .doc = "the share of x below the first quantile, and above the last; by default "
                 "0.5 / num_quantiles"},
         {0}},
     .outputs = (const nd_port[]){{"quantiles", "[num_quantiles], f32, ascending"}, {0}},
     .run = run_quantiles},
    {.name = "histogram_scatter_add",
     .doc = "Adds each values[i] to histogram[rows[i], columns[i]]. The order of the entries does "
            "not change a bit of the result.",
     .inputs = (const nd_port[]){
         {"histogram", "[rows, columns], taken as f32"},
         {"rows", "each entry's row: integers, shaped as values", .adapts = true},
         {"columns", "each entry's column, likewise", .adapts = true},
         {"values", "any shape"}, {0}},
     .arguments = (const nd_argument[]){{0}},
     .outputs = (const nd_port[]){{"histogram", "a copy of it in f32, with the sums added"}, {0}},
     .run = run_histogram},
    {.name = "percentile_clipping",
     .doc = "Records a gradient's norm among the last 100, and gives the factor that clips it to a "
            "percentile of them.",
     .inputs = (const nd_port[]){
         {"grad", "any shape; finite"},
         {"history", "[100], from the step before; step 1 needs none", .optional = true}, {0}},
     .arguments = (const nd_argument[]){
         {"step", ND_ARGUMENT_INTEGER, {.integer = 1}, 1, INFINITY, .absence = ND_INFERRED,
          .doc = "needed with a history; 1 starts a new one"},
         {"percentile", ND_ARGUMENT_INTEGER, {.integer = 5}, 0, ND_HISTORY_LENGTH - 1,
          .doc = "the rank of clip among the norms, from the smallest"},
         {0}},
     .outputs = (const nd_port[]){
         {"gnorm_scale", "what to multiply grad by: clip / grad_norm, or 1 if that is less"},
         {"grad_norm", "the Euclidean norm of grad"},
         {"clip", "the norm at the percentile"},
         {"history", "[100], f32: the squared norms, for the next step"}, {0}},
     .run = run_clipping},
    {0},
};
// clang-format on
