/* The codec and the passes of plan.h on the CPU. Each piece works in its thread's stack. */
#include "kernels/optim/microadam/cpu/stretch.h"
#include "kernels/optim/microadam/plan.h"

/* ---- Codes of a plain array ---- */

/* Rough nanoseconds for one pass over a tile. */
#define TILE_COST (0.5 * ND_TILE)

typedef struct {
    nd_dtype dtype;
    const void *x;
    const nd_minmax4 *to;
    nd_range *ranges;
    uint64_t *first_bad;
} encoding;

/* length if there is none. */
static int first_misfit(const float *values, int length)
{
    int first = length;
    for (int i = 0; i < length; i++) {
        const int at = nd_fits_bf16(values[i]) ? length : i;
        first = ND_MIN(first, at);
    }
    return first;
}

ND_PER_LEVEL static void range_tile(const void *context, int64_t piece)
{
    const encoding *job = context;
    const nd_stretch tile = nd_tile_of(job->to->count, piece);
    float room[ND_TILE];
    const float *values = nd_widen(job->dtype, job->x, tile.start, tile.length, room);
    const int misfit = first_misfit(values, tile.length);
    if (misfit < tile.length) ND_LOWER_ATOMICALLY(job->first_bad, tile.start + misfit);
    nd_widen_ranges(job->to, job->ranges, tile, values);
}

/* Nothing is being decoded from lo and hi, so they need not wait for a third pass. */
ND_PER_LEVEL static void encode_tile(const void *context, int64_t piece)
{
    const encoding *job = context;
    const nd_stretch tile = nd_tile_of(job->to->count, piece);
    float room[ND_TILE];
    nd_write_codes(job->to, job->ranges, tile,
                   nd_widen(job->dtype, job->x, tile.start, tile.length, room));
    nd_commit_ranges(job->to, job->ranges, tile, 0, 1);
}

static nd_status encode(nd_stream *stream, nd_dtype dtype, const void *x, const nd_minmax4 *to,
                        uint64_t *first_bad, void *workspace)
{
    const encoding job = {dtype, x, to, workspace, first_bad};
    const int64_t tiles = nd_ceil_div(to->count, ND_TILE);
    ND_TRY(nd_stream_fill(stream, job.ranges, ND_EMPTY_RANGE_BYTE,
                          nd_minmax4_blocks(to) * sizeof *job.ranges));
    ND_TRY(nd_parallel_for(stream, tiles, TILE_COST, range_tile, &job));
    return nd_parallel_for(stream, tiles, TILE_COST, encode_tile, &job);
}

typedef struct {
    const nd_minmax4 *from;
    float alpha;
    nd_dtype dtype;
    const void *addend;
    void *y;
} decoding;

ND_PER_LEVEL static void decode_tile(const void *context, int64_t piece)
{
    const decoding *job = context;
    const nd_stretch tile = nd_tile_of(job->from->count, piece);
    float values[ND_TILE] = {0}, room[ND_TILE];
    nd_decode_stretch(job->from, tile, job->alpha, job->dtype, values);
    if (job->addend) {
        const float *addend = nd_widen(job->dtype, job->addend, tile.start, tile.length, room);
        for (int i = 0; i < tile.length; i++)
            values[i] += addend[i];
    }
    nd_narrow(job->dtype, job->y, tile.start, tile.length, values);
}

static nd_status decode(nd_stream *stream, const nd_minmax4 *from, float alpha, nd_dtype dtype,
                        const void *addend, void *y)
{
    const decoding job = {from, alpha, dtype, addend, y};
    return nd_parallel_for(stream, nd_ceil_div(from->count, ND_TILE), TILE_COST, decode_tile, &job);
}

/* ---- The step ---- */

/* Rough nanoseconds for an element in one pass, and for storing a range. */
#define ELEMENT_COST 1.5
#define RANGE_COST 2.0

