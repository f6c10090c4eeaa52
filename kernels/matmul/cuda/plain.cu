/* A linear layer of any shape and dtype, in f32 arithmetic throughout.
 *
 * Mapping: a warp takes 4 outputs and up to 4 rows, and a lane 8 of every 256 columns. If the depth
 *          is a multiple of 8 they are whole words of codes and vectors of x; otherwise elements
 *          are fetched one by one.
 * Traffic: the weight once for every 4 rows, and x from the caches.
 * Bound:   instructions: a look-up, a product and a multiply-add for each row, for each weight. */
#include "kernels/common/cuda/octet.cuh"
#include "kernels/matmul/cuda/variants.cuh"

namespace nd::matmul
{
namespace
{

constexpr int warps = 8, threads = warps * warp_size, blocks_per_processor = 3;
constexpr int warp_rows = 4, warp_outputs = 4, step_depth = warp_size * octet_size;

/* Both kinds of reader give count elements from start, and then zeros. */

/* For a four-bit weight whose depth is a multiple of 8, so that count is always 8. */
struct whole_octets {
    __device__ static octet x(const nd_linear_task &task, int64_t start, int)
    {
        return float_array(task.dtype, task.x, start).load(0, octet_size).unpack();
    }

    __device__ static octet weights(const nd_linear_task &task, const float *values, uint64_t start,
                                    int)
    {
        const uint32_t word = reinterpret_cast<const uint32_t *>(task.packed.codes)[start / 8];
        const float scale = task.packed.absmax[start >> task.packed.block_shift];
        octet out;
        for (int j = 0; j < octet_size; j++)
            out.at[j] = values[word >> 4 * (j ^ 1) & 15] * scale;
        return out;
    }
};

struct single_elements {
    __device__ static octet x(const nd_linear_task &task, int64_t start, int count)
    {
        return collect(count, [&](int j) { return nd_load_f32(task.dtype, task.x, start + j); });
    }

    __device__ static octet weights(const nd_linear_task &task, const float *values, int64_t start,
                                    int count)
    {
        return collect(count, [&](int j) {
            const int64_t i = start + j;
            if (task.dense) return nd_load_f32(task.dtype, task.dense, i);
            return values[nd_nibble_at(task.packed.codes, i)] * nd_quantized_scale(&task.packed, i);
        });
    }
};

template <typename Reader>
__global__ void __launch_bounds__(threads, blocks_per_processor) plain_kernel(tiling plan)
{
    __shared__ float values[ND_NIBBLE_VALUES];
    const nd_linear_task &task = plan.task;
    if (threadIdx.x < ND_NIBBLE_VALUES)
        values[threadIdx.x] = nd_quantized_value(&task.packed, threadIdx.x);
    __syncthreads();

    const tile own = plan.own_tile();
    const int lane = threadIdx.x % warp_size, first = threadIdx.x / warp_size * warp_outputs;
    const int rows = static_cast<int>(min(task.rows - own.row, int64_t{warp_rows}));
    if (own.output + first >= task.outputs) return;
    float sums[warp_rows][warp_outputs] = {};
    for (int64_t k = own.begin + lane * octet_size; k < own.end; k += step_depth) {
        const int count = static_cast<int>(min(own.end - k, int64_t{octet_size}));
        octet weights[warp_outputs];
#pragma unroll
        for (int n = 0; n < warp_outputs; n++) {
            const int64_t output = min(own.output + first + n, task.outputs - 1);
            weights[n] = Reader::weights(task, values, output * task.depth + k, count);
        }
#pragma unroll
        for (int m = 0; m < warp_rows; m++) {
            if (m >= rows) break;
            const octet x = Reader::x(task, (own.row + m) * task.depth + k, count);
            for (int n = 0; n < warp_outputs; n++)
                for (int j = 0; j < octet_size; j++)
                    sums[m][n] = fmaf(x.at[j], weights[n].at[j], sums[m][n]);
        }
    }

    float mine = 0;
#pragma unroll
    for (int i = 0; i < warp_rows * warp_outputs; i++) {
        if (i / warp_outputs >= rows) break;
        const float sum = sum_over_warp(sums[i / warp_outputs][i % warp_outputs]);
        if (lane == i) mine = sum;
    }
    if (lane < rows * warp_outputs)
        plan.emit(own, lane / warp_outputs, first + lane % warp_outputs, mine);
}

} // namespace

tile_shape plain_shape()
{
    return {warp_rows, warps * warp_outputs, step_depth, blocks_per_processor};
}

nd_status run_plain(nd_stream *stream, const tiling &plan)
{
    if (!plan.task.dense && plan.task.depth % octet_size == 0)
        return run_tiles<plain_kernel<whole_octets>>(stream, plan, threads, 0);
    return run_tiles<plain_kernel<single_elements>>(stream, plan, threads, 0);
}

} // namespace nd::matmul
