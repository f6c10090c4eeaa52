/* The linear-algebra ops: Cholesky factorization, and what a factor gives. */
#include <inttypes.h>
#include <math.h>

#include "server/ops/cholesky/refusals.h"
#include "server/ops/cholesky/singular.h"
#include "server/ops/families.h"

/* Every op's first input is its matrices, and its first arguments are upper and check. */
enum { MATRICES, RIGHT_SIDES };
enum { UPPER, CHECK, JITTER, TRIES, PRECISION };
enum { TRANSPOSE = CHECK + 1 };
enum { RESULT, INFO, JITTER_USED };
enum { FULL, FAST };

/* A fast factor is that of a matrix up to 1e-3 away, so it cannot tell a smaller eigenvalue from 0.
 */
#define FAST_SINGULAR_LIMIT 2e-3

/* An input has to be checked before it is overwritten, which takes waits, and afterwards nothing
 * can tell a singular matrix from an indefinite one. A smaller one is kept if there is room. */
#define WORTH_OVERWRITING (64 * ND_MIB)

typedef struct {
    uint8_t triangle, failed;
    nd_probe_alarms probe;
} alarms;

typedef struct {
    nd_matrix_input input;
    double singular_limit; /* by the dtype that they came in, since widening adds no digits */
    bool check;
    bool checks_triangle; /* a caller that gives upper is taken at their word */
    nd_property triangle;
    nd_solve_task
        solve; /* without pointers until it is queued; all zeros for an op that has none */
    bool solves, probes;
    nd_probe probe;
    nd_proof regularity; /* what the probe proves */

    nd_factorization job;
    bool in_place;
    nd_element non_finite; /* of an input that is overwritten */
    nd_block *workspace;
    size_t mark; /* of the scratch, before the workspace */
} state;

/* ---- Plans ---- */

static nd_dtype widened(nd_dtype dtype)
{
    return nd_dtype_is_float(dtype) && dtype != ND_F64 ? ND_F32 : ND_F64;
}

static nd_shape batch_shape(const nd_frame *frame)
{
    const nd_shape *shape = nd_input_shape(frame, MATRICES);
    return nd_shape_prefix(shape, shape->rank - 2);
}

static bool has_f64_right_sides(const nd_frame *frame)
{
    const nd_value *b = &frame->inputs[RIGHT_SIDES];
    return b->given && !b->untyped && widened(b->tensor.spec.dtype) == ND_F64;
}

static nd_status plan_right_sides(nd_frame *frame, state *s)
{
    const nd_shape *shape = nd_input_shape(frame, RIGHT_SIDES);
    const nd_matrices *matrices = &s->input.matrices;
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
            nd_shape_show(shape).text, frame->op->inputs[MATRICES].name,
            nd_shape_show(nd_input_shape(frame, MATRICES)).text, matrices->n, matrices->n);

    s->solves = true;
    s->solve =
        (nd_solve_task){*matrices, ND_SOLVE_CHOLESKY, vectors ? 1 : shape->dims[shape->rank - 1],
                        .shared_factor = batch.rank > matrix_batch.rank};
    s->solve.matrices.batch = nd_shape_count(&batch);
    s->solve.mixed = matrices->dtype == ND_F32 && has_f64_right_sides(frame);
    nd_want(frame, RIGHT_SIDES, nd_solve_dtype(&s->solve));
    return nd_plan_output(frame, RESULT, nd_solve_dtype(&s->solve), shape);
}

/* The result has the shape of b, or without b that of the matrices. */
static nd_status plan_matrices(nd_frame *frame, bool in_f64)
{
    const nd_shape *shape = nd_input_shape(frame, MATRICES);
    if (shape->rank < 2 || shape->dims[shape->rank - 1] != shape->dims[shape->rank - 2])
        return nd_fail(ND_BAD_ARGUMENT,
                       "%s must be square matrices, [..., n, n], but its shape is %s",
                       frame->op->inputs[MATRICES].name, nd_shape_show(shape).text);

    state *s = ND_STATE(state, frame);
    const nd_shape batch = batch_shape(frame);
    const nd_dtype own = widened(nd_input_dtype(frame, MATRICES));
    const nd_matrices matrices = {in_f64 ? ND_F64 : own, nd_shape_count(&batch),
                                  shape->dims[shape->rank - 1], frame->arguments[UPPER].flag};
    s->input = (nd_matrix_input){frame->scratch, &frame->inputs[MATRICES], matrices};
    s->singular_limit = nd_singular_limit(own);
    s->check = frame->arguments[CHECK].flag;
    s->checks_triangle = s->check && !frame->arguments[UPPER].given;
    nd_want(frame, MATRICES, matrices.dtype);
    return nd_is_given(frame, RIGHT_SIDES) ? plan_right_sides(frame, s)
                                           : nd_plan_output(frame, RESULT, matrices.dtype, shape);
}

