/* The two readings of a sparse window. Each keeps its dense side in shared memory.
 *
 * Mapping: for products, a block stages a panel of the vector, or as much as fits, and each warp
 *          takes 4 rows at a time along the panel's entries. For a combination, a block holds the
 *          f64 sums of a panel, or of a part if that does not fit. A thread takes the same entry of
 *          every row, 16 rows ahead of adding it.
 * Traffic: the window once, and 4 bytes for each element of a vector. The parts of a panel run side
 *          by side and meet in L2.
 * Bound:   memory for products. A combination is bound by shared memory's latency: a load, an
 *          addition, a store and a barrier for each row of up to 384 entries.
 * Order:   fixed by the pattern alone. A row's positions are distinct, so the barrier between rows
 *          does the work of atomics. */
#include "kernels/common/cuda/dtype.cuh"
#include "kernels/optim/mfac/cuda/passes.cuh"

namespace nd::mfac
{
namespace
{

constexpr int product_threads = 384, rows_a_warp = 4, entries_in_flight = 2;
constexpr int rows_a_round = product_threads / warp_size * rows_a_warp;
/* Rows are divided until there are so many blocks; each one more stages its panel again. */
constexpr int product_blocks_a_processor = 12;
constexpr int fewest_combination_threads = 128, most_combination_threads = 384, rows_ahead = 16;
static_assert(rows_ahead <= warp_size);
constexpr int no_index = ND_MAX_TOPK_BLOCK; /* outside every block */

/* bf16 values are held as their bits. */
__device__ double widen(float value)
{
    return value;
}

__device__ double widen(uint16_t value)
{
    return nd_bf16_to_f32(value);
}

/* The block of the pattern that an entry belongs to, within its panel. */
struct home {
    int start, length;
};

/* An entry as it was loaded. Nothing waits for that until it is used. */
template <typename Value>
struct loaded_entry {
    int index = no_index;
    Value value = 0;
};

template <typename Value>
struct cursor {
    const uint16_t *index;
    const Value *value;

    __device__ void advance(int64_t entries)
    {
        index += entries;
        value += entries;
    }

    /* Plain loads, which the compiler may not put off until after a barrier. */
    __device__ loaded_entry<Value> load_if(bool there, int ahead = 0) const
    {
        return there ? loaded_entry<Value>{index[ahead], value[ahead]} : loaded_entry<Value>{};
    }
};

/* A panel's entries in every row. */
template <typename Value>
struct panel_entries {
    nd_mfac_panel panel;
    cursor<Value> origin;
    int64_t pitch;
    int live; /* far below 2^31, or A would not fit */
    int block;
    unsigned kept;

    __device__ panel_entries(const nd_window &window, int64_t number)
        : panel(nd_mfac_panel_at(&window, number)), origin{window.indices,
                                                           static_cast<const Value *>(
                                                               window.values)},
          pitch(nd_mfac_row_entries(&window)), live(static_cast<int>(window.live)),
          block(window.pattern.block), kept(window.pattern.kept)
    {
    }

    __device__ cursor<Value> at(int row, int entry) const
    {
        cursor<Value> c = origin;
        c.advance(row * pitch + panel.first_entry + entry);
        return c;
    }

    __device__ home home_of(int entry) const
    {
        const int start = entry / kept * block;
        return {start, ND_MIN(block, panel.length - start)};
    }
};

/* A panel of a vector, of which the first staged elements are in shared memory too. */
template <bool Whole>
struct staged_panel {
    const float *global, *shared;
    int staged;

