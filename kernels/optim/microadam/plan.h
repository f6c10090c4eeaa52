/* A MicroAdam step as a table in its workspace, and the arithmetic of its passes.
 *
 * Each pass covers all tensors at once:
 *   choose   for each top-k block, writes the window's new row from gradient + error;
 *   encode   the three passes of minmax.h make the error what that row left over;
 *   apply    for each tile, sums the window and moves the parameter;
 *   encode   again, to fade the error of the tensors that have an alpha.
 * gradient + error is formed anew by each pass that needs it, and never stored. */
#pragma once

#include "kernels/optim/microadam/minmax.h"

ND_BEGIN_C

typedef enum { ND_BY_TILE, ND_BY_TOPK_BLOCK, ND_CUT_COUNT } nd_cut;

/* What one row counts for in the two moments, bias correction included. */
typedef struct {
    double first, second;
} nd_row_weights;

typedef struct {
    int64_t first[ND_CUT_COUNT]; /* pieces in the tensors before this one */
    nd_step_tensor tensor;
    nd_dtype arithmetic;
    nd_minmax4 error;
    nd_range *ranges;

    nd_pattern pattern;
    int64_t entries, newest_row, live_rows;
    uint16_t *indices, *values;

    nd_row_weights newest_weights, betas;
    nd_descent descent;
    float eps, alpha, fade;
} nd_microadam_record;

typedef struct {
    nd_microadam_record *records;
    int64_t count, pieces[ND_CUT_COUNT];
    nd_range *ranges; /* of all tensors */
    size_t range_bytes, bytes;
    nd_pattern largest; /* the pattern of the longest tensor */
    const nd_step_verdict *verdict;
    bool fades;
} nd_microadam_plan;

/* workspace may be NULL. The records are left for the back end to fill. */
nd_microadam_plan nd_microadam_plan_of(const nd_microadam_task *task, void *workspace);
/* previous is the record of tensor i - 1, or NULL. */
nd_microadam_record nd_microadam_record_of(const nd_microadam_task *task,
                                           const nd_microadam_plan *plan, int64_t i,
                                           const nd_microadam_record *previous);
size_t nd_microadam_workspace(const nd_device *device, const nd_microadam_task *task);
size_t nd_minmax4_workspace(const nd_device *device, const nd_minmax4 *to);

ND_MATH const nd_microadam_record *nd_owner_of(const nd_microadam_plan *plan, nd_cut cut,
                                               int64_t piece)
{
    const nd_microadam_record *all = plan->records;
    return all + nd_find_owner(&all->first[cut], sizeof *all, plan->count, piece);
}

ND_MATH nd_stretch nd_tile_in(const nd_microadam_record *record, int64_t piece)
{
    return nd_tile_of(record->tensor.count, piece - record->first[ND_BY_TILE]);
}

/* With first_entry in the newest row. */
ND_MATH nd_span nd_span_in(const nd_microadam_record *record, int64_t piece)
{
    nd_span span = nd_pattern_span(&record->pattern, piece - record->first[ND_BY_TOPK_BLOCK]);
    span.first_entry += record->newest_row * record->entries;
    return span;
}

/* The entries, in any one row, of the top-k blocks that a tile touches. */
typedef struct {
    int64_t first_entry;
    int entries, block, kept;
    int origin, length; /* the first of those blocks starts at origin, counted from the tile */
} nd_overlap;

ND_MATH nd_overlap nd_overlap_of(const nd_microadam_record *record, nd_stretch tile)
{
    const int block = record->pattern.block, kept = record->pattern.kept;
    const nd_ruler ruler = nd_ruler_from(block, tile.start);
    const int64_t first = ruler.first * kept, blocks = nd_block_at(ruler, tile.length - 1) + 1;
    const nd_overlap overlap = {first,
                                (int)ND_MIN(blocks * kept, record->entries - first),
                                block,
                                kept,
                                nd_block_start(ruler, 0),
                                tile.length};
    return overlap;
}

/* Where the block of an entry starts, counted from the tile. */
ND_MATH int nd_origin_of(const nd_overlap *overlap, uint32_t entry)
{
    return overlap->origin + (int)(entry / overlap->kept) * overlap->block;
}

/* Where in the tile an index points; negative if elsewhere, or if it is outside its block. */
ND_MATH int nd_place_of(const nd_overlap *overlap, int origin, int index)
{
    return index < overlap->block && origin + index < overlap->length ? origin + index : -1;
}

/* Walks the live rows from the newest to the oldest. */
typedef struct {
    int64_t row;
    nd_row_weights weights;
} nd_row_walk;

ND_MATH nd_row_walk nd_newest_row(const nd_microadam_record *record)
{
    const nd_row_walk walk = {record->newest_row, record->newest_weights};
    return walk;
}

ND_MATH nd_row_walk nd_older_row(const nd_microadam_record *record, nd_row_walk walk)
{
    walk.row = (walk.row ? walk.row : record->live_rows) - 1;
    walk.weights.first *= record->betas.first;
    walk.weights.second *= record->betas.second;
    return walk;
}

/* The weights sum to at most 1, so first cannot overflow. If second does, the direction is 0. */
ND_MATH void nd_add_to_moments(float *first, float *second, float first_weight, float second_weight,
                               uint16_t half)
{
    const float value = nd_bf16_to_f32(half);
    *first = fmaf(first_weight, value, *first);
    *second = fmaf(second_weight * value, value, *second);
}

ND_MATH float nd_direction_of(float first, float second, float eps)
{
    return first / (second == 0 ? INFINITY : sqrtf(second) + eps);
}

/* Before rounding. A sum beyond bf16's range saturates, so that it cannot spoil the state. */
ND_MATH float nd_with_error(float grad, nd_grad_factors factors, float error)
{
    return nd_saturate(grad * factors.unscale * factors.clip + error);
}

/* Of an element that went into the window. */
ND_MATH float nd_left_over(float sum)
{
    return sum - nd_round_to_bf16(sum);
}

ND_END_C
