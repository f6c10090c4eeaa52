#include "common/element.h"
#include "kernels/layout/layout.h"
#include "kernels/layout/reorder.h"

/* Below this many elements, waking a team of threads costs more than it saves. */
enum { TEAM_WORTHY = 1 << 16 };

static nd_status cast(nd_stream *stream, const nd_cast_task *task)
{
    (void)stream;
    const nd_cast_task t = *task;
    uint64_t first_lost = UINT64_MAX;
#pragma omp parallel for reduction(min : first_lost) if (t.count >= TEAM_WORTHY)
    for (int64_t i = 0; i < t.count; i++)
        if (!nd_cast_element(t.to, t.dst, t.from, t.src, i))
            first_lost = ND_MIN(first_lost, (uint64_t)i);
    if (t.first_lost) *t.first_lost = ND_MIN(*t.first_lost, first_lost);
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

static nd_status to_row_major(nd_stream *stream, const nd_spec *spec, void *dst, const void *src)
{
    (void)stream;
    const int64_t count = nd_shape_count(&spec->shape);
    if (count == 0) return nd_ok();
    const size_t size = nd_dtype_size(spec->dtype);
    const int64_t width = spec->shape.rank ? spec->shape.dims[spec->shape.rank - 1] : 1;
    const int64_t rows = count / width;
#pragma omp parallel for if (count >= TEAM_WORTHY)
    for (int64_t row = 0; row < rows; row++) {
        const int64_t start = nd_column_major_index(&spec->shape, row * width);
        for (int64_t column = 0; column < width; column++)
            nd_move_element(size, dst, row * width + column, src, start + column * rows);
    }
    return nd_ok();
}

const nd_layout_kernels nd_layout_cpu = {cast, move_rows, to_row_major};
