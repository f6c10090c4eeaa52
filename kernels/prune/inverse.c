/* A factorization that fails leaves NaN, which the pass that writes a range's results reports. */
#include "kernels/common/gemm.h"
#include "kernels/prune/plan.h"
#include "kernels/prune/prune.h"

typedef struct {
    nd_stream *stream;
    const nd_cholesky_kernels *cholesky;
    const nd_inverse_task *task;
    const nd_inverse_plan *plan;
    int64_t first_block, blocks;
} range;

typedef nd_status panel_step(const range *r, const nd_panel *panel);

static nd_status clear(const range *r, void *data, int64_t elements_per_block)
{
    return nd_stream_fill(r->stream, data, 0,
                          r->blocks * elements_per_block * nd_dtype_size(r->task->dtype));
}

static nd_panel whole_panel(const range *r)
{
    return (nd_panel){r->first_block, 0, 0, r->blocks, r->task->window.m, r->plan->length};
}

static int64_t first_element(const range *r, const nd_panel *panel)
{
    return nd_panel_element(panel, &r->task->window, 0, 0);
}

/* A pass with an item for each of the panel's elements. */
static nd_pass panel_pass(const range *r, nd_pass_kind kind, const nd_panel *panel, void *data,
                          void *matrices)
{
    const nd_inverse_task *task = r->task;
    return (nd_pass){kind,
                     panel->blocks,
                     panel->rows,
                     panel->columns,
                     task->first_bad,
                     first_element(r, panel),
                     .part = {task->window, *panel, task->dtype, r->plan->order, task->damp, data,
                              matrices, task->x, task->v, task->q,
                              task->needs_damping && !r->plan->direct}};
}

static nd_status load(const range *r, const nd_panel *panel)
{
    const nd_pattern *pattern = &r->task->window.pattern;
    nd_pass pass = panel_pass(r, ND_PASS_LOAD, panel, r->plan->panel, NULL);
    if (pattern->kept) {
        ND_TRY(clear(r, r->plan->panel, panel->rows * panel->columns));
        pass.kind = ND_PASS_LOAD_ENTRIES;
        pass.columns = nd_pattern_span(pattern, r->first_block).kept;
    }
    return nd_pass_run(r->stream, &pass);
}

/* After the first sweep, a range that is one panel is still there. */
static nd_status sweep(const range *r, bool first, panel_step *step)
{
    const nd_inverse_plan *plan = r->plan;
    for (int64_t start = 0; start < plan->depth; start += plan->panel_depth) {
        const int64_t depth = ND_MIN(plan->panel_depth, plan->depth - start);
        nd_panel panel = whole_panel(r);
        if (plan->direct)
            panel.first_row = start, panel.rows = depth;
        else
            panel.first_column = start, panel.columns = depth;
        if (first || depth < plan->depth) ND_TRY(load(r, &panel));
        ND_TRY(step(r, &panel));
    }
    return nd_ok();
}

/* c -= G b, or with transposed c -= G^T b, where G is the panel. b is a vector for each block, or
 * if it is NULL the left factor's transpose. */
static nd_status subtract_product(const range *r, const nd_panel *panel, bool transposed,
                                  const void *b, void *c)
{
    const nd_dtype dtype = r->task->dtype;
    const nd_view g = nd_view_packed(dtype, r->plan->panel, panel->rows, panel->columns);
    const int64_t rows = transposed ? panel->columns : panel->rows, columns = b ? 1 : rows;
    const int64_t depth = transposed ? panel->rows : panel->columns;
    const nd_view left = transposed ? nd_view_transposed(g) : g;
    const nd_view right = b ? nd_view_packed(dtype, b, depth, 1) : nd_view_transposed(left);
    const nd_view result = nd_view_packed(dtype, c, rows, columns);
    const nd_gemm_part part = b ? ND_WHOLE_PRODUCT : ND_LOWER_AT_LEAST;
    const nd_gemm_task task = {ND_GEMM_SUBTRACT, result, left, right, r->blocks, rows,
                               columns,          depth,  part};
    return nd_gemm(r->stream, &task, r->plan->workspace);
}

static nd_status solve(const range *r, nd_solve_task task)
{
    return r->cholesky->solve(r->stream, &task, r->plan->workspace);
}

/* ---- Factoring ---- */

static nd_status subtract_gram(const range *r, const nd_panel *panel)
{
    return subtract_product(r, panel, r->plan->direct, NULL, r->plan->gram);
}

static nd_status factor(const range *r)
{
    const nd_inverse_plan *plan = r->plan;
    const nd_panel square = {r->first_block, 0, 0, r->blocks, plan->order, plan->order};
    const nd_pass damp = panel_pass(r, ND_PASS_DAMP, &square, NULL, plan->gram);
    nd_pass pivots = panel_pass(r, ND_PASS_PIVOTS, &square, plan->factor, plan->gram);
    pivots.rows = 1;
    const nd_factor_task factoring = nd_inverse_factoring(plan, r->blocks);
    ND_TRY(clear(r, plan->gram, plan->order * plan->order));
    ND_TRY(sweep(r, true, subtract_gram));
    ND_TRY(nd_pass_run(r->stream, &damp));
    ND_TRY(r->cholesky->factor(r->stream, &factoring, plan->workspace));
    return nd_pass_run(r->stream, &pivots);
}

