/* The linear-algebra ops: Cholesky factorization, and what a factor gives. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "server/ops/factorize.h"
#include "server/ops/op.h"

/* Every op's first input is its matrices, and its first argument, if it has any, is upper. */
enum { MATRICES, RIGHT_SIDES };
enum { UPPER, CHECK, JITTER, TRIES, PRECISION };
enum { TRANSPOSE = 1 };
enum { RESULT, INFO, JITTER_USED };
enum { FULL, FAST };

/* ---- Shapes and dtypes ---- */

static nd_dtype widened(nd_dtype dtype)
{
    return nd_dtype_is_float(dtype) && dtype != ND_F64 ? ND_F32 : ND_F64;
}

static nd_shape batch_shape(const nd_frame *frame)
{
    const nd_shape *shape = &frame->inputs[MATRICES].tensor.spec.shape;
    return nd_shape_prefix(shape, shape->rank - 2);
}

/* Checks the first input and brings it to the dtype that the op computes in. */
static nd_status take_matrices(nd_frame *frame, const char *name, nd_matrices *out)
{
    const nd_spec *spec = &frame->inputs[MATRICES].tensor.spec;
    const nd_shape *shape = &spec->shape;
    if (shape->rank < 2 || shape->dims[shape->rank - 1] != shape->dims[shape->rank - 2])
        return nd_fail(ND_BAD_ARGUMENT,
                       "%s must be square matrices, [..., n, n], but its shape is %s", name,
                       nd_shape_show(shape).text);

    const nd_shape batch = batch_shape(frame);
    *out = (nd_matrices){widened(spec->dtype), nd_shape_count(&batch), shape->dims[shape->rank - 1],
                         frame->arguments[UPPER].flag};
    const nd_value *b = &frame->inputs[RIGHT_SIDES];
    if (b->tensor.block && !b->untyped && widened(b->tensor.spec.dtype) == ND_F64)
        out->dtype = ND_F64;
    return nd_value_convert(&frame->inputs[MATRICES], out->dtype, frame->scratch);
}

/* Checks b against the matrices, converts it, and fills in the sizes of the task. */
static nd_status take_right_sides(nd_frame *frame, const char *name, const nd_matrices *matrices,
                                  nd_solve_task *out)
{
    nd_value *b = &frame->inputs[RIGHT_SIDES];
    const nd_shape *shape = &b->tensor.spec.shape;
    const nd_shape matrix_batch = batch_shape(frame);
    const bool vectors = shape->rank == matrix_batch.rank + 1;
    const int row_axis = shape->rank - (vectors ? 1 : 2);
    const nd_shape batch = nd_shape_prefix(shape, ND_MAX(row_axis, 0));
    const bool batches_agree = matrix_batch.rank == 0 || nd_shape_equal(&batch, &matrix_batch);
    if (row_axis < 0 || shape->dims[row_axis] != matrices->n || !batches_agree)
        return nd_fail(
            ND_BAD_ARGUMENT,
            "b has shape %s, which does not fit %s of shape %s: it must be [..., %" PRId64
            "] or [..., %" PRId64 ", k], with the same batch dimensions",
            nd_shape_show(shape).text, name,
            nd_shape_show(&frame->inputs[MATRICES].tensor.spec.shape).text, matrices->n,
            matrices->n);

    *out = (nd_solve_task){.matrices = *matrices,
                           .columns = vectors ? 1 : shape->dims[shape->rank - 1],
                           .shared_factor = batch.rank > matrix_batch.rank};
    out->matrices.batch = nd_shape_count(&batch);
    nd_status st = nd_value_convert(b, matrices->dtype, frame->scratch);
    nd_status_locate(&st, "b");
    return st;
}

/* ---- Factorizing ---- */

static nd_status refuse_failure(const nd_factor_plan *plan, const nd_factorization *result)
{
    char which[96] = "the matrix", remedy[96] = "jitter may help one that nearly is";
    if (plan->matrices.batch > 1)
        snprintf(which, sizeof which, "matrix %" PRId64 " of %" PRId64, result->first_failed,
                 plan->matrices.batch);
    if (result->largest_jitter > 0)
        snprintf(remedy, sizeof remedy, "a jitter of %g did not help", result->largest_jitter);
    nd_status st = nd_fail(ND_NOT_POSITIVE_DEFINITE,
                           "%s is not positive definite: the pivot of its leading minor of order "
                           "%d is not a finite positive number (%" PRId64 " failed in all); %s, "
                           "and check=false gives info for each matrix instead",
                           which, result->minor, result->failed, remedy);
    nd_status_add_detail(&st, "index", result->first_failed);
    nd_status_add_detail(&st, "minor", result->minor);
    nd_status_add_detail(&st, "failed", result->failed);
    return st;
}

