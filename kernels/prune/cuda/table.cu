/* The pruner's passes and its histogram. Nearly all its arithmetic is elsewhere.
 * Mapping: a pass's items are lines of adjacent columns. A thread block takes a stretch of one long
 *          line, or several short lines, so a warp reads and writes adjacent elements.
 * Traffic: each element that a pass names is read once or written once.
 * Bound:   memory, or the bus for a paged window.
 * Order:   items never interact and counts are integers, so launch shapes change no result. */
#include <algorithm>

#include "kernels/common/cuda/chunks.cuh"
#include "kernels/prune/items.h"

namespace
{

constexpr int threads = 256;
constexpr int columns_per_thread = 4; /* shares the division that finds a line's block and row */
/* Elements in one launch, for each processor: a few milliseconds if they cross the bus. */
constexpr int64_t launch_elements = int64_t{1} << 18;
constexpr int64_t most_stretches = 65535; /* a grid's short side */

/* The items of one launch. */
struct slice {
    int64_t first_line, end_line, first_column, end_column;
};

template <nd_pass_kind Kind>
__global__ void __launch_bounds__(threads) pass_kernel(nd_pass pass, slice part)
{
    const int64_t line = part.first_line + int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    if (line >= part.end_line) return;
    const int64_t block = line / pass.rows, row = line - block * pass.rows;
    const int64_t stride = int64_t{gridDim.y} * blockDim.x;
    int64_t bad = -1;
#pragma unroll 1 /* stores keep loads in order anyway, and more warps are worth more */
    for (int64_t column = part.first_column + int64_t{blockIdx.y} * blockDim.x + threadIdx.x;
         column < part.end_column; column += stride) {
        const nd_item at{block, row, column, line * pass.columns + column};
        if (!nd_pass_item(Kind, &pass, at) && bad < 0) bad = pass.first_index + at.index;
    }
    if (bad >= 0 && pass.first_bad) nd::note_bad(pass.first_bad, bad);
}

nd::launch_shape shape_of(const slice &part, int64_t depth)
{
    const int64_t columns = part.end_column - part.first_column;
    const int64_t wanted = nd_ceil_div(columns, depth > 1 ? 1 : columns_per_thread);
    unsigned across = 1;
    while (across < threads && (across < wanted || across < std::min<int64_t>(columns, 32)))
        across *= 2;
    const unsigned down = threads / across;
    return {dim3(static_cast<unsigned>(nd_ceil_div(part.end_line - part.first_line, down)),
                 static_cast<unsigned>(std::min(nd_ceil_div(wanted, across), most_stretches))),
            dim3(across, down)};
}

template <int Kind = 0>
nd_status launch_pass(nd_stream *stream, const nd_pass &pass, const slice &part)
{
    if constexpr (Kind + 1 < ND_PASS_KINDS) {
        if (pass.kind != Kind) return launch_pass<Kind + 1>(stream, pass, part);
    }
    return nd::launch<pass_kernel<static_cast<nd_pass_kind>(Kind)>>(
        stream, shape_of(part, nd_pass_depth(&pass)), pass, part);
}

nd_status run_pass(nd_stream *stream, const nd_pass *pass)
{
    /* A deep pass never crosses the bus, and needs the room to give every processor enough. */
    const int64_t depth = nd_ceil_div(nd_pass_depth(pass), 8);
    const int64_t items = nd_ceil_div(stream->device->processors * launch_elements, depth);
    const int64_t columns = std::min(pass->columns, items), lines = items / columns;
    return nd::for_chunks(pass->blocks * pass->rows, lines, [&](int64_t line, int64_t height) {
        return nd::for_chunks(pass->columns, columns, [&](int64_t column, int64_t width) {
            return launch_pass(stream, *pass, {line, line + height, column, column + width});
        });
    });
}

/* Each thread block counts in shared memory, and adds what it found to the totals. */
__global__ void __launch_bounds__(threads)
    count_kernel(nd_digit_histogram histogram, int64_t first, int64_t end)
{
    unsigned *const counts = nd::dynamic_shared<unsigned>();
    for (unsigned digit = threadIdx.x; digit < ND_DIGITS; digit += threads)
        counts[digit] = 0;
    __syncthreads();
    for (int64_t i = first + nd::grid_index(); i < end; i += nd::grid_stride()) {
        const int digit = nd_counted_digit(&histogram, i);
        if (digit >= 0) atomicAdd(&counts[digit], 1u);
    }
    __syncthreads();
    for (unsigned digit = threadIdx.x; digit < ND_DIGITS; digit += threads)
        nd::add_atomically(&histogram.counts[digit], counts[digit]);
}

nd_status count(nd_stream *stream, const nd_digit_histogram *histogram)
{
    constexpr int64_t blocks_per_processor = 8;
    const int64_t processors = stream->device->processors, step = processors * launch_elements;
    return nd::for_chunks(histogram->size, step, [&](int64_t first, int64_t size) {
        const int64_t blocks =
            std::min(nd_ceil_div(size, ND_DIGITS), processors * blocks_per_processor);
        const nd::launch_shape shape{static_cast<unsigned>(blocks), threads,
                                     ND_DIGITS * sizeof(unsigned)};
        return nd::launch<count_kernel>(stream, shape, *histogram, first, first + size);
    });
}

} // namespace

const nd_prune_kernels nd_prune_cuda = {run_pass, count};
