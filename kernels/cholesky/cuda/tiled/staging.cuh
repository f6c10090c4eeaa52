/* A tile in shared memory, on its way from A or to the factor. Each warp moves its own band. */
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/cholesky/cuda/tiled/attempt.cuh"

namespace nd::cholesky
{
#ifndef ND_AL
#define ND_AL 1
#endif
template <typename E> __device__ __forceinline__ void put(E *to, std::common_type_t<E> value) {
#ifdef ND_CS
    __stcs(to, value);
#else
    *to = value;
#endif
}

/* The padding lets each lane read packets of its own row without bank conflicts. */
template <typename T>
struct alignas(16) staged_band {
    static constexpr int width = packet<T>::width, pitch = tile_order + width;

    T at[band_rows][pitch];

    /* Starts the copies, which cp_async_wait and __syncwarp end. What lies past the edge is left as
     * it was. */
    __device__ __forceinline__ void start_reading(const view &matrices, int n, corner where)
    {
        each<0>(matrices, n, where, [this](const auto *element, int place) {
            __pipeline_memcpy_async(&at[0][0] + place, element, sizeof *element);
        });
        ptx::cp_async_commit();
    }

    __device__ __forceinline__ void write(const view &matrices, int n, corner where) const
    {
        each<ND_AL>(matrices, n, where, [this](auto *element, int place) {
            put(element, *reinterpret_cast<const std::remove_pointer_t<decltype(element)> *>(&at[0][0] + place));
        });
    }

    __device__ __forceinline__ static void write_zeros(const view &matrices, int n, corner where, bool adjacent)
    {
        each<ND_AL ? ND_AL + 1 : 0>(matrices, n, where, [](auto *element, int) { put(element, {}); }, adjacent);
    }

  private:
    /* Calls visit(pointer, place in this band) for packets where memory allows that, and otherwise
     * for elements. Adjacent lanes go along whichever way is adjacent in memory. */
    template <int Mode, typename Visit>
    __device__ __forceinline__ static void each(const view &matrices, int n, corner where,
                                                Visit visit, bool adjacent = false)
    {
        T *const origin = where.in<T>(matrices);
        const int rows = min(n - where.top, band_rows), columns = min(n - where.left, tile_order);
        const bool by_rows = matrices.column_stride == 1;
        if (by_rows && n % width == 0 && rows == band_rows) {
            constexpr int row_lanes = tile_order / width;
            const int column = lane() % row_lanes * width;
            if (column >= columns) return;
#pragma unroll
            for (int first = 0; first < band_rows; first += warp_size / row_lanes) {
                const int row = first + lane() / row_lanes;
                visit(reinterpret_cast<uint4 *>(origin + (row * n + column)), row * pitch + column);
            }
            return;
        }
        if (Mode && by_rows) {
            constexpr int sector = 32 / sizeof(T);
            const int skew = static_cast<int>(reinterpret_cast<uintptr_t>(origin) / sizeof(T) % sector);
#pragma unroll 4
            for (int row = 0; row < rows; row++) {
                const int early = (skew + row * n) & (sector - 1);
                int begin = 0, end = columns;
                if (Mode == 2) {
                    if (!adjacent) begin = -early;
                    if (where.left + tile_order < n) end -= early;
                }
#pragma unroll
                for (int i = 0, column = lane() - early; i < 3; i++, column += warp_size)
                    if ((i > 0 || column >= begin) && column < end) visit(origin + (row * n + column), row * pitch + column);
            }
            return;
        }
#pragma unroll 1
        for (int left = 0; left < columns; left += warp_size) {
            /* A lane takes one column of this half, or every other element of one row. */
            const int row = by_rows ? 0 : lane() % band_rows;
            const int column = left + (by_rows ? lane() : lane() / band_rows);
            const int count = by_rows ? rows : (min(columns, left + warp_size) - column + 1) / 2;
            if (row >= rows || column >= columns) continue;
            T *element = origin + (by_rows ? column : column * n + row);
            int place = row * pitch + column;
#pragma unroll 8
            for (int i = 0; i < count; i++, element += by_rows ? n : 2 * n, place += by_rows ? pitch : 2)
                visit(element, place);
        }
    }
};

} // namespace nd::cholesky
