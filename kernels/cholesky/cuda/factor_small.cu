/* Factorization of matrices up to 36 by 36, several to a warp. */
#include <cuda_pipeline_primitives.h>

#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/cholesky/cuda/tile.cuh"

namespace nd::cholesky
{
namespace
{

constexpr int threads = 64;

/* A block's run of matrices, as it lies in shared memory: the same order, with a packet's gap at
 * intervals that spread a warp's rows and matrices over the banks when n is a power of two. */
template <typename T, int Order>
struct staging {
    static constexpr int side = side_for(Order), team = side * side, matrices = threads / team;
    static constexpr int width = packet<T>::width;
    static constexpr int interval = side == 1 ? 64 : side == 2 ? 256 : 32;
    static_assert(matrices % width == 0, "every run starts on a packet boundary");

    T *memory;

    __host__ __device__ static unsigned place(unsigned element)
    {
        return element + element / interval * width;
    }

    __device__ T &operator[](int element) const
    {
        return memory[place(element)];
    }

    /* Every load is in flight at once, which is one round trip even to host memory. */
    __device__ void read(const T *from, int count) const
    {
        const int whole = count / width * width, tail = whole + threadIdx.x;
        for (int e = threadIdx.x * width; e < whole; e += threads * width)
            __pipeline_memcpy_async(&(*this)[e], from + e, sizeof(packet<T>));
        if (tail < count) __pipeline_memcpy_async(&(*this)[tail], from + tail, sizeof(T));
        __pipeline_commit();
        __pipeline_wait_prior(0);
        __syncthreads();
    }

    __device__ void write(T *to, int count) const
    {
        __syncthreads();
        const int whole = count / width * width, tail = whole + threadIdx.x;
        for (int e = threadIdx.x * width; e < whole; e += threads * width)
            reinterpret_cast<packet<T> &>(to[e]) = reinterpret_cast<packet<T> &>((*this)[e]);
        if (tail < count) to[tail] = (*this)[tail];
    }
};

struct share_by_shuffle {
    template <typename Tile>
    __device__ __forceinline__ auto operator()(const Tile &own, int j, int k, int) const
    {
        constexpr int side = Tile::side;
        const auto from_row = [&](int i, int row) {
            if constexpr (side == 1)
                return own.cell[i][j];
            else
                return warp_shuffle(own.cell[i][j], row * side + k, side * side);
        };
        typename Tile::pivot_column shared;
        shared.pivot = from_row(j, k);
#pragma unroll
        for (int i = j; i < Tile::cells; i++) {
            shared.at_row[i] = from_row(i, own.row);
            shared.at_column[i] = from_row(i, own.column);
        }
        return shared;
    }
};

/* Factors packed matrices of order n <= Order; factor may be a.
 * Mapping: a team of 1, 4 or 16 lanes holds a matrix and passes columns by shuffle. A block's
 *          matrices are adjacent, and move through shared memory in 16-byte packets whatever n is.
 * Traffic: each matrix is read once and written once, for n^3 / 3 operations.
 * Bound:   memory bandwidth. */
template <typename T, int Order>
__global__ void __launch_bounds__(threads)
    factor_small_kernel(nd_factor_task task, int64_t first_block)
{
    using stage = staging<T, Order>;
    const stage run{dynamic_shared<T>()};
    const int n = static_cast<int>(task.matrices.n);
    const int64_t first = (first_block + blockIdx.x) * stage::matrices;
    const int count = static_cast<int>(ND_MIN(task.matrices.batch - first, stage::matrices));
    run.read(static_cast<const T *>(task.a) + first * n * n, count * n * n);

    const int matrix = threadIdx.x / stage::team, lane = threadIdx.x % stage::team;
    const int row_stride = task.matrices.upper ? 1 : n, column_stride = task.matrices.upper ? n : 1;
    const int held = matrix < count ? n : 0; /* a team with no matrix still joins the shuffles */
    tile<T, Order> own;
    own.row = lane / own.side;
    own.column = lane % own.side;
    const int origin = matrix * n * n + own.row * row_stride + own.column * column_stride;
    const auto at = [&](int down, int right) -> T & {
        return run[origin + down * row_stride + right * column_stride];
    };
    own.load(held, at);
    const int info = own.factor(n, share_by_shuffle{});
    own.store(held, info != 0, at);
    own.store_rest(held, info != 0, at);
    if (held && lane == 0) {
        task.info[first + matrix] = info;
        if (info && task.failed) *task.failed = 1; /* A warp's stores merge into one. */
    }

    run.write(static_cast<T *>(task.factor) + first * n * n, count * n * n);
}

} // namespace

nd_status factor_small(nd_stream *stream, const nd_factor_task &task)
{
    const nd_matrices &all = task.matrices;
    return with_order<2, 4, 6, 8, 12, 16, 20, 24, 32, small_order>(
        all.dtype, all.n, [&](auto real, auto order) {
            using T = decltype(real);
            constexpr int Order = decltype(order)::value;
            using stage = staging<T, Order>;
            const auto elements = static_cast<unsigned>(stage::matrices * all.n * all.n);
            const long_grid grid{nd_ceil_div(all.batch, stage::matrices),
                                 per_launch(stream, elements), threads,
                                 stage::place(elements) * sizeof(T)};
            return launch_blocks<factor_small_kernel<T, Order>>(stream, grid, task);
        });
}

} // namespace nd::cholesky
