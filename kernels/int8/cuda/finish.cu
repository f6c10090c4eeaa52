/* From a panel of integer sums to the same panel of a result.
 * Mapping: a block takes a tile of 128 by 128, and a thread holds 8 by 8 of it in registers. The
 *          tile's scales, and then its outlier columns of x and w, 16 at a time, pass through
 *          shared memory. The number of those columns is read on the device.
 * Traffic: each sum is read once and each result written once. An outlier column costs a tile 256
 *          sectors, mostly from L2, beside 3,072 for i32 sums and a 16-bit result.
 * Bound:   memory; with many dozens of outlier columns, f32 arithmetic. */
#include "kernels/int8/cuda/stages.cuh"

namespace nd::int8
{
namespace
{

constexpr int threads_across = tile_side / octet_size, threads = threads_across * threads_across;
constexpr int outliers_staged = 16;
static_assert(threads == 2 * tile_side, "a thread for each row and each column of a tile");

/* The block's tile, and the thread's square in it. */
struct place {
    nd_int8_tile tile;
    int row, column;

    __device__ explicit place(const panel &part)
        : row(static_cast<int>(threadIdx.x) / threads_across * octet_size),
          column(static_cast<int>(threadIdx.x) % threads_across * octet_size)
    {
        const int64_t top = blockIdx.y * tile_side, left = blockIdx.x * tile_side;
        tile = {part.batch + blockIdx.z, part.row + top, part.column + left,
                static_cast<int>(ND_MIN(part.extent.rows - top, tile_side)),
                static_cast<int>(ND_MIN(part.extent.columns - left, tile_side))};
    }

    /* What is left of the tile in the square's row r. */
    __device__ int count(int r) const
    {
        return row + r < tile.rows ? tile.columns - column : 0;
    }

    template <typename Sum>
    __device__ void load(octet_of<Sum> (&square)[octet_size], matrices<const Sum> sums) const
    {
        const auto own =
            sums.from(blockIdx.z, blockIdx.y * tile_side + row, blockIdx.x * tile_side + column);
#pragma unroll
        for (int r = 0; r < octet_size; r++)
            square[r] = octet_of<Sum>::load(own.data + r * own.pitch, count(r));
    }

    /* Stores element(r, c) throughout the square. */
    template <typename T, typename Element>
    __device__ void store(const nd_int8_result &result, Element element) const
    {
        T *const own =
            static_cast<T *>(result.data) + nd_int8_tile_start(result.extent, &tile, row) + column;
#pragma unroll
        for (int r = 0; r < octet_size; r++)
            octet_of<T>::store(own + r * result.extent.columns, count(r),
                               [&](int c) { return element(r, c); });
    }
};

/* ---- Integers ---- */

template <typename T>
__global__ void __launch_bounds__(threads, 2)
    integers_kernel(nd_int8_result result, panel part, matrices<const int32_t> sums)
{
    const place own(part);
    octet_of<int32_t> square[octet_size];
    own.load(square, sums);
    if constexpr (std::is_same_v<T, int32_t>) {
        own.store<T>(result, [&](int r, int c) { return square[r][c]; });
    } else {
        float scales[octet_size];
#pragma unroll
        for (int r = 0; r < octet_size; r++) {
            const int64_t row = own.tile.row + ND_MIN(own.row + r, own.tile.rows - 1);
            scales[r] = nd_int8_entry(&result.row_scale, own.tile.batch, row, 1);
        }
        own.store<T>(result,
                     [&](int r, int c) { return nd_int8_saturate(square[r][c], scales[r]); });
    }
}

/* ---- Floats ---- */

/* A value for each row of a tile, and one for each column. */
struct alignas(16) edges {
    float rows[tile_side], columns[tile_side];
};

/* The row or column of the tile that a thread fetches for. Past the tile's edge it is the last. */
struct edge_role {
    bool is_row;
    int position;
    int64_t index;

    __device__ explicit edge_role(const nd_int8_tile &tile)
        : is_row(threadIdx.x < tile_side), position(static_cast<int>(threadIdx.x % tile_side)),
          index(is_row ? tile.row + ND_MIN(position, tile.rows - 1)
                       : tile.column + ND_MIN(position, tile.columns - 1))
    {
    }