static nd_status factorize(nd_frame *frame, const nd_matrices *matrices)
{
    const nd_scalar *arguments = frame->arguments;
    const nd_factor_plan plan = {*matrices, arguments[PRECISION].choice == FAST,
                                 arguments[JITTER].real, (int)arguments[TRIES].integer};
    nd_factorization result;
    ND_TRY(nd_factorize(frame->scratch, &plan, &frame->inputs[MATRICES], &result));
    if (result.failed > 0 && arguments[CHECK].flag) return refuse_failure(&plan, &result);

    frame->outputs[RESULT] = result.factor;
    frame->outputs[INFO] = result.info;
    frame->outputs[JITTER_USED] = result.jitter;
    frame->notes[0] = (nd_note){"Failed", (double)result.failed};
    frame->notes[1] = (nd_note){"Jitter", result.largest_jitter};
    return nd_ok();
}

static nd_status run_cholesky(nd_frame *frame)
{
    nd_matrices matrices;
    ND_TRY(take_matrices(frame, "a", &matrices));
    return factorize(frame, &matrices);
}

/* ---- Using a factor ---- */

static nd_status solve(nd_frame *frame, nd_solve_task task, nd_solve_kind kind,
                       const nd_tensor *factor)
{
    nd_scratch *scratch = frame->scratch;
    const nd_tensor *b = &frame->inputs[RIGHT_SIDES].tensor;
    nd_tensor *x = &frame->outputs[RESULT];
    ND_TRY(nd_scratch_tensor(scratch, &b->spec, x));
    if (x->block->bytes == 0) return nd_ok();

    task.kind = kind;
    task.factor = factor->block->data;
    task.b = b->block->data;
    task.x = x->block->data;
    const nd_cholesky_kernels *kernels = nd_cholesky_for(scratch->device);
    nd_block *workspace;
    ND_TRY(nd_scratch_block(scratch, kernels->solve_workspace(scratch->device, &task), &workspace));
    return kernels->solve(scratch->stream, &task, workspace->data);
}

static nd_status solve_with_factor(nd_frame *frame, nd_solve_kind kind)
{
    nd_matrices matrices;
    nd_solve_task task;
    ND_TRY(take_matrices(frame, "factor", &matrices));
    ND_TRY(take_right_sides(frame, "factor", &matrices, &task));
    return solve(frame, task, kind, &frame->inputs[MATRICES].tensor);
}

static nd_status run_cholesky_solve(nd_frame *frame)
{
    return solve_with_factor(frame, ND_SOLVE_CHOLESKY);
}

static nd_status run_triangular_solve(nd_frame *frame)
{
    const bool transpose = frame->arguments[TRANSPOSE].flag;
    return solve_with_factor(frame, transpose ? ND_SOLVE_TRANSPOSED : ND_SOLVE_FACTOR);
}

static nd_status run_spd_solve(nd_frame *frame)
{
    nd_matrices matrices;
    nd_solve_task task;
    ND_TRY(take_matrices(frame, "a", &matrices));
    ND_TRY(take_right_sides(frame, "a", &matrices, &task));
    ND_TRY(factorize(frame, &matrices));
    const nd_tensor factor = frame->outputs[RESULT]; /* x takes its place */
    return solve(frame, task, ND_SOLVE_CHOLESKY, &factor);
}

static nd_status run_inverse(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    const nd_tensor *factor = &frame->inputs[MATRICES].tensor;
    nd_tensor *inverse = &frame->outputs[RESULT];
    nd_matrices matrices;
    ND_TRY(take_matrices(frame, "factor", &matrices));
    ND_TRY(nd_scratch_tensor(scratch, &factor->spec, inverse));
    if (inverse->block->bytes == 0) return nd_ok();

    const nd_cholesky_kernels *kernels = nd_cholesky_for(scratch->device);
    nd_block *workspace;
    ND_TRY(nd_scratch_block(scratch, kernels->invert_workspace(scratch->device, &matrices),
                            &workspace));
    return kernels->invert(scratch->stream, &matrices, factor->block->data, inverse->block->data,
                           workspace->data);
}

