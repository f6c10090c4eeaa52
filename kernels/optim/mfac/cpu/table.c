/* Mapping: a piece of work is a panel of some rows, or a run of a group's elements.
 * Bound:   memory for dense rows; one scattered access to the cache for each entry of sparse ones.
 * Order:   no operation is fused or regrouped, so the bits do not depend on the processor. */
#include "kernels/common/cpu/vectors.h"
#include "kernels/device/thread_pool.h"
#include "kernels/optim/mfac/passes.h"

enum { LANES = 32, ROWS_A_PIECE = 32, ROWS_AT_ONCE = 4, RUN_SIZE = 1 << 16 };

/* Rough nanoseconds for an entry of the window, and for an element of a parameter. */
#define DENSE_COST 0.3
#define SPARSE_COST 1.5
#define ELEMENT_COST 2.0

typedef struct {
    const nd_mfac_products *task;
    int64_t panels, row_groups;
    double *partials;
} products_job;

/* Each worker has room for the sums of one panel, and takes every so-manyth. */
typedef struct {
    const nd_stream *stream;
    const nd_mfac_combination *task;
    int64_t panels, workers;
    double *sums;
} combination_job;

static int64_t workers_for(const nd_device *device, const nd_window *window, int64_t vectors)
{
    const int64_t panels = vectors * nd_mfac_panels(window);
    return ND_MIN(panels, device->processors);
}

static int64_t widest_panel(const nd_window *window)
{
    return nd_mfac_panel_at(window, 0).length;
}

/* Of one row. */
static double panel_cost(const nd_window *window)
{
    return nd_mfac_panel_at(window, 0).entries * (window->sparse ? SPARSE_COST : DENSE_COST);
}

static size_t scratch_bytes(const nd_device *device, const nd_window *window, int64_t vectors)
{
    const int64_t partials = nd_mfac_partial_count(window, vectors);
    const int64_t sums = workers_for(device, window, vectors) * widest_panel(window);
    return ND_MAX(partials, sums) * sizeof(double);
}

static const float *dense_row(const nd_window *window, nd_mfac_panel panel, int64_t row)
{
    return (const float *)window->values + row * window->pattern.count + panel.start;
}

/* Here and below, x and sums start where the panel does. */
static double dense_product(const nd_window *window, nd_mfac_panel panel, int64_t row,
                            const float *x)
{
    const float *values = dense_row(window, panel, row);
    double lanes[LANES] = {0}, sum = 0;
    int i = 0;
    for (; i + LANES <= panel.length; i += LANES) {
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] += (double)values[i + lane] * x[i + lane];
    }
    for (; i < panel.length; i++)
        sum += (double)values[i] * x[i];
    for (int lane = 0; lane < LANES; lane++)
        sum += lanes[lane];
    return sum;
}

/* The block that starts at offset in a panel, with its entries counted through all rows. */
static nd_span block_in(const nd_window *window, nd_mfac_panel panel, int64_t row, int offset)
{
    const nd_pattern *pattern = &window->pattern;
    nd_span span = nd_pattern_span(pattern, (panel.start + offset) / pattern->block);
    span.first_entry += row * nd_pattern_entries(pattern);
    return span;
}

static double sparse_product(const nd_window *window, nd_mfac_panel panel, int64_t row,
                             const float *x)
{
    double sum = 0;
    for (int offset = 0; offset < panel.length; offset += window->pattern.block) {
        const nd_span span = block_in(window, panel, row, offset);
        for (int64_t entry = span.first_entry; entry < span.first_entry + span.kept; entry++) {
            const int index = window->indices[entry];
            const double value = nd_load_f32(window->dtype, window->values, entry);
            if (index < span.length) sum += value * x[offset + index];
        }
    }
    return sum;
}

