/* Mapping: in all these kernels, thread t of T writes items t, t+T, t+2T...
 * Bound:   memory. They prepare inputs that have just crossed a far slower wire, so they are plain.
 */
#include "common/element.h"
#include "kernels/device/launch.cuh"
#include "kernels/layout/layout.h"
#include "kernels/layout/reorder.h"

namespace
{

__global__ void cast_kernel(nd_cast_task task)
{
    int64_t first_lost = -1;
    for (int64_t i = nd::grid_index(); i < task.count; i += nd::grid_stride())
        if (!nd_cast_element(task.to, task.dst, task.from, task.src, i) && first_lost < 0)
            first_lost = i;
    if (task.first_lost && first_lost >= 0)
        atomicMin(reinterpret_cast<unsigned long long *>(task.first_lost),
                  static_cast<unsigned long long>(first_lost));
}

__global__ void move_rows_kernel(nd_rows_task task)
{
    const int64_t width = task.row_bytes / 4;
    for (int64_t i = nd::grid_index(); i < task.count * width; i += nd::grid_stride()) {
        const int64_t chosen = task.rows[i / width] * width + i % width;
        nd_move_element(4, task.dst, task.scatter ? chosen : i, task.src,
                        task.scatter ? i : chosen);
    }
}

__global__ void fill_words_kernel(uint32_t *dst, uint32_t word, int64_t count)
{
    for (int64_t i = nd::grid_index(); i < count; i += nd::grid_stride())
        dst[i] = word;
}

__global__ void to_row_major_kernel(nd_spec spec, int64_t count, void *dst, const void *src)
{
    for (int64_t i = nd::grid_index(); i < count; i += nd::grid_stride())
        nd_move_element(nd_dtype_size(spec.dtype), dst, i, src,
                        nd_column_major_index(&spec.shape, i));
}

nd_status cast(nd_stream *stream, const nd_cast_task *task)
{
    return nd::launch<cast_kernel>(stream, nd::strided(stream, task->count), *task);
}

nd_status move_rows(nd_stream *stream, const nd_rows_task *task)
{
    const int64_t words = task->count * task->row_bytes / 4;
    return nd::launch<move_rows_kernel>(stream, nd::strided(stream, words), *task);
}

nd_status fill_words(nd_stream *stream, void *dst, uint32_t word, int64_t count)
{
    return nd::launch<fill_words_kernel>(stream, nd::strided(stream, count),
                                         static_cast<uint32_t *>(dst), word, count);
}

nd_status to_row_major(nd_stream *stream, const nd_spec *spec, void *dst, const void *src)
{
    const int64_t count = nd_shape_count(&spec->shape);
    return nd::launch<to_row_major_kernel>(stream, nd::strided(stream, count), *spec, count, dst,
                                           src);
}

} // namespace

const nd_layout_kernels nd_layout_cuda = {cast, move_rows, fill_words, to_row_major};