    __device__ float operator[](int i) const
    {
        return Whole || i < staged ? shared[i] : __ldg(global + i);
    }
};

/* Adds up the lane's entries of rows_a_warp rows. Past the last row, that one is repeated. */
template <typename Value, bool Whole>
__device__ void add_products(const panel_entries<Value> &g, const staged_panel<Whole> &x,
                             int first_row, int lane, double (&sums)[rows_a_warp])
{
    cursor<Value> rows[rows_a_warp];
    for (int row = 0; row < rows_a_warp; row++)
        rows[row] = g.at(ND_MIN(first_row + row, g.live - 1), lane);
#pragma unroll 1
    for (int entry = lane; entry < g.panel.entries; entry += entries_in_flight * warp_size) {
        loaded_entry<Value> entries[entries_in_flight][rows_a_warp];
#pragma unroll
        for (int row = 0; row < rows_a_warp; row++) {
            for (int i = 0; i < entries_in_flight; i++)
                entries[i][row] =
                    rows[row].load_if(entry + i * warp_size < g.panel.entries, i * warp_size);
            rows[row].advance(entries_in_flight * warp_size);
        }
#pragma unroll
        for (int i = 0; i < entries_in_flight; i++) {
            const home h = g.home_of(entry + i * warp_size);
            for (int row = 0; row < rows_a_warp; row++) {
                const loaded_entry<Value> e = entries[i][row];
                const bool valid = e.index < h.length;
                const float factor = x[valid ? h.start + e.index : 0];
                sums[row] += widen(e.value) * (valid ? factor : 0);
            }
        }
    }
}

/* The grid's first dimension is the vector, and then the share of the rows. */
template <typename Value, bool Whole>
__global__ void __launch_bounds__(product_threads, Whole ? 2 : 1)
    multiply_kernel(nd_mfac_products task, int64_t first_panel, int64_t panels, int room,
                    double *partials)
{
    const int64_t number = first_panel + blockIdx.y;
    const panel_entries<Value> g(task.window, number);
    const auto vectors = static_cast<unsigned>(task.vectors);
    const unsigned vector = blockIdx.x % vectors, share = blockIdx.x / vectors;
    float *const shared = dynamic_shared<float>();
    const staged_panel<Whole> x{task.x + vector * task.window.pattern.count + g.panel.start, shared,
                                ND_MIN(room, g.panel.length)};
#pragma unroll 16
    for (int i = threadIdx.x; i < x.staged; i += product_threads)
        shared[i] = __ldg(x.global + i);
    __syncthreads();

    const int lane = threadIdx.x % warp_size, stride = gridDim.x / vectors * rows_a_round;
    for (int first = share * rows_a_round + threadIdx.x / warp_size * rows_a_warp; first < g.live;
         first += stride) {
        double sums[rows_a_warp] = {};
        add_products(g, x, first, lane, sums);
#pragma unroll
        for (int row = 0; row < rows_a_warp; row++) {
            const double sum = sum_over_warp(sums[row]);
            if (lane == 0 && first + row < g.live)
                partials[(vector * task.window.live + first + row) * panels + number] = sum;
        }
    }
}

/* One entry of rows_ahead rows. */
template <typename Value>
struct batch {
    loaded_entry<Value> entries[rows_ahead];
    double weight; /* of the lane's row */

    __device__ batch(const panel_entries<Value> &g, const double *weights, int first, int entry)
    {
        const int rows = entry < g.panel.entries ? g.live - first : 0;
        cursor<Value> c = g.at(first, entry);
#pragma unroll
        for (int row = 0; row < rows_ahead; row++, c.advance(g.pitch))
            entries[row] = c.load_if(row < rows);
        const int mine = first + threadIdx.x % warp_size;
        weight = mine < g.live ? weights[mine] : 0;
    }
};

/* The sums of some of a panel's columns. A spare for each thread follows them, so that one
 * with nothing to add takes no branch. */
struct part {
    double *sums;
    int start, length;
};

/* A batch made ready to add, which leaves the least to do between two barriers. */
struct terms {
    double values[rows_ahead];
    unsigned columns[rows_ahead];

    template <typename Value>
    __device__ terms(const batch<Value> &loaded, home h, part p)
    {
        const unsigned length = p.length, spare = length + threadIdx.x;
#pragma unroll
        for (int row = 0; row < rows_ahead; row++) {
            const loaded_entry<Value> e = loaded.entries[row];
            const unsigned column = h.start - p.start + e.index;
            columns[row] = e.index < h.length && column < length ? column : spare;
            values[row] = warp_shuffle(loaded.weight, row) * widen(e.value);
        }
    }

