/* The linear-algebra ops: Cholesky factorization, and what a factor gives. */
#include <inttypes.h>
#include <math.h>

#include "server/engine/op.h"
#include "server/ops/cholesky/checks.h"

/* Every op's first input is its matrices, and its first arguments are upper and check. */
enum { MATRICES, RIGHT_SIDES };
enum { UPPER, CHECK, JITTER, TRIES, PRECISION };
enum { TRANSPOSE = CHECK + 1 };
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
static nd_status take_matrices(nd_frame *frame, const char *name, nd_matrix_input *out)
{
    const nd_spec *spec = &frame->inputs[MATRICES].tensor.spec;
    const nd_shape *shape = &spec->shape;
    if (shape->rank < 2 || shape->dims[shape->rank - 1] != shape->dims[shape->rank - 2])
        return nd_fail(ND_BAD_ARGUMENT,
                       "%s must be square matrices, [..., n, n], but its shape is %s", name,
                       nd_shape_show(shape).text);

    const nd_shape batch = batch_shape(frame);
    const nd_dtype own = widened(spec->dtype);
    const nd_value *b = &frame->inputs[RIGHT_SIDES];
    const bool wide_b = b->tensor.block && !b->untyped && widened(b->tensor.spec.dtype) == ND_F64;
    *out =
        (nd_matrix_input){.matrices = {wide_b ? ND_F64 : own, nd_shape_count(&batch),
                                       shape->dims[shape->rank - 1], frame->arguments[UPPER].flag},
                          .value = &frame->inputs[MATRICES],
                          .singular_limit = nd_singular_limit(own),
                          .check = frame->arguments[CHECK].flag,
                          .triangle_named = frame->arguments[UPPER].given};
    return nd_value_convert(&frame->inputs[MATRICES], out->matrices.dtype, frame->scratch);
}

/* Checks b against the matrices, converts it and makes x. The task then lacks only its factor. */
static nd_status take_right_sides(nd_frame *frame, const char *name, const nd_matrices *matrices,
                                  nd_solve_kind kind, nd_solve_task *out)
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

    nd_status st = nd_value_convert(b, matrices->dtype, frame->scratch);
    nd_status_locate(&st, "b");
    ND_TRY(st);
    nd_tensor *x = &frame->outputs[RESULT];
    ND_TRY(nd_scratch_tensor(frame->scratch, &b->tensor.spec, x));
    *out = (nd_solve_task){.matrices = *matrices,
                           .kind = kind,
                           .columns = vectors ? 1 : shape->dims[shape->rank - 1],
                           .shared_factor = batch.rank > matrix_batch.rank,
                           .b = nd_tensor_data(&b->tensor),
                           .x = nd_tensor_data(x)};
    out->matrices.batch = nd_shape_count(&batch);
    return nd_ok();
}

/* ---- Factorizing ---- */

/* Sets every output but the first. solve is as in nd_factor_plan. */
static nd_status factorize(nd_frame *frame, const nd_matrix_input *a, const nd_solve_task *solve,
                           nd_factorization *out)
{
    const nd_scalar *arguments = frame->arguments;
    const bool fast = arguments[PRECISION].choice == FAST &&
                      nd_cholesky_for(frame->scratch->device)->has_fast_variant(&a->matrices);
    const nd_factor_plan plan = {a->matrices, fast, arguments[JITTER].real,
                                 (int)arguments[TRIES].integer, .solve = solve};
    ND_TRY(nd_factorize_checked(frame->scratch, a, plan, out));

    frame->outputs[INFO] = out->info;
    frame->outputs[JITTER_USED] = out->jitter;
    frame->notes[0] = (nd_note){"Failed", (double)out->failures.count};
    frame->notes[1] = (nd_note){"Jitter", out->largest_jitter};
    return nd_ok();
}

static nd_status run_cholesky(nd_frame *frame)
{
    nd_matrix_input a;
    nd_factorization result;
    ND_TRY(take_matrices(frame, "a", &a));
    ND_TRY(factorize(frame, &a, NULL, &result));
    frame->outputs[RESULT] = result.factor;
    return nd_ok();
}

/* ---- Using a factor ---- */

