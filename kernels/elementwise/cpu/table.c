#include <stdatomic.h>

#include "common/element.h"
#include "kernels/common/cpu/clones.h"
#include "kernels/common/cpu/lower.h"
#include "kernels/device/thread_pool.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/elementwise/items.h"

enum { CAST_PIECE = 4096, NANOSECONDS_PER_ELEMENT = 3 };

typedef struct {
    nd_cast_task task;
    _Atomic uint64_t *first_lost;
} cast_job;

static void cast_piece(const void *context, int64_t index)
{
    const cast_job *job = context;
    const nd_cast_task t = job->task;
    uint64_t lost = UINT64_MAX;
    for (int64_t i = index * CAST_PIECE; i < ND_MIN((index + 1) * CAST_PIECE, t.count); i++)
        if (!nd_cast_element(t.to, t.dst, t.from, t.src, i)) lost = ND_MIN(lost, (uint64_t)i);

    uint64_t known = *job->first_lost;
    while (lost < known && !atomic_compare_exchange_weak(job->first_lost, &known, lost))
        continue;
}

static nd_status cast(nd_stream *stream, const nd_cast_task *task)
{
    _Atomic uint64_t first_lost = task->first_lost ? *task->first_lost : UINT64_MAX;
    ND_TRY(nd_parallel_for(stream, nd_ceil_div(task->count, CAST_PIECE),
                           CAST_PIECE * NANOSECONDS_PER_ELEMENT, cast_piece,
                           &(cast_job){*task, &first_lost}));
    if (task->first_lost) *task->first_lost = first_lost;
    return nd_ok();
}

static nd_status move_rows(nd_stream *stream, const nd_rows_task *task)
{
    (void)stream;
    for (int64_t i = 0; i < task->count; i++) {
        const int64_t to = task->scatter ? task->rows[i] : i;
        const int64_t from = task->scatter ? i : task->rows[i];
        memcpy((char *)task->dst + to * task->row_bytes,
               (const char *)task->src + from * task->row_bytes, task->row_bytes);
    }
    return nd_ok();
}

static nd_status fill_words(nd_stream *stream, void *dst, uint32_t word, int64_t count)
{
    (void)stream;
    for (int64_t i = 0; i < count; i++)
        ((uint32_t *)dst)[i] = word;
    return nd_ok();
}

typedef struct {
    const nd_spec *spec;
    int64_t rows, width;
    void *dst;
    const void *src;
} reorder_job;

static void reorder_row(const void *context, int64_t row)
{
    const reorder_job job = *(const reorder_job *)context;
    const size_t size = nd_dtype_size(job.spec->dtype);
    const int64_t start = nd_column_major_index(&job.spec->shape, row * job.width);
    for (int64_t column = 0; column < job.width; column++)
        nd_move_element(size, job.dst, row * job.width + column, job.src,
                        start + column * job.rows);
}

static nd_status to_row_major(nd_stream *stream, const nd_spec *spec, void *dst, const void *src)
{
    const int64_t count = nd_shape_count(&spec->shape);
    if (count == 0) return nd_ok();
    const int64_t width = spec->shape.rank ? spec->shape.dims[spec->shape.rank - 1] : 1;
    const reorder_job job = {spec, count / width, width, dst, src};
    return nd_parallel_for(stream, job.rows, (double)width * NANOSECONDS_PER_ELEMENT, reorder_row,
                           &job);
}

static void validate_piece(const void *context, int64_t index)
{
    const nd_validation_task task = *(const nd_validation_task *)context;
    uint64_t bad = UINT64_MAX;
    for (int64_t i = index * CAST_PIECE; i < ND_MIN((index + 1) * CAST_PIECE, task.count); i++)
        if (!nd_validate_element(&task, i)) bad = ND_MIN(bad, (uint64_t)i);
    if (task.first_bad) ND_LOWER_ATOMICALLY(task.first_bad, bad);
}

static nd_status validate(nd_stream *stream, const nd_validation_task *task)
{
    return nd_parallel_for(stream, nd_ceil_div(task->count, CAST_PIECE),
                           CAST_PIECE * NANOSECONDS_PER_ELEMENT, validate_piece, task);
}

enum { PIECE = 1 << 15 }; /* elements, of about a nanosecond each */

typedef struct {
    void *dst;
    int64_t count;
    uint64_t word;
    nd_dtype dtype;
} writing;

static void fill_piece(const void *context, int64_t index)
{
    const writing job = *(const writing *)context;
    for (int64_t i = index * PIECE, end = ND_MIN(i + PIECE, job.count); i < end; i++)
        ((uint64_t *)job.dst)[i] = job.word;
}

static nd_status fill(nd_stream *stream, void *dst, uint64_t word, int64_t bytes)
{
    const int64_t words = bytes / 8;
    ND_TRY(nd_parallel_for(stream, nd_ceil_div(words, PIECE), PIECE, fill_piece,
                           &(writing){dst, words, word}));
    if (bytes % 8) memcpy((uint64_t *)dst + words, &word, bytes % 8);
    return nd_ok();
}

static void arange_piece(const void *context, int64_t index)
{
    const writing job = *(const writing *)context;
    for (int64_t i = index * PIECE, end = ND_MIN(i + PIECE, job.count); i < end; i++)
        nd_store_real(job.dtype, job.dst, i, (double)i);
}

static nd_status arange(nd_stream *stream, nd_dtype dtype, void *dst, int64_t count)
{
    return nd_parallel_for(stream, nd_ceil_div(count, PIECE), PIECE, arange_piece,
                           &(writing){dst, count, .dtype = dtype});
}

static void multiply_as(nd_dtype dtype, nd_multiply_task task, int64_t index)
{
    for (int64_t i = index * PIECE, end = ND_MIN(i + PIECE, task.count); i < end; i++)
        nd_multiply_element(dtype, task.a, task.b, task.product, i);
}

/* With a constant dtype, each loop is vectorized. */
ND_PER_LEVEL static void multiply_piece(const void *job, int64_t index)
{
    const nd_multiply_task *task = job;
    switch (task->dtype) {
    case ND_F16: multiply_as(ND_F16, *task, index); break;
    case ND_BF16: multiply_as(ND_BF16, *task, index); break;
    default: multiply_as(ND_F32, *task, index); break;
    }
}

static nd_status multiply(nd_stream *stream, const nd_multiply_task *task)
{
    return nd_parallel_for(stream, nd_ceil_div(task->count, PIECE), PIECE, multiply_piece, task);
}

const nd_elementwise_kernels nd_elementwise_cpu = {cast, move_rows, fill_words, to_row_major,
                                                   fill, arange,    multiply,   validate};
