/* The step, for either back end. The update is G^T c, where A c = m e for the fresh row's unit
 * vector e: unlike the formula for any vector, that subtracts nothing from the gradient.
 *
 * Each group's step is drafted in the workspace, as far as c. Only when every A has been factored
 * are the drafts committed, which the device decides by itself from the verdict. */
#include "kernels/common/workspace.h"
#include "kernels/optim/mfac/passes.h"

/* What lasts from drafting a group's step until committing it. */
typedef struct {
    nd_mfac_member *members;
    float *row;      /* the fresh row in full; once that is committed, the update */
    nd_window fresh; /* the same row, as the window will hold it */
    void *error;     /* the old error plus the gradients, and then what the fresh row leaves */
    double *products, *weights;
    int32_t *minor;
} draft;

/* What the groups use in turn. */
typedef struct {
    double *a, *b;
    void *scratch;
    nd_step_verdict *verdict;
} shared_space;

static draft take_draft(nd_workspace *workspace, const nd_mfac_group *group)
{
    const nd_window *window = &group->window;
    const int64_t count = window->pattern.count, entries = nd_mfac_row_entries(window);
    draft d = {.fresh = nd_window_rows(window, 0, 1)};
    d.members = ND_TAKE(workspace, nd_mfac_member, (int64_t)group->count);
    d.fresh.values = d.row = ND_TAKE(workspace, float, count);
    if (window->sparse) {
        d.fresh.values = nd_workspace_take(workspace, entries, nd_dtype_size(window->dtype));
        d.fresh.indices = ND_TAKE(workspace, uint16_t, entries);
        d.error = nd_workspace_take(workspace, count, nd_dtype_size(window->dtype));
    }
    d.products = ND_TAKE(workspace, double, window->live);
    d.weights = ND_TAKE(workspace, double, window->live);
    d.minor = ND_TAKE(workspace, int32_t, 1);
    return d;
}

static shared_space take_shared_space(nd_workspace *workspace, const nd_device *device,
                                      const nd_mfac_task *task)
{
    int64_t live = 0;
    size_t scratch = 0;
    for (size_t i = 0; i < task->count; i++) {
        const nd_window *window = &task->groups[i].window;
        const size_t needed = nd_window_scratch(device, window, 1);
        live = ND_MAX(live, window->live);
        scratch = ND_MAX(scratch, needed);
    }
    shared_space b = {.verdict = task->verdict};
    b.a = ND_TAKE(workspace, double, (live * live));
    b.b = ND_TAKE(workspace, double, live);
    b.scratch = ND_TAKE(workspace, char, (int64_t)scratch);
    return b;
}

size_t nd_mfac_workspace(const nd_device *device, const nd_mfac_task *task)
{
    nd_workspace workspace = {0};
    take_shared_space(&workspace, device, task);
    for (size_t i = 0; i < task->count; i++)
        take_draft(&workspace, &task->groups[i]);
    return workspace.bytes;
}

static nd_mfac_members members_of(const nd_mfac_group *group, const draft *d)
{
    return (nd_mfac_members){d->members, (int64_t)group->count, group->window.pattern.count};
}

static int64_t fresh_row(const nd_mfac_group *group)
{
    return (group->tensors->step - 1) % group->window.m;
}

static nd_mfac_system system_of(const nd_mfac_group *group, const draft *d, const shared_space *b)
{
    return (nd_mfac_system){.m = group->window.m,
                            .live = group->window.live,
                            .fresh = fresh_row(group),
                            .damp = ((const nd_mfac_hyper *)group->tensors->hyper)->damp,
                            .gram = group->gram,
                            .products = d->products,
                            .a = b->a,
                            .b = b->b,
                            .verdict = b->verdict};
}

/* Through the stack, so that a step allocates nothing. Most groups fit in one batch. */
static nd_status send_members(nd_stream *stream, const nd_mfac_group *group, const draft *d)
{
    nd_mfac_member batch[256];
    int64_t start = 0;
    for (size_t first = 0; first < group->count; first += ND_COUNT(batch)) {
        const size_t count = ND_MIN(group->count - first, ND_COUNT(batch));
        for (size_t i = 0; i < count; i++) {
            batch[i] = (nd_mfac_member){group->tensors[first + i], start};
            start += batch[i].tensor.count;
        }
        /* A copy from pageable memory has read its source by the time it returns. */
        ND_TRY(nd_stream_copy(stream, d->members + first, batch, count * sizeof *batch));
    }
    return nd_ok();
}

