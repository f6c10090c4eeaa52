/* The passes of plan.h on the CPU. Each is an nd_piece, and works in its thread's stack. */
#include "kernels/common/cpu/clones.h"
#include "kernels/device/thread_pool.h"
#include "kernels/optim/microadam/cpu/codec.h"
#include "kernels/optim/microadam/cpu/stretch.h"
#include "kernels/optim/microadam/plan.h"
#include "kernels/sparse/cpu/largest.h"

/* Rough nanoseconds for an element in one pass, and for storing a range. */
#define ELEMENT_COST 1.5
#define RANGE_COST 2.0

/* gradient + error, for at most a tile's length. */
static void form_sums(const nd_microadam_entry *entry, nd_grad_factors factors, nd_stretch stretch,
                      float *restrict sums)
{
    const nd_target *target = &entry->target;
    float room[ND_TILE];
    const float *grads =
        nd_widen(target->grad_dtype, target->grad, stretch.start, stretch.length, room);
    nd_decode_stretch(&entry->error, stretch, 1, entry->arithmetic, sums);
    for (int i = 0; i < stretch.length; i++)
        sums[i] = nd_with_error(grads[i], factors, sums[i]);
    nd_round_all(entry->arithmetic, sums, stretch.length);
}

ND_PER_LEVEL static void choose(const void *job, int64_t piece)
{
    const nd_microadam_plan *plan = job;
    const nd_microadam_entry *entry = nd_owner_of(plan, ND_BY_TOPK_BLOCK, piece);
    const nd_span span = nd_span_in(entry, piece);
    float sums[ND_MAX_TOPK_BLOCK];
    for (int done = 0; done < span.length; done += ND_TILE) {
        const nd_stretch stretch = {span.start + done, ND_MIN(span.length - done, ND_TILE)};
        form_sums(entry, plan->factors, stretch, sums + done);
    }
    uint16_t *indices = entry->indices + span.first_slot;
    nd_find_largest(sums, span.length, span.kept, indices);
    for (int slot = 0; slot < span.kept; slot++)
        entry->values[span.first_slot + slot] = nd_bf16_from_f32(sums[indices[slot]]);
}

static void form_leftovers(const nd_microadam_entry *entry, nd_grad_factors factors,
                           nd_stretch tile, float *values)
{
    form_sums(entry, factors, tile, values);
    const nd_overlap overlap = nd_overlap_of(entry, tile);
    const uint16_t *indices =
        entry->indices + entry->newest_row * entry->slots + overlap.first_slot;
    for (int slot = 0; slot < overlap.slots; slot++) {
        const int place = nd_place_of(&overlap, nd_origin_of(&overlap, slot), indices[slot]);
        if (place >= 0) values[place] = nd_left_over(values[place]);
    }
}

/* One of the three passes that replace the error: by what was left over, or by its own fading. */
typedef struct {
    const nd_microadam_plan *plan;
    bool fading;
    enum { SURVEY, ENCODE, COMMIT } pass;
} recoding;

ND_PER_LEVEL static void recode(const void *context, int64_t piece)
{
    const recoding *job = context;
    const nd_microadam_entry *entry = nd_owner_of(job->plan, ND_BY_TILE, piece);
    const nd_stretch tile = nd_tile_in(entry, piece);
    if (job->fading && entry->alpha == 0) return;
    if (job->pass == COMMIT) {
        nd_commit_ranges(&entry->error, entry->ranges, tile, 0, 1);
        return;
    }
    float values[ND_TILE];
    if (job->fading)
        nd_decode_stretch(&entry->error, tile, entry->fade, entry->arithmetic, values);
    else
        form_leftovers(entry, job->plan->factors, tile, values);
    if (job->pass == SURVEY)
        nd_widen_ranges(&entry->error, entry->ranges, tile, values);
    else
        nd_write_codes(&entry->error, entry->ranges, tile, values);
}

