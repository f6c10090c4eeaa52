/* The two readings of a dense window.
 *
 * Mapping: for products, a block takes a panel of 8 rows and 1 or 8 vectors, with a sum for each
 *          pair in every thread. For a combination, a thread takes a column through all the rows.
 *          Rows start anywhere, so loads are of 4 bytes, adjacent across the block, with 16 or more
 *          in flight for each thread.
 * Traffic: the window once. Blocks that share a vector's panel, or a window's, run side by side and
 *          meet in L2.
 * Bound:   memory. That brings an H100's multiprocessor some 3 elements a clock, each of which
 *          needs a conversion and a multiply-add; it can do 16 of the one and 64 of the other.
 * Order:   fixed by the column alone. */
#include "kernels/optim/mfac/cuda/passes.cuh"

namespace nd::mfac
{
namespace
{

constexpr int product_threads = 128, product_warps = product_threads / warp_size;
constexpr int tile_rows = 8, many_vectors = 8;
constexpr int combination_threads = 256, rows_in_flight = 16;

/* Where a tile's rows start. Past the last there is, that one is repeated. */
template <int Rows>
struct strip {
    const float *rows[Rows];

    __device__ strip(const float *matrix, int64_t first, int64_t end, int64_t pitch)
    {
        for (int i = 0; i < Rows; i++)
            rows[i] = matrix + ND_MIN(first + i, end - 1) * pitch;
    }
};

/* Takes so many of the thread's columns, and asks for all their values before it uses any. */
template <int Columns, int Vectors>
__device__ void add_products(const strip<tile_rows> &g, const strip<Vectors> &x, int column,
                             double (&sums)[Vectors][tile_rows])
{
    float of_g[Columns][tile_rows], of_x[Columns][Vectors];
#pragma unroll
    for (int i = 0; i < Columns; i++) {
        for (int row = 0; row < tile_rows; row++)
            of_g[i][row] = __ldg(g.rows[row] + column + i * product_threads);
        for (int vector = 0; vector < Vectors; vector++)
            of_x[i][vector] = __ldg(x.rows[vector] + column + i * product_threads);
    }
#pragma unroll
    for (int i = 0; i < Columns; i++)
        for (int vector = 0; vector < Vectors; vector++)
            for (int row = 0; row < tile_rows; row++)
                sums[vector][row] += double{of_g[i][row]} * of_x[i][vector];
}

template <int Vectors>
__global__ void __launch_bounds__(product_threads, Vectors == 1 ? 4 : 2)
    multiply_kernel(nd_mfac_products task, int64_t first_panel, int64_t panels, double *partials)
{
    constexpr int columns = Vectors == 1 ? 4 : 2;
    __shared__ double of_warp[product_warps][Vectors * tile_rows];
    const nd_window &window = task.window;
    const int64_t number = first_panel + blockIdx.y, count = window.pattern.count;
    const nd_mfac_panel panel = nd_mfac_panel_at(&window, number);
    const auto tiles = static_cast<unsigned>(nd_ceil_div(task.vectors, Vectors));
    const int64_t first_vector = int64_t{blockIdx.x % tiles} * Vectors;
    const int64_t first_row = int64_t{blockIdx.x / tiles} * tile_rows;
    const strip<tile_rows> g(static_cast<const float *>(window.values) + panel.start, first_row,
                             window.live, count);
    const strip<Vectors> x(task.x + panel.start, first_vector, task.vectors, count);

    double sums[Vectors][tile_rows] = {};
    int column = threadIdx.x;
#pragma unroll 1
    for (; column + (columns - 1) * product_threads < panel.length;
         column += columns * product_threads)
        add_products<columns>(g, x, column, sums);
#pragma unroll 1
    for (; column < panel.length; column += product_threads)
        add_products<1>(g, x, column, sums);

#pragma unroll
    for (int i = 0; i < Vectors * tile_rows; i++) {
        const double sum = sum_over_warp(sums[i / tile_rows][i % tile_rows]);
        if (threadIdx.x % warp_size == 0) of_warp[threadIdx.x / warp_size][i] = sum;
    }
    __syncthreads();
    const int64_t vector = first_vector + threadIdx.x / tile_rows;
    const int64_t row = first_row + threadIdx.x % tile_rows;
    if (threadIdx.x >= Vectors * tile_rows || vector >= task.vectors || row >= window.live) return;
    double sum = 0;
    for (const auto &warp : of_warp)
        sum += warp[threadIdx.x];
    partials[(vector * window.live + row) * panels + number] = sum;
}

template <int Vectors>
nd_status multiply_by(nd_stream *stream, const nd_mfac_products &task, double *partials)
{
    const int64_t vector_tiles = nd_ceil_div(task.vectors, Vectors);
    const auto tiles =
        static_cast<unsigned>(vector_tiles * nd_ceil_div(task.window.live, tile_rows));
    return for_panels(stream, task.window, vector_tiles, [&](int64_t first, unsigned panels) {
        return launch<multiply_kernel<Vectors>>(stream, {{tiles, panels}, product_threads}, task,
                                                first, nd_mfac_panels(&task.window), partials);
    });
}

template <int Rows>
__device__ double add_rows(double sum, const float *column, int64_t pitch, const double *weights)
{
    float values[Rows];
    for (int row = 0; row < Rows; row++)
        values[row] = __ldg(column + row * pitch);
    for (int row = 0; row < Rows; row++)
        sum += __ldg(weights + row) * values[row];
    return sum;
}

__global__ void __launch_bounds__(combination_threads, 4)
    combine_kernel(nd_mfac_combination task, int64_t first_panel)
{
    const nd_window &window = task.window;
    const nd_mfac_panel panel = nd_mfac_panel_at(&window, first_panel + blockIdx.y);
    const auto vectors = static_cast<unsigned>(task.vectors);
    const int64_t vector = blockIdx.x % vectors, count = window.pattern.count;
    const int offset = blockIdx.x / vectors * combination_threads + threadIdx.x;
    if (offset >= panel.length) return;

    const int64_t position = panel.start + offset;
    const float *values = static_cast<const float *>(window.values);
    const double *weights = task.weights + vector * window.live;
    double sum = 0;
    int64_t row = 0;
#pragma unroll 1
    for (; row + rows_in_flight <= window.live; row += rows_in_flight)
        sum = add_rows<rows_in_flight>(sum, values + row * count + position, count, weights + row);
#pragma unroll 4
    for (; row < window.live; row++)
        sum = add_rows<1>(sum, values + row * count + position, count, weights + row);
    nd_mfac_conclude(&task, vector * count + position, sum);
}

} // namespace

nd_status multiply_dense(nd_stream *stream, const nd_mfac_products &task, double *partials)
{
    return task.vectors == 1 ? multiply_by<1>(stream, task, partials)
                             : multiply_by<many_vectors>(stream, task, partials);
}

nd_status combine_dense(nd_stream *stream, const nd_mfac_combination &task)
{
    const int width = nd_mfac_panel_at(&task.window, 0).length;
    const auto blocks =
        static_cast<unsigned>(task.vectors * nd_ceil_div(width, combination_threads));
    return for_panels(stream, task.window, task.vectors, [&](int64_t first, unsigned panels) {
        return launch<combine_kernel>(stream, {{blocks, panels}, combination_threads}, task, first);
    });
}

} // namespace nd::mfac