/* A gradient that is not finite ends up in the row even if that is sparse, since it has the
 * largest magnitude. So it spoils A, and the step is refused. */
static nd_status draft_row(nd_stream *stream, const nd_mfac_group *group, const draft *d,
                           const shared_space *b)
{
    const nd_window *window = &group->window;
    const nd_mfac_gathering gathering = {members_of(group, d), b->verdict, window->dtype,
                                         window->sparse ? group->error : NULL,
                                         window->sparse ? d->error : d->row};
    ND_TRY(send_members(stream, group, d));
    ND_TRY(nd_mfac_passes_for(stream->device)->gather(stream, &gathering));
    if (!window->sparse) return nd_ok();

    const nd_sparse_task selection = nd_window_beside(&d->fresh, window->dtype, d->error);
    ND_TRY(nd_sparse_for(stream->device)->select(stream, &selection));
    ND_TRY(nd_sparse_for(stream->device)->zero(stream, &selection));
    return nd_window_expand(stream, &d->fresh, d->row);
}

static nd_status draft_weights(nd_stream *stream, const nd_mfac_group *group, const draft *d,
                               const shared_space *b)
{
    const nd_mfac_passes *passes = nd_mfac_passes_for(stream->device);
    const nd_window *window = &group->window;
    const nd_mfac_system system = system_of(group, d, b);
    const nd_window earlier =
        nd_window_rows(window, 0, ND_MIN(group->tensors->step - 1, window->m));
    const nd_mfac_products with_earlier = {earlier, 1, 0, d->row, d->products};
    /* In a full window, this replaces the product with the row that is about to leave. */
    const nd_mfac_products with_itself = {d->fresh, 1, 0, d->row, d->products + system.fresh};

    ND_TRY(passes->multiply(stream, &with_earlier, b->scratch));
    ND_TRY(passes->multiply(stream, &with_itself, b->scratch));
    ND_TRY(passes->form(stream, &system));
    ND_TRY(nd_window_factor(stream, window, b->a, d->minor, b->scratch));
    ND_TRY(passes->judge(stream, b->verdict, group->number, d->minor));
    return nd_window_solve(stream, window, b->a, 1, b->b, d->weights, b->scratch);
}

static nd_status commit(nd_stream *stream, const nd_mfac_group *group, const draft *d,
                        const shared_space *b)
{
    const nd_mfac_passes *passes = nd_mfac_passes_for(stream->device);
    const nd_window *window = &group->window;
    const nd_window home = nd_window_rows(window, fresh_row(group), 1);
    const size_t entries = nd_mfac_row_entries(window), size = nd_dtype_size(window->dtype);
    ND_TRY(passes->keep(stream, b->verdict, home.values, d->fresh.values, entries * size));
    if (window->sparse) {
        const size_t index_bytes = entries * sizeof *home.indices;
        ND_TRY(passes->keep(stream, b->verdict, home.indices, d->fresh.indices, index_bytes));
        ND_TRY(
            passes->keep(stream, b->verdict, group->error, d->error, window->pattern.count * size));
    }

    const nd_mfac_hyper *h = group->tensors->hyper;
    const nd_mfac_system system = system_of(group, d, b);
    const nd_mfac_combination update = {*window, 1, d->weights, .y = d->row, b->verdict};
    const nd_mfac_descent descent = {members_of(group, d), nd_descent_of(h->lr, h->weight_decay),
                                     d->row, b->verdict};
    ND_TRY(passes->combine(stream, &update, b->scratch));
    ND_TRY(passes->record(stream, &system));
    return passes->descend(stream, &descent);
}

nd_status nd_mfac_step(nd_stream *stream, const nd_mfac_task *task, void *workspace)
{
    nd_workspace drafts = {workspace};
    const shared_space b = take_shared_space(&drafts, stream->device, task);
    nd_workspace drafts_again = drafts;
    for (size_t i = 0; i < task->count; i++) {
        const draft d = take_draft(&drafts, &task->groups[i]);
        ND_TRY(draft_row(stream, &task->groups[i], &d, &b));
        ND_TRY(draft_weights(stream, &task->groups[i], &d, &b));
    }
    for (size_t i = 0; i < task->count; i++) {
        const draft d = take_draft(&drafts_again, &task->groups[i]);
        ND_TRY(commit(stream, &task->groups[i], &d, &b));
    }
    return nd_ok();
}
