/* Mapping: in all these kernels, thread t of T writes items t, t+T, t+2T... An item is an element,
 *          or for fill and multiply a packet of 16 bytes.
 * Traffic: each array is read once or written once.
 * Bound:   memory. Most prepare inputs that have just crossed a far slower wire, so they are plain.
 */
#include "kernels/common/cuda/chunks.cuh"
#include "kernels/common/cuda/octet.cuh"
#include "kernels/elementwise/items.h"

namespace
{

using namespace nd;

constexpr int64_t items_per_launch = int64_t{1} << 27;

nd_status cast(nd_stream *stream, const nd_cast_task *task)
{
    return launch_checked_items<nd_cast_at>(stream, task->count, items_per_launch, *task,
                                            task->first_lost);
}

nd_status validate(nd_stream *stream, const nd_validation_task *task)
{
    return launch_checked_items<nd_validate_element>(stream, task->count, items_per_launch, *task,
                                                     task->first_bad);
}

__device__ void move_word(const nd_rows_task *task, int64_t i)
{
    const int64_t width = task->row_bytes / 4, chosen = task->rows[i / width] * width + i % width;
    nd_move_element(4, task->dst, task->scatter ? chosen : i, task->src,
                    task->scatter ? i : chosen);
}

nd_status move_rows(nd_stream *stream, const nd_rows_task *task)
{
    return launch_items<move_word>(stream, task->count * task->row_bytes / 4, items_per_launch,
                                   *task);
}

__device__ void reorder_element(const nd_spec *spec, void *dst, const void *src, int64_t i)
{
    nd_move_element(nd_dtype_size(spec->dtype), dst, i, src,
                    nd_column_major_index(&spec->shape, i));
}

nd_status to_row_major(nd_stream *stream, const nd_spec *spec, void *dst, const void *src)
{
    return launch_items<reorder_element>(stream, nd_shape_count(&spec->shape), items_per_launch,
                                         *spec, dst, src);
}

__device__ void fill_packet(const uint64_t *word, void *dst, int64_t bytes, int64_t i)
{
    if (i < bytes / 16)
        static_cast<packet<uint64_t> *>(dst)[i] = {{*word, *word}};
    else
        for (int64_t at = i * 16; at < bytes; at++)
            static_cast<uint8_t *>(dst)[at] = static_cast<uint8_t>(*word >> at % 8 * 8);
}

nd_status fill(nd_stream *stream, void *dst, uint64_t word, int64_t bytes)
{
    return launch_items<fill_packet>(stream, nd_ceil_div(bytes, 16), items_per_launch, word, dst,
                                     bytes);
}

__device__ void store_index(const nd_dtype *dtype, void *dst, int64_t i)
{
    nd_store_real(*dtype, dst, i, static_cast<double>(i));
}

nd_status arange(nd_stream *stream, nd_dtype dtype, void *dst, int64_t count)
{
    return launch_items<store_index>(stream, count, items_per_launch, dtype, dst);
}

template <nd_dtype Dtype>
__device__ void multiply_packet(const nd_multiply_task *task, int64_t i)
{
    using whole = packet<element_of<Dtype>>;
    if (i < task->count / whole::width) {
        const whole a = static_cast<const whole *>(task->a)[i];
        const whole b = static_cast<const whole *>(task->b)[i];
        whole product;
#pragma unroll
        for (int j = 0; j < whole::width; j++)
            nd_multiply_element(Dtype, a.value, b.value, product.value, j);
        static_cast<whole *>(task->product)[i] = product;
    } else {
        for (int64_t at = i * whole::width; at < task->count; at++)
            nd_multiply_element(Dtype, task->a, task->b, task->product, at);
    }
}

nd_status multiply(nd_stream *stream, const nd_multiply_task *task)
{
    return with_dtype(task->dtype, [&](auto element) {
        using T = decltype(element);
        const int64_t packets = nd_ceil_div(task->count, packet<T>::width);
        return launch_items<multiply_packet<dtype_of<T>>>(stream, packets, items_per_launch, *task);
    });
}

} // namespace

const nd_elementwise_kernels nd_elementwise_cuda = {cast,   move_rows, to_row_major, fill,
                                                    arange, multiply,  validate};
