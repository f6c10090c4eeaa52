/* Looks for elements that violate a property. */
#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/cholesky/properties.h"

namespace nd::cholesky
{
namespace
{

constexpr unsigned threads = 256, blocks_per_processor = 6;
constexpr int depth = 8; /* the rows of one column that a thread takes */

/* The square tiles on and above the diagonal of some matrices, numbered column by column. */
struct tiling {
    int side; /* 8, 16 or 32 */
    unsigned per_matrix, count;
    int64_t first_matrix;
};

/* A thread's elements: depth of them, from one row down. */
struct strip {
    int64_t matrix;
    int row, column;

    __device__ strip(const tiling &tiles, unsigned tile, unsigned place)
        : matrix(tiles.first_matrix + tile / tiles.per_matrix)
    {
        const unsigned within = tile % tiles.per_matrix;
        auto across = static_cast<unsigned>(sqrtf(2.0f * static_cast<float>(within)));
        across -= across * (across + 1) / 2 > within;
        const unsigned down = within - across * (across + 1) / 2;
        const unsigned corner = place / depth, bands = tiles.side / depth;
        row = static_cast<int>(down * tiles.side + (corner & (bands - 1)) * depth);
        column =
            static_cast<int>(across * tiles.side + (corner >> (bands / 2)) * depth + place % depth);
    }

    /* Bit i says whether the pair at row + i may violate the property. */
    template <typename T, nd_property Property>
    __device__ unsigned suspects(const nd_inspect_task &task) const
    {
        const int64_t n = task.matrices.n;
        const T *const a = static_cast<const T *>(task.data) + matrix * n * n;
        const T *const down = a + row * n + column, *const along = a + column * n + row;
        const int count = column < n ? column - row + (Property == ND_FINITE) : 0;
        T above[depth], below[depth];
#pragma unroll
        for (int i = 0; i < depth; i++) {
            above[i] = i < count ? __ldg(down + i * n) : 0;
            below[i] = i < count && Property != ND_ZERO_ABOVE ? __ldg(along + i) : 0;
        }
        unsigned found = 0;
#pragma unroll
        for (int i = 0; i < depth; i++)
            found |= static_cast<unsigned>(ND_MAY_VIOLATE(Property, above[i], below[i])) << i;
        return found;
    }

    __device__ uint64_t first_violation(const nd_inspect_task &task, unsigned suspects) const
    {
        uint64_t found = ND_NO_VIOLATION;
        for (; suspects && found == ND_NO_VIOLATION; suspects &= suspects - 1)
            found = nd_find_violation(&task, matrix, row + __ffs(suspects) - 1, column);
        return found;
    }
};

/* Mapping: 8 adjacent lanes take a square of 8 by 8, so they read whole sectors of it and of its
 *          mirror image; 8 to 128 threads take a tile. Blocks stride over the tiles, and each
 *          raises the alarm once.
 * Traffic: each element is read once; for ND_ZERO_ABOVE, only those above the diagonal.
 * Bound:   memory bandwidth. */
template <typename T, nd_property Property>
__global__ void __launch_bounds__(threads, blocks_per_processor * 4 / sizeof(T))
    inspect_kernel(const __grid_constant__ nd_inspect_task task, tiling tiles)
{
    const unsigned team = tiles.side * tiles.side / depth, teams = threads / team;
    const unsigned place = threadIdx.x % team;
    uint64_t first = ND_NO_VIOLATION;
    for (unsigned tile = blockIdx.x * teams + threadIdx.x / team; tile < tiles.count;
         tile += gridDim.x * teams) {
        const strip own(tiles, tile, place);
        if (task.only && !task.only[own.matrix]) continue;
        const uint64_t found = own.first_violation(task, own.suspects<T, Property>(task));
        if (found == ND_NO_VIOLATION) continue;
        first = ND_MIN(first, found);
        if (task.marks) task.marks[own.matrix] = 1;
        if (!task.marks && !task.first) break;
    }
    const bool violated = first != ND_NO_VIOLATION;
    if (violated && task.first) note_bad(task.first, static_cast<int64_t>(first));
    if (__syncthreads_or(violated) && threadIdx.x == 0 && task.alarm) *task.alarm = 1;
}

template <typename T, nd_property Property>
nd_status launch_inspect(nd_stream *stream, const nd_inspect_task &task)
{
    const int64_t n = task.matrices.n;
    const int side = std::max<int>(static_cast<int>(lanes_for(n)), depth);
    const int64_t across = nd_ceil_div(n, side), teams = threads * depth / (side * side);
    const auto per_matrix = static_cast<unsigned>(across * (across + 1) / 2);
    const int64_t resident = stream->device->processors * (blocks_per_processor * 4 / sizeof(T));
    const int64_t chunk = per_launch(stream, int64_t{per_matrix} * side * side / 2);
    return for_chunks(task.matrices.batch, chunk, [&](int64_t first, unsigned count) {
        const tiling tiles{side, per_matrix, count * per_matrix, first};
        const int64_t blocks = std::min(nd_ceil_div(tiles.count, teams), resident);
        return launch<inspect_kernel<T, Property>>(stream, {static_cast<unsigned>(blocks), threads},
                                                   task, tiles);
    });
}

} // namespace

nd_status inspect(nd_stream *stream, const nd_inspect_task *task)
{
    return with_dtype<float, double>(task->matrices.dtype, [&](auto real) {
        return with_constant<ND_FINITE, ND_SYMMETRIC, ND_ZERO_ABOVE, ND_TRIANGULAR>(
            task->property, [&](auto property) {
                return launch_inspect<decltype(real), decltype(property)::value>(stream, *task);
            });
    });
}

} // namespace nd::cholesky