static nd_status run_logdet(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    nd_tensor *logdet = &frame->outputs[RESULT];
    nd_matrices matrices;
    ND_TRY(take_matrices(frame, "factor", &matrices));
    ND_TRY(nd_scratch_tensor(scratch, &(nd_spec){matrices.dtype, batch_shape(frame)}, logdet));
    return nd_cholesky_for(scratch->device)
        ->logdet(scratch->stream, &matrices, frame->inputs[MATRICES].tensor.block->data,
                 logdet->block->data);
}

/* ---- The table ---- */

// clang-format off
#define A_INPUT {"a", "[..., n, n], symmetric positive definite; one triangle is read"}
#define FACTOR_INPUT {"factor", "[..., n, n], triangular; one triangle is read"}
#define B_INPUT {"b", "[..., n, k], or [..., n] for one right-hand side", .adapts = true}
#define X_OUTPUT {"x", "the solution, shaped like b"}
#define VERDICT_OUTPUTS \
    {"info", "[...]: 0, or the order of the first leading minor that is not positive definite"}, \
    {"jitter", "[...]: what was added to each diagonal; only with jitter above 0", .optional = true}
#define UPPER_ARGUMENT \
    {"upper", ND_ARGUMENT_BOOL, .doc = "use the upper triangle, with A = U^T U, not A = L L^T"}

static const nd_argument factor_arguments[] = {
    UPPER_ARGUMENT,
    {"check", ND_ARGUMENT_BOOL, {.flag = true},
     .doc = "fail if any matrix does; otherwise that matrix's results are NaN"},
    {"jitter", ND_ARGUMENT_REAL, .max = INFINITY,
     .doc = "retry k of a matrix that fails adds jitter * 10^(k-1) to its diagonal"},
    {"tries", ND_ARGUMENT_INTEGER, {.integer = 3}, .max = 10,
     .doc = "how many retries jitter gets"},
    {"precision", ND_ARGUMENT_CHOICE, .choices = (const char *const[]){"full", "fast", NULL},
     .doc = "fast allows a relative residual of 1e-3 in f32"},
    {0},
};

const nd_op nd_linalg_ops[] = {
    {.name = "cholesky",
     .doc = "Factors each matrix.",
     .inputs = (const nd_port[]){A_INPUT, {0}},
     .arguments = factor_arguments,
     .outputs = (const nd_port[]){{"factor", "[..., n, n]; the other triangle is zero"},
                                  VERDICT_OUTPUTS, {0}},
     .run = run_cholesky},
    {.name = "cholesky_solve",
     .doc = "Solves A x = b, given the factor of A.",
     .inputs = (const nd_port[]){FACTOR_INPUT, B_INPUT, {0}},
     .arguments = (const nd_argument[]){UPPER_ARGUMENT, {0}},
     .outputs = (const nd_port[]){X_OUTPUT, {0}},
     .run = run_cholesky_solve},
    {.name = "spd_solve",
     .doc = "Factors each matrix and solves A x = b.",
     .inputs = (const nd_port[]){A_INPUT, B_INPUT, {0}},
     .arguments = factor_arguments,
     .outputs = (const nd_port[]){X_OUTPUT, VERDICT_OUTPUTS, {0}},
     .run = run_spd_solve},
    {.name = "triangular_solve",
     .doc = "Solves T x = b for a triangular T.",
     .inputs = (const nd_port[]){FACTOR_INPUT, B_INPUT, {0}},
     .arguments = (const nd_argument[]){
         UPPER_ARGUMENT, {"transpose", ND_ARGUMENT_BOOL, .doc = "solve T^T x = b"}, {0}},
     .outputs = (const nd_port[]){X_OUTPUT, {0}},
     .run = run_triangular_solve},
    {.name = "cholesky_inverse",
     .doc = "Inverts A, given its factor.",
     .inputs = (const nd_port[]){FACTOR_INPUT, {0}},
     .arguments = (const nd_argument[]){UPPER_ARGUMENT, {0}},
     .outputs = (const nd_port[]){{"inverse", "[..., n, n], symmetric"}, {0}},
     .run = run_inverse},
    {.name = "cholesky_logdet",
     .doc = "The natural logarithm of the determinant of A, given its factor.",
     .inputs = (const nd_port[]){FACTOR_INPUT, {0}},
     .arguments = (const nd_argument[]){{0}},
     .outputs = (const nd_port[]){{"logdet", "[...]"}, {0}},
     .run = run_logdet},
    {0},
};
// clang-format on
