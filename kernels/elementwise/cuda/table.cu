/* Mapping: in all these kernels, thread t of T writes items t, t+T, t+2T...
 * Bound:   memory. They prepare inputs that have just crossed a far slower wire, so they are plain.
 */
#include <type_traits>

#include "common/element.h"
#include "kernels/common/cuda/chunks.cuh"
#include "kernels/common/cuda/first_bad.cuh"
#include "kernels/elementwise/elementwise.h"
#include "kernels/elementwise/items.h"

namespace
{

using namespace nd;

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

/* For fill and multiply an item is 16 bytes of each array, which is read or written once. */
constexpr int item_bytes = 16;
constexpr int64_t items_per_launch = int64_t{1} << 27;

template <typename T>
struct alignas(item_bytes) item {
    static constexpr int length = item_bytes / sizeof(T);
    T elements[length];
};

__global__ void fill_kernel(void *dst, uint64_t word, int64_t bytes, int64_t begin, int64_t end)
{
    for (int64_t i = begin + grid_index(); i < end; i += grid_stride()) {
        if (i < bytes / item_bytes)
            static_cast<item<uint64_t> *>(dst)[i] = {{word, word}};
        else
            for (int64_t at = i * item_bytes; at < bytes; at++)
                static_cast<uint8_t *>(dst)[at] = static_cast<uint8_t>(word >> at % 8 * 8);
    }
}

nd_status fill(nd_stream *stream, void *dst, uint64_t word, int64_t bytes)
{
    return launch_chunks<fill_kernel>(stream, nd_ceil_div(bytes, item_bytes), items_per_launch, dst,
                                      word, bytes);
}

__global__ void arange_kernel(nd_dtype dtype, void *dst, int64_t begin, int64_t end)
{
    for (int64_t i = begin + grid_index(); i < end; i += grid_stride())
        nd_store_real(dtype, dst, i, static_cast<double>(i));
}

nd_status arange(nd_stream *stream, nd_dtype dtype, void *dst, int64_t count)
{
    return launch_chunks<arange_kernel>(stream, count, items_per_launch, dtype, dst);
}

template <nd_dtype Dtype>
using item_of = item<std::conditional_t<Dtype == ND_F32, float, uint16_t>>;

template <nd_dtype Dtype>
__global__ void multiply_kernel(nd_multiply_task task, int64_t begin, int64_t end)
{
    using whole = item_of<Dtype>;
    for (int64_t i = begin + grid_index(); i < end; i += grid_stride()) {
        if (i < task.count / whole::length) {
            const whole a = static_cast<const whole *>(task.a)[i];
            const whole b = static_cast<const whole *>(task.b)[i];
            whole product;
#pragma unroll
            for (int j = 0; j < whole::length; j++)
                nd_multiply_element(Dtype, a.elements, b.elements, product.elements, j);
            static_cast<whole *>(task.product)[i] = product;
        } else {
            for (int64_t at = i * whole::length; at < task.count; at++)
                nd_multiply_element(Dtype, task.a, task.b, task.product, at);
        }
    }
}

template <nd_dtype Dtype>
nd_status multiply_as(nd_stream *stream, const nd_multiply_task &task)
{
    const int64_t items = nd_ceil_div(task.count, item_of<Dtype>::length);
    return launch_chunks<multiply_kernel<Dtype>>(stream, items, items_per_launch, task);
}

nd_status multiply(nd_stream *stream, const nd_multiply_task *task)
{
    switch (task->dtype) {
    case ND_F16: return multiply_as<ND_F16>(stream, *task);
    case ND_BF16: return multiply_as<ND_BF16>(stream, *task);
    default: return multiply_as<ND_F32>(stream, *task);
    }
}

constexpr int64_t elements_per_launch = int64_t{1} << 27;

__global__ void validate_kernel(nd_validation_task task, int64_t begin, int64_t end)
{
    int64_t first_bad = -1;
    for (int64_t i = begin + nd::grid_index(); i < end; i += nd::grid_stride())
        if (!nd_validate_element(&task, i) && first_bad < 0) first_bad = i;
    if (first_bad >= 0) nd::note_bad(task.first_bad, first_bad);
}

nd_status validate(nd_stream *stream, const nd_validation_task *task)
{
    for (int64_t begin = 0; begin < task->count; begin += elements_per_launch) {
        const int64_t end = ND_MIN(begin + elements_per_launch, task->count);
        ND_TRY(nd::launch<validate_kernel>(stream, nd::strided(stream, end - begin), *task, begin,
                                           end));
    }
    return nd_ok();
}

} // namespace

const nd_elementwise_kernels nd_elementwise_cuda = {cast, move_rows, fill_words, to_row_major,
                                                    fill, arange,    multiply,   validate};
