/* The three passes of plan.h on the CPU, and the workers' average.
 * Mapping: a chunk is walked a block of state at a time. f32 arrays are worked on where they lie;
 *          the others pass through f32 copies on the stack, so each rule has one loop.
 * Bound:   memory with f32 state; the look-ups in the code books with 8-bit state.
 * Order:   no operation is fused or regrouped, so the bits do not depend on the processor. */
#include "kernels/common/cpu/vectors.h"
#include "kernels/device/thread_pool.h"
#include "kernels/optim/first_order/reduce.h"

/* ---- One chunk ---- */

typedef float block_floats[ND_STATE_BLOCK] __attribute__((aligned(64)));

/* A block of a tensor as f32. What is new may be written over what is old. */
typedef struct {
    int64_t start;
    int length;
    const float *grads, *weights, *arrays[ND_MAX_STATE_ARRAYS];
    float *new_weights, *new_arrays[ND_MAX_STATE_ARRAYS], *directions;
} block;

typedef struct {
    block_floats grads, weights, arrays[ND_MAX_STATE_ARRAYS], directions;
} block_room;

static inline const nd_dynamic_book *book_of(const nd_step_entry *entry, int array)
{
    return nd_dynamic_books() + entry->is_unsigned[array];
}

static inline const float *load_weights(const nd_step_tensor *t, const block *b, float *room)
{
    const float *params = nd_widen(t->dtype, t->param, b->start, b->length, room);
    if (!t->master) return params;
    const float *masters = t->master + b->start;
    const bool is_f16 = t->dtype == ND_F16;
    const int length = b->length;
#pragma omp simd
    for (int i = 0; i < length; i++) {
        const float rounded = is_f16 ? nd_f16_to_f32(nd_f16_from_f32(masters[i]))
                                     : nd_bf16_to_f32(nd_bf16_from_f32(masters[i]));
        room[i] = nd_weight_of(params[i], masters[i], rounded);
    }
    return room;
}

static inline const float *load_array(nd_rule rule, const nd_step_entry *entry, int array,
                                      const block *b, bool settled, float *restrict room)
{
    static const block_floats zeros;
    const void *data = entry->tensor.arrays[array];
    if (!data) return zeros;
    if (entry->tensor.kind == ND_STATE_FP32) return (const float *)data + b->start;
    const uint8_t *codes = (const uint8_t *)data + b->start;
    const float scale = nd_stored_absmax(entry, array, b->start, settled);
    const nd_role role = nd_role_of(rule, array);
    const nd_wide_format format = nd_wide_format_of(role, scale);
    const nd_dynamic_book *book = book_of(entry, array);
    if (nd_is_wide(role, scale))
        for (int i = 0; i < b->length; i++)
            room[i] = nd_decode_wide(format, codes[i]);
    else
        for (int i = 0; i < b->length; i++)
            room[i] = nd_decode_by_book(book, codes[i], scale);
    return room;
}

/* The block at offset in a chunk. Unless it is to be applied, all that is new goes to room. */
static inline block load_block(nd_rule rule, nd_chunk chunk, int offset, bool applied,
                               block_room *room)
{
    const nd_step_tensor *t = &chunk.entry->tensor;
    block b = {.start = chunk.start + offset,
               .length = ND_MIN(chunk.length - offset, ND_STATE_BLOCK),
               .directions = room->directions};
    b.grads = nd_widen(t->grad_dtype, t->grad, b.start, b.length, room->grads);
    b.weights = load_weights(t, &b, room->weights);
    float *home = t->dtype == ND_F32 ? t->param : t->master;
    b.new_weights = applied && home ? home + b.start : room->weights;
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++) {
        const bool in_place = applied && t->arrays[i] && t->kind == ND_STATE_FP32;
        b.arrays[i] = load_array(rule, chunk.entry, i, &b, applied, room->arrays[i]);
        b.new_arrays[i] = in_place ? (float *)t->arrays[i] + b.start : room->arrays[i];
    }
    return b;
}

static inline void step_element(nd_rule rule, const nd_coefficients *c, bool coded, const block *b,
                                int i)
{
    const nd_element_state state = {{b->arrays[0][i], b->arrays[1][i], b->arrays[2][i]}};
    const nd_stepped out = nd_step_element(rule, c, coded, b->grads[i], b->weights[i], state);
    b->new_weights[i] = out.weight;
    b->directions[i] = out.direction;
    for (int array = 0; array < ND_MAX_STATE_ARRAYS; array++)
        b->new_arrays[array][i] = out.state.at[array];
}

/* By value, so that the compiler sees that no store changes them. */
static inline void step_all(nd_rule rule, nd_coefficients c, bool coded, block b)
{
#pragma omp simd
    for (int i = 0; i < b.length; i++)
        step_element(rule, &c, coded, &b, i);
}

/* This and the next turn the choices into constants, so that each gets a loop of its own. */
static inline void step_by(nd_rule rule, const nd_step_entry *entry, const block *b)
{
    if (entry->tensor.kind == ND_STATE_FP32)
        step_all(rule, entry->coefficients, false, *b);
    else
        step_all(rule, entry->coefficients, true, *b);
}

