/* A factorization that fails leaves NaN, which the pass that writes a range's results reports. */
#include "kernels/prune/inverse.h"

#include "kernels/cholesky/cholesky.h"
#include "kernels/common/gemm.h"
#include "kernels/common/workspace.h"
#include "kernels/prune/prune.h"

/* With G a block's m gradients, there are two ways to its inverse, and the smaller matrix wins:
 *   direct:   m F = m damp I + G^T G, which has no cancellation;
 *   Woodbury: A = m damp I + G G^T = L L^T and W = L^-1 G, so F^-1 = (I - W^T W) / damp.
 * The Gram product runs over G's other side, its depth. A block that is too deep for the budget
 * is a range by itself, and comes in several panels. */
typedef struct {
    const nd_inverse_task *task;
    int64_t first_block, blocks, length;
    bool direct;
    int64_t order, depth;
    int64_t range_blocks, panel_depth;

    /* For one range, in the task's dtype. */
    void *panel, *solved;     /* G and W */
    void *gram, *factor;      /* the first is free again once the second is made */
    void *x, *reduced, *dual; /* a panel's part of a vector; and two vectors of the order */
    int32_t *info;
    void *workspace; /* for Cholesky's kernels and for nd_gemm */
    size_t bytes;    /* of all these */
} inverse_plan;

/* ---- Plans: the task decides how blocks are cut into ranges and panels, never the load ---- */

enum {
    MATRICES = 3,          /* a block's: the Gram product, its factor, and what factoring takes */
    SHALLOWEST_PANEL = 64, /* below this a product is all overhead */
};

static nd_matrices matrices_of(const inverse_plan *plan, int64_t blocks)
{
    return (nd_matrices){plan->task->dtype, blocks, plan->order};
}

static nd_factor_task factoring_of(const inverse_plan *plan, int64_t blocks)
{
    return (nd_factor_task){matrices_of(plan, blocks), .a = plan->gram, .factor = plan->factor,
                            .info = plan->info};
}

/* solved = L^-1 panel */
static nd_solve_task whitening_of(const inverse_plan *plan, int64_t blocks, int64_t columns)
{
    return (nd_solve_task){matrices_of(plan, blocks), ND_SOLVE_FACTOR,  columns,
                           .factor = plan->factor,    .b = plan->panel, .x = plan->solved};
}

/* dual = (L L^T)^-1 reduced */
static nd_solve_task dual_solve_of(const inverse_plan *plan, int64_t blocks)
{
    return (nd_solve_task){matrices_of(plan, blocks), ND_SOLVE_CHOLESKY,  1,
                           .factor = plan->factor,    .b = plan->reduced, .x = plan->dual};
}

static bool whitens(const inverse_plan *plan)
{
    return !plan->direct && plan->task->goal != ND_INVERSE_SOLVE;
}

/* The size of the parts when count is cut evenly into parts of at most so many. */
static int64_t even_part(int64_t count, int64_t most)
{
    return nd_ceil_div(count, nd_ceil_div(count, ND_MAX(most, 1)));
}

static int64_t last_part(int64_t count, int64_t part)
{
    return (count - 1) % part + 1;
}

static void cut(inverse_plan *plan)
{
    const int64_t room = plan->task->budget / (int64_t)nd_dtype_size(plan->task->dtype);
    const int64_t fixed = (MATRICES * plan->order + 3) * plan->order;
    const int64_t layer = (whitens(plan) ? 2 : 1) * plan->order + 1;
    plan->range_blocks = even_part(plan->blocks, room / (fixed + layer * plan->depth));
    /* Matrices that take most of the budget do not starve their panel. */
    const int64_t deepest = ND_MAX(room - fixed, room / 2) / layer;
    plan->panel_depth = even_part(plan->depth, ND_MAX(deepest, SHALLOWEST_PANEL));
}

static size_t cholesky_workspace(const nd_device *device, const inverse_plan *plan, int64_t blocks,
                                 int64_t depth)
{
    const nd_cholesky_kernels *kernels = nd_cholesky_for(device);
    const nd_factor_task factoring = factoring_of(plan, blocks);
    const nd_solve_task solve =
        whitens(plan) ? whitening_of(plan, blocks, depth) : dual_solve_of(plan, blocks);
    const bool inverts = plan->direct && plan->task->goal == ND_INVERSE_DIAGONAL;
    const size_t before = kernels->factor_workspace(device, &factoring);
    const size_t after = inverts ? kernels->invert_workspace(device, &factoring.matrices)
                                 : kernels->solve_workspace(device, &solve);
    const size_t product = nd_gemm_workspace(device, ND_GEMM_SUBTRACT);
    return ND_MAX(product, ND_MAX(before, after));
}

/* The last range and the last panel are smaller, and so may take other variants that need more. */
static size_t most_cholesky_workspace(const nd_device *device, const inverse_plan *plan)
{
    const int64_t blocks[] = {plan->range_blocks, last_part(plan->blocks, plan->range_blocks)};
    const int64_t depths[] = {plan->panel_depth, last_part(plan->depth, plan->panel_depth)};
    size_t most = 0;
    for (int i = 0; i < 4; i++) {
        const size_t bytes = cholesky_workspace(device, plan, blocks[i / 2], depths[i % 2]);
        most = ND_MAX(most, bytes);
    }
    return most;
}

