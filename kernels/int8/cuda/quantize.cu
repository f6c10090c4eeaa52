/* Statistics and codes.
 *
 * Mapping: when only rows are scaled, a block holds a row of up to 32,768 elements in registers,
 *          finds its absmax and encodes it. Its octets are those of the whole array, so that they
 *          are aligned wherever the row starts. Otherwise a warp takes a tile of 32 by 256, an
 *          octet to a lane, once to raise the maxima with integer atomics and once more to encode.
 * Traffic: x is read once by rows, and twice by tiles; each code is written once.
 * Bound:   memory. */
#include "kernels/int8/cuda/stages.cuh"

namespace nd::int8
{
namespace
{

constexpr int octets_held = 4, most_threads = 1024;
constexpr int held_by_thread = octets_held * octet_size;
constexpr int tile_height = 32, tile_width = warp_size * octet_size;
constexpr int tile_size = tile_height * tile_width, rows_in_flight = 4;

template <typename T>
__device__ float inlier(const nd_int8_quantization &task, const octet_of<T> &values, int j)
{
    return nd_int8_inlier(static_cast<float>(values[j]), task.x.limit);
}

/* An outlier column tends to be one in every row, and atomics on one word take turns. */
__device__ void set_marks(uint32_t *word, uint32_t bits)
{
    if (bits && bits & ~__ldcg(word)) atomicOr(word, bits);
}

/* It is NaN if any element is. Sixteen-bit elements are compared two at a time. */
template <typename T>
__device__ float largest_magnitude(const octet_of<T> &values)
{
    if constexpr (std::is_same_v<T, float>) {
        unsigned most = 0;
        for (const float value : values.at)
            most = max(most, __float_as_uint(value) & INT32_MAX);
        return __uint_as_float(most);
    } else {
        std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162> pairs[4];
        memcpy(static_cast<void *>(pairs), values.at, sizeof pairs);
        const auto most = __hmax2_nan(__hmax2_nan(__habs2(pairs[0]), __habs2(pairs[1])),
                                      __hmax2_nan(__habs2(pairs[2]), __habs2(pairs[3])));
        return static_cast<float>(__hmax_nan(most.x, most.y));
    }
}

/* Zeroes the octet's outliers, marks them, reports one that is not finite, and counts them. The
 * octet may start at any column, so its marks may lie in two words. */
template <typename T>
__device__ int take_out_outliers(const nd_int8_quantization &task, octet_of<T> &values,
                                 int64_t start, int64_t column)
{
    if (!nd_int8_is_outlier(largest_magnitude(values), task.x.limit)) return 0;

    unsigned outliers = 0, bad = 0;
    for (int j = 0; j < octet_size; j++) {
        const float value = static_cast<float>(values[j]);
        outliers |= unsigned{nd_int8_is_outlier(value, task.x.limit)} << j;
        bad |= unsigned{nd_int8_is_outlier(value, INFINITY)} << j;
        if (outliers >> j) values.set(j, T{});
    }
    if (bad) note_bad(task.first_bad, start + __ffs(static_cast<int>(bad)) - 1);
    if (task.marks) {
        const uint64_t bits = uint64_t{outliers} << column % 32;
        set_marks(&task.marks[column / 32], static_cast<uint32_t>(bits));
        set_marks(&task.marks[column / 32 + 1], static_cast<uint32_t>(bits >> 32));
    }
    return __popc(outliers);
}

/* Magnitudes order as their bits do. */
__device__ float largest_in_warp(float magnitude)
{
    return __uint_as_float(warp_max(__float_as_uint(magnitude)));
}

__device__ void raise_absmax(float *absmax, float magnitude)
{
    atomicMax(reinterpret_cast<unsigned *>(absmax), __float_as_uint(magnitude));
}

/* ---- By rows ---- */

template <typename T>
__global__ void __launch_bounds__(most_threads)
    rows_kernel(nd_int8_quantization task, int64_t first)
{
    __shared__ float warp_most[most_threads / warp_size];
    const int columns = static_cast<int>(task.x.extent.columns);
    const int64_t row = first + blockIdx.x, start = row * columns;
    /* The thread's octet k starts at this column. A row's first may start in the row before. */
    const auto edge = [&](int k) {
        return static_cast<int>((k * blockDim.x + threadIdx.x) * octet_size) -
               static_cast<int>(start & (octet_size - 1));
    };
    const auto column = [&](int k) { return k == 0 ? max(edge(0), 0) : edge(k); };
    const auto count = [&](int k) { return min(edge(k) + octet_size, columns) - column(k); };

    octet_of<T> held[octets_held];
#pragma unroll
    for (int k = 0; k < octets_held; k++)
        held[k] =
            octet_of<T>::load(static_cast<const T *>(task.x.data) + start + column(k), count(k));
    float most = 0;
#pragma unroll
    for (int k = 0; k < octets_held; k++) {
        take_out_outliers(task, held[k], start + column(k), column(k));
        most = fmaxf(most, largest_magnitude(held[k]));
    }
    most = largest_in_warp(most);
    if (lane() == 0) warp_most[threadIdx.x / warp_size] = most;
    __syncthreads();
    most = largest_in_warp(lane() < blockDim.x / warp_size ? warp_most[lane()] : 0);
    if (threadIdx.x == 0) task.row_absmax[row] = most;

    const nd_int8_scale scale = nd_int8_scale_for(most);
#pragma unroll
    for (int k = 0; k < octets_held; k++)
        octet_of<int8_t>::store(task.q_row + start + column(k), count(k), [&](int j) {
            return nd_int8_encode(static_cast<float>(held[k][j]), scale);
        });
}

/* The most elements in the octets that a row touches. */
int64_t span_of(int64_t columns)
{
    return columns % octet_size ? columns + octet_size - 1 : columns;
}

template <typename T>
nd_status by_rows(nd_stream *stream, const nd_int8_quantization &task)
{
    const nd_int8_extent extent = task.x.extent;
    const auto threads = static_cast<unsigned>(
        nd_round_up(nd_ceil_div(span_of(extent.columns), held_by_thread), warp_size));
    const int64_t chunk = elements_per_launch / held_by_thread / threads;
    return launch_blocks<rows_kernel<T>>(stream, {extent.batches * extent.rows, chunk, threads},
                                         task);
}

/* ---- By tiles ---- */

/* A lane's columns of its warp's tile. */
struct stripe {
    nd_int8_extent extent;
    nd_int8_tile tile;
    int offset, count;