/* A factor is checked and read as it is, whatever b's dtype, since a solve can widen it exactly. */
static nd_status plan_with_factor(nd_frame *frame)
{
    return plan_matrices(frame, false);
}

static nd_status plan_factoring(nd_frame *frame)
{
    ND_TRY(plan_matrices(frame, has_f64_right_sides(frame)));
    state *s = ND_STATE(state, frame);
    const nd_scalar *arguments = frame->arguments;
    const nd_shape batch = batch_shape(frame);
    const bool fast = arguments[PRECISION].choice == FAST &&
                      nd_cholesky_for(frame->device)->has_fast_variant(&s->input.matrices);
    s->job =
        (nd_factorization){&s->input, fast, arguments[JITTER].real, (int)arguments[TRIES].integer,
                           s->solves && s->check ? s->singular_limit : 0};
    s->triangle = ND_SYMMETRIC;
    s->regularity = fast ? ND_PROVED_REGULAR_FAST_MATRIX : ND_PROVED_REGULAR_MATRIX;
    frame->waits = nd_may_retry(&s->job);
    frame->notes[0] = (nd_note){"Failed"};
    frame->notes[1] = (nd_note){"Jitter"};
    if (s->job.jitter > 0)
        ND_TRY(nd_plan_output(frame, JITTER_USED, s->input.matrices.dtype, &batch));
    return nd_plan_output(frame, INFO, ND_I32, &batch);
}

static nd_status plan_logdet(nd_frame *frame)
{
    ND_TRY(plan_with_factor(frame));
    const nd_shape batch = batch_shape(frame);
    return nd_plan_output(frame, RESULT, nd_input_dtype(frame, MATRICES), &batch);
}

/* ---- Solves and probes ---- */

static void aim_solve(const nd_frame *frame, state *s, const void *factor)
{
    s->solve.factor = factor;
    s->solve.b = nd_input_data(frame, RIGHT_SIDES);
    s->solve.x = nd_output_data(frame, RESULT);
}

static nd_status solve(nd_frame *frame, const state *s)
{
    const nd_cholesky_kernels *kernels = nd_cholesky_for(frame->device);
    const size_t bytes = kernels->solve_workspace(frame->device, &s->solve);
    nd_block *workspace = s->workspace;
    if (!workspace || workspace->bytes < bytes)
        ND_TRY(nd_scratch_block(frame->scratch, bytes, &workspace));
    return kernels->solve(frame->stream, &s->solve, workspace->data);
}

static bool needs_probe(const state *s)
{
    return s->check && nd_spec_bytes(&s->input.value->tensor.spec) > 0 &&
           !nd_is_proved(s->input.value, s->regularity, &s->input.matrices);
}

/* task has its factor and its limit. The probe does the op's solve on its way. */
static nd_status begin_probe(nd_frame *frame, state *s, nd_probe_task task)
{
    task.matrices = s->input.matrices;
    task.alarms = &((alarms *)frame->alarms)->probe;
    task.solve = s->solves ? &s->solve : NULL;
    nd_expect_proof(s->input.value, s->regularity, &task.matrices);
    return nd_probe_begin(frame->scratch, task, &s->probe);
}

/* ---- Factoring ---- */

