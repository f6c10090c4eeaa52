/* What a back end supplies to M-FAC, and the arithmetic that the back ends share. Passes are queued
 * and not waited for; the number of launches does not depend on the number of parameters.
 *
 * All sums are in f64. In f32, the scalar products of nearly dependent rows would leave A
 * indefinite, and the terms of a combination can be larger than their sum by A's condition number.
 * A product of two f32 values is exact in f64, and every scalar product of a window is summed in
 * the same order, so equal rows have equal products wherever they lie. */
#pragma once

#include <float.h>

#include "kernels/optim/mfac/mfac.h"

ND_BEGIN_C

/* A parameter, and where it starts among its group's elements. */
typedef struct {
    nd_step_tensor tensor;
    int64_t start;
} nd_mfac_member;

/* A group's parameters as one vector of count elements. */
typedef struct {
    const nd_mfac_member *at; /* on the device */
    int64_t member_count, count;
} nd_mfac_members;

ND_MATH const nd_mfac_member *nd_mfac_member_at(const nd_mfac_members *members, int64_t position)
{
    const nd_mfac_member *all = members->at;
    return all + nd_find_owner(&all->start, sizeof *all, members->member_count, position);
}

/* row = the gradients, plus error unless that is NULL. Both are of dtype. */
typedef struct {
    nd_mfac_members members;
    const nd_step_verdict *verdict; /* for its factors */
    nd_dtype dtype;
    const void *error;
    void *row;
} nd_mfac_gathering;

/* Element i of the tensor, which is at that position in the group. */
ND_MATH void nd_mfac_gather_at(const nd_mfac_gathering *task, nd_grad_factors factors,
                               const nd_step_tensor *tensor, int64_t i, int64_t position)
{
    float value = nd_gradient_at(tensor, factors, i);
    if (task->error)
        value = nd_load_f32(task->dtype, task->error, position) + nd_round_to(task->dtype, value);
    nd_store_f32(task->dtype, task->row, position, value);
}

typedef struct {
    nd_mfac_members members;
    nd_descent descent;
    const float *update;
    const nd_step_verdict *verdict;
} nd_mfac_descent;

/* products[v * pitch + r] = the scalar product of vector v with live row r. */
typedef struct {
    nd_window window;
    int64_t vectors, pitch;
    const float *x; /* [vectors, count] */
    double *products;
} nd_mfac_products;

/* y = G^T weights for each vector; or, given x, y = (x - G^T weights) / damp. */
typedef struct {
    nd_window window;
    int64_t vectors;
    const double *weights; /* [vectors, live] */
    const float *x;
    double damp;
    float *y; /* [vectors, count] */
    /* NULL, or a step's. After a refusal the fresh row is not there, and y means nothing. */
    const nd_step_verdict *verdict;
} nd_mfac_combination;

ND_MATH void nd_mfac_conclude(const nd_mfac_combination *task, int64_t at, double sum)
{
    task->y[at] = (float)(task->x ? (task->x[at] - sum) / task->damp : sum);
}

/* A c = m e for the unit vector e of the fresh row, whose products are not in gram yet. */
typedef struct {
    int64_t m, live, fresh;
    double damp;
    double *gram;           /* [m, m] */
    const double *products; /* [live] */
    double *a, *b;          /* [live, live] and [live] */
    const nd_step_verdict *verdict;
} nd_mfac_system;

/* For column <= row. */
ND_MATH void nd_mfac_form_at(const nd_mfac_system *system, int64_t row, int64_t column)
{
    const double m = (double)system->m;
    const double product = row == system->fresh      ? system->products[column]
                           : column == system->fresh ? system->products[row]
                                                     : system->gram[row * system->m + column];
    system->a[row * system->live + column] = row == column ? product + m * system->damp : product;
    if (column == 0) system->b[row] = row == system->fresh ? m : 0;
}

/* The first refusal stands. */
ND_MATH void nd_mfac_judge(nd_step_verdict *verdict, int32_t group, int32_t minor)
{
    if (verdict->refused || !minor) return;
    verdict->refused = true;
    verdict->group = group;
    verdict->minor = minor;
}

ND_MATH void nd_mfac_record_at(const nd_mfac_system *system, int64_t row)
{
    if (system->verdict->refused) return;
    system->gram[row * system->m + system->fresh] = system->products[row];
    system->gram[system->fresh * system->m + row] = system->products[row];
}

/* Adds to a diagonal element of a, [live, live]. If rounding swallows the shift, a vector that the
 * rows span would come back as noise; so the element becomes NaN, which no factorization takes. */
