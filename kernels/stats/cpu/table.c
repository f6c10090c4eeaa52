#include "kernels/device/thread_pool.h"
#include "kernels/stats/stats.h"

/* ---- Quantiles ---- */

enum { DIGITS = 256, NANOSECONDS_PER_KEY = 8, KEYS_TO_BIN = 1 << 16 };

/* Stable, by the byte at shift. */
static void sort_by_digit(const uint32_t *from, uint32_t *to, int length, int shift)
{
    int starts[DIGITS + 1] = {0};
    for (int i = 0; i < length; i++)
        starts[(from[i] >> shift) % DIGITS + 1]++;
    for (int digit = 1; digit < DIGITS; digit++)
        starts[digit] += starts[digit - 1];
    for (int i = 0; i < length; i++)
        to[starts[(from[i] >> shift) % DIGITS]++] = from[i];
}

static float load_checked(const nd_quantiles_task *task, int64_t i)
{
    const float value = nd_load_f32(task->dtype, task->x, i);
    if (!isfinite(value)) ND_LOWER_ATOMICALLY(task->first_bad, i);
    return value;
}

static void sum_chunks(const void *job, int64_t index)
{
    const nd_quantiles_task *task = job;
    const int length = nd_chunk_length(task->count);
    uint32_t keys[ND_QUANTILE_CHUNK], spare[ND_QUANTILE_CHUNK];
    double *partial = task->partials + index * task->wanted;
    memset(partial, 0, task->wanted * sizeof *partial);
    for (int64_t chunk = index; chunk < nd_chunk_count(task->count); chunk += ND_MOST_PARTIALS) {
        for (int i = 0; i < length; i++)
            keys[i] = nd_key_of(load_checked(task, chunk * length + i));
        for (int shift = 0; shift < 32; shift += 16) {
            sort_by_digit(keys, spare, length, shift);
            sort_by_digit(spare, keys, length, shift + 8);
        }
        for (int i = 0; i < task->wanted; i++)
            partial[i] += nd_value_of_key(keys[task->ranks[i]]);
    }
}

static nd_status quantiles(nd_stream *stream, const nd_quantiles_task *task)
{
    const int partials = nd_partial_count(task->count);
    ND_TRY(nd_parallel_for(stream, partials, (double)task->count / partials * NANOSECONDS_PER_KEY,
                           sum_chunks, task));
    for (int64_t i = task->count - task->count % nd_chunk_length(task->count); i < task->count; i++)
        load_checked(task, i);
    for (int i = 0; i < task->wanted; i++)
        nd_finish_quantile(task, i);
    return nd_ok();
}

static void bin_chunk(const void *job, int64_t begin, int64_t end)
{
    const nd_bins_task *task = job;
    uint32_t bins[ND_BINS] = {0};
    for (int64_t i = begin; i < end; i++)
        bins[nd_bin_of(task->pivots, nd_load_f32(task->dtype, task->x, i))]++;
    for (int bin = 0; bin < ND_BINS; bin++)
        __atomic_fetch_add(&task->bins[bin], bins[bin], __ATOMIC_RELAXED);
}

static nd_status count_bins(nd_stream *stream, const nd_bins_task *task)
{
    return nd_parallel_chunks(stream, task->count, KEYS_TO_BIN, NANOSECONDS_PER_KEY, bin_chunk,
                              task);
}

/* ---- The histogram, on one thread: more would have to share the cells ---- */

static nd_status histogram(nd_stream *stream, const nd_histogram_task *given)
{
    const nd_histogram_task task = *given;
    for (int64_t i = 0; i < task.count; i++) {
        ND_POLL_CANCELLED(stream, i);
        const nd_histogram_entry entry = nd_read_entry(&task, i);
        if (entry.bad_row) ND_LOWER_ATOMICALLY(task.rows.first_bad, i);
        if (entry.bad_column) ND_LOWER_ATOMICALLY(task.columns.first_bad, i);
        if (entry.cell < 0) continue;
        task.scales[entry.cell] =
            ND_MAX(task.scales[entry.cell], (uint32_t)nd_size_bits(entry.value));
    }
    for (int64_t i = 0; i < task.count; i++) {
        ND_POLL_CANCELLED(stream, i);
        const nd_histogram_entry entry = nd_read_entry(&task, i);
        if (entry.cell < 0) continue;
        const nd_fixed term = nd_to_fixed(entry.value, task.scales[entry.cell], task.bits);
        task.sums[entry.cell].high += term.high;
        task.sums[entry.cell].low += term.low;
    }
    for (int64_t cell = 0; cell < task.rows.bound * task.columns.bound; cell++) {
        ND_POLL_CANCELLED(stream, cell);
        nd_finish_cell(&task, cell);
    }
    return nd_ok();
}

const nd_stats_kernels nd_stats_cpu = {quantiles, count_bins, histogram};