    __device__ void add_to(part p) const
    {
#pragma unroll
        for (int row = 0; row < rows_ahead; row++) {
            p.sums[columns[row]] += values[row];
            __syncthreads();
        }
    }
};

/* Loads start and end within one turn of the loop. Were they carried into the next, a use of one
 * batch could wait for the loads of the following one too. */
template <typename Value>
__device__ void add_entry(const panel_entries<Value> &g, const double *weights, int entry, part p)
{
    const home h = g.home_of(entry);
    terms ready(batch<Value>(g, weights, 0, entry), h, p);
#pragma unroll 1
    for (int first = 0; first < g.live; first += rows_ahead) {
        const batch<Value> next(g, weights, first + rows_ahead, entry);
        ready.add_to(p);
        ready = terms(next, h, p);
    }
}

/* The grid's first dimension is the vector, and then the part. */
template <typename Value>
__global__ void __launch_bounds__(most_combination_threads, 1)
    combine_kernel(nd_mfac_combination task, int64_t first_panel, int room)
{
    const panel_entries<Value> g(task.window, first_panel + blockIdx.y);
    const auto vectors = static_cast<unsigned>(task.vectors);
    const int64_t vector = blockIdx.x % vectors;
    const int start = blockIdx.x / vectors * room;
    const part p{dynamic_shared<double>(), start, ND_MIN(room, g.panel.length - start)};
    if (p.length <= 0 || (task.verdict && task.verdict->refused)) return;

    for (unsigned i = threadIdx.x; i < p.length + blockDim.x; i += blockDim.x)
        p.sums[i] = 0;
    __syncthreads();
    for (int first = 0; first < g.panel.entries; first += blockDim.x)
        add_entry(g, task.weights + vector * g.live, first + threadIdx.x, p);

    const int64_t position = vector * task.window.pattern.count + g.panel.start + p.start;
    for (int i = threadIdx.x; i < p.length; i += blockDim.x)
        nd_mfac_conclude(&task, position + i, p.sums[i]);
}

} // namespace

nd_status multiply_sparse(nd_stream *stream, const nd_mfac_products &task, double *partials)
{
    const nd_device *device = stream->device;
    const int64_t all = nd_mfac_panels(&task.window);
    const int width = nd_mfac_panel_at(&task.window, 0).length;
    const int room = std::min(width, static_cast<int>(device->shared_per_block / sizeof(float)));
    const int64_t wanted = int64_t{device->processors} * product_blocks_a_processor;
    return for_panels(stream, task.window, task.vectors, [&](int64_t first, unsigned panels) {
        const int64_t shares = std::min(nd_ceil_div(wanted, panels * task.vectors),
                                        nd_ceil_div(task.window.live, rows_a_round));
        const launch_shape shape{{static_cast<unsigned>(shares * task.vectors), panels},
                                 product_threads,
                                 room * sizeof(float)};
        return with_dtype<float, __nv_bfloat16>(task.window.dtype, [&](auto element) {
            using Value = element_of<dtype_of<decltype(element)>>;
            if (room == width)
                return launch<multiply_kernel<Value, true>>(stream, shape, task, first, all, room,
                                                            partials);
            return launch<multiply_kernel<Value, false>>(stream, shape, task, first, all, room,
                                                         partials);
        });
    });
}

nd_status combine_sparse(nd_stream *stream, const nd_mfac_combination &task)
{
    if (task.window.pattern.count == 0) return nd_ok();
    const nd_mfac_panel widest = nd_mfac_panel_at(&task.window, 0);
    const int64_t rounds = nd_ceil_div(widest.entries, most_combination_threads);
    const int64_t busy = nd_round_up(nd_ceil_div(widest.entries, rounds), warp_size);
    const auto threads = static_cast<unsigned>(ND_MAX(busy, fewest_combination_threads));
    const auto fitting = static_cast<int>(stream->device->shared_per_block / sizeof(double));
    const int64_t parts = nd_ceil_div(widest.length, fitting - threads);
    const int room = static_cast<int>(nd_ceil_div(widest.length, parts));
    const auto blocks = static_cast<unsigned>(task.vectors * parts);
    return for_panels(stream, task.window, blocks, [&](int64_t first, unsigned panels) {
        const launch_shape shape{{blocks, panels}, threads, (room + threads) * sizeof(double)};
        return task.window.dtype == ND_F32
                   ? launch<combine_kernel<float>>(stream, shape, task, first, room)
                   : launch<combine_kernel<uint16_t>>(stream, shape, task, first, room);
    });
}

} // namespace nd::mfac