    __device__ stripe(nd_int8_extent whole, int64_t index)
        : extent(whole), tile(nd_int8_tile_at(whole, tile_height, tile_width, index)),
          offset(lane() * octet_size), count(tile.columns - offset)
    {
    }

    __device__ float *in(float *col_absmax) const
    {
        return col_absmax + tile.batch * extent.columns + tile.column + offset;
    }

    /* Calls visit(values, row, start) for each row; the whole warp does so together. */
    template <typename T, typename Visit>
    __device__ void walk(const T *x, Visit visit) const
    {
        const auto start = [&](int r) { return nd_int8_tile_start(extent, &tile, r) + offset; };
        for (int r = 0; r < tile.rows; r += rows_in_flight) {
            octet_of<T> held[rows_in_flight];
#pragma unroll
            for (int k = 0; k < rows_in_flight; k++)
                held[k] = octet_of<T>::load(x + start(r + k), r + k < tile.rows ? count : 0);
#pragma unroll
            for (int k = 0; k < rows_in_flight; k++)
                if (r + k < tile.rows)
                    visit(held[k], nd_int8_tile_row(extent, &tile, r + k), start(r + k));
        }
    }
};

template <typename T>
__global__ void measure_kernel(nd_int8_quantization task, int64_t first, int64_t tiles)
{
    if (warp_index() >= tiles) return;
    const stripe mine(task.x.extent, first + warp_index());
    float column_most[octet_size] = {};
    mine.walk(
        static_cast<const T *>(task.x.data), [&](octet_of<T> values, int64_t row, int64_t start) {
            const int own = take_out_outliers(task, values, start, mine.tile.column + mine.offset);
            float most = 0;
            for (int j = 0; j < octet_size; j++) {
                const float magnitude = fabsf(static_cast<float>(values[j]));
                most = fmaxf(most, magnitude);
                column_most[j] = fmaxf(column_most[j], magnitude);
            }
            const int outliers = warp_add(own);
            most = largest_in_warp(most);
            if (lane() > 0) return;
            raise_absmax(&task.row_absmax[row], most);
            if (task.row_outliers) add_atomically(&task.row_outliers[row], outliers);
        });
    if (!task.col_absmax) return;
    for (int j = 0; j < octet_size; j++)
        if (j < mine.count) raise_absmax(mine.in(task.col_absmax) + j, column_most[j]);
}

template <typename T>
__global__ void encode_kernel(nd_int8_quantization task, int64_t first, int64_t tiles)
{
    if (warp_index() >= tiles) return;
    const stripe mine(task.x.extent, first + warp_index());
    nd_int8_scale column_scales[octet_size] = {};
    if (task.q_col) {
        const auto absmax = octet_of<float>::load(mine.in(task.col_absmax), mine.count);
#pragma unroll
        for (int j = 0; j < octet_size; j++)
            column_scales[j] = nd_int8_scale_for(absmax[j]);
    }
    mine.walk(static_cast<const T *>(task.x.data),
              [&](const octet_of<T> &values, int64_t row, int64_t start) {
                  const nd_int8_scale scale = nd_int8_scale_for(task.row_absmax[row]);
                  octet_of<int8_t>::store(task.q_row + start, mine.count, [&](int j) {
                      return nd_int8_encode(inlier(task, values, j), scale);
                  });
                  if (!task.q_col) return;
                  octet_of<int8_t>::store(task.q_col + start, mine.count, [&](int j) {
                      return nd_int8_encode(inlier(task, values, j), column_scales[j]);
                  });
              });
}

} // namespace

nd_status quantize(nd_stream *stream, const nd_int8_quantization *task)
{
    const int64_t columns = task->x.extent.columns;
    const int64_t tiles = nd_int8_tile_count(task->x.extent, tile_height, tile_width);
    const bool rows_alone = task->q_row && !task->col_absmax && !task->row_outliers;
    return with_dtype(task->x.dtype, [&](auto element) {
        using T = decltype(element);
        if (rows_alone && columns > 0 && span_of(columns) <= most_threads * held_by_thread)
            return by_rows<T>(stream, *task);
        ND_TRY(nd_int8_clear_statistics(stream, task));
        ND_TRY(launch_warps<measure_kernel<T>>(stream, tiles, tile_size, *task));
        return task->q_row ? launch_warps<encode_kernel<T>>(stream, tiles, tile_size, *task)
                           : nd_ok();
    });
}

} // namespace nd::int8
