#include <stdatomic.h>

#include "common/element.h"
#include "kernels/device/team.h"
#include "kernels/layout/layout.h"
#include "kernels/layout/reorder.h"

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
    nd_spread(stream->device, nd_ceil_div(task->count, CAST_PIECE),
              CAST_PIECE * NANOSECONDS_PER_ELEMENT, cast_piece, &(cast_job){*task, &first_lost});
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
    nd_spread(stream->device, job.rows, (double)width * NANOSECONDS_PER_ELEMENT, reorder_row, &job);
    return nd_ok();
}

const nd_layout_kernels nd_layout_cpu = {cast, move_rows, fill_words, to_row_major};
