/* A four-bit weight times a few rows of f16 or bf16, decoded on its way into the tensor cores.
 *
 * Mapping: a block takes 128 outputs and 8, 16 or 32 rows, and steps through its slice 256 columns
 *          at a time, with the next three steps on their way into shared memory. A warp takes 32
 *          outputs and a quarter of each step. The weight is the left operand, so one row of x
 *          wastes only tensor-core time, of which there is plenty.
 * Decoding: a byte picks its two values from a table that has a copy in each bank: one instruction
 *          for the address and one load. A group is 32 columns, the smallest block, and lane t of
 *          four takes its columns 8t to 8t + 7 from both operands. That is not the tensor cores'
 *          order, but a sum does not care. Each group's sum is then scaled in f32.
 * Traffic: the weight once, 0.5625 bytes an element at blocks of 64; x once a tile, from L2.
 * Bound:   memory up to 16 rows, with shared memory next: a step's 18 KiB of weight take some 900
 *          of its cycles for one row, 1,200 for 16 and 1,500 for 32. */
#include "kernels/device/ptx.cuh"
#include "kernels/lowbit/cuda/routes.cuh"

namespace nd::lowbit
{
namespace
{

constexpr int group_size = 1 << ND_LEAST_BLOCK_SHIFT, step_groups = 8;
constexpr int step_depth = step_groups * group_size;
constexpr int band_outputs = 16, warp_bands = 2, strip_outputs = warp_bands * band_outputs;
constexpr int strips = 4, tile_outputs = strips * strip_outputs;
constexpr int warp_groups = 2, shares = step_groups / warp_groups;
constexpr int threads = strips * shares * warp_lanes;
constexpr int octet_rows = 8;
constexpr int most_stages = 4, fewest_stages = 2; /* powers of two */

using pair_table = uint32_t[256][warp_lanes];

/* One step's operands, in packets of 16 bytes that are placed to spread readers over the banks. */
template <int Octets>
struct stage {
    uint4 codes[tile_outputs][step_groups];
    float scales[tile_outputs][step_groups];
    uint4 x[Octets * octet_rows][warp_lanes];

    __device__ uint4 *codes_at(int output, int group)
    {
        return &codes[output][group ^ output % 8];
    }

    __device__ uint4 *x_at(int row, int packet)
    {
        return &x[row][packet ^ row % 2 * 4];
    }
};
static_assert(step_depth * sizeof(uint16_t) == warp_lanes * sizeof(uint4), "a warp copies a row");

template <int Octets>
constexpr size_t shared_bytes(int stages)
{
    return sizeof(pair_table) + stages * sizeof(stage<Octets>);
}

template <nd_dtype Dtype>
__device__ void fill_table(pair_table &table, const nd_quantized &weight)
{
    constexpr int copies = sizeof table[0] / sizeof(uint4);
#pragma unroll
    for (int round = 0; round < 256 * copies / threads; round++) {
        const int i = round * threads + threadIdx.x, byte = i / copies;
        uint16_t halves[2];
        nd_store_f32(Dtype, halves, 0, nd_quantized_value(&weight, byte >> 4));
        nd_store_f32(Dtype, halves, 1, nd_quantized_value(&weight, byte & 15));
        const uint32_t pair = halves[0] | uint32_t{halves[1]} << 16;
        reinterpret_cast<uint4 *>(table)[i] = {pair, pair, pair, pair};
    }
}

/* The dot product picks the byte, multiplies it by a line's size and adds the lane's place. */
__device__ __forceinline__ uint32_t look_up(const pair_table &table, uint32_t codes, int byte)
{
    constexpr uint32_t line_bytes = sizeof table[0], word_bytes = sizeof table[0][0];
    const uint32_t at =
        __dp4a(codes, line_bytes << 8 * byte, threadIdx.x % warp_lanes * word_bytes);
    return *reinterpret_cast<const uint32_t *>(reinterpret_cast<const char *>(table) + at);
}

/* A thread's part in filling stages. Outputs past the last repeat it, columns past the slice are
 * zeros, and rows past the last are left out. */
template <int Octets>
struct copier {
    static constexpr int lines_at_once = threads / step_groups, rows_at_once = threads / warp_lanes;
    static constexpr int lines = tile_outputs / lines_at_once;