/* gradient + error, for at most a tile's length. */
static void form_sums(const nd_microadam_record *record, nd_grad_factors factors,
                      nd_stretch stretch, float *restrict sums)
{
    const nd_step_tensor *tensor = &record->tensor;
    float room[ND_TILE];
    const float *grads =
        nd_widen(tensor->grad_dtype, tensor->grad, stretch.start, stretch.length, room);
    nd_decode_stretch(&record->error, stretch, 1, record->arithmetic, sums);
    for (int i = 0; i < stretch.length; i++)
        sums[i] = nd_with_error(grads[i], factors, sums[i]);
    nd_round_all(record->arithmetic, sums, stretch.length);
}

ND_PER_LEVEL static void choose(const void *job, int64_t piece)
{
    const nd_microadam_plan *plan = job;
    const nd_microadam_record *record = nd_owner_of(plan, ND_BY_TOPK_BLOCK, piece);
    const nd_span span = nd_span_in(record, piece);
    float sums[ND_MAX_TOPK_BLOCK];
    for (int done = 0; done < span.length; done += ND_TILE) {
        const nd_stretch stretch = {span.start + done, ND_MIN(span.length - done, ND_TILE)};
        form_sums(record, plan->verdict->factors, stretch, sums + done);
    }
    uint16_t *indices = record->indices + span.first_entry;
    nd_find_largest(sums, span.length, span.kept, indices);
    for (int entry = 0; entry < span.kept; entry++)
        record->values[span.first_entry + entry] = nd_bf16_from_f32(sums[indices[entry]]);
}

static void form_leftovers(const nd_microadam_record *record, nd_grad_factors factors,
                           nd_stretch tile, float *values)
{
    form_sums(record, factors, tile, values);
    const nd_overlap overlap = nd_overlap_of(record, tile);
    const uint16_t *indices =
        record->indices + record->newest_row * record->entries + overlap.first_entry;
    for (int entry = 0; entry < overlap.entries; entry++) {
        const int place = nd_place_of(&overlap, nd_origin_of(&overlap, entry), indices[entry]);
        if (place >= 0) values[place] = nd_left_over(values[place]);
    }
}

/* One of the three passes that replace the error: by what was left over, or by its own fading. */
typedef struct {
    const nd_microadam_plan *plan;
    bool fading;
    enum { RANGES, ENCODE, COMMIT } pass;
} recoding;

ND_PER_LEVEL static void recode(const void *context, int64_t piece)
{
    const recoding *job = context;
    const nd_microadam_record *record = nd_owner_of(job->plan, ND_BY_TILE, piece);
    const nd_stretch tile = nd_tile_in(record, piece);
    if (job->fading && record->alpha == 0) return;
    if (job->pass == COMMIT) {
        nd_commit_ranges(&record->error, record->ranges, tile, 0, 1);
        return;
    }
    float values[ND_TILE];
    if (job->fading)
        nd_decode_stretch(&record->error, tile, record->fade, record->arithmetic, values);
    else
        form_leftovers(record, job->plan->verdict->factors, tile, values);
    if (job->pass == RANGES)
        nd_widen_ranges(&record->error, record->ranges, tile, values);
    else
        nd_write_codes(&record->error, record->ranges, tile, values);
}

static void form_directions(const nd_microadam_record *record, nd_stretch tile,
                            float *restrict first)
{
    float second[ND_TILE];
    memset(first, 0, tile.length * sizeof *first);
    memset(second, 0, tile.length * sizeof *second);
    const nd_overlap overlap = nd_overlap_of(record, tile);
    nd_row_walk walk = nd_newest_row(record);
    for (int64_t age = 0; age < record->live_rows; age++, walk = nd_older_row(record, walk)) {
        const int64_t row = walk.row * record->entries + overlap.first_entry;
        for (int entry = 0; entry < overlap.entries; entry++) {
            const int place =
                nd_place_of(&overlap, nd_origin_of(&overlap, entry), record->indices[row + entry]);
            if (place < 0) continue;
            nd_add_to_moments(&first[place], &second[place], (float)walk.weights.first,
                              (float)walk.weights.second, record->values[row + entry]);
        }
    }
    for (int i = 0; i < tile.length; i++)
        first[i] = nd_direction_of(first[i], second[i], record->eps);
    nd_round_all(record->arithmetic, first, tile.length);
}