static inline void step_block(nd_rule rule, const nd_step_entry *entry, const block *b)
{
    switch (rule) {
    case ND_RULE_MOMENTUM: step_by(ND_RULE_MOMENTUM, entry, b); break;
    case ND_RULE_ADAM: step_by(ND_RULE_ADAM, entry, b); break;
    case ND_RULE_RMSPROP: step_by(ND_RULE_RMSPROP, entry, b); break;
    case ND_RULE_ADAGRAD: step_by(ND_RULE_ADAGRAD, entry, b); break;
    case ND_RULE_LION: step_by(ND_RULE_LION, entry, b); break;
    case ND_RULE_ADEMAMIX: step_by(ND_RULE_ADEMAMIX, entry, b); break;
    }
}

static inline uint32_t smallness_of(nd_rule rule, const block *b)
{
    const float *squares = b->new_arrays[nd_array_of_square(rule)];
    const int length = nd_has_square(rule) ? b->length : 0;
    uint32_t smallness = 0;
    for (int i = 0; i < length; i++)
        smallness = ND_MAX(smallness, nd_smallness(squares[i]));
    return smallness;
}

static inline void encode_array(nd_role role, const nd_step_entry *entry, int array, const block *b,
                                float scale)
{
    const float *values = b->new_arrays[array];
    const uint32_t phase = nd_dither(entry->coding.phase, (uint32_t)b->start);
    const int length = b->length;
    uint8_t *codes = (uint8_t *)entry->tensor.arrays[array] + b->start;
    const nd_wide_format format = nd_wide_format_of(role, scale);
    const nd_dynamic_book *book = book_of(entry, array);
    const float inverse = nd_inverse_scale(scale);
    if (nd_is_wide(role, scale)) {
#pragma omp simd
        for (int i = 0; i < length; i++)
            codes[i] = (uint8_t)nd_encode_wide(format, role, values[i], nd_dither(phase, i));
    } else if (nd_is_dithered(&entry->coding, role)) {
#pragma omp simd
        for (int i = 0; i < length; i++)
            codes[i] = (uint8_t)nd_dithered_dynamic(book, values[i] * inverse, nd_dither(phase, i));
    } else {
#pragma omp simd
        for (int i = 0; i < length; i++)
            codes[i] = (uint8_t)nd_nearest_dynamic(book, values[i] * inverse);
    }
}

/* A static scale is there already. */
static inline void store_codes(nd_rule rule, const nd_step_entry *entry, const block *b)
{
    const nd_step_tensor *t = &entry->tensor;
    const bool blockwise = t->kind == ND_STATE_BLOCKWISE8;
    const uint32_t smallness = blockwise ? smallness_of(rule, b) : 0;
    for (int array = 0; array < ND_MAX_STATE_ARRAYS; array++) {
        if (!t->arrays[array]) continue;
        const nd_role role = nd_role_of(rule, array);
        float *scale = nd_scales_of(t, array) + (blockwise ? b->start / ND_STATE_BLOCK : 0);
        if (blockwise)
            *scale = nd_choose_scale(&entry->coding, role,
                                     nd_absmax(b->new_arrays[array], b->length), smallness);
        encode_array(role, entry, array, b, *scale);
    }
}

/* A chunk is long enough for the processor's prefetching to get into its stride. */
enum { CHUNK_SIZE = 1 << 16 };

ND_PER_LEVEL static void measure_chunk(const void *job, int64_t index)
{
    const nd_plan *plan = job;
    const nd_chunk chunk = nd_find_chunk(plan, CHUNK_SIZE, index);
    const nd_step_tensor *t = &chunk.entry->tensor;
    nd_squares squares = {{0}};
    block_floats room;
    for (int offset = 0; offset < chunk.length; offset += ND_STATE_BLOCK) {
        const int length = ND_MIN(chunk.length - offset, ND_STATE_BLOCK);
        const float *grads = nd_widen(t->grad_dtype, t->grad, chunk.start + offset, length, room);
        nd_add_squares(&squares, grads, length, chunk.entry->coefficients.unscale);
    }
    plan->grad_squares[index] = nd_total(&squares);
}

ND_PER_LEVEL static void dry_run_chunk(const void *job, int64_t index)
{
    const nd_plan *plan = job;
    const nd_chunk chunk = nd_find_chunk(plan, CHUNK_SIZE, index);
    if (!chunk.entry->has_dry_run) return;
    nd_dry_run found = {0};
    nd_squares weights = {{0}}, directions = {{0}};
    block_room room;
    for (int offset = 0; offset < chunk.length; offset += ND_STATE_BLOCK) {
        const block b = load_block(plan->rule, chunk, offset, false, &room);
        nd_add_squares(&weights, b.weights, b.length, 1);
        step_block(plan->rule, chunk.entry, &b);
        nd_add_squares(&directions, b.directions, b.length, 1);
        for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++)
            found.absmax[i] =
                nd_widen_absmax(found.absmax[i], nd_absmax(b.new_arrays[i], b.length));
        found.smallness = ND_MAX(found.smallness, smallness_of(plan->rule, &b));
    }
    found.weight_squares = nd_total(&weights);
    found.direction_squares = nd_total(&directions);
    plan->findings[index] = found;
}

