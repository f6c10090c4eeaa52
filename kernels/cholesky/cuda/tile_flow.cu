/* Factorization by tiles of 64 by 64, each finished in one go by one thread block as soon as the
 * tiles that it needs are there. */
#include <cuda_pipeline_primitives.h>

#include "kernels/cholesky/cuda/tile.cuh"
#include "kernels/cholesky/cuda/tiled.cuh"

namespace nd::cholesky
{
namespace
{

constexpr int threads = tile_order, warp_bands = warp_size / band_rows;

template <typename T>
struct shared_tile {
    /* While a tile is being summed, these two hold its left and right operands instead.
     * The padding lets each thread read packets of its own row without bank conflicts. */
    alignas(16) T work[tile_order][tile_order + packet<T>::width];
    alignas(16) T pivots[tile_order][tile_order]; /* the diagonal tile's factor, transposed */
    T reciprocals[tile_order];
    float row_scales[tile_order], column_scales[tile_order];
    int matrix, row, column; /* of the tile in hand; column is -1 when there are no more */
};

/* Waits, with a whole warp, until the counter is above `after`, and returns it. Those whose turn is
 * far off look seldom, to leave the counters to the ones that the chain is waiting for. */
__device__ int await(const int *counter, int after, bool urgent)
{
    int seen = 0;
    if (threadIdx.x % warp_size == 0) {
        for (;;) {
            seen = ptx::load_acquire(counter);
            if (seen > after) break;
            while (*static_cast<const volatile int *>(counter) <= after)
                __nanosleep(urgent ? 20 : 1000);
        }
    }
    __syncwarp();
    return warp_shuffle(seen, 0);
}

/* Starts copying, with the whole block, the packets that are wanted(index). */
template <int Packets, typename Wanted>
__device__ void fetch(void *to, const void *from, Wanted wanted)
{
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < Packets / threads; i++, at += threads)
        if (wanted(at))
            __pipeline_memcpy_async(static_cast<uint4 *>(to) + at,
                                    static_cast<const uint4 *>(from) + at, sizeof(uint4));
}

template <int Packets>
__device__ void fetch(void *to, const void *from)
{
    fetch<Packets>(to, from, [](int) { return true; });
}

__device__ void finish_fetching()
{
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
}

/* Solves row * L^T = row in place, 16 unknowns at a time. Substitution is stable where a product
 * with L's inverse is not. */
template <typename T>
__device__ void substitute_row(T *row, const shared_tile<T> &shared)
{
    constexpr int step = 16, width = packet<T>::width;
    const auto load = [](T(&to)[step], const T *from) {
#pragma unroll
        for (int c = 0; c < step; c += width) {
            const packet<T> next = *reinterpret_cast<const packet<T> *>(from + c);
#pragma unroll
            for (int w = 0; w < width; w++)
                to[c + w] = next.value[w];
        }
    };
#pragma unroll 1
    for (int first = 0; first < tile_order; first += step) {
        T x[step], weights[step];
        load(x, row + first);
#pragma unroll 2
        for (int k = 0; k < first; k += width) {
            const packet<T> solved = *reinterpret_cast<const packet<T> *>(row + k);
#pragma unroll
            for (int w = 0; w < width; w++) {
                load(weights, &shared.pivots[k + w][first]);
#pragma unroll
                for (int c = 0; c < step; c++)
                    x[c] = fma(-solved.value[w], weights[c], x[c]);
            }
        }
#pragma unroll
        for (int k = 0; k < step; k++) {
            load(weights, &shared.pivots[first + k][first]);
            x[k] *= shared.reciprocals[first + k];
#pragma unroll
            for (int c = k + 1; c < step; c++)
                x[c] = fma(-x[k], weights[c], x[c]);
        }
#pragma unroll
        for (int c = 0; c < step; c++)
            row[first + c] = x[c];
    }
}

template <typename Product>
struct tile_job {
    using T = typename Product::real;

    const attempt &task;
    shared_tile<T> &shared;
    int matrix, row, column;

    __device__ int first_band() const
    {
        return threadIdx.x / warp_size * warp_bands;
    }

    __device__ T *diagonal_tile() const
    {
        return static_cast<T *>(task.diagonal) +
               (int64_t{matrix} * task.tiles + column) * tile_order * tile_order;
    }

    __device__ int rows() const
    {
        return min(tile_order, task.n - row * tile_order);
    }

    /* In the last row of tiles, the second warp's rows may all be past the edge. Whatever lies past
     * it is rubbish, and reaches no element within. */
    __device__ bool has_rows() const
    {
        return band_rows * first_band() < rows();
    }

