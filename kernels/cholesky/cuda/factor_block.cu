/* Factorization of matrices, or of diagonal blocks, up to 144 by 144: one to a thread block. */
#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/cholesky/cuda/tile.cuh"

namespace nd::cholesky
{
namespace
{

template <int Order>
constexpr int threads = side_for(Order) * side_for(Order);

/* Factors matrices of order n <= Order; factor may be a, and has the same strides.
 * Mapping: a block of 8 by 8 or 16 by 16 threads holds a matrix, with adjacent lanes along
 *          whichever direction is adjacent in memory. Columns pass through shared memory.
 * Traffic: a triangle is read and the square written. Most zeros leave before the factorization.
 * Bound:   the chain of n columns, each a barrier and a square root, when the batch is small;
 *          instruction issue and shared-memory loads when it fills the card. */
template <typename T, int Order, bool RowMajor>
__global__ void __launch_bounds__(threads<Order>, 512 / threads<Order>)
    factor_block_kernel(block_task task, int64_t first)
{
    const int64_t matrix = first + blockIdx.x;
    tile<T, Order> own;
    const int along = threadIdx.x % own.side, across = threadIdx.x / own.side;
    own.row = RowMajor ? across : along;
    own.column = RowMajor ? along : across;
    const int64_t pitch = RowMajor ? task.a.row_stride : task.a.column_stride;
    const auto within = [&](const view &matrices) {
        T *const origin = &matrices.at<T>(matrix, own.row, own.column);
        return [=](int down, int right) -> T & {
            return RowMajor ? (origin + down * pitch)[right] : (origin + right * pitch)[down];
        };
    };

    own.load(task.n, within(task.a));
    own.store_rest(task.n, false, within(task.factor));
    const int info = own.factor(task.n, share_by_memory{});
    own.store(task.n, info != 0, within(task.factor));
    if (info) own.store_rest(task.n, true, within(task.factor));

    if (threadIdx.x == 0 && (task.pivots_before == 0 || (info && !task.info[matrix]))) {
        task.info[matrix] = task.pivots_before + info;
        if (info && task.failed) *task.failed = 1;
    }
}

template <typename T, int Order>
nd_status launch_order(nd_stream *stream, const block_task &task)
{
    const long_grid grid{task.batch, per_launch(stream, Order * Order), threads<Order>};
    return task.a.column_stride == 1
               ? launch_blocks<factor_block_kernel<T, Order, true>>(stream, grid, task)
               : launch_blocks<factor_block_kernel<T, Order, false>>(stream, grid, task);
}

} // namespace

nd_status factor_block(nd_stream *stream, const block_task &task)
{
    if (task.n > block_order) return launch_order<float, block_order32>(stream, task);
    return with_order<40, 48, 56, 64, 72, 80, 96, 112, block_order>(
        task.a.dtype, task.n, [&](auto real, auto order) {
            return launch_order<decltype(real), decltype(order)::value>(stream, task);
        });
}

} // namespace nd::cholesky
