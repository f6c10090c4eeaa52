/* Every kernel is a parallel loop over chunks of adjacent elements. */
#include "kernels/common/cpu/vectors.h"
#include "kernels/device/thread_pool.h"
#include "kernels/elementwise/items.h"

/* A loop that vectorizes takes about a nanosecond an element, and any other SLOW_COST. */
enum { CHUNK = 1 << 15, SLOW_CHUNK = 4096, SLOW_COST = 3 };

static void cast_chunk(const void *job, int64_t begin, int64_t end)
{
    const nd_cast_task task = *(const nd_cast_task *)job;
    uint64_t lost = UINT64_MAX;
    for (int64_t i = begin; i < end; i++)
        if (!nd_cast_at(&task, i)) lost = ND_MIN(lost, (uint64_t)i);
    if (task.first_lost) ND_LOWER_ATOMICALLY(task.first_lost, lost);
}

static nd_status cast(nd_stream *stream, const nd_cast_task *task)
{
    return nd_parallel_chunks(stream, task->count, SLOW_CHUNK, SLOW_COST, cast_chunk, task);
}

static void validate_chunk(const void *job, int64_t begin, int64_t end)
{
    const nd_validation_task task = *(const nd_validation_task *)job;
    uint64_t bad = UINT64_MAX;
    for (int64_t i = begin; i < end; i++)
        if (!nd_validate_element(&task, i)) bad = ND_MIN(bad, (uint64_t)i);
    if (task.first_bad) ND_LOWER_ATOMICALLY(task.first_bad, bad);
}

static nd_status validate(nd_stream *stream, const nd_validation_task *task)
{
    return nd_parallel_chunks(stream, task->count, SLOW_CHUNK, SLOW_COST, validate_chunk, task);
}

/* The items are the bytes of the side whose rows are in order. */
static void move_chunk(const void *job, int64_t begin, int64_t end)
{
    const nd_rows_task *task = job;
    for (int64_t at = begin, length; at < end; at += length) {
        const int64_t within = at % task->row_bytes;
        const int64_t chosen = task->rows[at / task->row_bytes] * task->row_bytes + within;
        length = ND_MIN(task->row_bytes - within, end - at);
        memcpy((char *)task->dst + (task->scatter ? chosen : at),
               (const char *)task->src + (task->scatter ? at : chosen), length);
    }
}

static nd_status move_rows(nd_stream *stream, const nd_rows_task *task)
{
    return nd_parallel_chunks(stream, task->count * task->row_bytes, ND_MIB, 0.1, move_chunk, task);
}

typedef struct {
    const nd_spec *spec;
    int64_t rows, width;
    void *dst;
    const void *src;
} reorder_job;

static void reorder_chunk(const void *context, int64_t begin, int64_t end)
{
    const reorder_job job = *(const reorder_job *)context;
    const size_t size = nd_dtype_size(job.spec->dtype);
    for (int64_t i = begin, row_end = begin - begin % job.width; i < end;) {
        int64_t from = nd_column_major_index(&job.spec->shape, i);
        for (row_end += job.width; i < ND_MIN(row_end, end); i++, from += job.rows)
            nd_move_element(size, job.dst, i, job.src, from);
    }
}

static nd_status to_row_major(nd_stream *stream, const nd_spec *spec, void *dst, const void *src)
{
    const int64_t count = nd_shape_count(&spec->shape);
    if (count == 0) return nd_ok();
    const int64_t width = spec->shape.rank ? spec->shape.dims[spec->shape.rank - 1] : 1;
    const reorder_job job = {spec, count / width, width, dst, src};
    return nd_parallel_chunks(stream, count, SLOW_CHUNK, SLOW_COST, reorder_chunk, &job);
}

typedef struct {
    void *dst;
    uint64_t word;  /* for fill */
    nd_dtype dtype; /* for arange */
} write_job;

static void fill_chunk(const void *context, int64_t begin, int64_t end)
{
    const write_job job = *(const write_job *)context;
    for (int64_t i = begin; i < end; i++)
        ((uint64_t *)job.dst)[i] = job.word;
}

static nd_status fill(nd_stream *stream, void *dst, uint64_t word, int64_t bytes)
{
    if (bytes % 8) memcpy((uint64_t *)dst + bytes / 8, &word, bytes % 8);
    return nd_parallel_chunks(stream, bytes / 8, CHUNK, 1, fill_chunk, &(write_job){dst, word});
}

static void arange_chunk(const void *context, int64_t begin, int64_t end)
{
    const write_job job = *(const write_job *)context;
    for (int64_t i = begin; i < end; i++)
        nd_store_real(job.dtype, job.dst, i, (double)i);
}

static nd_status arange(nd_stream *stream, nd_dtype dtype, void *dst, int64_t count)
{
    return nd_parallel_chunks(stream, count, CHUNK, 1, arange_chunk, &(write_job){dst, 0, dtype});
}

static void multiply_as(nd_dtype dtype, nd_multiply_task task, int64_t begin, int64_t end)
{
    for (int64_t i = begin; i < end; i++)
        nd_multiply_element(dtype, task.a, task.b, task.product, i);
}

/* With a constant dtype, each loop is vectorized. */
ND_PER_LEVEL static void multiply_chunk(const void *job, int64_t begin, int64_t end)
{
    const nd_multiply_task *task = job;
    switch (task->dtype) {
    case ND_F16: multiply_as(ND_F16, *task, begin, end); break;
    case ND_BF16: multiply_as(ND_BF16, *task, begin, end); break;
    default: multiply_as(ND_F32, *task, begin, end); break;
    }
}

static nd_status multiply(nd_stream *stream, const nd_multiply_task *task)
{
    return nd_parallel_chunks(stream, task->count, CHUNK, 1, multiply_chunk, task);
}

const nd_elementwise_kernels nd_elementwise_cpu = {.cast = cast,
                                                   .move_rows = move_rows,
                                                   .to_row_major = to_row_major,
                                                   .fill = fill,
                                                   .arange = arange,
                                                   .multiply = multiply,
                                                   .validate = validate};
