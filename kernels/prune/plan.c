#include "kernels/prune/plan.h"
#include "kernels/common/gemm.h"

#include "kernels/common/workspace.h"

enum {
    MATRICES = 3,          /* a block's: the Gram product, its factor, and what factoring takes */
    SHALLOWEST_PANEL = 64, /* below this a product is all overhead */
};

nd_factor_task nd_inverse_factoring(const nd_inverse_plan *plan, int64_t blocks)
{
    return (nd_factor_task){nd_inverse_matrices(plan, blocks), .a = plan->gram,
                            .factor = plan->factor, .info = plan->info};
}

nd_solve_task nd_inverse_whitening(const nd_inverse_plan *plan, int64_t blocks, int64_t columns)
{
    return (nd_solve_task){nd_inverse_matrices(plan, blocks),
                           ND_SOLVE_FACTOR,
                           columns,
                           .factor = plan->factor,
                           .b = plan->panel,
                           .x = plan->solved};
}

nd_solve_task nd_inverse_dual_solve(const nd_inverse_plan *plan, int64_t blocks)
{
    return (nd_solve_task){nd_inverse_matrices(plan, blocks),
                           ND_SOLVE_CHOLESKY,
                           1,
                           .factor = plan->factor,
                           .b = plan->reduced,
                           .x = plan->dual};
}

static bool whitens(const nd_inverse_plan *plan)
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

static void cut(nd_inverse_plan *plan)
{
    const int64_t room = plan->task->budget / (int64_t)nd_dtype_size(plan->task->dtype);
    const int64_t fixed = (MATRICES * plan->order + 3) * plan->order;
    const int64_t layer = (whitens(plan) ? 2 : 1) * plan->order + 1;
    plan->range_blocks = even_part(plan->blocks, room / (fixed + layer * plan->depth));
    /* Matrices that take most of the budget do not starve their panel. */
    const int64_t deepest = ND_MAX(room - fixed, room / 2) / layer;
    plan->panel_depth = even_part(plan->depth, ND_MAX(deepest, SHALLOWEST_PANEL));
}

static size_t cholesky_workspace(const nd_device *device, const nd_inverse_plan *plan,
                                 int64_t blocks, int64_t depth)
{
    const nd_cholesky_kernels *kernels = nd_cholesky_for(device);
    const nd_factor_task factoring = nd_inverse_factoring(plan, blocks);
    const nd_solve_task solve = whitens(plan) ? nd_inverse_whitening(plan, blocks, depth)
                                              : nd_inverse_dual_solve(plan, blocks);
    const bool inverts = plan->direct && plan->task->goal == ND_INVERSE_DIAGONAL;
    const size_t before = kernels->factor_workspace(device, &factoring);
    const size_t after = inverts ? kernels->invert_workspace(device, &factoring.matrices)
                                 : kernels->solve_workspace(device, &solve);
    const size_t product = nd_gemm_workspace(device, ND_GEMM_SUBTRACT);
    return ND_MAX(product, ND_MAX(before, after));
}

/* The last range and the last panel are smaller, and so may take other variants that need more. */
static size_t most_cholesky_workspace(const nd_device *device, const nd_inverse_plan *plan)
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

static void lay_out(const nd_device *device, nd_inverse_plan *plan, void *memory)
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

int nd_inverse_make_plans(const nd_device *device, const nd_inverse_task *task, void *memory,
                          nd_inverse_plan plans[2])
{
    const nd_gradients *window = &task->window;
    const int64_t whole = window->size / window->block, rest = window->size % window->block;
    plans[0] = (nd_inverse_plan){task, 0, whole, window->block};
    plans[1] = (nd_inverse_plan){task, whole, 1, rest};
    const int count = rest ? 2 : 1;
    for (nd_inverse_plan *plan = plans; plan < plans + count; plan++) {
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
    nd_inverse_plan plans[2];
    nd_inverse_make_plans(device, task, NULL, plans);
    return ND_MAX(plans[0].bytes, plans[1].bytes);
}
