/* A four-bit weight times a few rows of f16 or bf16, decoded on its way into the tensor cores.
 *
 * Mapping: a block takes 128 outputs and 8, 16 or 32 rows, and steps through its slice 256 columns
 *          at a time, with the next three steps (on a small card, one) on their way into shared
 *          memory. A warp takes 32 outputs and a quarter of each step. The weight is the left
 *          operand, so one row of x wastes only tensor-core time, of which there is plenty.
 * Look-up: a byte picks its two values from a table that has a copy in each bank: one instruction
 *          for the address and one load. A group is 32 columns, the smallest block, and lane t of
 *          four takes its columns 8t to 8t + 7 from both operands. That is not the tensor cores'
 *          order, but a sum does not care. Each group's sum is then scaled in f32.
 * Traffic: the weight once, 0.5625 bytes an element at blocks of 64; x once a tile, from L2.
 * Bound:   memory up to 16 rows, with shared memory next: a step's 18 KiB of weight need some 900
 *          of its accesses for one row, 1,200 for 16 and 1,500 for 32. */
#include "kernels/common/cuda/ptx.cuh"
#include "kernels/matmul/cuda/variants.cuh"

namespace nd::matmul
{
namespace
{

constexpr int group_size = 1 << ND_LEAST_BLOCK_SHIFT, step_groups = 8;
constexpr int step_depth = step_groups * group_size;
constexpr int band_outputs = 16, warp_bands = 2, strip_outputs = warp_bands * band_outputs;
constexpr int strips = 4, tile_outputs = strips * strip_outputs;
constexpr int warp_groups = 2, shares = step_groups / warp_groups;
constexpr int threads = strips * shares * warp_size;
constexpr int octet_rows = 8;
constexpr int most_stages = 4, fewest_stages = 2; /* powers of two */

using pair_table = uint32_t[256][warp_size];

/* One step's operands, in packets of 16 bytes that are placed to spread readers over the banks. */
template <int Octets>
struct stage {
    uint4 codes[tile_outputs][step_groups];
    float scales[tile_outputs][step_groups];
    uint4 x[Octets * octet_rows][warp_size];

    /* Of output first + line. first is a multiple of 8, and apart so that it folds into offsets. */
    __device__ uint4 *codes_at(int first, unsigned line, unsigned group)
    {
        return &codes[line][group ^ line % 8] + first * step_groups;
    }

