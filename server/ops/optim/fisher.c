/* M-FAC's product as an op: the inverse of a window's damped Fisher matrix, times any vectors. */
#include <float.h>
#include <inttypes.h>

#include "kernels/optim/mfac/mfac.h"
#include "server/engine/op.h"
#include "server/ops/sparse/rows.h"

enum { X, WINDOW, INDICES };
enum { DAMP = ND_PATTERN_ARGUMENT_COUNT, M };

/* Past this, the matrix that is factored takes over 32 GiB. */
enum { MOST_ROWS = 65536 };

static nd_status take_sizes(const nd_frame *frame, nd_window *out)
{
    const nd_shape *shape = &frame->inputs[WINDOW].tensor.spec.shape;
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

static nd_status take_dense(nd_frame *frame, int64_t count, nd_window *out)
{
    nd_value *window = &frame->inputs[WINDOW];
    for (int i = 0; i < ND_PATTERN_ARGUMENT_COUNT; i++)
        if (frame->arguments[i].given)
            return nd_fail(ND_BAD_ARGUMENT, "topk_block, density and k describe a sparse window, "
                                            "and this one has no indices");
    if (window->tensor.spec.shape.dims[1] != count)
        return nd_fail(ND_BAD_ARGUMENT,
                       "window has shape %s, but the vectors of x have %" PRId64 " elements",
                       nd_shape_show(&window->tensor.spec.shape).text, count);
    out->pattern.count = count;
    return nd_take_as(frame->scratch, "window", window, ND_F32);
}

static nd_status take_sparse(nd_frame *frame, int64_t count, nd_window *out)
{
    nd_value *window = &frame->inputs[WINDOW], *given = &frame->inputs[INDICES];
    if (!frame->arguments[ND_TOPK_BLOCK].given)
        return nd_fail(ND_BAD_ARGUMENT, "the argument topk_block is missing, and indices need it");
    ND_TRY(nd_pattern_from_arguments(frame->arguments, count, &out->pattern));
    const nd_shape shape = {2, {out->live, nd_pattern_entries(&out->pattern)}};
    ND_TRY(nd_check_row_shape("window", window, &shape, &out->pattern));
    ND_TRY(nd_check_row_shape("indices", given, &shape, &out->pattern));
    if (window->tensor.spec.dtype != ND_BF16)
        ND_TRY(nd_take_as(frame->scratch, "window", window, ND_F32));

    nd_block *indices;
    ND_TRY(nd_indices_narrow(frame->scratch, "indices", given, &out->pattern, &indices));
    out->sparse = true;
    out->indices = indices->data;
    const nd_sparse_task rows = {out->pattern, out->live, .indices = out->indices};
    return indices->bytes ? nd_sort_slots(frame->scratch, &rows, &given->tensor, window) : nd_ok();
}

static nd_status take_window(nd_frame *frame, int64_t count, nd_window *out)
{
    const bool sparse = frame->inputs[INDICES].tensor.block;
    ND_TRY(take_sizes(frame, out));
    ND_TRY(sparse ? take_sparse(frame, count, out) : take_dense(frame, count, out));
    out->dtype = frame->inputs[WINDOW].tensor.spec.dtype;
    out->values = nd_tensor_data(&frame->inputs[WINDOW].tensor);
    return nd_ok();
}

/* Spreading out the rows, their products, the factorization, and the vectors. */
static double work_of(const nd_fisher_task *task)
{
    const nd_window *window = &task->window;
    const double n = (double)window->live, count = (double)window->pattern.count;
    const double slots = window->sparse ? (double)nd_pattern_entries(&window->pattern) : count;
    return n * (count + n * slots / 2 + n * n / 6 + (double)task->vectors * (n + 2 * slots));
}

static nd_status refuse_verdict(int32_t minor)
{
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

static nd_status run_fisher_solve(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    const nd_tensor *x = &frame->inputs[X].tensor;
    nd_tensor *y = &frame->outputs[0];
    nd_fisher_task task = {.damp = frame->arguments[DAMP].real};
    int64_t count;
    ND_TRY(nd_vector_length("x", &x->spec.shape, &count));
    ND_TRY(take_window(frame, count, &task.window));
    ND_TRY(nd_take_as(scratch, "x", &frame->inputs[X], ND_F32));
    ND_TRY(nd_scratch_tensor(scratch, &x->spec, y));
    if (y->block->bytes == 0) return nd_ok();

    task.vectors = nd_shape_count(&x->spec.shape) / count;
    ND_TRY(nd_check_work("this call", work_of(&task)));
    task.x = nd_tensor_data(x);
    task.y = nd_tensor_data(y);
    nd_block *workspace, *found;
    int32_t minor;
    ND_TRY(nd_scratch_place(scratch, sizeof minor, ND_RESIDENT, &found));
    task.minor = found->data;
    ND_TRY(nd_scratch_place(scratch, nd_fisher_workspace(scratch->device, &task), ND_RESIDENT,
                            &workspace));
    ND_TRY(nd_fisher_solve(scratch->stream, &task, workspace->data));
    ND_TRY(nd_block_fetch(found, scratch->stream, 0, &minor, sizeof minor));
    return minor ? refuse_verdict(minor) : nd_ok();
}

// clang-format off
const nd_op nd_fisher_ops[] = {
    {.name = "fisher_solve",
     .doc = "Solves F y = x, where F = damp I + G^T G / m and the rows of G are gradients.",
     .inputs = (const nd_port[]){
         {"x", "[..., d]"},
         {"window", "G: [n, d]; or with indices, the values of its sparse rows, [n, slots]"},
         {"indices", "[n, slots], integers that count from the start of their block",
          .adapts = true, .optional = true},
         {0}},
     .arguments = (const nd_argument[]){
         ND_PATTERN_ARGUMENTS(ND_INFERRED),
         {"damp", ND_ARGUMENT_REAL, {.real = 1e-6}, .min = FLT_MIN, .max = FLT_MAX,
          .doc = "added to the diagonal of F"},
         {"m", ND_ARGUMENT_INTEGER, .min = 1, .max = MOST_ROWS, .absence = ND_INFERRED,
          .doc = "the rows of a window that is not full yet; by default n"},
         {0}},
     .outputs = (const nd_port[]){{"y", "f32, shaped like x"}, {0}},
     .run = run_fisher_solve},
    {0},
};
// clang-format on