ND_PER_LEVEL static void apply_chunk(const void *job, int64_t index)
{
    const nd_plan *plan = job;
    const nd_chunk chunk = nd_find_chunk(plan, CHUNK_SIZE, index);
    const nd_step_tensor *t = &chunk.entry->tensor;
    block_room room;
    for (int offset = 0; offset < chunk.length; offset += ND_STATE_BLOCK) {
        const block b = load_block(plan->rule, chunk, offset, true, &room);
        step_block(plan->rule, chunk.entry, &b);
        if (t->dtype != ND_F32) nd_narrow(t->dtype, t->param, b.start, b.length, b.new_weights);
        if (t->kind != ND_STATE_FP32) store_codes(plan->rule, chunk.entry, &b);
    }
}

/* ---- The step ---- */

/* Rough nanoseconds for an element. */
#define MEASURE_COST 0.25
#define STEP_COST 2.0

static size_t workspace_bytes(const nd_device *device, const nd_step_task *task)
{
    (void)device;
    return nd_plan_step(task, CHUNK_SIZE, NULL).bytes;
}

/* Returns the number of elements in the average chunk. */
static double fill_entries(const nd_step_task *task, const nd_plan *plan)
{
    int64_t elements = 0;
    for (int64_t i = 0; i < plan->count; i++) {
        plan->entries[i] = nd_plan_entry(task, plan, i, i ? &plan->entries[i - 1] : NULL);
        elements += task->tensors[i].count;
    }
    return (double)elements / (double)ND_MAX(plan->chunks, 1);
}

static nd_status judge(nd_stream *stream, const nd_plan *plan, double chunk_length)
{
    ND_TRY(nd_parallel_for(stream, plan->chunks, chunk_length * MEASURE_COST, measure_chunk, plan));
    nd_measure all = nd_no_measure();
    for (int64_t i = 0; i < plan->count; i++) {
        nd_step_entry *entry = &plan->entries[i];
        for (int64_t k = 0; k < entry->chunks; k++)
            entry->grad_squares += plan->grad_squares[entry->first_chunk + k];
        all = nd_join_measures(all, nd_measure_of(plan, i));
    }
    *plan->verdict = nd_verdict_on(plan, all);
    return nd_ok();
}

static void settle(const nd_plan *plan, nd_step_entry *entry)
{
    nd_dry_run all = {0};
    for (int64_t k = 0; k < entry->chunks; k++)
        all = nd_join_dry_runs(all, plan->findings[entry->first_chunk + k]);
    nd_settle_dry_run(plan->rule, entry, all);
}

static nd_status step(nd_stream *stream, const nd_step_task *task, void *workspace)
{
    const nd_plan plan = nd_plan_step(task, CHUNK_SIZE, workspace);
    const double length = fill_entries(task, &plan);
    if (plan.measures) {
        ND_TRY(judge(stream, &plan, length));
        if (task->only_measures || nd_is_refused(&plan)) return nd_ok();
        for (int64_t i = 0; i < plan.count; i++)
            nd_set_clipping(&plan, &plan.entries[i]);
    }
    if (plan.has_dry_runs) {
        ND_TRY(nd_parallel_for(stream, plan.chunks, length * STEP_COST, dry_run_chunk, &plan));
        for (int64_t i = 0; i < plan.count; i++)
            if (plan.entries[i].has_dry_run) settle(&plan, &plan.entries[i]);
    }
    return nd_parallel_for(stream, plan.chunks, length * STEP_COST, apply_chunk, &plan);
}

/* ---- The average ---- */

#define NANOSECONDS_PER_TERM 0.4

static void average_chunk(const void *context, int64_t index)
{
    static const float zeros[ND_AVERAGE_CHUNK];
    const nd_average_task *task = context;
    const nd_average_chunk chunk = nd_find_average_chunk(task, index);
    float *restrict sum = chunk.mean + chunk.start;
    float room[ND_AVERAGE_CHUNK];

    for (int i = 0; i < chunk.length; i++)
        sum[i] = ND_EMPTY_SUM;
    for (int worker = 0; worker < task->workers; worker++) {
        const nd_term term = chunk.terms[worker];
        const float *values =
            term.data ? nd_widen(term.dtype, term.data, chunk.start, chunk.length, room) : zeros;
        for (int i = 0; i < chunk.length; i++)
            sum[i] += values[i];
    }
    for (int i = 0; i < chunk.length; i++)
        sum[i] /= (float)task->workers;
}

static nd_status average(nd_stream *stream, const nd_average_task *task)
{
    return nd_parallel_for(stream, task->chunks,
                           NANOSECONDS_PER_TERM * ND_AVERAGE_CHUNK * task->workers, average_chunk,
                           task);
}

const nd_first_order_kernels nd_first_order_cpu = {workspace_bytes, step, average};