static nd_status solve(nd_scratch *scratch, const nd_solve_task *task)
{
    const nd_cholesky_kernels *kernels = nd_cholesky_for(scratch->device);
    nd_block *workspace;
    ND_TRY(nd_scratch_block(scratch, kernels->solve_workspace(scratch->device, task), &workspace));
    return kernels->solve(scratch->stream, task, workspace->data);
}

static nd_status solve_with_factor(nd_frame *frame, nd_solve_kind kind)
{
    const nd_factor_use use = kind == ND_SOLVE_CHOLESKY ? ND_AS_FACTOR : ND_AS_TRIANGLE;
    nd_matrix_input factor;
    nd_solve_task task;
    nd_factor_check check;
    ND_TRY(take_matrices(frame, "factor", &factor));
    ND_TRY(take_right_sides(frame, "factor", &factor.matrices, kind, &task));
    task.factor = nd_tensor_data(&factor.value->tensor);
    ND_TRY(nd_factor_check_begin(frame->scratch, &factor, use, &task, &check));
    if (!check.probes) ND_TRY(solve(frame->scratch, &task));
    return nd_factor_check_finish(frame->scratch, &check);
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
    nd_matrix_input a;
    nd_solve_task task;
    nd_factorization result;
    ND_TRY(take_matrices(frame, "a", &a));
    ND_TRY(take_right_sides(frame, "a", &a.matrices, ND_SOLVE_CHOLESKY, &task));
    ND_TRY(factorize(frame, &a, &task, &result));
    task.factor = nd_tensor_data(&result.factor);
    return result.solved ? nd_ok() : solve(frame->scratch, &task);
}

static nd_status invert(nd_frame *frame, const nd_matrices *matrices, const nd_tensor *factor)
{
    nd_scratch *scratch = frame->scratch;
    nd_tensor *inverse = &frame->outputs[RESULT];
    ND_TRY(nd_scratch_tensor(scratch, &factor->spec, inverse));
    if (inverse->block->bytes == 0) return nd_ok();

    const nd_cholesky_kernels *kernels = nd_cholesky_for(scratch->device);
    nd_block *workspace;
    ND_TRY(nd_scratch_block(scratch, kernels->invert_workspace(scratch->device, matrices),
                            &workspace));
    return kernels->invert(scratch->stream, matrices, nd_tensor_data(factor),
                           nd_tensor_data(inverse), workspace->data);
}

static nd_status run_inverse(nd_frame *frame)
{
    nd_matrix_input factor;
    nd_factor_check check;
    ND_TRY(take_matrices(frame, "factor", &factor));
    ND_TRY(nd_factor_check_begin(frame->scratch, &factor, ND_AS_FACTOR, NULL, &check));
    ND_TRY(invert(frame, &factor.matrices, &factor.value->tensor));
    return nd_factor_check_finish(frame->scratch, &check);
}

static nd_status run_logdet(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    nd_tensor *logdet = &frame->outputs[RESULT];
    nd_matrix_input factor;
    nd_factor_check check;
    ND_TRY(take_matrices(frame, "factor", &factor));
    ND_TRY(nd_factor_check_begin(scratch, &factor, ND_AS_DIAGONAL, NULL, &check));
    ND_TRY(
        nd_scratch_tensor(scratch, &(nd_spec){factor.matrices.dtype, batch_shape(frame)}, logdet));
    ND_TRY(nd_cholesky_for(scratch->device)
               ->logdet(scratch->stream, &factor.matrices, nd_tensor_data(&factor.value->tensor),
                        nd_tensor_data(logdet)));
    return nd_factor_check_finish(scratch, &check);
}

/* ---- The table ---- */

// clang-format off
#define A_INPUT {"a", "[..., n, n], symmetric positive definite, or its lower triangle"}
#define FACTOR_INPUT {"factor", "[..., n, n], lower triangular unless upper says otherwise"}
#define B_INPUT {"b", "[..., n, k], or [..., n] for one right-hand side", .adapts = true}
#define X_OUTPUT {"x", "the solution, shaped like b"}
#define VERDICT_OUTPUTS \
    {"info", "[...]: 0, or the order of the first leading minor that is not positive definite"}, \
    {"jitter", "[...]: what was added to each diagonal; only with jitter above 0", .optional = true}
