/* The CPU back end's table. */
#include "kernels/common/cpu/vectors.h"
#include "kernels/common/keys.h"
#include "kernels/device/thread_pool.h"
#include "kernels/sparse/rows.h"

/* ---- Top-k in one block ----
 *
 * The threshold is found a bit at a time. Counting vectorizes where a histogram would not, and
 * takes no longer when many magnitudes are equal. */

/* So many elements are passed over at once if none of them reaches the threshold. */
enum { STRIDE = 16 };

static int count_from(const float *values, int length, int32_t least)
{
    int count = 0;
    for (int i = 0; i < length; i++)
        count += nd_magnitude_key(values[i]) >= least;
    return count;
}

/* At least kept keys reach the result, and at most kept exceed it. */
static int32_t find_threshold(const float *values, int length, int kept)
{
    int32_t in_use = 0, threshold = 0;
    for (int i = 0; i < length; i++)
        in_use |= nd_magnitude_key(values[i]);
    int reaching = length;
    for (int32_t bit = 1 << 30; bit && reaching > kept; bit >>= 1) {
        const int count = in_use & bit ? count_from(values, length, threshold | bit) : 0;
        if (count < kept) continue;
        threshold |= bit;
        reaching = count;
    }
    return threshold;
}

ND_PER_LEVEL void nd_find_largest(const float *values, int length, int kept, uint16_t *indices)
{
    const int32_t threshold = find_threshold(values, length, kept);
    int ties = kept - count_from(values, length, threshold + 1), entry = 0;
    int32_t least = ties ? threshold : threshold + 1;
    for (int start = 0; start < length && entry < kept; start += STRIDE) {
        if (start + STRIDE <= length && !count_from(values + start, STRIDE, least)) continue;
        for (int i = start; i < ND_MIN(start + STRIDE, length) && entry < kept; i++) {
            const int32_t key = nd_magnitude_key(values[i]);
            indices[entry] = (uint16_t)i;
            entry += key >= least;
            if (key == threshold && --ties == 0) least++;
        }
    }
}

/* ---- Rows: each piece of work is one block of one row ---- */

/* Rough nanoseconds. */
#define ELEMENT_COST 2.0
#define ENTRY_COST 3.0

static void gather_block(const void *job, int64_t block)
{
    const nd_span span = nd_span_in_rows(job, block);
    for (int entry = 0; entry < span.kept; entry++)
        nd_gather_entry(job, &span, entry);
}

static void scatter_block(const void *job, int64_t block)
{
    const nd_span span = nd_span_in_rows(job, block);
    for (int entry = 0; entry < span.kept; entry++)
        nd_scatter_entry(job, &span, entry);
}

static void zero_block(const void *job, int64_t block)
{
    const nd_span span = nd_span_in_rows(job, block);
    for (int entry = 0; entry < span.kept; entry++)
        nd_zero_entry(job, &span, entry);
}

/* Chooses from a copy, which no other process can change. */
static void select_block(const void *job, int64_t block)
{
    const nd_sparse_task *task = job;
    const nd_span span = nd_span_in_rows(task, block);
    float copy[ND_MAX_TOPK_BLOCK];
    nd_copy_widened(task->dense_dtype, task->dense, span.start, span.length, copy);
    nd_find_largest(copy, span.length, span.kept, task->indices + span.first_entry);
    gather_block(job, block);
}

typedef struct {
    const nd_sparse_task *task;
    bool ascending;
    uint64_t *first_bad;
} check_job;

/* span->kept if there is none. */
static int first_bad_entry(const uint16_t *indices, const nd_span *span, bool ascending)
{
    uint8_t seen[ND_MAX_TOPK_BLOCK / 8];
    memset(seen, 0, nd_ceil_div(span->length, 8));
    for (int entry = 0; entry < span->kept; entry++) {
        const int index = indices[entry];
        if (index >= span->length || seen[index / 8] >> index % 8 & 1) return entry;
        if (ascending && entry && index < indices[entry - 1]) return entry;
        seen[index / 8] |= 1 << index % 8;
    }
    return span->kept;
}

static void check_block(const void *context, int64_t block)
{
    const check_job *job = context;
    const nd_span span = nd_span_in_rows(job->task, block);
    const int entry = first_bad_entry(job->task->indices + span.first_entry, &span, job->ascending);
    if (entry < span.kept) ND_LOWER_ATOMICALLY(job->first_bad, span.first_entry + entry);
}

static nd_status for_blocks(nd_stream *stream, const nd_sparse_task *task, double element_cost,
                            nd_piece *piece, const void *job)
{
    const nd_span first = nd_pattern_span(&task->pattern, 0);
    const double cost = first.length * element_cost + first.kept * ENTRY_COST;
    return nd_parallel_for(stream, nd_blocks_in_rows(task), cost, piece, job);
}

static nd_status select_rows(nd_stream *stream, const nd_sparse_task *task)
{
    return for_blocks(stream, task, ELEMENT_COST, select_block, task);
}

static nd_status gather(nd_stream *stream, const nd_sparse_task *task)
{
    return for_blocks(stream, task, 0, gather_block, task);
}

static nd_status scatter(nd_stream *stream, const nd_sparse_task *task)
{
    return for_blocks(stream, task, 0, scatter_block, task);
}

static nd_status zero(nd_stream *stream, const nd_sparse_task *task)
{
    return for_blocks(stream, task, 0, zero_block, task);
}

static nd_status check(nd_stream *stream, const nd_sparse_task *task, bool ascending,
                       uint64_t *first_bad)
{
    return for_blocks(stream, task, 0, check_block, &(check_job){task, ascending, first_bad});
}

const nd_sparse_kernels nd_sparse_cpu = {select_rows, gather, scatter, zero, check};