static bool should_overwrite(const nd_frame *frame, const state *s, size_t workspace)
{
    const uint64_t bytes = nd_spec_bytes(&s->input.value->tensor.spec);
    const bool room = 2 * bytes + workspace < nd_account_room(&frame->scratch->heap->account);
    const bool has_place = frame->outputs[RESULT].block && !s->solves;
    return !has_place && !nd_may_retry(&s->job) &&
           nd_value_is_reusable(s->input.value, frame->scratch) &&
           !nd_cholesky_for(frame->device)->needs_apart(&s->input.matrices) &&
           (!s->check || bytes > WORTH_OVERWRITING || (!room && !s->probes));
}

static nd_status enqueue_factoring(nd_frame *frame)
{
    state *s = ND_STATE(state, frame);
    alarms *alarm = frame->alarms;
    nd_factorization *job = &s->job;
    nd_scratch *scratch = frame->scratch;
    const nd_cholesky_kernels *kernels = nd_cholesky_for(frame->device);
    nd_factor_task task = {s->input.matrices, job->fast, nd_input_data(frame, MATRICES),
                           .info = nd_output_data(frame, INFO), &alarm->failed};
    s->probes = s->solves && needs_probe(s);
    if (!s->probes) job->singular_limit = 0;
    s->in_place = should_overwrite(frame, s, kernels->factor_workspace(frame->device, &task));

    job->factor = s->input.value->tensor;
    job->info = frame->outputs[INFO];
    job->jitter_used = frame->outputs[JITTER_USED];
    if (frame->outputs[RESULT].block && !s->solves)
        job->factor = frame->outputs[RESULT];
    else if (!s->in_place)
        ND_TRY(nd_scratch_tensor(scratch, &s->input.value->tensor.spec, &job->factor));
    if (!s->solves) frame->outputs[RESULT] = job->factor;
    task.factor = nd_tensor_data(&job->factor);
    aim_solve(frame, s, task.factor);

    if (s->in_place && s->check) { /* Whatever a refusal would quote is about to be gone. */
        if (s->checks_triangle) ND_TRY(nd_triangle_refuse(&s->input, ND_SYMMETRIC));
        ND_TRY(nd_find_non_finite(&s->input, &s->non_finite));
    } else if (s->checks_triangle) {
        ND_TRY(nd_triangle_check(&s->input, ND_SYMMETRIC, &alarm->triangle));
    }
    if (job->jitter > 0)
        ND_TRY(nd_stream_fill(frame->stream, nd_output_data(frame, JITTER_USED), 0,
                              job->jitter_used.block->bytes));
    if (task.matrices.batch == 0) return nd_ok();

    s->mark = nd_scratch_mark(scratch);
    ND_TRY(
        nd_scratch_block(scratch, kernels->factor_workspace(frame->device, &task), &s->workspace));
    ND_TRY(kernels->factor(frame->stream, &task, s->workspace->data));
    if (!s->probes) return s->solves ? solve(frame, s) : nd_ok();
    const double limit = job->fast ? FAST_SINGULAR_LIMIT : s->singular_limit;
    return begin_probe(frame, s, (nd_probe_task){.factor = task.factor, limit, .info = task.info});
}

static nd_status finish_factoring(nd_frame *frame, const void *raised)
{
    state *s = ND_STATE(state, frame);
    nd_factorization *job = &s->job;
    alarms alarm = *(const alarms *)raised;
    if (alarm.triangle) ND_TRY(nd_triangle_refuse(&s->input, ND_SYMMETRIC));
    if (s->probes) ND_TRY(nd_probe_finish(&s->probe, &alarm.probe));
    if (nd_may_retry(job)) ND_TRY(nd_scratch_rewind(frame->scratch, s->mark)); /* to make room */
    s->workspace = NULL;
    if (alarm.failed || alarm.probe.singular) ND_TRY(nd_retry_failures(job));
    if (job->failures.count > 0 && s->check)
        return nd_refuse_failures(job, s->in_place ? &s->non_finite : NULL);

    frame->notes[0].value = (double)job->failures.count;
    frame->notes[1].value = job->largest_jitter;
    if (s->probes && !job->stumbled)
        nd_record_proof(s->input.value, s->regularity, &s->input.matrices);
    return s->solves && job->stumbled && nd_may_retry(job) ? solve(frame, s) : nd_ok();
}

/* ---- Using a factor ---- */