    __device__ float &in(edges &values) const
    {
        return is_row ? values.rows[position] : values.columns[position];
    }
};

/* step is that of the thread's own edge_role. */
template <typename T>
__device__ void add_outliers(const nd_int8_outliers &outliers, const place &own, float step,
                             float (&values)[octet_size][octet_size])
{
    __shared__ edges staged[outliers_staged];
    const edge_role role(own.tile);
    const T *const x = static_cast<const T *>(outliers.x);
    const int64_t line = role.index * outliers.depth;
    const int count = static_cast<int>(*outliers.count);
    for (int first = 0; first < count; first += outliers_staged) {
        const int length = ND_MIN(count - first, outliers_staged);
        const int64_t *const list = outliers.list + first;
        if (role.is_row)
#pragma unroll 4
            for (int j = 0; j < length; j++)
                role.in(staged[j]) = static_cast<float>(__ldg(&x[line + __ldg(&list[j])]));
        else
#pragma unroll 4
            for (int j = 0; j < length; j++)
                role.in(staged[j]) = __ldg(&outliers.w[line + __ldg(&list[j])]) * step;
        __syncthreads();
#pragma unroll 1
        for (int j = 0; j < length; j++)
            for (int r = 0; r < octet_size; r++)
                for (int c = 0; c < octet_size; c++)
                    values[r][c] += staged[j].rows[own.row + r] * staged[j].columns[own.column + c];
        __syncthreads();
    }
}

template <typename T, typename Sum>
__global__ void __launch_bounds__(threads, 2)
    floats_kernel(nd_int8_result result, panel part, matrices<const Sum> sums)
{
    __shared__ edges steps;
    __shared__ __align__(16) float biases[tile_side];
    const place own(part);
    octet_of<Sum> square[octet_size];
    own.load(square, sums);

    const edge_role role(own.tile);
    const nd_int8_vector absmax = role.is_row ? result.row_scale : result.col_scale;
    const float step = nd_int8_step(&absmax, own.tile.batch, role.index);
    role.in(steps) = step;
    if (!role.is_row)
        biases[role.position] = nd_int8_entry(&result.bias, own.tile.batch, role.index, 0);
    __syncthreads();

    float values[octet_size][octet_size];
#pragma unroll
    for (int r = 0; r < octet_size; r++)
#pragma unroll
        for (int c = 0; c < octet_size; c++)
            values[r][c] = nd_int8_decode(square[r][c], steps.rows[own.row + r],
                                          steps.columns[own.column + c], biases[own.column + c]);
    if constexpr (std::is_same_v<Sum, int32_t>)
        if (result.outliers.list) add_outliers<T>(result.outliers, own, step, values);
    own.store<T>(result, [&](int r, int c) { return values[r][c]; });
}

launch_shape by_tiles(const panel &part)
{
    const auto tiles = [](int64_t side) {
        return static_cast<unsigned>(nd_ceil_div(side, tile_side));
    };
    const auto [batches, rows, columns] = part.extent;
    return {{tiles(columns), tiles(rows), static_cast<unsigned>(batches)}, threads};
}

template <typename Sum>
nd_status to_floats(nd_stream *stream, const nd_int8_result &result, const panel &part,
                    matrices<const Sum> sums)
{
    return with_dtype(result.dtype, [&](auto element) {
        return launch<floats_kernel<decltype(element), Sum>>(stream, by_tiles(part), result, part,
                                                             sums);
    });
}

} // namespace

nd_status finish(nd_stream *stream, const nd_int8_result &result, const panel &part,
                 matrices<const int32_t> sums)
{
    if (nd_dtype_is_float(result.dtype)) return to_floats(stream, result, part, sums);
    return with_dtype<int8_t, int32_t>(result.dtype, [&](auto element) {
        return launch<integers_kernel<decltype(element)>>(stream, by_tiles(part), result, part,
                                                          sums);
    });
}

nd_status dequantize(nd_stream *stream, const nd_int8_result *result, nd_dtype dtype,
                     const void *sums)
{
    const nd_int8_extent whole = result->extent;
    /* Small enough that no side of a launch's grid passes 65,535. */
    const nd_int8_extent largest = largest_panel(whole, elements_per_launch);
    return with_dtype<int8_t, int32_t>(dtype, [&](auto element) {
        using Sum = const decltype(element);
        const matrices<Sum> all{static_cast<Sum *>(sums), whole.columns,
                                whole.rows * whole.columns};
        return for_panels(whole, largest, [&](const panel &part) {
            return to_floats(stream, *result, part, all.from(part.batch, part.row, part.column));
        });
    });
}

} // namespace nd::int8
