/* The CUDA back end's table, and four-bit codes of a plain array.
 * Mapping: a thread block for each tile (tile.cuh).
 * Traffic: encoding reads x twice and writes half a byte an element; decoding reads that.
 * Bound:   memory. */
#include "kernels/optim/microadam/cuda/passes.cuh"

namespace nd::microadam
{
namespace
{

__global__ void __launch_bounds__(tile_threads, tiles_per_processor)
    ranges_kernel(nd_dtype dtype, const void *x, nd_minmax4 to, nd_range *ranges,
                  unsigned long long *first_bad)
{
    const nd_stretch tile = nd_tile_of(to.count, blockIdx.x);
    const float_array array(dtype, x, tile.start);
    int misfit = ND_TILE;
    widen_ranges(nd_ruler_from(to.block, tile.start), ranges, tile.length, [&](int i, int count) {
        const octet values = array.load(i, count).unpack();
        for (int j = 0; j < octet_size; j++)
            if (!nd_fits_bf16(values.at[j])) misfit = ND_MIN(misfit, i + j);
        return values;
    });
    misfit = warp_min(misfit);
    if (misfit < ND_TILE && lane() == 0) atomicMin(first_bad, tile.start + misfit);
}

/* Nothing is being decoded from lo and hi, so they need not wait for a third pass. */
__global__ void __launch_bounds__(tile_threads, tiles_per_processor)
    encode_kernel(nd_dtype dtype, const void *x, nd_minmax4 to, const nd_range *ranges)
{
    const nd_stretch tile = nd_tile_of(to.count, blockIdx.x);
    const float_array array(dtype, x, tile.start);
    write_codes(nd_ruler_from(to.block, tile.start), ranges, to.codes + tile.start / 2, tile.length,
                [&](int i, int count) { return array.load(i, count).unpack(); });
    nd_commit_ranges(&to, ranges, tile, static_cast<int>(threadIdx.x), tile_threads);
}

template <nd_dtype Dtype>
__global__ void __launch_bounds__(tile_threads, tiles_per_processor)
    decode_kernel(nd_minmax4 from, float alpha, const void *addend, void *y)
{
    const nd_stretch tile = nd_tile_of(from.count, blockIdx.x);
    const decoder codes(from, tile.start);
    for_each_octet(tile.length, [&](int i, int count) {
        if (count <= 0) return;
        const packed_octet added =
            addend ? float_array(Dtype, addend, tile.start).load(i, count) : packed_octet{};
        octet values = codes.scaled(i, count, alpha, Dtype);
        if (addend) values = values + added.unpack();
        element_of<Dtype> out[octet_size];
        for (int j = 0; j < octet_size; j++)
            nd_store_f32(Dtype, out, j, values.at[j]);
        store_octet(static_cast<element_of<Dtype> *>(y) + tile.start + i, out, count);
    });
}

nd_status encode(nd_stream *stream, nd_dtype dtype, const void *x, const nd_minmax4 *to,
                 uint64_t *first_bad, void *workspace)
{
    if (!to->count) return nd_ok();
    nd_range *ranges = static_cast<nd_range *>(workspace);
    const launch_shape shape = block_each(nd_ceil_div(to->count, ND_TILE));
    ND_TRY(nd_stream_fill(stream, ranges, ND_EMPTY_RANGE_BYTE,
                          nd_minmax4_blocks(to) * sizeof *ranges));
    ND_TRY(launch<ranges_kernel>(stream, shape, dtype, x, *to, ranges,
                                 reinterpret_cast<unsigned long long *>(first_bad)));
    return launch<encode_kernel>(stream, shape, dtype, x, *to, ranges);
}

nd_status decode(nd_stream *stream, const nd_minmax4 *from, float alpha, nd_dtype dtype,
                 const void *addend, void *y)
{
    if (!from->count) return nd_ok();
    const launch_shape shape = block_each(nd_ceil_div(from->count, ND_TILE));
    return with_dtype(dtype, [&](auto element) {
        return launch<decode_kernel<dtype_of<decltype(element)>>>(stream, shape, *from, alpha,
                                                                  addend, y);
    });
}

/* Queues the table, and then five launches, or eight if some tensor has an alpha. */
nd_status step(nd_stream *stream, const nd_microadam_task *task, void *workspace)
{
    const nd_microadam_plan plan = nd_microadam_plan_of(task, workspace);
    if (!plan.largest.count) return nd_ok();
    ND_TRY(send_table(stream, plan.records, plan.count, [&](int64_t i, const auto *previous) {
        return nd_microadam_record_of(task, &plan, i, previous);
    }));
    ND_TRY(choose(stream, plan));
    ND_TRY(replace_error(stream, plan, false));
    ND_TRY(apply(stream, plan));
    return plan.fades ? replace_error(stream, plan, true) : nd_ok();
}

} // namespace
} // namespace nd::microadam

const nd_microadam_kernels nd_microadam_cuda = {nd_microadam_workspace, nd::microadam::step,
                                                nd_minmax4_workspace, nd::microadam::encode,
                                                nd::microadam::decode};
