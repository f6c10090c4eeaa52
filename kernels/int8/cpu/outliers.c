/* Lists of outliers: by column, and as triples. */
#include "kernels/common/cpu/vectors.h"
#include "kernels/int8/cpu/stages.h"

static void zero_in_row(const void *job, int64_t row)
{
    const nd_int8_marked *task = job;
    for (int64_t j = 0; j < *task->count; j++)
        task->q[row * task->columns + task->list[j]] = 0;
}

nd_status nd_int8_cpu_take_out_columns(nd_stream *stream, const nd_int8_marked *task)
{
    int64_t count = 0;
    for (int64_t word = 0; word < nd_ceil_div(task->columns, 32); word++) {
        ND_POLL_CANCELLED(stream, word);
        for (uint32_t bits = task->marks[word]; bits; bits &= bits - 1, count++)
            if (task->list) task->list[count] = 32 * word + __builtin_ctz(bits);
    }
    *task->count = count;
    if (!task->list || !count) return nd_ok();
    return nd_parallel_for(stream, task->rows, (double)count, zero_in_row, task);
}

ND_PER_LEVEL static void count_chunk(const void *job, int64_t chunk)
{
    const nd_int8_triples *task = job;
    const nd_int8_floats x = task->x;
    const int length = nd_int8_chunk_length(&x, chunk);
    float room[ND_INT8_CHUNK];
    const float *values = nd_widen(x.dtype, x.data, chunk * ND_INT8_CHUNK, length, room);
    int count = 0;
    for (int i = 0; i < length; i++)
        count += nd_int8_is_outlier(values[i], x.limit);
    task->starts[chunk + 1] = count;
}

nd_status nd_int8_cpu_count_triples(nd_stream *stream, const nd_int8_triples *task)
{
    const int64_t chunks = nd_int8_chunks(task->x.extent);
    ND_TRY(nd_parallel_for(stream, chunks, 0.25 * ND_INT8_CHUNK, count_chunk, task));
    task->starts[0] = 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++)
        task->starts[chunk + 1] += task->starts[chunk];
    return nd_ok();
}

static void fill_chunk(const void *job, int64_t chunk)
{
    const nd_int8_triples *task = job;
    const int64_t first = chunk * ND_INT8_CHUNK,
                  last = first + nd_int8_chunk_length(&task->x, chunk) - 1;
    const int64_t end = task->starts[chunk + 1];
    int64_t at = task->starts[chunk];
    for (int64_t i = first; i <= last && at < end; i++) {
        const float value = nd_load_f32(task->x.dtype, task->x.data, i);
        if (nd_int8_is_outlier(value, task->x.limit)) nd_int8_put_triple(task, at++, i, value);
    }
    while (at < end)
        nd_int8_put_triple(task, at++, last, 0);
}

nd_status nd_int8_cpu_fill_triples(nd_stream *stream, const nd_int8_triples *task)
{
    return nd_parallel_for(stream, nd_int8_chunks(task->x.extent), ND_INT8_CHUNK, fill_chunk, task);
}