ND_PER_LEVEL static void multiply_piece(const void *argument, int64_t index)
{
    const products_job *job = argument;
    const nd_window *window = &job->task->window;
    const int64_t number = index / job->row_groups, first = index % job->row_groups * ROWS_A_PIECE;
    const nd_mfac_panel panel = nd_mfac_panel_at(window, number);
    for (int64_t row = first; row < ND_MIN(first + ROWS_A_PIECE, window->live); row++) {
        for (int64_t vector = 0; vector < job->task->vectors; vector++) {
            const float *x = job->task->x + vector * window->pattern.count + panel.start;
            job->partials[(vector * window->live + row) * job->panels + number] =
                window->sparse ? sparse_product(window, panel, row, x)
                               : dense_product(window, panel, row, x);
        }
    }
}

static nd_status multiply(nd_stream *stream, const nd_mfac_products *task, void *scratch)
{
    const nd_window *window = &task->window;
    const products_job job = {task, nd_mfac_panels(window), nd_ceil_div(window->live, ROWS_A_PIECE),
                              scratch};
    const int64_t rows = ND_MIN(window->live, ROWS_A_PIECE) * task->vectors;
    ND_TRY(nd_parallel_for(stream, job.panels * job.row_groups, (double)rows * panel_cost(window),
                           multiply_piece, &job));

    const double *partial = job.partials;
    for (int64_t vector = 0; vector < task->vectors; vector++) {
        for (int64_t row = 0; row < window->live; row++) {
            double sum = 0;
            for (int64_t i = 0; i < job.panels; i++)
                sum += *partial++;
            task->products[vector * task->pitch + row] = sum;
        }
    }
    return nd_ok();
}

static inline void add_dense_rows(const nd_window *window, nd_mfac_panel panel, int64_t first,
                                  int rows, const double *weights, double *restrict sums)
{
    const float *values = dense_row(window, panel, first);
    const int64_t pitch = window->pattern.count;
    for (int i = 0; i < panel.length; i++)
        for (int row = 0; row < rows; row++)
            sums[i] += weights[first + row] * values[row * pitch + i];
}

static void add_sparse_row(const nd_window *window, nd_mfac_panel panel, int64_t row, double weight,
                           double *restrict sums)
{
    for (int offset = 0; offset < panel.length; offset += window->pattern.block) {
        const nd_span span = block_in(window, panel, row, offset);
        for (int64_t entry = span.first_entry; entry < span.first_entry + span.kept; entry++) {
            const int index = window->indices[entry];
            const double value = nd_load_f32(window->dtype, window->values, entry);
            if (index < span.length) sums[offset + index] += weight * value;
        }
    }
}

static void add_rows(const nd_window *window, nd_mfac_panel panel, const double *weights,
                     double *sums)
{
    int64_t row = 0;
    if (window->sparse) {
        for (; row < window->live; row++)
            add_sparse_row(window, panel, row, weights[row], sums);
        return;
    }
    for (; row + ROWS_AT_ONCE <= window->live; row += ROWS_AT_ONCE)
        add_dense_rows(window, panel, row, ROWS_AT_ONCE, weights, sums);
    for (; row < window->live; row++)
        add_dense_rows(window, panel, row, 1, weights, sums);
}

ND_PER_LEVEL static void combine_piece(const void *argument, int64_t worker)
{
    const combination_job *job = argument;
    const nd_mfac_combination *task = job->task;
    const nd_window *window = &task->window;
    double *sums = job->sums + worker * widest_panel(window);
    for (int64_t item = worker; item < task->vectors * job->panels; item += job->workers) {
        if (nd_stream_is_cancelled(job->stream)) return;
        const int64_t vector = item % task->vectors;
        const nd_mfac_panel panel = nd_mfac_panel_at(window, item / task->vectors);
        memset(sums, 0, panel.length * sizeof *sums);
        add_rows(window, panel, task->weights + vector * window->live, sums);
        for (int i = 0; i < panel.length; i++)
            nd_mfac_conclude(task, vector * window->pattern.count + panel.start + i, sums[i]);
    }
}

static nd_status combine(nd_stream *stream, const nd_mfac_combination *task, void *scratch)
{
    const nd_window *window = &task->window;
    const combination_job job = {stream, task, nd_mfac_panels(window),
                                 workers_for(stream->device, window, task->vectors), scratch};
    const double cost = (double)(task->vectors * job.panels * window->live) * panel_cost(window);
    return nd_parallel_for(stream, job.workers, cost / (double)ND_MAX(job.workers, 1),
                           combine_piece, &job);
}