/* Queues the checks of a factor that is solved with or inverted, and the op's solve if it has one.
 */
static nd_status use_factor(nd_frame *frame, nd_solve_kind kind)
{
    state *s = ND_STATE(state, frame);
    uint8_t *alarm = &((alarms *)frame->alarms)->triangle;
    const bool is_factor = kind == ND_SOLVE_CHOLESKY;
    s->triangle = ND_ZERO_ABOVE;
    s->regularity = is_factor ? ND_PROVED_REGULAR_FACTOR : ND_PROVED_REGULAR_TRIANGLE;
    s->solve.kind = kind;
    s->probes = needs_probe(s);
    aim_solve(frame, s, nd_input_data(frame, MATRICES));
    if (!s->probes) {
        if (s->checks_triangle) ND_TRY(nd_triangle_check(&s->input, s->triangle, alarm));
        return s->solves ? solve(frame, s) : nd_ok();
    }
    const bool looks_above = s->checks_triangle && nd_triangle_needs_check(&s->input, s->triangle);
    /* The eigenvalues of T T^T are the squares of T's singular values. */
    const double limit = pow(s->singular_limit, is_factor ? 1 : 2);
    return begin_probe(
        frame, s,
        (nd_probe_task){.factor = s->solve.factor, limit, .above = looks_above ? alarm : NULL});
}

static nd_status finish_with_factor(nd_frame *frame, const void *raised)
{
    state *s = ND_STATE(state, frame);
    alarms alarm = *(const alarms *)raised;
    if (alarm.triangle) ND_TRY(nd_triangle_refuse(&s->input, s->triangle));
    if (!s->probes) return nd_ok();
    ND_TRY(nd_probe_finish(&s->probe, &alarm.probe));
    if (alarm.probe.singular)
        return nd_refuse_singular_factors(
            &s->input, s->probe.task.limit,
            s->regularity == ND_PROVED_REGULAR_FACTOR
                ? "add to its diagonal before factoring it, as spd_solve's jitter does, or "
                  "check=false computes it all the same"
                : "check=false computes it all the same");
    nd_record_proof(s->input.value, s->regularity, &s->input.matrices);
    return nd_ok();
}

static nd_status enqueue_cholesky_solve(nd_frame *frame)
{
    return use_factor(frame, ND_SOLVE_CHOLESKY);
}

static nd_status enqueue_triangular_solve(nd_frame *frame)
{
    return use_factor(frame,
                      frame->arguments[TRANSPOSE].flag ? ND_SOLVE_TRANSPOSED : ND_SOLVE_FACTOR);
}

static nd_status enqueue_inverse(nd_frame *frame)
{
    const nd_matrices *matrices = &ND_STATE(state, frame)->input.matrices;
    const nd_cholesky_kernels *kernels = nd_cholesky_for(frame->device);
    nd_block *workspace;
    if (nd_input_count(frame, MATRICES) == 0) return nd_ok();
    ND_TRY(use_factor(frame, ND_SOLVE_CHOLESKY));
    ND_TRY(nd_scratch_block(frame->scratch, kernels->invert_workspace(frame->device, matrices),
                            &workspace));
    return kernels->invert(frame->stream, matrices, nd_input_data(frame, MATRICES),
                           nd_output_data(frame, RESULT), workspace->data);
}

/* Only the diagonal is read, so either triangle will do, and so will a singular matrix. */
static nd_status enqueue_logdet(nd_frame *frame)
{
    state *s = ND_STATE(state, frame);
    s->triangle = ND_TRIANGULAR;
    if (s->checks_triangle)
        ND_TRY(nd_triangle_check(&s->input, s->triangle, &((alarms *)frame->alarms)->triangle));
    return nd_cholesky_for(frame->device)
        ->logdet(frame->stream, &s->input.matrices, nd_input_data(frame, MATRICES),
                 nd_output_data(frame, RESULT));
}

/* ---- The table ---- */

/* A factor's bits never depend on the batch. A solve's do above this order, where CUDA may hand the
 * work to cuBLAS. */
enum { MAX_SLICED_FACTOR = INT32_MAX, MAX_SLICED_SOLVE = 128 };

