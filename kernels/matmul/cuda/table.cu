/* The CUDA back end's table. It chooses a linear layer's variant, tiles and slices, from its sizes
 * and the card alone, and joins slices.
 *
 * Mapping: in the join, a thread adds up one element of y.
 * Traffic: 4 bytes an element and slice, mostly from the L2 cache.
 * Bound:   the launch itself, since slices are for a y too small to fill the card. */
#include "kernels/matmul/cuda/variants.cuh"

namespace nd::matmul
{
namespace
{

/* Above these, decoding the weight once for cuBLAS costs less than decoding it for each tile. */
constexpr int64_t most_fused_rows = 128, most_plain_rows = 8;

enum class variant { bias_alone, fused, panels, plain };

variant choose_variant(const nd_linear_task &task)
{
    if (task.depth == 0) return variant::bias_alone;
    const bool fused = fused_can(task);
    const int64_t few_rows = task.dense ? 0 : fused ? most_fused_rows : most_plain_rows;
    if (task.rows > few_rows && panels_can(task)) return variant::panels;
    return fused ? variant::fused : variant::plain;
}

struct slicing {
    int64_t slices, cost; /* The cost is counted in steps. */
};

/* The number of slices that finishes soonest. */
slicing choose_slices(int64_t tiles, int64_t steps, int64_t places)
{
    constexpr int64_t block_cost = 3, join_cost = 2, longest_slice = 1024, choices = 32;
    const auto cost = [&](int64_t slices) {
        return nd_ceil_div(tiles * slices, places) * (nd_ceil_div(steps, slices) + block_cost) +
               (slices > 1 ? join_cost : 0);
    };
    const int64_t fewest = nd_ceil_div(steps, longest_slice);
    /* Many waves of blocks fill the card anyway, and their partial sums would be large. */
    const int64_t most = tiles < 4 * places ? std::min(fewest + choices - 1, steps) : fewest;
    slicing best{fewest, cost(fewest)};
    for (int64_t slices = fewest + 1; slices <= most; slices++)
        if (const int64_t own = cost(slices); own < best.cost) best = {slices, own};
    return best;
}

/* Takes the shape that finishes soonest. A tall tile decodes the weight less often, but shorter
 * ones may fill the card better. */
tiling plan_tiles(const nd_device *device, const nd_linear_task &task, variant chosen,
                  void *workspace)
{
    const tile_shapes shapes =
        chosen == variant::fused ? fused_shapes(device) : tile_shapes{1, {plain_shape()}};
    tiling best{};
    int64_t least = INT64_MAX;
    for (int i = 0; i < shapes.count; i++) {
        const tile_shape shape = shapes.at[i];
        tiling plan{task, shape, nd_ceil_div(task.rows, shape.rows),
                    nd_ceil_div(task.outputs, shape.outputs)};
        const int64_t steps = nd_ceil_div(task.depth, shape.step);
        const slicing cut = choose_slices(plan.row_tiles * plan.output_tiles, steps,
                                          int64_t{device->processors} * shape.per_processor);
        plan.slice_depth = nd_ceil_div(steps, cut.slices) * shape.step;
        plan.slices = nd_ceil_div(task.depth, plan.slice_depth);
        plan.partials = static_cast<float *>(workspace);
        if (cut.cost * shape.step_cost < least) {
            least = cut.cost * shape.step_cost;
            best = plan;
        }
        if (plan.row_tiles == 1) break; /* The shapes that follow are taller still. */
    }
    return best;
}

size_t linear_workspace(const nd_device *device, const nd_linear_task *task)
{
    const variant chosen = choose_variant(*task);
    if (chosen == variant::bias_alone) return 0;
    if (chosen == variant::panels) return panels_workspace(*task);
    const int64_t slices = plan_tiles(device, *task, chosen, nullptr).slices;
    return slices == 1 ? 0 : slices * task->rows * task->outputs * sizeof(float);
}

nd_status linear(nd_stream *stream, const nd_linear_task *task, void *workspace)
{
    const variant chosen = choose_variant(*task);
    if (chosen == variant::bias_alone) return join(stream, *task, nullptr, 0);
    if (chosen == variant::panels) return run_panels(stream, *task, workspace);
    const tiling plan = plan_tiles(stream->device, *task, chosen, workspace);
    return chosen == variant::fused ? run_fused(stream, plan) : run_plain(stream, plan);
}

__device__ void join_element(const nd_linear_task *task, const float *partials, int64_t slices,
                             int64_t i)
{
    float sum = 0;
    for (int64_t slice = 0; slice < slices; slice++)
        sum += partials[slice * task->rows * task->outputs + i];
    nd_linear_finish(task, i / task->outputs, i % task->outputs, sum);
}

} // namespace

nd_status join(nd_stream *stream, const nd_linear_task &task, const float *partials, int64_t slices)
{
    return launch_items<join_element>(stream, task.rows * task.outputs, per_launch(slices), task,
                                      partials, slices);
}

} // namespace nd::matmul

const nd_matmul_kernels nd_matmul_cuda = {nd::matmul::linear_workspace, nd::matmul::linear,
                                          nd::matmul::take_triples, nd::matmul::spmm_workspace,
                                          nd::matmul::spmm};
