#include "kernels/device/thread_pool.h"
#include "kernels/prune/items.h"

enum { CHUNK = 1 << 16, NANOSECONDS_PER_ELEMENT = 2 };

static void pass_chunk(const void *job, int64_t begin, int64_t end)
{
    const nd_pass pass = *(const nd_pass *)job;
    uint64_t bad = UINT64_MAX;
    for (int64_t i = begin; i < end;) {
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
    const int64_t items = pass->blocks * pass->rows * pass->columns, depth = nd_pass_depth(pass);
    return nd_parallel_chunks(stream, items, nd_ceil_div(CHUNK, depth),
                              (double)depth * NANOSECONDS_PER_ELEMENT, pass_chunk, pass);
}

static void count_chunk(const void *job, int64_t begin, int64_t end)
{
    const nd_digit_histogram histogram = *(const nd_digit_histogram *)job;
    uint32_t counts[ND_DIGITS] = {0};
    for (int64_t i = begin; i < end; i++) {
        const int digit = nd_counted_digit(&histogram, i);
        if (digit >= 0) counts[digit]++;
    }
    for (int digit = 0; digit < ND_DIGITS; digit++)
        if (counts[digit])
            __atomic_fetch_add(&histogram.counts[digit], counts[digit], __ATOMIC_RELAXED);
}

static nd_status count(nd_stream *stream, const nd_digit_histogram *histogram)
{
    return nd_parallel_chunks(stream, histogram->size, CHUNK, NANOSECONDS_PER_ELEMENT, count_chunk,
                              histogram);
}

const nd_prune_kernels nd_prune_cpu = {run_pass, count};