    /* Calls visit(element, its place in shared.work) for the tile's elements, with adjacent threads
     * along whichever way is adjacent in memory. */
    template <typename Visit>
    __device__ void each_element(const view &matrices, Visit visit) const
    {
        constexpr int work_pitch = sizeof shared.work[0] / sizeof(T);
        const bool by_rows = matrices.column_stride == 1;
        const int columns = row == column ? rows() : tile_order;
        if (threadIdx.x >= (by_rows ? columns : rows())) return;
        const int64_t pitch = by_rows ? matrices.row_stride : matrices.column_stride;
        const int lines = by_rows ? rows() : columns, step = by_rows ? work_pitch : 1;
        T *element = &matrices.at<T>(matrix, row * tile_order, column * tile_order) + threadIdx.x;
        T *place = &shared.work[0][0] + threadIdx.x * (by_rows ? 1 : work_pitch);
#pragma unroll 8
        for (int line = 0; line < lines; line++, element += pitch, place += step)
            visit(element, place);
    }

    /* Leaves in shared.work the tile of A, less what all the columns to its left take from it.
     * The sums start from A, so that they shrink towards the result and round ever more finely. */
    __device__ void gather(int applied) const
    {
        each_element(applied ? task.factor : task.a,
                     [](const T *from, T *to) { __pipeline_memcpy_async(to, from, sizeof(T)); });
        if constexpr (Product::scaled) {
            const float of_row = task.scale_of(matrix, row * tile_order + threadIdx.x);
            shared.column_scales[threadIdx.x] =
                task.scale_of(matrix, column * tile_order + threadIdx.x);
            shared.row_scales[threadIdx.x] = of_row;
        }
        finish_fetching();
        const int top = band_rows * first_band();
        sums<T, warp_bands> sum;
        sum.each([&](int r, int c, T &value) {
            value = -shared.work[top + r][c];
            if constexpr (Product::scaled)
                value = value * shared.row_scales[top + r] * shared.column_scales[c];
        });
        __syncthreads();

        const uint4 *const left = task.packed_row<Product>(matrix, row);
        const uint4 *const right = task.packed_row<Product>(matrix, column);
        uint4 *const near = reinterpret_cast<uint4 *>(shared.work);
        uint4 *const far = row == column ? near : reinterpret_cast<uint4 *>(shared.pivots);
        for (int k = applied, ready = applied; k < column; k++) {
            if (k == ready) {
                const bool urgent = k + 1 == column;
                ready = await(task.progress_of(matrix, column), k, urgent);
                if (row != column)
                    ready = min(ready, await(task.progress_of(matrix, row), k, urgent));
            }
            fetch<Product::tile_packets>(near, left + k * Product::tile_packets, [&](int packet) {
                return Product::first_row_of(packet) < rows();
            });
            if (row != column) fetch<Product::tile_packets>(far, right + k * Product::tile_packets);
            finish_fetching();
            if (has_rows()) Product::accumulate(sum, near, first_band(), far);
            __syncthreads();
        }

        sum.each([&](int r, int c, T value) {
            if constexpr (Product::scaled)
                value = value * undo_scale(shared.row_scales[top + r]) *
                        undo_scale(shared.column_scales[c]);
            shared.work[top + r][c] = 0 - value; /* -value would make the zeros negative */
        });
        __syncthreads();
    }

    /* Never lowers the count, which the tiles of a failed matrix raise in any order. */
    __device__ void publish() const
    {
        __syncthreads();
        if (threadIdx.x != 0) return;
        __threadfence();
        atomicMax(task.progress_of(matrix, row), column + 1);
    }

    /* Such a matrix counts as failed, so that a more careful attempt decides. */
    __device__ bool holds_doubtful_pivot(const tile<T, tile_order> &own) const
    {
        bool found = false;
        if constexpr (Product::scaled) {
#pragma unroll
            for (int i = 0, r = own.row; i < own.cells; i++, r += own.side)
                found |= r < rows() &&
                         own.cell[i][i] * shared.row_scales[r] <= Product::format::doubtful_root;
        }
        return found && own.row == own.column;
    }

    __device__ void factor_diagonal() const
    {
        tile<T, tile_order> own;
        own.row = threadIdx.x % own.side;
        own.column = threadIdx.x / own.side;
        own.load(rows(), [&](int r, int c) { return shared.work[own.row + r][own.column + c]; });
        const int info = own.factor(rows(), share_by_memory{});
        if ((info && threadIdx.x == 0) || holds_doubtful_pivot(own)) {
            atomicCAS(task.verdicts + matrix, 0, column * tile_order + max(info, 1));
            task.verdicts[task.batch] = 1;
        }
        T *const pivots = diagonal_tile() + own.column * tile_order + own.row;
        own.store(tile_order, false,
                  [&](int r, int c) -> T & { return pivots[c * tile_order + r]; });
        publish();

        const auto place = [&](int r, int c) -> T & {
            return shared.work[own.row + r][own.column + c];
        };
        own.store(tile_order, false, place);
        own.store_rest(tile_order, false, place);
        __syncthreads();
        each_element(task.factor, [](T *to, const T *from) { *to = *from; });
    }

