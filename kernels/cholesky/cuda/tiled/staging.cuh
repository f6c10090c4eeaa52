/* A tile in shared memory, on its way from A or to the factor. Each warp moves its own band. */
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/cholesky/cuda/tiled/sums.cuh"

namespace nd::cholesky
{

/* The padding lets each lane read packets of its own row without bank conflicts. */
template <typename T>
struct alignas(16) staged_band {
    static constexpr int width = packet<T>::width, pitch = tile_order + width;
    static constexpr int row_lanes = tile_order / width; /* with a packet each */

    T at[band_rows][pitch];
    T overflow[band_rows * width]; /* for rows that are read in at a greater pitch */

    /* Starts the copies, which cp_async_wait and __syncwarp end, and says where the elements will
     * be. What lies past the edge is rubbish.
     *
     * Packets pass L1 by, which is too small here to keep many elements in flight. So rows are read
     * as the whole packets that cover them, and lie just as far off a packet's boundary as they
     * did. Only the last band's packets could run past the end of the matrix. */
    __device__ __forceinline__ band_view<T> start_reading(const view &matrices, int n, corner where)
    {
        band_view<T> read{&at[0][0], pitch, 1};
        if (matrices.column_stride != 1 || n % width == 0 || where.top + band_rows >= n) {
            each(matrices, n, where, false, [&](const auto *element, int place) {
                __pipeline_memcpy_async(read.origin + place, element, sizeof *element);
            });
        } else {
            const T *const origin = where.in<T>(matrices);
            read.origin += reinterpret_cast<uintptr_t>(origin) / sizeof(T) % width;
            read.down += n % width;
            const auto copy = [&](int row, int i) {
                ptx::cp_async(packet_of(read.at(row, 0)) + i, packet_of(origin + row * n) + i,
                              true);
            };
#pragma unroll 2
            for (int row = lane() / row_lanes; row < band_rows; row += warp_size / row_lanes)
                copy(row, lane() % row_lanes);
            if (lane() < band_rows) copy(lane(), row_lanes);
        }
        ptx::cp_async_commit();
        return read;
    }

    __device__ __forceinline__ void write(const view &matrices, int n, corner where) const
    {
        each(matrices, n, where, false, [this](auto *element, int place) {
            *element =
                *reinterpret_cast<const std::decay_t<decltype(*element)> *>(&at[0][0] + place);
        });
    }

    /* For a band above the diagonal tiles, all of which get this call. */
    __device__ __forceinline__ static void write_zeros(const view &matrices, int n, corner where)
    {
        each(matrices, n, where, true, [](auto *element, int) { *element = {}; });
    }

  private:
    __device__ static uint4 *packet_of(const T *element)
    {
        const auto offset = reinterpret_cast<uintptr_t>(element) / sizeof(T) % width;
        return reinterpret_cast<uint4 *>(const_cast<T *>(element) - offset);
    }

    /* Calls visit(pointer, place in this band) for packets where memory allows that, and otherwise
     * for elements. Adjacent lanes go along whichever way is adjacent in memory.
     *
     * L2 is slow to write part of a sector. So lanes line up with the sectors of an odd row, and
     * a sector that two tiles of zeros share goes whole to the one on the right. */
    template <typename Visit>
    __device__ __forceinline__ static void each(const view &matrices, int n, corner where,
                                                bool zeros, Visit visit)
    {
        T *const origin = where.in<T>(matrices);
        const int rows = min(n - where.top, band_rows), columns = min(n - where.left, tile_order);
        if (matrices.column_stride != 1) {
            const int row = lane() % band_rows;
            if (row >= rows) return;
#pragma unroll 8
            for (int column = lane() / band_rows; column < columns; column += 2)
                visit(origin + (column * n + row), row * pitch + column);
        } else if (n % width == 0 && rows == band_rows) {
            const int column = lane() % row_lanes * width;
            if (column >= columns) return;
#pragma unroll
            for (int first = 0; first < band_rows; first += warp_size / row_lanes) {
                const int row = first + lane() / row_lanes;
                visit(reinterpret_cast<uint4 *>(origin + (row * n + column)), row * pitch + column);
            }
        } else {
            constexpr unsigned sector = 32 / sizeof(T);
            const auto start =
                static_cast<unsigned>(reinterpret_cast<uintptr_t>(origin) / sizeof(T));
            const bool takes_head = zeros && where.left - where.top > tile_order;
            const bool leaves_tail = zeros && where.left + tile_order < n;
#pragma unroll 4
            for (int row = 0; row < rows; row++) {
                const int head = static_cast<int>((start + row * n) % sector);
                const int end = leaves_tail ? columns - head : columns;
#pragma unroll
                for (int i = 0, column = lane() - head; i < 3; i++, column += warp_size)
                    if ((i > 0 || column >= 0 || takes_head) && column < end)
                        visit(origin + (row * n + column), row * pitch + column);
            }
        }
    }
};

} // namespace nd::cholesky