    __device__ uint4 *x_at(unsigned row, unsigned packet)
    {
        return &x[row][packet ^ row % 2 * 4];
    }
};
static_assert(step_depth * sizeof(uint16_t) == warp_size * sizeof(uint4), "a warp copies a row");

template <int Octets>
constexpr size_t shared_bytes(int stages)
{
    return sizeof(pair_table) + stages * sizeof(stage<Octets>);
}

template <nd_dtype Dtype>
__device__ void fill_table(pair_table &table, const nd_quantized &weight)
{
    constexpr int packets = warp_size / 4; /* of a line */
#pragma unroll
    for (int round = 0; round < 256 * packets / threads; round++) {
        const int i = round * threads + threadIdx.x, byte = i / packets;
        uint16_t halves[2] = {};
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
    const uint32_t at = __dp4a(codes, line_bytes << 8 * byte, threadIdx.x % warp_size * word_bytes);
    return *reinterpret_cast<const uint32_t *>(reinterpret_cast<const char *>(table) + at);
}

/* A thread's part in filling stages, one step after another. Outputs past the last repeat it,
 * columns past the slice are zeros, and rows past the last are left out. */
template <int Octets>
struct copier {
    static constexpr int lines_at_once = threads / step_groups, rows_at_once = threads / warp_size;
    static constexpr int lines = tile_outputs / lines_at_once;
    static constexpr int x_lines = (Octets * octet_rows + rows_at_once - 1) / rows_at_once;

    const unsigned line = threadIdx.x / step_groups, group = threadIdx.x % step_groups;
    const unsigned row = threadIdx.x / warp_size, packet = threadIdx.x % warp_size;
    const unsigned rows;
    const int block_shift;
    int left; /* of the slice's columns */
    const uint4 *codes[lines], *x[x_lines];
    const float *scales[lines]; /* from the first step's on */
    unsigned places[lines];     /* in elements, from the start of that one's block */

    __device__ copier(const nd_linear_task &task, const tile &own, unsigned live_rows)
        : rows(live_rows), block_shift(task.packed.block_shift),
          left(static_cast<int>(own.end - own.begin))
    {
        for (int i = 0; i < lines; i++) {
            const int64_t output = min(own.output + line + i * lines_at_once, task.outputs - 1);
            const int64_t at = output * task.depth + own.begin + group * group_size;
            codes[i] = reinterpret_cast<const uint4 *>(task.packed.codes + at / 2);
            scales[i] = task.packed.absmax + (at >> block_shift);
            places[i] = static_cast<unsigned>(at) & ((1 << block_shift) - 1);
        }
        for (int i = 0; i < x_lines; i++) {
            const int64_t at = (own.row + row + i * rows_at_once) * task.depth + own.begin;
            x[i] = static_cast<const uint4 *>(task.x) + at / 8 + packet;
        }
    }

    /* Always one batch, so that counting batches counts steps. */
    __device__ __forceinline__ void start_next(stage<Octets> &to)
    {
        const bool weight_live = left > static_cast<int>(group * group_size);
        const bool x_live = left > static_cast<int>(packet * 8);
#pragma unroll
        for (int i = 0; i < lines; i++) {
            ptx::cp_async(to.codes_at(i * lines_at_once, line, group), codes[i], weight_live);
            ptx::cp_async(&to.scales[i * lines_at_once + line][group],
                          scales[i] + (places[i] >> block_shift), weight_live);
            codes[i] += step_groups;
            places[i] += step_depth;
        }
#pragma unroll
        for (int i = 0; i < x_lines; i++) {
            const unsigned own_row = row + i * rows_at_once;
            if (own_row < rows) ptx::cp_async(to.x_at(own_row, packet), x[i], x_live);
            x[i] += warp_size;
        }
        left -= step_depth;
        ptx::cp_async_commit();
    }
};

/* A warp's sums, in the tensor cores' layout. */
template <nd_dtype Dtype, int Octets>
struct warp_sums {
    /* Padded, so that the four lanes of an output write to different banks. */
    using exchange_buffer = float[shares][Octets * octet_rows][tile_outputs + 4];
    static_assert(sizeof(exchange_buffer) <= fewest_stages * sizeof(stage<Octets>));

    const unsigned g = threadIdx.x % warp_size / 4, t = threadIdx.x % 4;
    const unsigned first_output = threadIdx.x / warp_size % strips * strip_outputs + g;
    const unsigned share = threadIdx.x / warp_size / strips;
    float at[warp_bands][Octets][4] = {};

    __device__ __forceinline__ void add_band(const pair_table &table, stage<Octets> &from, int band,
                                             unsigned group, const uint4 (&x)[Octets])
    {
        uint32_t codes[2];
        float scales[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int down = band * band_outputs + 8 * i;
            codes[i] = reinterpret_cast<uint32_t *>(from.codes_at(down, first_output, group))[t];
            scales[i] = from.scales[first_output + down][group];
        }
        uint4 weights[2];
#pragma unroll
        for (int half = 0; half < 2; half++)
            weights[half] = {look_up(table, codes[0], 2 * half), look_up(table, codes[1], 2 * half),
                             look_up(table, codes[0], 2 * half + 1),
                             look_up(table, codes[1], 2 * half + 1)};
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
            const unsigned group = share * warp_groups + i;
            uint4 x[Octets];
#pragma unroll
            for (int octet = 0; octet < Octets; octet++)
                x[octet] = *from.x_at(min(octet * octet_rows + g, rows - 1), 4 * group + t);
#pragma unroll
            for (int band = 0; band < warp_bands; band++)
                add_band(table, from, band, group, x);
        }
    }

    /* For the whole block: adds up the warps that shared each output. */
    __device__ __forceinline__ void emit(exchange_buffer &all, const tiling &plan, const tile &own,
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
    const int rows = static_cast<int>(min(plan.task.rows - own.row, int64_t{Octets} * octet_rows));
    const int steps = static_cast<int>(nd_ceil_div(own.end - own.begin, step_depth));
    copier<Octets> copies(plan.task, own, rows);
    for (int step = 0; step < stages - 1; step++)
        copies.start_next(ring[step]);
    fill_table<Dtype>(table, plan.task.packed);

    sums sum;
    for (int step = 0; step < steps; step++) {
        if (stages == most_stages)
            ptx::cp_async_wait<most_stages - 2>();
        else
            ptx::cp_async_wait<fewest_stages - 2>();
        __syncthreads(); /* this step has arrived, and the last one's stage is free */
        copies.start_next(ring[(step + stages - 1) & (stages - 1)]);
        sum.add_step(table, ring[step & (stages - 1)], rows);
    }
    ptx::cp_async_wait<0>();
    __syncthreads();
    sum.emit(*reinterpret_cast<typename sums::exchange_buffer *>(ring), plan, own, rows);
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
    return with_constant<1, 2, 4>(plan.shape.rows / octet_rows, [&](auto octets) {
        constexpr int Octets = decltype(octets)::value;
        const bool roomy = shared_bytes<Octets>(most_stages) <= stream->device->shared_per_block;
        const int stages = roomy ? most_stages : fewest_stages;
        const size_t bytes = shared_bytes<Octets>(stages);
        return with_dtype<__half, __nv_bfloat16>(plan.task.dtype, [&](auto element) {
            return run_tiles<fused_kernel<dtype_of<decltype(element)>, Octets>>(
                stream, plan, threads, bytes, stages);
        });
    });
}

} // namespace nd::matmul