    const nd_linear_task &task;
    int depth, rows;
    int64_t starts[lines]; /* of the slice, in the weight */
    const uint16_t *x;

    __device__ copier(const nd_linear_task &whole, const tile &own)
        : task(whole), depth(static_cast<int>(own.end - own.begin)),
          rows(static_cast<int>(min(task.rows - own.row, int64_t{Octets} * octet_rows))),
          x(static_cast<const uint16_t *>(task.x) + own.row * task.depth + own.begin)
    {
        for (int i = 0; i < lines; i++)
            starts[i] = min(own.output + line(i), task.outputs - 1) * task.depth + own.begin;
    }

    __device__ static int line(int i)
    {
        return i * lines_at_once + threadIdx.x / step_groups;
    }

    __device__ __forceinline__ void copy_weight(stage<Octets> &to, int first) const
    {
        const int group = threadIdx.x % step_groups, k = first + group * group_size;
#pragma unroll
        for (int i = 0; i < lines; i++) {
            const uint64_t at = starts[i] + (k < depth ? k : 0);
            ptx::start_copy(to.codes_at(line(i), group),
                            reinterpret_cast<const uint4 *>(task.packed.codes + at / 2), k < depth);
            ptx::start_copy(&to.scales[line(i)][group],
                            task.packed.absmax + (at >> task.packed.block_shift), k < depth);
        }
    }

    __device__ __forceinline__ void copy_x(stage<Octets> &to, int first) const
    {
        const int packet = threadIdx.x % warp_lanes, k = first + packet * 8;
#pragma unroll
        for (int above = 0; above < Octets * octet_rows; above += rows_at_once) {
            const int row = above + threadIdx.x / warp_lanes;
            const uint16_t *from = x + row * task.depth + (k < depth ? k : 0);
            if (row < rows)
                ptx::start_copy(to.x_at(row, packet), reinterpret_cast<const uint4 *>(from),
                                k < depth);
        }
    }

    /* Always one batch, so that counting batches counts steps. */
    __device__ __forceinline__ void start(stage<Octets> &to, int step) const
    {
        if (step * step_depth < depth) {
            copy_weight(to, step * step_depth);
            copy_x(to, step * step_depth);
        }
        ptx::end_batch();
    }
};

/* A warp's sums, in the tensor cores' layout. */
template <nd_dtype Dtype, int Octets>
struct warp_sums {
    /* Padded, so that the four lanes of an output write to different banks. */
    using meeting = float[shares][Octets * octet_rows][tile_outputs + 4];
    static_assert(sizeof(meeting) <= fewest_stages * sizeof(stage<Octets>));

    const int g = threadIdx.x % warp_lanes / 4, t = threadIdx.x % 4;
    const int first_output = threadIdx.x / warp_lanes % strips * strip_outputs + g;
    const int share = threadIdx.x / warp_lanes / strips;
    float at[warp_bands][Octets][4] = {};

    __device__ __forceinline__ void add_band(const pair_table &table, stage<Octets> &from, int band,
                                             int group, const uint4 (&x)[Octets])
    {
        const int upper = first_output + band * band_outputs, lower = upper + 8;
        const uint32_t above = reinterpret_cast<const uint32_t *>(from.codes_at(upper, group))[t];
        const uint32_t below = reinterpret_cast<const uint32_t *>(from.codes_at(lower, group))[t];
        const float scales[2] = {from.scales[upper][group], from.scales[lower][group]};
        uint4 weights[2];
#pragma unroll
        for (int half = 0; half < 2; half++)
            weights[half] = {look_up(table, above, 2 * half), look_up(table, below, 2 * half),
                             look_up(table, above, 2 * half + 1),
                             look_up(table, below, 2 * half + 1)};
#pragma unroll
        for (int octet = 0; octet < Octets; octet++) {
            float sum[4] = {};
            ptx::multiply_add<Dtype>(sum, weights[0], {x[octet].x, x[octet].y});
            ptx::multiply_add<Dtype>(sum, weights[1], {x[octet].z, x[octet].w});
#pragma unroll
            for (int e = 0; e < 4; e++)
                at[band][octet][e] = fmaf(sum[e], scales[e / 2], at[band][octet][e]);
        }
    }

