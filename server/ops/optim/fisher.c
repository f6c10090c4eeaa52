/* M-FAC's product as an op: the inverse of a window's damped Fisher matrix, times any vectors. */
#include <float.h>
#include <inttypes.h>

#include "kernels/optim/mfac/mfac.h"
#include "server/ops/families.h"
#include "server/ops/sparse/rows.h"

enum { X, WINDOW, INDICES };
enum { DAMP = ND_PATTERN_ARGUMENT_COUNT, M };

/* Past this, the matrix that is factored takes over 32 GiB. */
enum { MOST_ROWS = 65536 };

static nd_status plan_sizes(const nd_frame *frame, nd_window *out)
{
    const nd_shape *shape = nd_input_shape(frame, WINDOW);
    const nd_scalar *m = &frame->arguments[M];
    if (shape->rank != 2)
        return nd_fail(ND_BAD_ARGUMENT,
                       "window must have a row for each gradient, but its shape is %s",
                       nd_shape_show(shape).text);
    out->live = shape->dims[0];
    out->m = m->given ? m->integer : ND_MAX(out->live, 1);
    if (out->live > MOST_ROWS)
        return nd_fail(ND_TOO_LARGE, "window has %" PRId64 " rows, and may have at most %d",
                       out->live, MOST_ROWS);
    if (out->m < out->live)
        return nd_fail(ND_BAD_ARGUMENT, "m is %" PRId64 ", but window has %" PRId64 " rows", out->m,
                       out->live);
    return nd_ok();
}

static nd_status plan_dense(nd_frame *frame, int64_t count, nd_window *out)
{
    for (int i = 0; i < ND_PATTERN_ARGUMENT_COUNT; i++)
        if (frame->arguments[i].given)
            return nd_fail(ND_BAD_ARGUMENT, "topk_block, density and k describe a sparse window, "
                                            "and this one has no indices");
    out->pattern.count = count;
    if (nd_input_shape(frame, WINDOW)->dims[1] == count) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "window has shape %s, but the vectors of x have %" PRId64 " elements",
                   nd_shape_show(nd_input_shape(frame, WINDOW)).text, count);
}

static nd_status plan_sparse(nd_frame *frame, int64_t count, nd_window *out)
{
    if (!frame->arguments[ND_TOPK_BLOCK].given)
        return nd_fail(ND_BAD_ARGUMENT, "the argument topk_block is missing, and indices need it");
    ND_TRY(nd_pattern_from_arguments(frame->arguments, count, &out->pattern));
    const nd_shape shape = {2, {out->live, nd_pattern_entries(&out->pattern)}};
    ND_TRY(nd_check_row_shape(frame, WINDOW, &shape, &out->pattern));
    return nd_check_row_shape(frame, INDICES, &shape, &out->pattern);
}

/* Spreading out the rows, their products, the factorization, and the vectors. */
static double work_of(const nd_fisher_task *task)
{
    const nd_window *window = &task->window;
    const double n = (double)window->live, count = (double)window->pattern.count;
    const double entries = window->sparse ? (double)nd_pattern_entries(&window->pattern) : count;
    return n * (count + n * entries / 2 + n * n / 6 + (double)task->vectors * (n + 2 * entries));
}

static nd_status finish_fisher(nd_frame *frame, const void *alarms)
{
    (void)frame;
    const int32_t minor = *(const int32_t *)alarms;
    nd_status st = nd_fail(ND_NOT_POSITIVE_DEFINITE,
                           "the Fisher matrix cannot be factored: row %d of window is not finite, "
                           "or so large that damp is lost to rounding beside it; a larger damp may "
                           "help",
                           minor - 1);
    nd_status_add_detail(&st, "index", 0);
    nd_status_add_detail(&st, "minor", minor);
    nd_status_add_detail(&st, "failed", 1);
    return st;
}

static nd_status plan_fisher(nd_frame *frame)
{
    nd_fisher_task *task = ND_STATE(nd_fisher_task, frame);
    nd_window *window = &task->window;
    int64_t count;
    ND_TRY(nd_vector_length("x", nd_input_shape(frame, X), &count));
    ND_TRY(plan_sizes(frame, window));
    window->sparse = nd_is_given(frame, INDICES);
    ND_TRY(window->sparse ? plan_sparse(frame, count, window) : plan_dense(frame, count, window));
    window->dtype = window->sparse && nd_input_dtype(frame, WINDOW) == ND_BF16 ? ND_BF16 : ND_F32;
    nd_want(frame, WINDOW, window->dtype);
    task->damp = frame->arguments[DAMP].real;
    task->vectors = count ? nd_input_count(frame, X) / count : 0;
    frame->multiply_adds = task->vectors ? work_of(task) : 0;
    ND_TRY(nd_check_work("this call", frame->multiply_adds));
    frame->waits = window->sparse; /* to learn whether its rows need sorting */
    return nd_plan_output(frame, 0, ND_F32, nd_input_shape(frame, X));
}

static nd_status take_indices(nd_frame *frame, nd_window *window)
{
    const nd_tensor *given = &frame->inputs[INDICES].tensor;
    void *indices;
    ND_TRY(nd_borrow(frame, nd_input_count(frame, INDICES) * sizeof(uint16_t), &indices));
    window->indices = indices;
    const nd_sparse_task rows = {window->pattern, window->live, .indices = indices};
    ND_TRY(nd_take_indices(frame->scratch, given, &rows));
    return indices ? nd_sort_entries(frame->scratch, &rows, given, &frame->inputs[WINDOW])
                   : nd_ok();
}

static nd_status enqueue_fisher(nd_frame *frame)
{
    nd_fisher_task *task = ND_STATE(nd_fisher_task, frame);
    if (task->window.sparse) ND_TRY(take_indices(frame, &task->window));
    if (task->vectors == 0) return nd_ok();
    task->window.values = nd_input_data(frame, WINDOW);
    task->x = nd_input_data(frame, X);
    task->y = nd_output_data(frame, 0);
    void *workspace, *minor;
    ND_TRY(nd_borrow(frame, sizeof *task->minor, &minor));
    task->minor = minor;
    ND_TRY(nd_borrow(frame, nd_fisher_workspace(frame->device, task), &workspace));
    ND_TRY(nd_fisher_solve(frame->stream, task, workspace));
    return nd_stream_copy(frame->stream, frame->alarms, minor, sizeof *task->minor);
}

// clang-format off
const nd_op nd_fisher_ops[] = {
    {.name = "fisher_solve",
     .doc = "Solves F y = x, where F = damp I + G^T G / m and the rows of G are gradients.",
     .inputs = (const nd_port[]){
         {"x", "[..., d]", ND_ONLY_F32},
         {"window", "G: [n, d]; or with indices, the values of its sparse rows, [n, entries]"},
         {"indices", "[n, entries], integers that count from the start of their block",
          ND_INTEGERS, .adapts = true, .optional = true},
         {0}},
     .arguments = (const nd_argument[]){
         ND_PATTERN_ARGUMENTS(ND_INFERRED),
         {"damp", ND_ARGUMENT_REAL, {.real = 1e-6}, .min = FLT_MIN, .max = FLT_MAX,
          .doc = "added to the diagonal of F"},
         {"m", ND_ARGUMENT_INTEGER, .min = 1, .max = MOST_ROWS, .absence = ND_INFERRED,
          .doc = "the rows of a window that is not full yet; by default n"},
         {0}},
     .outputs = (const nd_port[]){{"y", "f32, shaped like x"}, {0}},
     .plan = plan_fisher, .enqueue = enqueue_fisher, .finish = finish_fisher},
    {0},
};
// clang-format on
