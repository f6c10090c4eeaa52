/* F^-1 x = (x - G^T A^-1 G x) / damp, for either back end. Nothing is rounded to f32 before the
 * subtraction, which cancels where x lies in the span of the window. */
#include "kernels/common/workspace.h"
#include "kernels/optim/mfac/passes.h"

/* Vectors, and the window's own rows, go through the passes in batches of about BATCH_ELEMENTS.
 * Dense rows need no room, and LEAST_DENSE_BATCH of them share one reading of the window. */
enum { BATCH_ELEMENTS = 1 << 22, LARGEST_BATCH = 4096, LEAST_DENSE_BATCH = 8 };
/* A launch is never less than one panel of every row for a whole batch. So that it stays short, a
 * batch has at most so many multiply-adds in a panel. */
enum { PANEL_WORK = 1 << 30 };

typedef struct {
    int64_t row_batch, vector_batch;
    double *a;
    float *rows;                /* [row_batch, count], for a sparse window */
    double *products, *weights; /* [vector_batch, live] */
    void *scratch;
    size_t bytes;
} layout;

static int64_t batch_size(const nd_window *window, int64_t wanted)
{
    const int64_t length = ND_MAX(window->pattern.count, window->live);
    const int64_t brief = PANEL_WORK / (window->live * nd_mfac_panel_at(window, 0).entries + 1);
    const int64_t small = ND_MIN(BATCH_ELEMENTS / (length + 1), LARGEST_BATCH);
    const int64_t fitting = ND_MIN(small, brief);
    const int64_t size = ND_MAX(fitting, window->sparse ? 1 : LEAST_DENSE_BATCH);
    return ND_MIN(size, ND_MAX(wanted, 1));
}

/* A short last batch may be solved by another variant, which needs more. */
static size_t scratch_bytes(const nd_device *device, const nd_fisher_task *task, const layout *l)
{
    const nd_window *window = &task->window;
    const size_t for_rows = nd_mfac_passes_for(device)->scratch(device, window, l->row_batch);
    const size_t for_whole = nd_window_scratch(device, window, l->vector_batch);
    const size_t for_last = nd_window_scratch(device, window, task->vectors % l->vector_batch);
    const size_t for_vectors = ND_MAX(for_whole, for_last);
    return ND_MAX(for_rows, for_vectors);
}

static layout lay_out(const nd_device *device, const nd_fisher_task *task, void *memory)
{
    const nd_window *window = &task->window;
    nd_workspace workspace = {memory};
    layout l = {batch_size(window, window->live), batch_size(window, task->vectors)};
    l.a = ND_TAKE(&workspace, double, (window->live * window->live));
    l.rows = ND_TAKE(&workspace, float, window->sparse ? l.row_batch * window->pattern.count : 0);
    l.products = ND_TAKE(&workspace, double, (l.vector_batch * window->live));
    l.weights = ND_TAKE(&workspace, double, (l.vector_batch * window->live));
    l.scratch = ND_TAKE(&workspace, char, (int64_t)scratch_bytes(device, task, &l));
    l.bytes = workspace.bytes;
    return l;
}

size_t nd_fisher_workspace(const nd_device *device, const nd_fisher_task *task)
{
    return lay_out(device, task, NULL).bytes;
}

/* Each batch of rows meets the rows up to its own last, which covers the lower triangle. */
static nd_status form_a(nd_stream *stream, const nd_fisher_task *task, const layout *l)
{
    const nd_mfac_passes *passes = nd_mfac_passes_for(stream->device);
    const nd_window *window = &task->window;
    const int64_t live = window->live;
    for (int64_t first = 0; first < live; first += l->row_batch) {
        const nd_window batch = nd_window_rows(window, first, ND_MIN(live - first, l->row_batch));
        const nd_mfac_products products = {nd_window_rows(window, 0, first + batch.live),
                                           batch.live, live, batch.sparse ? l->rows : batch.values,
                                           l->a + first * live};
        if (batch.sparse) ND_TRY(nd_window_expand(stream, &batch, l->rows));
        ND_TRY(passes->multiply(stream, &products, l->scratch));
    }
    return live ? passes->damp(stream, l->a, live, (double)window->m * task->damp) : nd_ok();
}

static nd_status solve_batch(nd_stream *stream, const nd_fisher_task *task, const layout *l,
                             int64_t first)
{
    const nd_mfac_passes *passes = nd_mfac_passes_for(stream->device);
    const nd_window *window = &task->window;
    const int64_t vectors = ND_MIN(task->vectors - first, l->vector_batch);
    const float *x = task->x + first * window->pattern.count;
    float *y = task->y + first * window->pattern.count;
    const nd_mfac_products products = {*window, vectors, window->live, x, l->products};
    const nd_mfac_combination combination = {*window, vectors, l->weights, x, task->damp, y};

    ND_TRY(passes->multiply(stream, &products, l->scratch));
    ND_TRY(nd_window_solve(stream, window, l->a, vectors, l->products, l->weights, l->scratch));
    return passes->combine(stream, &combination, l->scratch);
}

nd_status nd_fisher_solve(nd_stream *stream, const nd_fisher_task *task, void *workspace)
{
    if (task->window.pattern.count == 0) return nd_ok();
    const layout l = lay_out(stream->device, task, workspace);
    ND_TRY(form_a(stream, task, &l));
    ND_TRY(nd_window_factor(stream, &task->window, l.a, task->minor, l.scratch));
    for (int64_t first = 0; first < task->vectors; first += l.vector_batch)
        ND_TRY(solve_batch(stream, task, &l, first));
    return nd_ok();
}
