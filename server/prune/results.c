/* What a full window gives: pruned weights, the inverse's product with a vector, and its terms. */
#include <inttypes.h>
#include <stdio.h>

#include "kernels/prune/choose.h"
#include "kernels/prune/inverse.h"
#include "server/prune/pruner.h"

enum { DAMP, SPARSITY };
enum { WEIGHTS, MASK, SALIENCY, DIAGONAL };

/* One call on a full pruner. */
typedef struct {
    nd_scratch *scratch;
    nd_pruner *pruner;
    double damp;
} query;

static nd_status begin_query(nd_frame *frame, query *out)
{
    nd_pruner *pruner;
    ND_TRY(nd_pruner_enter(frame, &pruner));
    const nd_scalar damp = frame->arguments[DAMP];
    *out = (query){frame->scratch, pruner, damp.given ? damp.real : pruner->settings.damp};
    if (pruner->gradients == pruner->window.m) return nd_ok();
    return nd_fail(ND_CONFLICT,
                   "the pruner \"%s\" has %" PRId64 " of its %" PRId64
                   " gradients; send the rest first",
                   frame->subject, pruner->gradients, pruner->window.m);
}

static nd_status check_vector(const query *q, const char *name, const nd_spec *spec)
{
    ND_TRY(nd_pruner_check_floats(name, spec));
    return nd_pruner_check_size(name, spec, q->pruner->window.size);
}

/* The caller has set the task's goal and its arrays, and this sets the rest. */
static nd_status run_inverse(const query *q, nd_inverse_task task)
{
    nd_scratch *scratch = q->scratch;
    const nd_pruner_settings *settings = &q->pruner->settings;
    const size_t mark = nd_scratch_mark(scratch);
    nd_block *workspace;
    nd_check verdict = {0};
    ND_TRY(nd_check_begin_now(scratch, &verdict));
    task.window = q->pruner->window;
    task.damp = q->damp;
    task.dtype = settings->compensated ? ND_F64 : ND_F32;
    task.budget = settings->workspace;
    task.first_bad = verdict.first_bad;
    ND_TRY(nd_scratch_block(scratch, nd_inverse_workspace(scratch->device, &task), &workspace));
    ND_TRY(nd_inverse_run(scratch->stream, &task, workspace->data));

    int64_t bad;
    ND_TRY(nd_check_read(scratch, &verdict, &bad));
    nd_pruner_touch(q->pruner); /* the time that this took was no time unused */
    if (bad < 0) return nd_scratch_rewind(scratch, mark);
    char where[48] = "";
    if (task.goal != ND_INVERSE_TERMS)
        snprintf(where, sizeof where, " in block %" PRId64, bad / task.window.block);
    return nd_fail(ND_NOT_POSITIVE_DEFINITE,
                   "the inverse Fisher matrix is lost to rounding or overflow%s, because damp = %g "
                   "is too small beside the gradients; raise damp%s",
                   where, q->damp,
                   settings->compensated ? "" : ", or define the pruner with compensated");
}

/* Runs a pass over a vector. fault says what is wrong with an element that it finds bad. */
static nd_status run_checked(const query *q, nd_pass pass, const char *fault)
{
    nd_check verdict = {0};
    int64_t bad;
    ND_TRY(nd_check_begin_now(q->scratch, &verdict));
    pass.blocks = pass.rows = 1;
    pass.columns = q->pruner->window.size;
    pass.first_bad = verdict.first_bad;
    ND_TRY(nd_pass_run(q->scratch->stream, &pass));
    ND_TRY(nd_check_read(q->scratch, &verdict, &bad));
    if (bad < 0) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "element %" PRId64 " of %s", bad, fault);
}

/* ---- Pruning ---- */

static nd_status prepare_surgery(const query *q, nd_frame *frame, nd_surgery_pass *out)
{
    const nd_spec *spec = &frame->inputs[0].tensor.spec;
    void *shift;
    ND_TRY(check_vector(q, "weights", spec));
    ND_TRY(nd_plan_output(frame, WEIGHTS, spec->dtype, &spec->shape));
    ND_TRY(nd_plan_output(frame, MASK, ND_BOOL, &spec->shape));
    ND_TRY(nd_plan_output(frame, SALIENCY, ND_F32, &spec->shape));
    ND_TRY(nd_plan_output(frame, DIAGONAL, ND_F32, &spec->shape));
    ND_TRY(nd_make_outputs(frame));
    ND_TRY(nd_borrow(frame, nd_input_count(frame, 0) * sizeof(float), &shift));
    *out = (nd_surgery_pass){.dtype = spec->dtype,
                             .weights = nd_input_data(frame, 0),
                             .mask = nd_pruner_mask(q->pruner),
                             .diagonal = nd_output_data(frame, DIAGONAL),
                             .saliency = nd_output_data(frame, SALIENCY),
                             .shift = shift,
                             .new_mask = nd_output_data(frame, MASK),
                             .new_weights = nd_output_data(frame, WEIGHTS)};
    return nd_ok();
}

/* The most weights whose share is within sparsity. Rounding the product down would not do, since in
 * f64 0.29 * 100 is below 29. */