ND_MATH void nd_mfac_damp_at(double *a, int64_t live, double shift, int64_t row)
{
    double *element = &a[row * live + row];
    *element = shift < 16 * DBL_EPSILON * *element ? (double)NAN : *element + shift;
}

/* A window is worked on in panels: runs of columns, which if it is sparse are whole blocks. Their
 * f64 sums fit in any card's shared memory, unless one block is wider than this. */
enum { ND_MFAC_PANEL = 12288 };

typedef struct {
    int64_t start, first_entry;
    int length, entries; /* in a dense row, each element is an entry */
} nd_mfac_panel;

ND_MATH int64_t nd_mfac_row_entries(const nd_window *window)
{
    return window->sparse ? nd_pattern_entries(&window->pattern) : window->pattern.count;
}

ND_MATH int nd_mfac_panel_width(const nd_window *window)
{
    const int block = window->sparse ? window->pattern.block : 1;
    return ND_MAX(ND_MFAC_PANEL / block, 1) * block;
}

ND_MATH int64_t nd_mfac_panels(const nd_window *window)
{
    return nd_ceil_div(window->pattern.count, nd_mfac_panel_width(window));
}

ND_MATH nd_mfac_panel nd_mfac_panel_at(const nd_window *window, int64_t index)
{
    const nd_pattern *pattern = &window->pattern;
    const int width = nd_mfac_panel_width(window);
    const int length = (int)ND_MIN(pattern->count - index * width, width);
    nd_mfac_panel panel = {index * width, index * width, length, length};
    if (window->sparse) {
        panel.first_entry = index * (width / pattern->block) * pattern->kept;
        panel.entries = length / pattern->block * pattern->kept +
                        (length % pattern->block ? pattern->kept_last : 0);
    }
    return panel;
}

/* Products are summed by panel first, into [vectors, live, panels]. */
ND_MATH int64_t nd_mfac_partial_count(const nd_window *window, int64_t vectors)
{
    return vectors * window->live * nd_mfac_panels(window);
}

typedef struct {
    /* Bytes of scratch for multiply or combine. They serve fewer vectors or live rows too. */
    size_t (*scratch)(const nd_device *device, const nd_window *window, int64_t vectors);

    /* In these two, an index outside its block is passed over. vectors is above 0. */
    nd_status (*multiply)(nd_stream *stream, const nd_mfac_products *task, void *scratch);
    nd_status (*combine)(nd_stream *stream, const nd_mfac_combination *task, void *scratch);

    nd_status (*gather)(nd_stream *stream, const nd_mfac_gathering *task);
    /* Writes b and the lower triangle of a. */
    nd_status (*form)(nd_stream *stream, const nd_mfac_system *system);
    /* nd_mfac_damp_at for each of so many rows, which is above 0. */
    nd_status (*damp)(nd_stream *stream, double *a, int64_t live, double shift);
    nd_status (*judge)(nd_stream *stream, nd_step_verdict *verdict, int32_t group,
                       const int32_t *minor);

    /* These three do nothing after a refusal. The first copies, from an array that is aligned. */
    nd_status (*keep)(nd_stream *stream, const nd_step_verdict *verdict, void *to, const void *from,
                      size_t bytes);
    /* Writes the fresh row and column of gram. */
    nd_status (*record)(nd_stream *stream, const nd_mfac_system *system);
    nd_status (*descend)(nd_stream *stream, const nd_mfac_descent *task);
} nd_mfac_passes;

extern const nd_mfac_passes nd_mfac_cpu, nd_mfac_cuda;

static inline const nd_mfac_passes *nd_mfac_passes_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_mfac_cpu, &nd_mfac_cuda);
}

/* ---- What the step and the inverse-Fisher product both do with a window (window.c) ---- */

/* So many rows from first on, as a window of their own. */
nd_window nd_window_rows(const nd_window *window, int64_t first, int64_t rows);

/* The live rows of a sparse window, beside a dense array of as many. */
nd_sparse_task nd_window_beside(const nd_window *window, nd_dtype dtype, void *dense);

/* Writes the live rows of a sparse window out in full. */
nd_status nd_window_expand(nd_stream *stream, const nd_window *window, float *dense);

/* Bytes of scratch that are enough for any of the window's passes over so many vectors, and for
 * either of the two below. */
size_t nd_window_scratch(const nd_device *device, const nd_window *window, int64_t vectors);

/* Factors the lower triangle of a, [live, live], in place. */
nd_status nd_window_factor(nd_stream *stream, const nd_window *window, double *a, int32_t *minor,
                           void *scratch);

/* Solves A c = b, where both are [vectors, live]. */
nd_status nd_window_solve(nd_stream *stream, const nd_window *window, const double *factor,
                          int64_t vectors, const double *b, double *c, void *scratch);

ND_END_C
