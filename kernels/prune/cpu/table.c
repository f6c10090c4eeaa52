#include <stdatomic.h>

#include "kernels/common/cpu/lower.h"
#include "kernels/device/thread_pool.h"
#include "kernels/prune/items.h"

enum { PIECE = 1 << 16, NANOSECONDS_PER_ELEMENT = 2 };

typedef struct {
    const nd_pass *pass;
    int64_t items, piece;
} pass_job;

typedef struct {
    const nd_digit_histogram *histogram;
    _Atomic uint64_t *counts;
} count_job;

static void pass_piece(const void *context, int64_t index)
{
    const pass_job *job = context;
    const nd_pass pass = *job->pass;
    const int64_t end = ND_MIN((index + 1) * job->piece, job->items);
    uint64_t bad = UINT64_MAX;
    for (int64_t i = index * job->piece; i < end;) {
        const int64_t line = i / pass.columns, stop = ND_MIN(end, (line + 1) * pass.columns);
        nd_item at = {line / pass.rows, line % pass.rows, i % pass.columns, i};
        for (; at.index < stop; at.index++, at.column++)
            if (!nd_pass_item(pass.kind, &pass, at))
                bad = ND_MIN(bad, (uint64_t)(pass.first_index + at.index));
        i = stop;
    }
    if (pass.first_bad) ND_LOWER_ATOMICALLY(pass.first_bad, bad);
}

static nd_status run_pass(nd_stream *stream, const nd_pass *pass)
{
    const pass_job job = {pass, pass->blocks * pass->rows * pass->columns,
                          nd_ceil_div(PIECE, nd_pass_depth(pass))};
    return nd_parallel_for(stream, nd_ceil_div(job.items, job.piece),
                           PIECE * NANOSECONDS_PER_ELEMENT, pass_piece, &job);
}

static void count_piece(const void *context, int64_t index)
{
    const count_job *job = context;
    const nd_digit_histogram histogram = *job->histogram;
    uint32_t counts[ND_DIGITS] = {0};
    for (int64_t i = index * PIECE; i < ND_MIN((index + 1) * PIECE, histogram.size); i++) {
        const int digit = nd_counted_digit(&histogram, i);
        if (digit >= 0) counts[digit]++;
    }
    for (int digit = 0; digit < ND_DIGITS; digit++)
        if (counts[digit]) job->counts[digit] += counts[digit];
}

static nd_status count(nd_stream *stream, const nd_digit_histogram *histogram)
{
    _Atomic uint64_t counts[ND_DIGITS] = {0};
    ND_TRY(nd_parallel_for(stream, nd_ceil_div(histogram->size, PIECE),
                           PIECE * NANOSECONDS_PER_ELEMENT, count_piece,
                           &(count_job){histogram, counts}));
    for (int digit = 0; digit < ND_DIGITS; digit++)
        histogram->counts[digit] += counts[digit];
    return nd_ok();
}

const nd_prune_kernels nd_prune_cpu = {run_pass, count};