#define COMMON_ARGUMENTS(check_doc) \
    {"upper", ND_ARGUMENT_BOOL, .absence = ND_INFERRED, \
     .doc = "read only the upper triangle, with A = U^T U, or if false only the lower one, with " \
            "A = L L^T; without it, the data must leave no doubt"}, \
    {"check", ND_ARGUMENT_BOOL, {.flag = true}, .doc = (check_doc)}
#define FACTORING_ARGUMENTS \
    {"jitter", ND_ARGUMENT_REAL, .max = INFINITY, \
     .doc = "retry k of a matrix that fails adds jitter * 10^(k-1) to its diagonal"}, \
    {"tries", ND_ARGUMENT_INTEGER, {.integer = 3}, .max = 10, \
     .doc = "how many retries jitter gets"}, \
    {"precision", ND_ARGUMENT_CHOICE, .choices = (const char *const[]){"full", "fast", NULL}, \
     .doc = "fast allows a relative residual of 1e-3 in f32"}
#define FACTOR_ARGUMENTS \
    COMMON_ARGUMENTS("refuse a doubtful triangle, and a matrix that is singular")

const nd_op nd_cholesky_ops[] = {
    {.name = "cholesky",
     .doc = "Factors each matrix.",
     .inputs = (const nd_port[]){A_INPUT, {0}},
     .arguments = (const nd_argument[]){
         COMMON_ARGUMENTS("refuse a doubtful triangle, and a matrix that fails; otherwise that "
                          "matrix's factor is NaN"),
         FACTORING_ARGUMENTS, {0}},
     .outputs = (const nd_port[]){{"factor", "[..., n, n]; the other triangle is zero"},
                                  VERDICT_OUTPUTS, {0}},
     .run = run_cholesky},
    {.name = "cholesky_solve",
     .doc = "Solves A x = b, given the factor of A.",
     .inputs = (const nd_port[]){FACTOR_INPUT, B_INPUT, {0}},
     .arguments = (const nd_argument[]){FACTOR_ARGUMENTS, {0}},
     .outputs = (const nd_port[]){X_OUTPUT, {0}},
     .run = run_cholesky_solve},
    {.name = "spd_solve",
     .doc = "Factors each matrix and solves A x = b.",
     .inputs = (const nd_port[]){A_INPUT, B_INPUT, {0}},
     .arguments = (const nd_argument[]){
         COMMON_ARGUMENTS("refuse a doubtful triangle, and a matrix that fails or is singular; "
                          "otherwise the solution for one that fails is NaN"),
         FACTORING_ARGUMENTS, {0}},
     .outputs = (const nd_port[]){X_OUTPUT, VERDICT_OUTPUTS, {0}},
     .run = run_spd_solve},
    {.name = "triangular_solve",
     .doc = "Solves T x = b for a triangular T.",
     .inputs = (const nd_port[]){FACTOR_INPUT, B_INPUT, {0}},
     .arguments = (const nd_argument[]){
         FACTOR_ARGUMENTS, {"transpose", ND_ARGUMENT_BOOL, .doc = "solve T^T x = b"}, {0}},
     .outputs = (const nd_port[]){X_OUTPUT, {0}},
     .run = run_triangular_solve},
    {.name = "cholesky_inverse",
     .doc = "Inverts A, given its factor.",
     .inputs = (const nd_port[]){FACTOR_INPUT, {0}},
     .arguments = (const nd_argument[]){FACTOR_ARGUMENTS, {0}},
     .outputs = (const nd_port[]){{"inverse", "[..., n, n], symmetric"}, {0}},
     .run = run_inverse},
    {.name = "cholesky_logdet",
     .doc = "The natural logarithm of the determinant of A, given its factor.",
     .inputs = (const nd_port[]){{"factor", "[..., n, n], lower or upper triangular"}, {0}},
     .arguments = (const nd_argument[]){
         COMMON_ARGUMENTS("refuse a symmetric matrix in place of its factor"), {0}},
     .outputs = (const nd_port[]){{"logdet", "[...]"}, {0}},
     .run = run_logdet},
    {0},
};
// clang-format on