// clang-format off
#define A_INPUT {"a", "[..., n, n], symmetric positive definite, or its lower triangle", \
    .structure = ND_SYMMETRIC_MATRICES}
#define FACTOR_INPUT {"factor", "[..., n, n], lower triangular unless upper says otherwise", \
    .structure = ND_TRIANGULAR_MATRICES}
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
     .max_sliced_order = MAX_SLICED_FACTOR,
     .inputs = (const nd_port[]){A_INPUT, {0}},
     .arguments = (const nd_argument[]){
         COMMON_ARGUMENTS("refuse a doubtful triangle, and a matrix that fails; otherwise that "
                          "matrix's factor is NaN"),
         FACTORING_ARGUMENTS, {0}},
     .outputs = (const nd_port[]){
         {"factor", "[..., n, n]; the other triangle is zero", .in_place = true,
          .structure = ND_TRIANGULAR_MATRICES},
         VERDICT_OUTPUTS, {0}},
     .plan = plan_factoring, .enqueue = enqueue_factoring, .finish = finish_factoring},
    {.name = "cholesky_solve",
     .doc = "Solves A x = b, given the factor of A.",
     .max_sliced_order = MAX_SLICED_SOLVE,
     .inputs = (const nd_port[]){FACTOR_INPUT, B_INPUT, {0}},
     .arguments = (const nd_argument[]){FACTOR_ARGUMENTS, {0}},
     .outputs = (const nd_port[]){X_OUTPUT, {0}},
     .plan = plan_with_factor, .enqueue = enqueue_cholesky_solve, .finish = finish_with_factor},
    {.name = "spd_solve",
     .doc = "Factors each matrix and solves A x = b.",
     .max_sliced_order = MAX_SLICED_SOLVE,
     .inputs = (const nd_port[]){A_INPUT, B_INPUT, {0}},
     .arguments = (const nd_argument[]){
         COMMON_ARGUMENTS("refuse a doubtful triangle, and a matrix that fails or is singular; "
                          "otherwise the solution for one that fails is NaN"),
         FACTORING_ARGUMENTS, {0}},
     .outputs = (const nd_port[]){X_OUTPUT, VERDICT_OUTPUTS, {0}},
     .plan = plan_factoring, .enqueue = enqueue_factoring, .finish = finish_factoring},
    {.name = "triangular_solve",
     .doc = "Solves T x = b for a triangular T.",
     .max_sliced_order = MAX_SLICED_SOLVE,
     .inputs = (const nd_port[]){FACTOR_INPUT, B_INPUT, {0}},
     .arguments = (const nd_argument[]){
         FACTOR_ARGUMENTS, {"transpose", ND_ARGUMENT_BOOL, .doc = "solve T^T x = b"}, {0}},
     .outputs = (const nd_port[]){X_OUTPUT, {0}},
     .plan = plan_with_factor, .enqueue = enqueue_triangular_solve, .finish = finish_with_factor},
    {.name = "cholesky_inverse",
     .doc = "Inverts A, given its factor.",
     .max_sliced_order = MAX_SLICED_SOLVE,
     .inputs = (const nd_port[]){FACTOR_INPUT, {0}},
     .arguments = (const nd_argument[]){FACTOR_ARGUMENTS, {0}},
     .outputs = (const nd_port[]){
         {"inverse", "[..., n, n], symmetric", .structure = ND_SYMMETRIC_MATRICES}, {0}},
     .plan = plan_with_factor, .enqueue = enqueue_inverse, .finish = finish_with_factor},
    {.name = "cholesky_logdet",
     .doc = "The natural logarithm of the determinant of A, given its factor.",
     .max_sliced_order = MAX_SLICED_FACTOR,
     .inputs = (const nd_port[]){
         {"factor", "[..., n, n], lower or upper triangular", .structure = ND_TRIANGULAR_MATRICES},
         {0}},
     .arguments = (const nd_argument[]){
         COMMON_ARGUMENTS("refuse a symmetric matrix in place of its factor"), {0}},
     .outputs = (const nd_port[]){{"logdet", "[...]"}, {0}},
     .plan = plan_logdet, .enqueue = enqueue_logdet, .finish = finish_with_factor},
    {0},
};
// clang-format on
