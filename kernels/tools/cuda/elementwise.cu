/* Mapping: thread t of T takes items t, t+T, t+2T... of a launch's share. An item is 16 bytes of
 *          each array, or for arange one element.
 * Traffic: each array is read or written once.
 * Bound:   memory. */
#include <type_traits>

#include "kernels/tools/cuda/tools.cuh"

namespace nd::tools
{
namespace
{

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
    return launch_in_shares<fill_kernel>(stream, nd_ceil_div(bytes, item_bytes), items_per_launch,
                                         dst, word, bytes);
}

__global__ void arange_kernel(nd_dtype dtype, void *dst, int64_t begin, int64_t end)
{
    for (int64_t i = begin + grid_index(); i < end; i += grid_stride())
        nd_store_real(dtype, dst, i, static_cast<double>(i));
}

nd_status arange(nd_stream *stream, nd_dtype dtype, void *dst, int64_t count)
{
    return launch_in_shares<arange_kernel>(stream, count, items_per_launch, dtype, dst);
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
    return launch_in_shares<multiply_kernel<Dtype>>(stream, items, items_per_launch, task);
}

nd_status multiply(nd_stream *stream, const nd_multiply_task *task)
{
    switch (task->dtype) {
    case ND_F16: return multiply_as<ND_F16>(stream, *task);
    case ND_BF16: return multiply_as<ND_BF16>(stream, *task);
    default: return multiply_as<ND_F32>(stream, *task);
    }
}

} // namespace
} // namespace nd::tools

const nd_tool_kernels nd_tools_cuda = {nd::tools::quantiles, nd::tools::count_bins,
                                       nd::tools::histogram, nd::tools::fill,
                                       nd::tools::arange,    nd::tools::multiply};
