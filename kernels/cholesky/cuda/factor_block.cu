/* Factorization of matrices up to 144 by 144: one to a thread block. */
#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/cholesky/cuda/tile.cuh"

namespace nd::cholesky
{
namespace
{

template <int Order>
constexpr int threads = side_for(Order) * side_for(Order);

/* Factors matrices of order n <= Order; factor may be a.
 * Mapping: a block of 8 by 8 or 16 by 16 threads holds a matrix, with adjacent lanes along
 *          whichever direction is adjacent in memory. Columns pass through shared memory.
 * Traffic: a triangle is read and the square written. Most zeros leave before the factorization.
 * Bound:   the chain of n columns, each a barrier and a square root, when the batch is small;
 *          instruction issue and shared-memory loads when it fills the card. */
template <typename T, int Order, bool RowMajor>
__global__ void __launch_bounds__(threads<Order>, 512 / threads<Order>)
    factor_block_kernel(nd_factor_task task, int64_t first)
{
    const int64_t matrix = first + blockIdx.x;
    const int n = static_cast<int>(task.matrices.n);
    tile<T, Order> own;
    const int along = threadIdx.x % own.side, across = threadIdx.x / own.side;
    own.row = RowMajor ? across : along;
    own.column = RowMajor ? along : across;
    const int64_t pitch = task.matrices.n, start = (matrix * pitch + across) * pitch + along;
    const auto within = [&](auto *matrices) {
        auto *const origin = matrices + start;
        return [=](int down, int right) -> auto &
        {
            return RowMajor ? (origin + down * pitch)[right] : (origin + right * pitch)[down];
        };
    };
    const auto factor = within(static_cast<T *>(task.factor));

    own.load(n, within(static_cast<const T *>(task.a)));
    own.store_rest(n, false, factor);
    const int info = own.factor(n, share_by_memory{});
    own.store(n, info != 0, factor);
    if (info) own.store_rest(n, true, factor);

    if (threadIdx.x == 0) {
        task.info[matrix] = info;
        if (info && task.failed) *task.failed = 1;
    }
}

template <typename T, int Order>
nd_status launch_order(nd_stream *stream, const nd_factor_task &task)
{
    const long_grid grid{task.matrices.batch, per_launch(stream, Order * Order), threads<Order>};
    return !task.matrices.upper
               ? launch_blocks<factor_block_kernel<T, Order, true>>(stream, grid, task)
               : launch_blocks<factor_block_kernel<T, Order, false>>(stream, grid, task);
}

} // namespace

nd_status factor_block(nd_stream *stream, const nd_factor_task &task)
{
    if (task.matrices.n > block_order) return launch_order<float, block_order32>(stream, task);
    return with_order<40, 48, 56, 64, 72, 80, 96, 112, block_order>(
        task.matrices.dtype, task.matrices.n, [&](auto real, auto order) {
            return launch_order<decltype(real), decltype(order)::value>(stream, task);
        });
}

} // namespace nd::cholesky