    __device__ __forceinline__ void add_step(const pair_table &table, stage<Octets> &from, int rows)
    {
#pragma unroll
        for (int i = 0; i < warp_groups; i++) {
            const int group = share * warp_groups + i;
            uint4 x[Octets] = {};
#pragma unroll
            for (int octet = 0, row = g; octet < Octets; octet++, row += octet_rows)
                if (row < rows) x[octet] = *from.x_at(row, 4 * group + t);
#pragma unroll
            for (int band = 0; band < warp_bands; band++)
                add_band(table, from, band, group, x);
        }
    }

    /* For the whole block: adds up the warps that shared each output. */
    __device__ __forceinline__ void emit(meeting &all, const tiling &plan, const tile &own,
                                         int rows) const
    {
#pragma unroll
        for (int i = 0; i < warp_bands * Octets * 4; i++) {
            const int band = i / 4 / Octets, octet = i / 4 % Octets, e = i % 4;
            all[share][octet * octet_rows + 2 * t + e % 2]
               [first_output + band * band_outputs + e / 2 * 8] = at[band][octet][e];
        }
        __syncthreads();
        for (int i = threadIdx.x; i < rows * tile_outputs; i += threads) {
            float sum = 0;
            for (const auto &one : all)
                sum += one[i / tile_outputs][i % tile_outputs];
            plan.emit(own, i / tile_outputs, i % tile_outputs, sum);
        }
    }
};

template <nd_dtype Dtype, int Octets>
__global__ void __launch_bounds__(threads, 1) fused_kernel(tiling plan, int stages)
{
    using sums = warp_sums<Dtype, Octets>;
    pair_table &table = *dynamic_shared<pair_table>();
    auto *const ring = reinterpret_cast<stage<Octets> *>(&table + 1);
    const tile own = plan.own_tile();
    const copier<Octets> copies(plan.task, own);
    for (int step = 0; step < stages - 1; step++)
        copies.start(ring[step], step);
    fill_table<Dtype>(table, plan.task.packed);

    sums sum;
    for (int step = 0; step * step_depth < copies.depth; step++) {
        if (stages == most_stages)
            ptx::await_batches<most_stages - 2>();
        else
            ptx::await_batches<fewest_stages - 2>();
        __syncthreads(); /* this step has arrived, and the last one's stage is free */
        const int ahead = step + stages - 1;
        copies.start(ring[ahead & (stages - 1)], ahead);
        sum.add_step(table, ring[step & (stages - 1)], copies.rows);
    }
    ptx::await_batches<0>();
    __syncthreads();
    sum.emit(*reinterpret_cast<typename sums::meeting *>(ring), plan, own, copies.rows);
}

template <int Octets>
nd_status run_octets(nd_stream *stream, const tiling &plan)
{
    const bool roomy = shared_bytes<Octets>(most_stages) <= stream->device->shared_per_block;
    const int stages = roomy ? most_stages : fewest_stages;
    const size_t bytes = shared_bytes<Octets>(stages);
    if (plan.task.dtype == ND_F16)
        return run_tiles<fused_kernel<ND_F16, Octets>>(stream, plan, threads, bytes, stages);
    return run_tiles<fused_kernel<ND_BF16, Octets>>(stream, plan, threads, bytes, stages);
}

} // namespace

/* With such a depth every packet is aligned, and no group spans two blocks or two outputs. */
bool fused_can(const nd_linear_task &task)
{
    return !task.dense && task.dtype != ND_F32 && task.depth % group_size == 0;
}

tile_shape fused_shape(const nd_device *device, const nd_linear_task &task)
{
    static_assert(shared_bytes<2>(fewest_stages) <= 99 * ND_KIB, "the least that a card has");
    const bool roomy = shared_bytes<4>(fewest_stages) <= device->shared_per_block;
    const int octets = task.rows <= octet_rows ? 1 : task.rows <= 2 * octet_rows || !roomy ? 2 : 4;
    return {octets * octet_rows, tile_outputs, step_depth, 1};
}

nd_status run_fused(nd_stream *stream, const tiling &plan)
{
    switch (plan.shape.rows / octet_rows) {
    case 1: return run_octets<1>(stream, plan);
    case 2: return run_octets<2>(stream, plan);
    default: return run_octets<4>(stream, plan);
    }
}

} // namespace nd::lowbit