static void lay_out(const nd_device *device, inverse_plan *plan, void *memory)
{
    nd_workspace space = {memory};
    const size_t size = nd_dtype_size(plan->task->dtype);
    const int64_t lines = plan->range_blocks * plan->order;
    plan->panel = nd_workspace_take(&space, lines * plan->panel_depth, size);
    plan->solved = nd_workspace_take(&space, whitens(plan) ? lines * plan->panel_depth : 0, size);
    plan->gram = nd_workspace_take(&space, lines * plan->order, size);
    plan->factor = nd_workspace_take(&space, lines * plan->order, size);
    plan->x = nd_workspace_take(&space, plan->range_blocks * plan->panel_depth, size);
    plan->reduced = nd_workspace_take(&space, lines, size);
    plan->dual = nd_workspace_take(&space, lines, size);
    plan->info = ND_TAKE(&space, int32_t, plan->range_blocks);
    plan->workspace = ND_TAKE(&space, char, most_cholesky_workspace(device, plan));
    plan->bytes = space.bytes;
}

/* Plans the whole blocks, and then the short one if there is one. Returns how many plans that
 * makes. They share memory, which may be NULL. */
static int make_plans(const nd_device *device, const nd_inverse_task *task, void *memory,
                      inverse_plan plans[2])
{
    const nd_gradients *window = &task->window;
    const int64_t whole = window->size / window->block, rest = window->size % window->block;
    plans[0] = (inverse_plan){task, 0, whole, window->block};
    plans[1] = (inverse_plan){task, whole, 1, rest};
    const int count = rest ? 2 : 1;
    for (inverse_plan *plan = plans; plan < plans + count; plan++) {
        plan->direct = plan->length <= window->m && task->goal != ND_INVERSE_TERMS;
        plan->order = plan->direct ? plan->length : window->m;
        plan->depth = plan->direct ? window->m : plan->length;
        cut(plan);
        lay_out(device, plan, memory);
    }
    return count;
}

size_t nd_inverse_workspace(const nd_device *device, const nd_inverse_task *task)
{
    inverse_plan plans[2];
    make_plans(device, task, NULL, plans);
    return ND_MAX(plans[0].bytes, plans[1].bytes);
}

/* ---- One range ---- */

typedef struct {
    nd_stream *stream;
    const nd_cholesky_kernels *cholesky;
    const nd_inverse_task *task;
    const inverse_plan *plan;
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
    const inverse_plan *plan = r->plan;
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
    const nd_gemm_task task = {ND_GEMM_SUBTRACT, result, left,       right, r->blocks, rows,
                               columns,          depth,  .lower = !b};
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
    const inverse_plan *plan = r->plan;
    const nd_panel square = {r->first_block, 0, 0, r->blocks, plan->order, plan->order};
    const nd_pass damp = panel_pass(r, ND_PASS_DAMP, &square, NULL, plan->gram);
    nd_pass pivots = panel_pass(r, ND_PASS_PIVOTS, &square, plan->factor, plan->gram);
    pivots.rows = 1;
    const nd_factor_task factoring = factoring_of(plan, r->blocks);
    ND_TRY(clear(r, plan->gram, plan->order * plan->order));
    ND_TRY(sweep(r, true, subtract_gram));
    ND_TRY(nd_pass_run(r->stream, &damp));
    ND_TRY(r->cholesky->factor(r->stream, &factoring, plan->workspace));
    return nd_pass_run(r->stream, &pivots);
}

/* ---- The diagonal, and the terms ---- */

static nd_status direct_diagonal(const range *r)
{
    const inverse_plan *plan = r->plan;
    const nd_matrices matrices = matrices_of(plan, r->blocks);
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
    ND_TRY(solve(r, whitening_of(r->plan, r->blocks, panel->columns)));
    return nd_pass_run(r->stream, &pass);
}

static nd_status write_terms(const range *r, const nd_panel *panel)
{
    const nd_pass pass = panel_pass(r, ND_PASS_TERMS, panel, r->plan->solved, r->plan->factor);
    ND_TRY(solve(r, whitening_of(r->plan, r->blocks, panel->columns)));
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
    ND_TRY(solve(r, dual_solve_of(r->plan, r->blocks)));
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
    const inverse_plan *plan = r->plan;
    ND_TRY(fetch_x(r, panel, 1, plan->x));
    ND_TRY(subtract_product(r, panel, true, plan->dual, plan->x));
    return return_x(r, panel, 1 / r->task->damp, plan->x);
}

static nd_status woodbury_solve(const range *r)
{
    ND_TRY(clear(r, r->plan->reduced, r->plan->order));
    ND_TRY(sweep(r, false, reduce));
    ND_TRY(solve(r, dual_solve_of(r->plan, r->blocks)));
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
    inverse_plan plans[2];
    const int count = make_plans(stream->device, task, workspace, plans);
    for (const inverse_plan *plan = plans; plan < plans + count; plan++)
        for (int64_t done = 0; done < plan->blocks; done += plan->range_blocks)
            ND_TRY(run_range(&(range){stream, nd_cholesky_for(stream->device), task, plan,
                                      plan->first_block + done,
                                      ND_MIN(plan->range_blocks, plan->blocks - done)}));
    return nd_ok();
}