static void form_directions(const nd_microadam_entry *entry, nd_stretch tile, float *restrict first)
{
    float second[ND_TILE];
    memset(first, 0, tile.length * sizeof *first);
    memset(second, 0, tile.length * sizeof *second);
    const nd_overlap overlap = nd_overlap_of(entry, tile);
    nd_row_walk walk = nd_newest_row(entry);
    for (int64_t age = 0; age < entry->live_rows; age++, walk = nd_older_row(entry, walk)) {
        const int64_t row = walk.row * entry->slots + overlap.first_slot;
        for (int slot = 0; slot < overlap.slots; slot++) {
            const int place =
                nd_place_of(&overlap, nd_origin_of(&overlap, slot), entry->indices[row + slot]);
            if (place < 0) continue;
            nd_add_to_moments(&first[place], &second[place], (float)walk.weights.first,
                              (float)walk.weights.second, entry->values[row + slot]);
        }
    }
    for (int i = 0; i < tile.length; i++)
        first[i] = nd_direction_of(first[i], second[i], entry->eps);
    nd_round_all(entry->arithmetic, first, tile.length);
}

static void add_error(const nd_microadam_entry *entry, nd_stretch tile, float *updates)
{
    float errors[ND_TILE];
    nd_decode_stretch(&entry->error, tile, entry->alpha, entry->arithmetic, errors);
    for (int i = 0; i < tile.length; i++)
        updates[i] += errors[i];
    nd_round_all(entry->arithmetic, updates, tile.length);
}

/* Inlined with a constant dtype, which lets the loops vectorize. */
static void descend_as(nd_dtype dtype, nd_target target, nd_descent descent, nd_stretch tile,
                       const float *updates)
{
    target.dtype = dtype;
    if (target.master) // NOLINT(bugprone-branch-clone): each loop knows whether there is a master
        for (int i = 0; i < tile.length; i++)
            nd_descend_at(&target, descent, tile.start + i, updates[i]);
    else
        for (int i = 0; i < tile.length; i++)
            nd_descend_at(&target, descent, tile.start + i, updates[i]);
}

ND_PER_LEVEL static void apply(const void *job, int64_t piece)
{
    const nd_microadam_entry *entry = nd_owner_of(job, ND_BY_TILE, piece);
    const nd_stretch tile = nd_tile_in(entry, piece);
    float updates[ND_TILE];
    form_directions(entry, tile, updates);
    if (entry->alpha > 0) add_error(entry, tile, updates);
    switch (entry->target.dtype) {
    case ND_BF16: descend_as(ND_BF16, entry->target, entry->descent, tile, updates); break;
    case ND_F16: descend_as(ND_F16, entry->target, entry->descent, tile, updates); break;
    default: descend_as(ND_F32, entry->target, entry->descent, tile, updates); break;
    }
}

static void spread(nd_stream *stream, const nd_microadam_plan *plan, nd_cut cut, double cost,
                   nd_piece *piece, const void *job)
{
    nd_spread(stream->device, plan->pieces[cut], cost / (double)plan->pieces[cut], piece, job);
}

static void replace_error(nd_stream *stream, const nd_microadam_plan *plan, double cost,
                          bool fading)
{
    const double commit_cost = RANGE_COST * (double)plan->range_bytes / sizeof(nd_range);
    memset(plan->ranges, ND_EMPTY_RANGE_BYTE, plan->range_bytes);
    spread(stream, plan, ND_BY_TILE, cost, recode, &(recoding){plan, fading, SURVEY});
    spread(stream, plan, ND_BY_TILE, cost, recode, &(recoding){plan, fading, ENCODE});
    spread(stream, plan, ND_BY_TILE, commit_cost, recode, &(recoding){plan, fading, COMMIT});
}

static nd_status step(nd_stream *stream, const nd_microadam_task *task, void *workspace)
{
    const nd_microadam_plan plan = nd_microadam_plan_of(task, workspace);
    if (!plan.largest.count) return nd_ok();
    double cost = 0;
    for (int64_t i = 0; i < plan.count; i++) {
        plan.entries[i] = nd_microadam_entry_of(task, &plan, i, i ? &plan.entries[i - 1] : NULL);
        cost += ELEMENT_COST * (double)task->tensors[i].target.count;
    }
    spread(stream, &plan, ND_BY_TOPK_BLOCK, cost, choose, &plan);
    replace_error(stream, &plan, cost, false);
    spread(stream, &plan, ND_BY_TILE, cost, apply, &plan);
    if (plan.fades) replace_error(stream, &plan, cost, true);
    return nd_ok();
}

const nd_microadam_kernels nd_microadam_cpu = {nd_microadam_workspace, step, nd_minmax4_workspace,
                                               nd_minmax4_encode_cpu, nd_minmax4_decode_cpu};
