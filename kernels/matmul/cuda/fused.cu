/* A four-bit weight times a few rows of f16 or bf16, decoded on its way into the tensor cores.
 *
 * Mapping: a block takes 128 outputs and 8 to 64 rows, and steps through its slice 256 columns at a
 *          time, with up to three more steps on their way into shared memory. A warp takes 32 or 64
 *          outputs and a quarter of each step. The weight is the left operand, so one row of x
 *          wastes only tensor-core time, of which there is plenty.
 * Look-up: a byte picks its two values from a table that has a copy in each bank: one instruction
 *          for the address and one load. A group is 32 columns, the smallest block, and lane t of
 *          four takes its columns 8t to 8t + 7 from both operands. That is not the tensor cores'
 *          order, but a sum does not care. Each group's sum is then scaled in f32.
 * Traffic: the weight once for each tile of rows, 0.5625 bytes an element at blocks of 64; x once a
 *          tile, from L2.
 * Bound:   memory up to 16 rows. Beyond that, each 8 rows add their products and their scaling. */
#include "kernels/common/cuda/ptx.cuh"
#include "kernels/matmul/cuda/variants.cuh"

namespace nd::matmul
{
namespace
{

constexpr int group_size = 1 << ND_LEAST_BLOCK_SHIFT, step_groups = 8;
constexpr int step_depth = step_groups * group_size;
constexpr int band_outputs = 16, tile_outputs = 128;
constexpr int warp_groups = 2, shares = step_groups / warp_groups;
constexpr int octet_rows = 8;
constexpr int most_stages = 4, fewest_stages = 2;

/* How the warps of a block divide a tile of so many octets of rows. Wider strips load x from
 * shared memory less often. One octet gains more from having twice the warps. */
template <int Octets>
struct layout {
    static constexpr int warp_bands = Octets == 1 ? 2 : 4;
    static constexpr int strip_outputs = warp_bands * band_outputs;
    static constexpr int strips = tile_outputs / strip_outputs;
    static constexpr int threads = strips * shares * warp_size;
};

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

template <nd_dtype Dtype, int Threads>
__device__ void fill_table(pair_table &table, const nd_quantized &weight)
{
    constexpr int packets = warp_size / 4; /* of a line */
#pragma unroll
    for (int round = 0; round < 256 * packets / Threads; round++) {
        const int i = round * Threads + threadIdx.x, byte = i / packets;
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
    static constexpr int threads = layout<Octets>::threads;
    static constexpr int lines_at_once = threads / step_groups, rows_at_once = threads / warp_size;
    static constexpr int lines = tile_outputs / lines_at_once;
    static constexpr int x_lines = (Octets * octet_rows + rows_at_once - 1) / rows_at_once;

    const unsigned line = threadIdx.x / step_groups, group = threadIdx.x % step_groups;
    const unsigned row = threadIdx.x / warp_size, packet = threadIdx.x % warp_size;
    const unsigned rows;
    const int block_shift;
    int left; /* of the slice's columns */
    const uint4 *codes[lines], *x;
    const int64_t x_pitch;      /* in packets */
    const float *scales[lines]; /* from the first step's on */
    unsigned places[lines];     /* in elements, from the start of that one's block */

    __device__ copier(const nd_linear_task &task, const tile &own, unsigned live_rows)
        : rows(live_rows), block_shift(task.packed.block_shift),
          left(static_cast<int>(own.end - own.begin)),
          x(static_cast<const uint4 *>(task.x) + ((own.row + row) * task.depth + own.begin) / 8 +
            packet),
          x_pitch(task.depth / 8)
    {
        for (int i = 0; i < lines; i++) {
            const int64_t output = min(own.output + line + i * lines_at_once, task.outputs - 1);
            const int64_t at = output * task.depth + own.begin + group * group_size;
            codes[i] = reinterpret_cast<const uint4 *>(task.packed.codes + at / 2);
            scales[i] = task.packed.absmax + (at >> block_shift);
            places[i] = static_cast<unsigned>(at) & ((1 << block_shift) - 1);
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
            if (own_row < rows)
                ptx::cp_async(to.x_at(own_row, packet), x + i * rows_at_once * x_pitch, x_live);
        }
        x += warp_size;
        left -= step_depth;
        ptx::cp_async_commit();
    }
};

/* A warp's sums, in the tensor cores' layout. */
template <nd_dtype Dtype, int Octets>
struct warp_sums {
    static constexpr int warp_bands = layout<Octets>::warp_bands, strips = layout<Octets>::strips;
    /* Padded, so that the four lanes of an output write to different banks. */
    using exchange_buffer = float[shares][Octets * octet_rows][tile_outputs + 4];
    static_assert(sizeof(exchange_buffer) <= shared_bytes<Octets>(fewest_stages));

    const unsigned g = threadIdx.x % warp_size / 4, t = threadIdx.x % 4;
    const unsigned first_output =
        threadIdx.x / warp_size % strips * layout<Octets>::strip_outputs + g;
    const unsigned share = threadIdx.x / warp_size / strips;
    float at[warp_bands][Octets][4] = {};

    /* A lane's part of one group of a band. */
    struct decoded {
        uint4 halves[2];
        float scales[2];
    };

    __device__ __forceinline__ decoded decode(const pair_table &table, stage<Octets> &from,
                                              int band, unsigned group) const
    {
        decoded out;
        uint32_t codes[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int down = band * band_outputs + 8 * i;
            codes[i] = reinterpret_cast<uint32_t *>(from.codes_at(down, first_output, group))[t];
            out.scales[i] = from.scales[first_output + down][group];
        }
#pragma unroll
        for (int half = 0; half < 2; half++)
            out.halves[half] = {
                look_up(table, codes[0], 2 * half), look_up(table, codes[1], 2 * half),
                look_up(table, codes[0], 2 * half + 1), look_up(table, codes[1], 2 * half + 1)};
        return out;
    }

    /* The weights are decoded first and stay in registers while the rows of x pass them. */
    __device__ __forceinline__ void add_group(const pair_table &table, stage<Octets> &from,
                                              int own_group, int rows)
    {
        const unsigned group = share * warp_groups + own_group;
        decoded weights[warp_bands];
#pragma unroll
        for (int band = 0; band < warp_bands; band++)
            weights[band] = decode(table, from, band, group);
#pragma unroll
        for (int octet = 0; octet < Octets; octet++) {
            /* A row past the last holds leftovers, which reach only sums that nobody emits. In a
             * short tile it repeats the last row instead, which takes fewer accesses. */
            const unsigned row = octet * octet_rows + g;
            const uint4 x = *from.x_at(Octets > 2 ? row : min(row, rows - 1), 4 * group + t);
#pragma unroll
            for (int band = 0; band < warp_bands; band++) {
                float sum[4] = {};
                ptx::multiply_add<Dtype>(sum, weights[band].halves[0], {x.x, x.y});
                ptx::multiply_add<Dtype>(sum, weights[band].halves[1], {x.z, x.w});
#pragma unroll
                for (int e = 0; e < 4; e++)
                    at[band][octet][e] =
                        fmaf(sum[e], weights[band].scales[e / 2], at[band][octet][e]);
            }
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
        for (int i = threadIdx.x; i < rows * tile_outputs; i += layout<Octets>::threads) {
            float sum = 0;
            for (const auto &one : all)
                sum += one[i / tile_outputs][i % tile_outputs];
            plan.emit(own, i / tile_outputs, i % tile_outputs, sum);
        }
    }
};

/* All stages but one are on their way, and this waits for this thread's part in the oldest. */
__device__ __forceinline__ void wait_for_oldest(int stages)
{
    static_assert(fewest_stages == 2 && most_stages == 4);
    if (stages == 4)
        ptx::cp_async_wait<2>();
    else if (stages == 3)
        ptx::cp_async_wait<1>();
    else
        ptx::cp_async_wait<0>();
}

template <nd_dtype Dtype, int Octets>
__global__ void __launch_bounds__(layout<Octets>::threads, 1) fused_kernel(tiling plan, int stages)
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
    fill_table<Dtype, layout<Octets>::threads>(table, plan.task.packed);

    sums sum;
    int used = 0, spare = stages - 1;
    for (int step = 0; step < steps; step++) {
        wait_for_oldest(stages);
        __syncthreads(); /* this step has arrived, and the last one's stage is free */
        /* Half the warps start their copies last, so that the tensor cores have work meanwhile.
         * With the fewest stages, the next step would wait for those copies at once. */
        const bool copies_first = stages == fewest_stages || sum.share < shares / 2;
        if (copies_first) copies.start_next(ring[spare]);
#pragma unroll
        for (int group = 0; group < warp_groups; group++)
            sum.add_group(table, ring[used], group, rows);
        if (!copies_first) copies.start_next(ring[spare]);
        spare = used;
        used = used + 1 == stages ? 0 : used + 1;
    }
    ptx::cp_async_wait<0>();
    __syncthreads();
    sum.emit(*dynamic_shared<typename sums::exchange_buffer>(), plan, own, rows);
}

/* The most stages that fit the card's shared memory. */
template <int Octets>
int stages_on(const nd_device *device)
{
    const size_t room = device->shared_per_block - sizeof(pair_table);
    return static_cast<int>(std::min(room / sizeof(stage<Octets>), size_t{most_stages}));
}

} // namespace

/* With such a depth every packet is aligned, and no group spans two blocks or two outputs. */
bool fused_can(const nd_linear_task &task)
{
    return !task.dense && task.dtype != ND_F32 && task.depth % group_size == 0;
}

/* The shapes come shortest first. Their costs are in proportion to the times of a large layer on a
 * Hopper card, where the tallest have three stages. A card with less room is not offered those. */
tile_shapes fused_shapes(const nd_device *device)
{
    static_assert(shared_bytes<2>(fewest_stages) <= 99 * ND_KIB, "the least that a card has");
    tile_shapes shapes{};
    const auto offer = [&](int octets, int step_cost) {
        shapes.at[shapes.count++] = {octets * octet_rows, tile_outputs, step_depth, 1, step_cost};
    };
    offer(1, 12);
    offer(2, 13);
    if (stages_on<4>(device) >= fewest_stages) offer(4, 17);
    if (stages_on<6>(device) > fewest_stages) offer(6, 23);
    if (stages_on<8>(device) > fewest_stages) offer(8, 27);
    return shapes;
}

nd_status run_fused(nd_stream *stream, const tiling &plan)
{
    return with_constant<1, 2, 4, 6, 8>(plan.shape.rows / octet_rows, [&](auto octets) {
        constexpr int Octets = decltype(octets)::value;
        const int stages = stages_on<Octets>(stream->device);
        const size_t bytes = shared_bytes<Octets>(stages);
        return with_dtype<__half, __nv_bfloat16>(plan.task.dtype, [&](auto element) {
            return run_tiles<fused_kernel<dtype_of<decltype(element)>, Octets>>(
                stream, plan, layout<Octets>::threads, bytes, stages);
        });
    });
}

} // namespace nd::matmul
