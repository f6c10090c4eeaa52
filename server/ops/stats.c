/* The ops that sum a tensor up: its quantiles, a histogram, and the clipping of a gradient. */
#include <inttypes.h>
#include <stdio.h>

#include "kernels/optim/first_order/first_order.h"
#include "kernels/stats/stats.h"
#include "server/ops/families.h"

/* ---- Quantiles ---- */

enum { NUM_QUANTILES, OFFSET };
enum { MULTIPLY_ADDS_TO_SORT = 32 }; /* what sorting costs for each element */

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

static nd_status estimate_by_chunks(nd_frame *frame, const quantile_levels *levels)
{
    nd_quantiles_task task = {nd_input_dtype(frame, 0), nd_input_count(frame, 0),
                              nd_input_data(frame, 0), levels->wanted,
                              .quantiles = nd_output_data(frame, 0)};
    for (int j = 0; j < task.wanted; j++)
        task.ranks[j] = (uint16_t)rank_at(levels->shares[j], nd_chunk_length(task.count));
    nd_block *partials;
    nd_check finite;
    ND_TRY(nd_scratch_block(
        frame->scratch, sizeof(double) * nd_partial_count(task.count) * task.wanted, &partials));
    ND_TRY(nd_check_input(frame, 0, &finite, "and quantiles take finite values"));
    task.partials = partials->data;
    task.first_bad = finite.first_bad;
    ND_TRY(nd_stats_for(frame->device)->quantiles(frame->stream, &task));
    return nd_check_end(frame->scratch, &finite);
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

static nd_status plan_quantiles(nd_frame *frame)
{
    const int64_t count = nd_input_count(frame, 0);
    if (count < ND_MOST_QUANTILES)
        return nd_fail(ND_BAD_ARGUMENT, "x has %" PRId64 " elements, and an estimate takes %d",
                       count, ND_MOST_QUANTILES);
    frame->waits = count > ND_QUANTILE_CHUNK; /* The quantiles of one chunk are exact. */
    frame->multiply_adds = MULTIPLY_ADDS_TO_SORT * (double)count;
    return nd_plan_vector(frame, 0, ND_F32, frame->arguments[NUM_QUANTILES].integer);
}

static nd_status enqueue_quantiles(nd_frame *frame)
{
    const quantile_levels levels = choose_levels(frame->arguments);
    ND_TRY(estimate_by_chunks(frame, &levels));
    if (!frame->waits) return nd_ok();

    ranking r = {frame->scratch, &frame->inputs[0].tensor, &levels};
    bool good;
    ND_TRY(nd_scratch_place(frame->scratch, sizeof(uint64_t) * ND_BINS, ND_RESIDENT, &r.bins));
    ND_TRY(judge_estimates(&r, frame->outputs[0].block, &good));
    return good ? nd_ok() : select_exactly(&r, frame->outputs[0].block);
}

/* ---- The histogram ---- */

enum { HISTOGRAM, ROWS, COLUMNS, VALUES };

static nd_status plan_histogram(nd_frame *frame)
{
    const nd_shape *cells = nd_input_shape(frame, HISTOGRAM),
                   *values = nd_input_shape(frame, VALUES);
    if (cells->rank != 2)
        return nd_fail(ND_BAD_ARGUMENT, "histogram must be a matrix, not of shape %s",
                       nd_shape_show(cells).text);
    for (int i = ROWS; i <= COLUMNS; i++)
        if (!nd_shape_equal(nd_input_shape(frame, i), values))
            return nd_fail(ND_BAD_ARGUMENT, "%s has shape %s, but values has %s",
                           frame->op->inputs[i].name, nd_shape_show(nd_input_shape(frame, i)).text,
                           nd_shape_show(values).text);
    return nd_plan_output(frame, 0, ND_F32, cells);
}

static nd_status begin_axis(nd_frame *frame, int input, nd_check *check, nd_axis *out)
{
    const int64_t bound = nd_input_shape(frame, HISTOGRAM)->dims[input - ROWS];
    ND_TRY(nd_check_input(frame, input, check, "outside the histogram's %" PRId64 " %s", bound,
                          frame->op->inputs[input].name));
    *out = (nd_axis){nd_input_dtype(frame, input), nd_input_data(frame, input), bound,
                     check->first_bad};
    return nd_ok();
}

static nd_status enqueue_histogram(nd_frame *frame)
{
    nd_histogram_task task = {.count = nd_input_count(frame, VALUES),
                              .dtype = nd_input_dtype(frame, VALUES),
                              .values = nd_input_data(frame, VALUES)};
    ND_TRY(nd_output_from(frame, 0, HISTOGRAM));
    if (task.count == 0) return nd_ok();

    const int64_t cells = nd_input_count(frame, HISTOGRAM);
    nd_check rows, columns;
    void *scales, *sums;
    ND_TRY(nd_borrow_zeros(frame, cells * sizeof *task.scales, &scales));
    ND_TRY(nd_borrow_zeros(frame, cells * sizeof *task.sums, &sums));
    ND_TRY(begin_axis(frame, ROWS, &rows, &task.rows));
    ND_TRY(begin_axis(frame, COLUMNS, &columns, &task.columns));
    task.bits = nd_fixed_bits(task.count);
    task.scales = scales;
    task.sums = sums;
    task.cells = nd_output_data(frame, 0);
    ND_TRY(nd_stats_for(frame->device)->histogram(frame->stream, &task));
    ND_TRY(nd_check_end(frame->scratch, &rows));
    return nd_check_end(frame->scratch, &columns);
}

/* ---- Percentile clipping: the device measures, and the host does the little that is left ---- */

enum { GRAD, HISTORY };
enum { STEP, PERCENTILE };
enum { SCALAR_OUTPUTS = 3 };

static nd_status plan_clipping(nd_frame *frame)
{
    const nd_scalar *step = &frame->arguments[STEP];
    const nd_shape *given = nd_input_shape(frame, HISTORY), history = {1, {ND_HISTORY_LENGTH}};
    /* Either slip would quietly start the history again. */
    if (nd_is_given(frame, HISTORY) && !step->given)
        return nd_fail(ND_BAD_ARGUMENT, "a history needs the argument step, counted from 1");
    if (step->integer > 1 && !nd_is_given(frame, HISTORY))
        return nd_fail(ND_BAD_ARGUMENT,
                       "step %" PRId64 " needs the history that the step before gave",
                       step->integer);
    if (step->integer > 1 && !nd_shape_equal(given, &history))
        return nd_fail(ND_BAD_ARGUMENT, "history must have shape [%d], not %s", ND_HISTORY_LENGTH,
                       nd_shape_show(given).text);
    if (step->integer > 1) nd_want(frame, HISTORY, ND_F32);
    frame->waits = true;
    for (int i = 0; i < SCALAR_OUTPUTS; i++)
        ND_TRY(nd_plan_output(frame, i, ND_F32, &(nd_shape){0}));
    return nd_plan_output(frame, SCALAR_OUTPUTS, ND_F32, &history);
}

static nd_status fetch_history(nd_frame *frame, float *out)
{
    const nd_tensor *given = &frame->inputs[HISTORY].tensor;
    ND_TRY(nd_block_fetch(given->block, frame->stream, given->offset, out,
                          nd_spec_bytes(&given->spec)));
    for (int i = 0; i < ND_HISTORY_LENGTH; i++)
        if (!(out[i] >= 0))
            return nd_fail(ND_BAD_ARGUMENT, "history: element %d is %g, which is no squared norm",
                           i, out[i]);
    return nd_ok();
}

static nd_status measure_norm(nd_frame *frame, double *out)
{
    nd_block *found;
    nd_step_verdict verdict;
    void *workspace;
    ND_TRY(nd_scratch_place(frame->scratch, sizeof verdict, ND_RESIDENT, &found));
    const nd_step_tensor tensor = {.count = nd_input_count(frame, GRAD),
                                   .grad_dtype = nd_input_dtype(frame, GRAD),
                                   .grad = nd_input_data(frame, GRAD),
                                   .step = 1};
    const nd_step_task task = {.tensors = &tensor,
                               .count = 1,
                               .grad_scale = 1,
                               .check = true,
                               .only_measures = true,
                               .verdict = found->data};
    const nd_first_order_kernels *kernels = nd_first_order_for(frame->device);
    ND_TRY(nd_borrow(frame, kernels->workspace(frame->device, &task), &workspace));
    ND_TRY(kernels->step(frame->stream, &task, workspace));
    ND_TRY(nd_block_fetch(found, frame->stream, 0, &verdict, sizeof verdict));
    *out = verdict.grad_norm;
    if (verdict.non_finite < 0) return nd_ok();
    return nd_fail(ND_NON_FINITE_GRADIENT, "grad holds NaN or an infinity");
}

static nd_status enqueue_clipping(nd_frame *frame)
{
    const int64_t step = frame->arguments[STEP].integer;
    float history[ND_HISTORY_LENGTH];
    double norm;
    if (step > 1) ND_TRY(fetch_history(frame, history));
    ND_TRY(measure_norm(frame, &norm));
    const nd_clipping clipping =
        nd_clip_by_history(history, step, (int)frame->arguments[PERCENTILE].integer, norm);
    const float scalars[SCALAR_OUTPUTS] = {clipping.factor, (float)norm, clipping.clip};
    for (int i = 0; i < SCALAR_OUTPUTS; i++)
        ND_TRY(nd_output_set(frame, i, &scalars[i]));
    return nd_output_set(frame, SCALAR_OUTPUTS, history);
}

/* ---- The table ---- */

// clang-format off
const nd_op nd_stats_ops[] = {
    {.name = "estimate_quantiles",
     .doc = "Averages the quantiles of each whole chunk of 4,096 elements. If x is shorter, or its "
            "order puts that estimate off, it gives the exact quantiles.",
     .inputs = (const nd_port[]){
         {"x", "any shape; at least 256 elements, all finite", ND_FLOATS}, {0}},
     .arguments = (const nd_argument[]){
         {"num_quantiles", ND_ARGUMENT_INTEGER, {.integer = ND_MOST_QUANTILES}, 2,
          ND_MOST_QUANTILES, .doc = "fewer than 256 are picked evenly from the 256"},
         {"offset", ND_ARGUMENT_REAL, .min = 0, .max = 0.5, .absence = ND_INFERRED,
          .doc = "the share of x below the first quantile, and above the last; by default "
                 "0.5 / num_quantiles"},
         {0}},
     .outputs = (const nd_port[]){{"quantiles", "[num_quantiles], f32, ascending"}, {0}},
     .plan = plan_quantiles, .enqueue = enqueue_quantiles},
    {.name = "histogram_scatter_add",
     .doc = "Adds each values[i] to histogram[rows[i], columns[i]]. The order of the entries does "
            "not change a bit of the result.",
     .inputs = (const nd_port[]){
         {"histogram", "[rows, columns], taken as f32", ND_ONLY_F32},
         {"rows", "each entry's row: integers, shaped as values", ND_INTEGERS, .adapts = true},
         {"columns", "each entry's column, likewise", ND_INTEGERS, .adapts = true},
         {"values", "any shape", ND_FLOATS}, {0}},
     .arguments = (const nd_argument[]){{0}},
     .outputs = (const nd_port[]){
         {"histogram", "a copy of it in f32, with the sums added", .in_place = true}, {0}},
     .plan = plan_histogram, .enqueue = enqueue_histogram},
    {.name = "percentile_clipping",
     .doc = "Records a gradient's norm among the last 100, and gives the factor that clips it to a "
            "percentile of them.",
     .inputs = (const nd_port[]){
         {"grad", "any shape; finite", ND_FLOATS},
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
     .plan = plan_clipping, .enqueue = enqueue_clipping},
    {0},
};
// clang-format on