static int64_t count_gone(double sparsity, int64_t size)
{
    const int64_t nearest = llround(sparsity * (double)size);
    return nearest - ((double)nearest / (double)size > sparsity);
}

static nd_status drop_least_salient(const query *q, double sparsity, nd_surgery_pass *surgery)
{
    const int64_t size = q->pruner->window.size;
    nd_block *counts;
    ND_TRY(nd_scratch_block(q->scratch, ND_DIGITS * sizeof(uint64_t), &counts));
    const nd_choice choice = {size, surgery->saliency, surgery->mask,
                              size - count_gone(sparsity, size), counts->data};
    ND_TRY(nd_choose(q->scratch->stream, &choice, &surgery->cut));
    return nd_pass_run(q->scratch->stream,
                       &(nd_pass){ND_PASS_DROP, 1, 1, size, .surgery = *surgery});
}

static nd_status prune(nd_frame *frame)
{
    query q;
    nd_surgery_pass surgery;
    ND_TRY(begin_query(frame, &q));
    ND_TRY(prepare_surgery(&q, frame, &surgery));
    float *diagonal = nd_output_data(frame, DIAGONAL);
    ND_TRY(run_inverse(&q, (nd_inverse_task){ND_INVERSE_DIAGONAL, .x = diagonal}));
    ND_TRY(
        run_checked(&q, (nd_pass){ND_PASS_SALIENCY, .surgery = surgery}, "weights is not finite"));
    ND_TRY(drop_least_salient(&q, frame->arguments[SPARSITY].real, &surgery));
    if (surgery.cut.takes_any)
        ND_TRY(run_inverse(&q, (nd_inverse_task){ND_INVERSE_SOLVE, .x = surgery.shift}));
    return run_checked(&q, (nd_pass){ND_PASS_CORRECT, .surgery = surgery},
                       "the corrected weights overflows their dtype");
}

/* ---- The inverse itself ---- */

static nd_status solve(nd_frame *frame)
{
    query q;
    const nd_tensor *b = &frame->inputs[0].tensor;
    ND_TRY(begin_query(frame, &q));
    ND_TRY(check_vector(&q, "b", &b->spec));
    ND_TRY(nd_plan_output(frame, 0, ND_F32, &b->spec.shape));
    ND_TRY(nd_make_outputs(frame));
    float *x = nd_output_data(frame, 0);
    const nd_scale_pass copy = {ND_F32, b->spec.dtype, 1, x, nd_tensor_data(b)};
    ND_TRY(run_checked(&q, (nd_pass){ND_PASS_SCALE, .scale = copy}, "b is not finite as an f32"));
    return run_inverse(&q, (nd_inverse_task){ND_INVERSE_SOLVE, .needs_damping = true, .x = x});
}

static nd_status terms(nd_frame *frame)
{
    query q;
    ND_TRY(begin_query(frame, &q));
    const nd_gradients *window = &q.pruner->window;
    /* A matrix of order m for each block, however short, is out of all proportion to the window. */
    ND_TRY(nd_check_work("the terms, of m^3 for each block,",
                         pow((double)window->m, 3) * (double)nd_gradient_blocks(window)));
    ND_TRY(nd_plan_output(frame, 0, ND_F32, &(nd_shape){2, {window->m, window->size}}));
    ND_TRY(
        nd_plan_output(frame, 1, ND_F32, &(nd_shape){2, {window->m, nd_gradient_blocks(window)}}));
    ND_TRY(nd_make_outputs(frame));
    return run_inverse(&q, (nd_inverse_task){ND_INVERSE_TERMS, .v = nd_output_data(frame, 0),
                                             .q = nd_output_data(frame, 1)});
}

// clang-format off
#define DAMP_ARGUMENT [DAMP] = {ND_DAMP_ROW, .absence = ND_INFERRED}

const nd_op nd_pruner_prune_op = {
    .doc = "Drops the weights of least saliency, and corrects the rest.",
    .inputs = (const nd_port[]){{"weights"}, {0}},
    .arguments = (const nd_argument[]){
        DAMP_ARGUMENT,
        [SPARSITY] = {"sparsity", ND_ARGUMENT_REAL, .max = 1, .absence = ND_REQUIRED,
                      .doc = "the share of all weights that is to be gone, from 0 to 1"},
        {0}},
    .outputs = (const nd_port[]){[WEIGHTS] = {"weights"}, [MASK] = {"mask"},
                                 [SALIENCY] = {"saliency"}, [DIAGONAL] = {"diagonal"}, {0}},
    .enqueue = prune,
};

const nd_op nd_pruner_solve_op = {
    .doc = "Multiplies by the inverse of the Fisher matrix.",
    .inputs = (const nd_port[]){{"b"}, {0}},
    .arguments = (const nd_argument[]){DAMP_ARGUMENT, {0}},
    .outputs = (const nd_port[]){{"x"}, {0}},
    .enqueue = solve,
};

const nd_op nd_pruner_terms_op = {
    .doc = "Gives the rank-one terms of that inverse.",
    .inputs = (const nd_port[]){{0}},
    .arguments = (const nd_argument[]){DAMP_ARGUMENT, {0}},
    .outputs = (const nd_port[]){{"v"}, {"q"}, {0}},
    .enqueue = terms,
};
// clang-format on