static void add_error(const nd_microadam_record *record, nd_stretch tile, float *updates)
{
    float errors[ND_TILE];
    nd_decode_stretch(&record->error, tile, record->alpha, record->arithmetic, errors);
    for (int i = 0; i < tile.length; i++)
        updates[i] += errors[i];
    nd_round_all(record->arithmetic, updates, tile.length);
}

/* Inlined with a constant dtype, which lets the loops vectorize. */
static void descend_as(nd_dtype dtype, nd_step_tensor tensor, nd_descent descent, nd_stretch tile,
                       const float *updates)
{
    tensor.dtype = dtype;
    if (tensor.master) // NOLINT(bugprone-branch-clone): each loop knows whether there is a master
        for (int i = 0; i < tile.length; i++)
            nd_descend_at(&tensor, descent, tile.start + i, updates[i]);
    else
        for (int i = 0; i < tile.length; i++)
            nd_descend_at(&tensor, descent, tile.start + i, updates[i]);
}

ND_PER_LEVEL static void apply(const void *job, int64_t piece)
{
    const nd_microadam_record *record = nd_owner_of(job, ND_BY_TILE, piece);
    const nd_stretch tile = nd_tile_in(record, piece);
    float updates[ND_TILE];
    form_directions(record, tile, updates);
    if (record->alpha > 0) add_error(record, tile, updates);
    switch (record->tensor.dtype) {
    case ND_BF16: descend_as(ND_BF16, record->tensor, record->descent, tile, updates); break;
    case ND_F16: descend_as(ND_F16, record->tensor, record->descent, tile, updates); break;
    default: descend_as(ND_F32, record->tensor, record->descent, tile, updates); break;
    }
}

static nd_status run_pass(nd_stream *stream, const nd_microadam_plan *plan, nd_cut cut, double cost,
                          nd_piece *piece, const void *job)
{
    return nd_parallel_for(stream, plan->pieces[cut], cost / (double)plan->pieces[cut], piece, job);
}

static nd_status replace_error(nd_stream *stream, const nd_microadam_plan *plan, double cost,
                               bool fading)
{
    const double commit_cost = RANGE_COST * (double)plan->range_bytes / sizeof(nd_range);
    memset(plan->ranges, ND_EMPTY_RANGE_BYTE, plan->range_bytes);
    ND_TRY(run_pass(stream, plan, ND_BY_TILE, cost, recode, &(recoding){plan, fading, RANGES}));
    ND_TRY(run_pass(stream, plan, ND_BY_TILE, cost, recode, &(recoding){plan, fading, ENCODE}));
    return run_pass(stream, plan, ND_BY_TILE, commit_cost, recode,
                    &(recoding){plan, fading, COMMIT});
}

static nd_status step(nd_stream *stream, const nd_microadam_task *task, void *workspace)
{
    const nd_microadam_plan plan = nd_microadam_plan_of(task, workspace);
    if (!plan.largest.count || plan.verdict->refused) return nd_ok();
    double cost = 0;
    for (int64_t i = 0; i < plan.count; i++) {
        plan.records[i] = nd_microadam_record_of(task, &plan, i, i ? &plan.records[i - 1] : NULL);
        cost += ELEMENT_COST * (double)task->tensors[i].count;
    }
    ND_TRY(run_pass(stream, &plan, ND_BY_TOPK_BLOCK, cost, choose, &plan));
    ND_TRY(replace_error(stream, &plan, cost, false));
    ND_TRY(run_pass(stream, &plan, ND_BY_TILE, cost, apply, &plan));
    return plan.fades ? replace_error(stream, &plan, cost, true) : nd_ok();
}

const nd_microadam_kernels nd_microadam_cpu = {nd_microadam_workspace, step, nd_minmax4_workspace,
                                               encode, decode};
