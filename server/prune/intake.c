/* Gradients on their way into a pruner's window. */
#include <inttypes.h>

#include "kernels/prune/prune.h"
#include "server/ops/sparse/rows.h"
#include "server/prune/pruner.h"

enum { GRADIENTS, INDICES, VALUES };

/* One request's gradients, and the rows that they are to fill. */
typedef struct {
    nd_scratch *scratch;
    const nd_pruner *pruner;
    const nd_tensor *values, *indices; /* the second is NULL if they are dense */
    int64_t rows, width;               /* as given */
} intake;

static nd_status count_rows(intake *in, const char *name)
{
    const nd_shape *shape = &in->values->spec.shape;
    int64_t trailing = 1;
    for (int i = shape->rank - 1; i >= 0 && trailing < in->width; i--)
        trailing *= shape->dims[i];
    in->rows = nd_shape_count(shape) / in->width;
    if (trailing == in->width && in->rows > 0) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "%s has the shape %s, but must be [%" PRId64 "], or [n, %" PRId64
                   "] for n gradients",
                   name, nd_shape_show(shape).text, in->width, in->width);
}

static nd_status check_indices(const intake *in)
{
    const nd_shape *shape = &in->indices->spec.shape;
    if (!in->pruner->window.pattern.kept)
        return nd_fail(ND_BAD_ARGUMENT, "indices and values are for a pruner with grad_topk");
    if (nd_shape_equal(shape, &in->values->spec.shape)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "indices has the shape %s, but values has %s",
                   nd_shape_show(shape).text, nd_shape_show(&in->values->spec.shape).text);
}

static nd_status read_inputs(nd_value *inputs, intake *in)
{
    const bool dense = inputs[GRADIENTS].given;
    if (dense == inputs[INDICES].given || dense == inputs[VALUES].given)
        return nd_fail(ND_BAD_ARGUMENT, "give either gradients, or both indices and values");
    const char *name = dense ? "gradients" : "values";
    in->values = &inputs[dense ? GRADIENTS : VALUES].tensor;
    in->width = dense ? in->pruner->window.size : nd_gradient_width(&in->pruner->window);
    if (!dense) {
        in->indices = &inputs[INDICES].tensor;
        ND_TRY(check_indices(in));
    }
    ND_TRY(nd_pruner_check_floats(name, &in->values->spec));
    return count_rows(in, name);
}

/* The window's rows from the request's row `first` on. */
static nd_sparse_task vacant_rows(const intake *in, int64_t first, int64_t rows)
{
    const nd_gradients *window = &in->pruner->window;
    const int64_t start = (in->pruner->gradients + first) * nd_gradient_width(window);
    return (nd_sparse_task){window->pattern,
                            rows,
                            ND_F32,
                            ND_F32,
                            .indices = window->indices ? window->indices + start : NULL,
                            .values = window->values + start};
}

static nd_status admit(const intake *in, nd_pass_kind kind, int64_t first, const nd_sparse_task *to,
                       uint64_t *first_bad)
{
    const nd_dtype dtype = in->values->spec.dtype;
    const char *given = nd_tensor_data(in->values);
    const nd_pass pass = {kind,
                          1,
                          to->rows,
                          in->width,
                          first_bad,
                          first * in->width,
                          .intake = {.pattern = to->pattern,
                                     .dtype = dtype,
                                     .given = given + first * in->width * nd_dtype_size(dtype),
                                     .mask = nd_pruner_mask(in->pruner),
                                     .values = to->dense ? to->dense : to->values,
                                     .indices = to->indices}};
    return nd_pass_run(in->scratch->stream, &pass);
}

