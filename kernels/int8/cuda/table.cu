/* The CUDA back end's table, and copies between layouts.
 * Mapping: a block takes a tile of 64 by 64. Its threads work out the offsets of the tile's rows
 *          and columns on both sides, one each. The tile then passes through shared memory, so that
 *          warps can run along whichever direction is contiguous on each side.
 * Traffic: each element is read once and written once.
 * Bound:   load and store instructions, since each moves a single element. */
#include "kernels/int8/cuda/stages.cuh"

namespace nd::int8
{
namespace
{

constexpr int side = 64, threads = 4 * side;
constexpr int64_t tiles_per_launch = elements_per_launch / side / side;

/* Calls visit(r, c) throughout a square, with neighbouring threads down a column or along a row. */
template <typename Visit>
__device__ void sweep(bool downward, Visit visit)
{
    const int fast = static_cast<int>(threadIdx.x % side);
#pragma unroll
    for (int k = 0; k < side; k += threads / side) {
        const int slow = k + static_cast<int>(threadIdx.x / side);
        visit(downward ? fast : slow, downward ? slow : fast);
    }
}

template <typename T>
__global__ void __launch_bounds__(threads) move_kernel(nd_int8_move task, int64_t first)
{
    __shared__ int64_t from_row[side], from_column[side], to_row[side], to_column[side];
    __shared__ int32_t square[side][side + 1];
    const nd_int8_tile tile =
        nd_int8_tile_at(nd_int8_padded_extent(&task), side, side, first + blockIdx.x);
    const unsigned i = threadIdx.x % side;
    switch (threadIdx.x / side) {
    case 0: from_row[i] = nd_int8_source_of_row(&task, tile.row + i); break;
    case 1: to_row[i] = nd_int8_row_offset(task.to, tile.row + i); break;
    case 2: to_column[i] = nd_int8_column_offset(task.to, tile.column + i); break;
    default:
        from_column[i] = nd_int8_source_of_column(&task, tile.column + i);
        if (from_column[i] == ND_INT8_BAD_PICK) note_bad(task.first_bad, tile.column + i);
    }
    __syncthreads();

    const T *src =
        static_cast<const T *>(task.src) + tile.batch * task.from.rows * task.from.columns;
    sweep((task.from.layout == ND_COL) != task.transpose, [&](int r, int c) {
        const bool blank = (from_row[r] | from_column[c]) < 0;
        square[r][c] = blank ? 0 : static_cast<int32_t>(__ldg(&src[from_row[r] + from_column[c]]));
    });
    __syncthreads();
    T *dst = static_cast<T *>(task.dst) + tile.batch * task.to.rows * task.to.columns;
    sweep(task.to.layout == ND_COL, [&](int r, int c) {
        if (r < tile.rows && c < tile.columns)
            dst[to_row[r] + to_column[c]] = static_cast<T>(square[r][c]);
    });
}

} // namespace

nd_status move(nd_stream *stream, const nd_int8_move *task)
{
    const int64_t all = nd_int8_tile_count(nd_int8_padded_extent(task), side, side);
    return with_dtype<int8_t, int32_t>(task->dtype, [&](auto element) {
        return launch_blocks<move_kernel<decltype(element)>>(
            stream, {all, tiles_per_launch, threads}, *task);
    });
}

} // namespace nd::int8

using namespace nd::int8;
const nd_int8_kernels nd_int8_cuda = {
    quantize,          take_out_columns, count_triples, fill_triples,
    product_workspace, multiply,         dequantize,    move,
};