/* ---- The diagonal, and the terms ---- */

static nd_status direct_diagonal(const range *r)
{
    const nd_inverse_plan *plan = r->plan;
    const nd_matrices matrices = nd_inverse_matrices(plan, r->blocks);
    const nd_panel panel = whole_panel(r);
    nd_pass pass = panel_pass(r, ND_PASS_DIRECT_DIAGONAL, &panel, NULL, plan->gram);
    pass.rows = 1;
    ND_TRY(r->cholesky->invert(r->stream, &matrices, plan->factor, plan->gram, plan->workspace));
    return nd_pass_run(r->stream, &pass);
}

static nd_status woodbury_diagonal(const range *r, const nd_panel *panel)
{
    nd_pass pass = panel_pass(r, ND_PASS_WOODBURY_DIAGONAL, panel, r->plan->solved, NULL);
    pass.rows = 1;
    ND_TRY(solve(r, nd_inverse_whitening(r->plan, r->blocks, panel->columns)));
    return nd_pass_run(r->stream, &pass);
}

static nd_status write_terms(const range *r, const nd_panel *panel)
{
    const nd_pass pass = panel_pass(r, ND_PASS_TERMS, panel, r->plan->solved, r->plan->factor);
    ND_TRY(solve(r, nd_inverse_whitening(r->plan, r->blocks, panel->columns)));
    return nd_pass_run(r->stream, &pass);
}

/* ---- Solving ---- */

static nd_status scale(const range *r, const nd_panel *panel, nd_scale_pass scaling)
{
    const nd_pass pass = {ND_PASS_SCALE,
                          1,
                          1,
                          panel->blocks * panel->columns,
                          r->task->first_bad,
                          first_element(r, panel),
                          .scale = scaling};
    return nd_pass_run(r->stream, &pass);
}

/* Both move the panel's part of the task's vector, times a factor. */
static nd_status fetch_x(const range *r, const nd_panel *panel, double by, void *to)
{
    const float *from = r->task->x + first_element(r, panel);
    return scale(r, panel, (nd_scale_pass){r->task->dtype, ND_F32, by, to, from});
}

static nd_status return_x(const range *r, const nd_panel *panel, double by, const void *from)
{
    float *to = r->task->x + first_element(r, panel);
    return scale(r, panel, (nd_scale_pass){ND_F32, r->task->dtype, by, to, from});
}

static nd_status direct_solve(const range *r)
{
    const nd_panel panel = whole_panel(r);
    ND_TRY(fetch_x(r, &panel, 1, r->plan->reduced));
    ND_TRY(solve(r, nd_inverse_dual_solve(r->plan, r->blocks)));
    return return_x(r, &panel, (double)r->task->window.m, r->plan->dual);
}

/* reduced += G x */
static nd_status reduce(const range *r, const nd_panel *panel)
{
    ND_TRY(fetch_x(r, panel, -1, r->plan->x));
    return subtract_product(r, panel, false, r->plan->x, r->plan->reduced);
}

/* x = (x - G^T dual) / damp */
static nd_status expand(const range *r, const nd_panel *panel)
{
    const nd_inverse_plan *plan = r->plan;
    ND_TRY(fetch_x(r, panel, 1, plan->x));
    ND_TRY(subtract_product(r, panel, true, plan->dual, plan->x));
    return return_x(r, panel, 1 / r->task->damp, plan->x);
}

static nd_status woodbury_solve(const range *r)
{
    ND_TRY(clear(r, r->plan->reduced, r->plan->order));
    ND_TRY(sweep(r, false, reduce));
    ND_TRY(solve(r, nd_inverse_dual_solve(r->plan, r->blocks)));
    return sweep(r, false, expand);
}

static nd_status run_range(const range *r)
{
    ND_TRY(factor(r));
    const bool direct = r->plan->direct;
    switch (r->task->goal) {
    case ND_INVERSE_DIAGONAL:
        return direct ? direct_diagonal(r) : sweep(r, false, woodbury_diagonal);
    case ND_INVERSE_SOLVE: return direct ? direct_solve(r) : woodbury_solve(r);
    default: return sweep(r, false, write_terms);
    }
}

nd_status nd_inverse_run(nd_stream *stream, const nd_inverse_task *task, void *workspace)
{
    nd_inverse_plan plans[2];
    const int count = nd_inverse_make_plans(stream->device, task, workspace, plans);
    for (const nd_inverse_plan *plan = plans; plan < plans + count; plan++)
        for (int64_t done = 0; done < plan->blocks; done += plan->range_blocks)
            ND_TRY(run_range(&(range){stream, nd_cholesky_for(stream->device), task, plan,
                                      plan->first_block + done,
                                      ND_MIN(plan->range_blocks, plan->blocks - done)}));
    return nd_ok();
}