/* The mask comes before the choice, so the rows pass through memory of their own. */
static nd_status compress(const intake *in, uint64_t *non_finite)
{
    const int64_t row_bytes = in->width * (int64_t)sizeof(float);
    const int64_t most = ND_MIN(nd_ceil_div(in->pruner->settings.workspace, row_bytes), in->rows);
    nd_block *masked;
    ND_TRY(nd_scratch_block(in->scratch, most * row_bytes, &masked));
    for (int64_t first = 0; first < in->rows; first += most) {
        nd_sparse_task rows = vacant_rows(in, first, ND_MIN(most, in->rows - first));
        rows.dense = masked->data;
        ND_TRY(admit(in, ND_PASS_ADMIT, first, &rows, non_finite));
        ND_TRY(nd_sparse_for(in->scratch->device)->select(in->scratch->stream, &rows));
    }
    return nd_ok();
}

static nd_status write_rows(const intake *in)
{
    const nd_sparse_task rows = vacant_rows(in, 0, in->rows);
    nd_check non_finite = {0};
    ND_TRY(nd_check_begin_now(in->scratch, &non_finite));
    if (in->indices) {
        ND_TRY(nd_take_indices(in->scratch, in->indices, &rows));
        ND_TRY(nd_check_repeats(in->scratch, &rows, in->indices));
        ND_TRY(admit(in, ND_PASS_ADMIT_ENTRIES, 0, &rows, non_finite.first_bad));
    } else {
        ND_TRY(rows.indices ? compress(in, non_finite.first_bad)
                            : admit(in, ND_PASS_ADMIT, 0, &rows, non_finite.first_bad));
    }

    int64_t bad;
    ND_TRY(nd_check_read(in->scratch, &non_finite, &bad));
    if (bad < 0) return nd_ok();
    return nd_fail(ND_NON_FINITE_GRADIENT,
                   "element %" PRId64 " of gradient %" PRId64
                   " is not finite as an f32, so none of this request's were added",
                   bad % in->width, bad / in->width);
}

static nd_status check_place(const intake *in, int64_t index)
{
    const int64_t held = in->pruner->gradients, m = in->pruner->window.m;
    if (index != held) {
        nd_status st = nd_fail(ND_STEP_MISMATCH,
                               "the pruner has %" PRId64 " gradients, so that is the next index, "
                               "not %" PRId64,
                               held, index);
        nd_status_add_detail(&st, "step", held);
        return st;
    }
    if (in->rows <= m - held) return nd_ok();
    return nd_fail(ND_CONFLICT,
                   "the pruner has %" PRId64 " of its %" PRId64 " gradients, so %" PRId64
                   " more do not fit; define it again to start anew",
                   held, m, in->rows);
}

static nd_status add_gradients(nd_frame *frame)
{
    nd_pruner *pruner;
    ND_TRY(nd_pruner_enter(frame, &pruner));
    intake in = {frame->scratch, pruner};
    ND_TRY(read_inputs(frame->inputs, &in));

    const int64_t index =
        frame->arguments[0].given ? frame->arguments[0].integer : pruner->gradients;
    const bool is_repeat = index <= pruner->gradients - in.rows;
    if (!is_repeat) {
        ND_TRY(check_place(&in, index));
        ND_TRY(write_rows(&in));
        pruner->gradients += in.rows;
        frame->scratch->client->resources.edits++;
    }
    nd_text_print(&frame->report->json, "{\"gradients\": %" PRId64 ", \"applied\": %s}",
                  pruner->gradients, is_repeat ? "false" : "true");
    return nd_ok();
}

// clang-format off
const nd_op nd_pruner_gradients_op = {
    .doc = "Adds gradients to the window, all or none.",
    .inputs = (const nd_port[]){[GRADIENTS] = {"gradients", .optional = true},
                                [INDICES] = {"indices", .takes = ND_INTEGERS, .adapts = true, .optional = true},
                                [VALUES] = {"values", .optional = true}, {0}},
    .arguments = (const nd_argument[]){
        {"index", ND_ARGUMENT_INTEGER, .max = INFINITY, .absence = ND_INFERRED}, {0}},
    .outputs = (const nd_port[]){{0}},
    .enqueue = add_gradients,
};
// clang-format on
