/* Each piece of work is one block of one row. */
#include "kernels/common/cpu/vectors.h"
#include "kernels/device/thread_pool.h"
#include "kernels/sparse/cpu/largest.h"
#include "kernels/sparse/rows.h"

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