    __device__ void solve_below() const
    {
        await(task.progress_of(matrix, column), column, true);
        const T *const pivots = diagonal_tile();
        fetch<sizeof shared.pivots / sizeof(uint4)>(shared.pivots, pivots);
        shared.reciprocals[threadIdx.x] = 1 / pivots[threadIdx.x * (tile_order + 1)];
        finish_fetching();

        if (has_rows()) solve_rows();
        publish();
        each_element(task.factor, [](T *to, const T *from) { *to = *from; });
        each_element(task.factor.transposed(), [](T *to, const T *) { *to = 0; });
    }

    __device__ void solve_rows() const
    {
        substitute_row(shared.work[threadIdx.x], shared);
        __syncwarp();
        uint4 *const packed =
            task.packed_row<Product>(matrix, row) + column * Product::tile_packets;
        Product::template pack<warp_bands>(packed, first_band(), [&](int r, int c) {
            return Product::scaled ? shared.work[r][c] * shared.row_scales[r] : shared.work[r][c];
        });
    }
};

/* Draws tickets until one is for a tile that needs doing. Column by column, they give every
 * matrix's diagonal tile, and then each matrix's others together, which share a row in L2. */
template <typename T>
__device__ void draw_tile(const attempt &task, column_range columns, shared_tile<T> &shared)
{
    for (;;) {
        int ticket = atomicAdd(task.tickets + columns.begin, 1), column = columns.begin;
        for (; column < columns.end && ticket >= task.batch * (task.tiles - column); column++)
            ticket -= task.batch * (task.tiles - column);
        shared.column = column < columns.end ? column : -1;
        if (column == columns.end) return;
        const int below = ticket - task.batch, height = task.tiles - column - 1;
        shared.matrix = below < 0 ? ticket : below / height;
        shared.row = below < 0 ? column : column + 1 + below % height;
        if (!task.is_wanted(shared.matrix)) continue;
        if (!*static_cast<volatile int32_t *>(task.verdicts + shared.matrix)) return;
        /* The matrix has failed, so its tile is of no use; but others may be waiting for it. */
        __threadfence();
        atomicMax(task.progress_of(shared.matrix, shared.row), column + 1);
    }
}

template <typename Product>
constexpr int blocks_per_processor = Product::scaled ? 6 : 3;

/* Mapping: blocks of two warps draw tiles in an order in which each needs only earlier ones, so
 *          whoever waits, waits for a block that is running. A warp sums 32 rows in registers, as
 *          the tiles to their left arrive; that is all the look-ahead there is. Then the block
 *          factors a diagonal tile, or each thread solves a row of one below.
 * Traffic: a triangle of A is read and the square written, once. Packed tiles are written once,
 *          and read two for each product.
 * Bound:   with few tiles a column, the chain of diagonal tile, tile below it, and next diagonal
 *          tile. With many, reading packed tiles from L2.
 * Order:   a tile's sums run left to right whenever they happen, so timing changes no bit. */
template <typename Product>
__global__ void __launch_bounds__(threads, blocks_per_processor<Product>)
    flow_kernel(const __grid_constant__ attempt task, column_range columns)
{
    auto &shared = *dynamic_shared<shared_tile<typename Product::real>>();
    if (!task.is_wanted(task.batch)) return;
    for (;;) {
        if (threadIdx.x == 0) draw_tile(task, columns, shared);
        __syncthreads();
        const tile_job<Product> job{task, shared, shared.matrix, shared.row, shared.column};
        if (job.column < 0) return;
        job.gather(columns.applied);
        if (job.row == job.column)
            job.factor_diagonal();
        else
            job.solve_below();
        __syncthreads();
    }
}

} // namespace

template <typename Product>
nd_status flow_tiles(nd_stream *stream, const attempt &task, column_range columns)
{
    const int64_t most = int64_t{stream->device->processors} * blocks_per_processor<Product>;
    const int64_t tiles = int64_t{task.batch} * (columns.end - columns.begin) *
                          (2 * task.tiles - columns.begin - columns.end + 1) / 2;
    const launch_shape shape{static_cast<unsigned>(std::min(tiles, most)), threads,
                             sizeof(shared_tile<typename Product::real>)};
    return launch<flow_kernel<Product>>(stream, shape, task, columns);
}

template nd_status flow_tiles<half_product>(nd_stream *, const attempt &, column_range);
template nd_status flow_tiles<split_product>(nd_stream *, const attempt &, column_range);
template nd_status flow_tiles<plain_product>(nd_stream *, const attempt &, column_range);
template nd_status flow_tiles<double_product>(nd_stream *, const attempt &, column_range);

} // namespace nd::cholesky
