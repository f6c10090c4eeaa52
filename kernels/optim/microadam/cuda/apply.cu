/* Sums the window and moves the parameters.
 * Mapping: a thread block for each tile, with both moments in shared memory. Threads take entries,
 *          with a barrier after each row, and then octets.
 * Traffic: a bf16 parameter is read and written, 4 bytes an element; the default window is 0.4,
 *          which neighbouring tiles read again from the cache.
 * Bound:   instructions, and the latency of a tile's stages, since few tiles fit a multiprocessor.
 * Order:   an element's terms are added in an order that its entries fix. */
#include "kernels/optim/microadam/cuda/passes.cuh"

namespace nd::microadam
{
namespace
{

constexpr int apply_threads = 256, applies_per_processor = 3;
/* A thread asks for so many entries in each of so many rows before it waits for any. */
constexpr int entries_at_once = 2, rows_at_once = 10;

struct moments {
    float first[ND_TILE], second[ND_TILE];
};

struct weighted_row {
    int64_t start;
    float first, second;
};

/* Adds the thread's entries of count rows, with a barrier after each. Indices that repeat within a
 * row make threads race here, which can spoil only these sums. */
__device__ void add_entries(const nd_microadam_record &record, const nd_overlap &overlap, int entry,
                            const weighted_row *rows, int count, moments &sum)
{
    const uint16_t *indices = record.indices + overlap.first_entry + entry;
    const uint16_t *values = record.values + overlap.first_entry + entry;
    int origin[entries_at_once];
    unsigned reach[entries_at_once]; /* indices below this may be in the tile */
    for (int k = 0; k < entries_at_once; k++) {
        const int own = entry + k * apply_threads;
        origin[k] = nd_origin_of(&overlap, own);
        reach[k] = own < overlap.entries ? ND_MIN(overlap.block, overlap.length - origin[k]) : 0;
    }
    uint16_t index[rows_at_once][entries_at_once] = {}, value[rows_at_once][entries_at_once] = {};
#pragma unroll
    for (int r = 0; r < rows_at_once; r++) {
        const int64_t start = rows[ND_MIN(r, count - 1)].start;
        for (int k = 0; k < entries_at_once; k++) {
            if (!reach[k]) continue;
            index[r][k] = __ldca(&indices[start] + k * apply_threads);
            value[r][k] = __ldca(&values[start] + k * apply_threads);
        }
    }
#pragma unroll
    for (int r = 0; r < rows_at_once; r++) {
        if (r >= count) break;
        for (int k = 0; k < entries_at_once; k++) {
            const int place = origin[k] + index[r][k];
            if (index[r][k] < reach[k] && place >= 0)
                nd_add_to_moments(&sum.first[place], &sum.second[place], rows[r].first,
                                  rows[r].second, value[r][k]);
        }
        __syncthreads();
    }
}

__device__ void sum_window(const nd_microadam_record &record, nd_stretch tile, moments &sum)
{
    __shared__ weighted_row rows[rows_at_once];
    const nd_overlap overlap = nd_overlap_of(&record, tile);
    const int64_t live_rows = record.live_rows, entries = record.entries;
    nd_row_walk walk = nd_newest_row(&record);
    for (int64_t age = 0; age < live_rows; age += rows_at_once) {
        const int count = static_cast<int>(ND_MIN(live_rows - age, rows_at_once));
        if (threadIdx.x == 0)
            for (int r = 0; r < count; r++, walk = nd_older_row(&record, walk))
                rows[r] = {walk.row * entries, static_cast<float>(walk.weights.first),
                           static_cast<float>(walk.weights.second)};
        __syncthreads();
        for (int entry = 0; entry < overlap.entries; entry += entries_at_once * apply_threads)
            add_entries(record, overlap, entry + static_cast<int>(threadIdx.x), rows, count, sum);
    }
}

__device__ inline octet shared_octet(const float *values)
{
    const float4 *vectors = reinterpret_cast<const float4 *>(values);
    const float4 low = vectors[0], high = vectors[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

/* nd_descend with the card's own rounding, which takes a fifth of the instructions. */
__device__ inline uint16_t descend_in_bf16(nd_descent descent, uint16_t weight, float update)
{
    const float decayed = nd_round_to_bf16(nd_bf16_to_f32(weight) * descent.keep);
    return nd_f32_bits(nd_round_to_bf16(fmaf(-descent.rate, update, decayed))) >> 16;
}

/* An octet is moved in registers, as a tensor of its own. */
template <nd_dtype Dtype, bool Master, typename Updates>
__device__ void descend(const nd_microadam_record &record, nd_stretch tile, Updates updates_at)
{
    using element = element_of<Dtype>;
    element *params = static_cast<element *>(record.tensor.param) + tile.start;
    float *masters = Master ? record.tensor.master + tile.start : nullptr;
    const nd_descent descent = record.descent;
    for_each_octet<apply_threads>(tile.length, [&](int i, int count) {
        if (count <= 0) return;
        element param[octet_size] = {};
        float master[octet_size] = {};
        load_octet(param, params + i, count);
        if constexpr (Master) load_octet(master, masters + i, count);
        const octet updates = updates_at(i, count);
        const nd_step_tensor held = {octet_size, Dtype, param, Master ? master : nullptr};
#pragma unroll
        for (int j = 0; j < octet_size; j++) {
            if constexpr (Dtype == ND_BF16 && !Master)
                param[j] = descend_in_bf16(descent, param[j], updates.at[j]);
            else
                nd_descend_at(&held, descent, j, updates.at[j]);
        }
        store_octet(params + i, param, count);
        if constexpr (Master) store_octet(masters + i, master, count);
    });
}

/* It travels while the window is summed. */
__device__ void prefetch_parameter(const nd_step_tensor &tensor, nd_stretch tile)
{
    const auto prefetch = [&](nd_dtype dtype, const void *array) {
        ptx::prefetch(float_array(dtype, array, tile.start).data,
                      tile.length * static_cast<int>(nd_dtype_size(dtype)),
                      static_cast<int>(threadIdx.x), apply_threads);
    };
    prefetch(tensor.dtype, tensor.param);
    if (tensor.master) prefetch(ND_F32, tensor.master);
}

__global__ void __launch_bounds__(apply_threads, applies_per_processor)
    apply_kernel(nd_microadam_plan plan)
{
    if (plan.verdict->refused) return;
    moments &sum = *dynamic_shared<moments>();
    const nd_microadam_record &record = *nd_owner_of(&plan, ND_BY_TILE, blockIdx.x);
    const nd_stretch tile = nd_tile_in(&record, blockIdx.x);
    prefetch_parameter(record.tensor, tile);
    for (unsigned k = threadIdx.x; k < sizeof sum / sizeof(float4); k += apply_threads)
        dynamic_shared<float4>()[k] = {};
    sum_window(record, tile, sum);

    const decoder errors(record.error, tile.start);
    const float eps = record.eps, alpha = record.alpha;
    const nd_dtype arithmetic = record.arithmetic == ND_BF16 ? ND_BF16 : ND_F32;
    const auto updates_at = [&](int i, int count) {
        const octet second = shared_octet(sum.second + i);
        octet updates = shared_octet(sum.first + i);
        for (int j = 0; j < octet_size; j++)
            updates.at[j] = nd_direction_of(updates.at[j], second.at[j], eps);
        updates = rounded(arithmetic, updates);
        if (alpha == 0) return updates;
        return rounded(arithmetic, updates + errors.scaled(i, count, alpha, arithmetic));
    };
    const nd_dtype dtype = record.tensor.dtype;
    if (arithmetic == ND_BF16) return descend<ND_BF16, false>(record, tile, updates_at);
    if (dtype == ND_BF16) return descend<ND_BF16, true>(record, tile, updates_at);
    if (dtype == ND_F32) return descend<ND_F32, false>(record, tile, updates_at);
    if (record.tensor.master) return descend<ND_F16, true>(record, tile, updates_at);
    descend<ND_F16, false>(record, tile, updates_at);
}

} // namespace

nd_status apply(nd_stream *stream, const nd_microadam_plan &plan)
{
    return launch<apply_kernel>(
        stream, block_each(plan.pieces[ND_BY_TILE], apply_threads, sizeof(moments)), plan);
}

} // namespace nd::microadam