/* Elements of one member, from position until end at most. */
typedef struct {
    nd_step_tensor tensor;
    int64_t first, end; /* within the tensor */
    int64_t start;      /* of the tensor in its group */
} stretch;

static stretch stretch_from(const nd_mfac_members *members, int64_t position, int64_t end)
{
    const nd_mfac_member *member = nd_mfac_member_at(members, position);
    return (stretch){member->tensor, position - member->start,
                     ND_MIN(end - member->start, member->tensor.count), member->start};
}

/* Inlined with constant dtypes, its loop vectorizes. */
static void gather_as(nd_dtype grad_dtype, nd_dtype row_dtype, nd_mfac_gathering task, stretch s)
{
    const nd_grad_factors factors = task.verdict->factors;
    s.tensor.grad_dtype = grad_dtype;
    task.dtype = row_dtype;
    for (int64_t i = s.first; i < s.end; i++)
        nd_mfac_gather_at(&task, factors, &s.tensor, i, s.start + i);
}

ND_PER_LEVEL static void gather_run(const void *job, int64_t begin, int64_t end)
{
    const nd_mfac_gathering task = *(const nd_mfac_gathering *)job;
    for (int64_t position = begin; position < end;) {
        const stretch s = stretch_from(&task.members, position, end);
        if (s.tensor.grad_dtype == ND_F32 && task.dtype == ND_F32)
            gather_as(ND_F32, ND_F32, task, s);
        else
            gather_as(s.tensor.grad_dtype, task.dtype, task, s);
        position = s.start + s.end;
    }
}

ND_PER_LEVEL static void descend_run(const void *job, int64_t begin, int64_t end)
{
    const nd_mfac_descent task = *(const nd_mfac_descent *)job;
    for (int64_t position = begin; position < end;) {
        const stretch s = stretch_from(&task.members, position, end);
        for (int64_t i = s.first; i < s.end; i++)
            nd_descend_at(&s.tensor, task.descent, i, task.update[s.start + i]);
        position = s.start + s.end;
    }
}

static nd_status gather(nd_stream *stream, const nd_mfac_gathering *task)
{
    return nd_parallel_chunks(stream, task->members.count, RUN_SIZE, ELEMENT_COST, gather_run,
                              task);
}

static nd_status descend(nd_stream *stream, const nd_mfac_descent *task)
{
    if (task->verdict->refused) return nd_ok();
    return nd_parallel_chunks(stream, task->members.count, RUN_SIZE, ELEMENT_COST, descend_run,
                              task);
}

static nd_status form(nd_stream *stream, const nd_mfac_system *system)
{
    (void)stream;
    for (int64_t row = 0; row < system->live; row++)
        for (int64_t column = 0; column <= row; column++)
            nd_mfac_form_at(system, row, column);
    return nd_ok();
}

static nd_status record(nd_stream *stream, const nd_mfac_system *system)
{
    (void)stream;
    for (int64_t row = 0; row < system->live; row++)
        nd_mfac_record_at(system, row);
    return nd_ok();
}

static nd_status damp(nd_stream *stream, double *a, int64_t live, double shift)
{
    (void)stream;
    for (int64_t row = 0; row < live; row++)
        nd_mfac_damp_at(a, live, shift, row);
    return nd_ok();
}

static nd_status judge(nd_stream *stream, nd_step_verdict *verdict, int32_t group,
                       const int32_t *minor)
{
    (void)stream;
    nd_mfac_judge(verdict, group, *minor);
    return nd_ok();
}

static nd_status keep(nd_stream *stream, const nd_step_verdict *verdict, void *to, const void *from,
                      size_t bytes)
{
    return verdict->refused ? nd_ok() : nd_stream_copy(stream, to, from, bytes);
}

const nd_mfac_passes nd_mfac_cpu = {scratch_bytes, multiply, combine, gather, form,
                                    damp,          judge,    keep,    record, descend};
