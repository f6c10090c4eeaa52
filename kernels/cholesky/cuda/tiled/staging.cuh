/* A tile in shared memory, on its way from A or to the factor. Each warp moves its own band. */
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/cholesky/cuda/tiled/attempt.cuh"

namespace nd::cholesky
{

/* The padding lets each lane read packets of its own row without bank conflicts. */
template <typename T>
struct alignas(16) staged_band {
    static constexpr int width = packet<T>::width, pitch = tile_order + width;

    T at[band_rows][pitch];

    /* Starts the copies, which cp_async_wait and __syncwarp end. What lies past the edge is left as
     * it was. */
    __device__ __forceinline__ void start_reading(const view &matrices, int n, corner where)
    {
        each(matrices, n, where, [this](const auto *element, int place) {
            __pipeline_memcpy_async(&at[0][0] + place, element, sizeof *element);
        });
        ptx::cp_async_commit();
    }

    __device__ __forceinline__ void write(const view &matrices, int n, corner where) const
    {
        each(matrices, n, where, [this](auto *element, int place) {
            *element = *reinterpret_cast<const std::remove_pointer_t<decltype(element)> *>(&at[0][0] + place);
        });
    }

    __device__ __forceinline__ static void write_zeros(const view &matrices, int n, corner where)
    {
        each(matrices, n, where, [](auto *element, int) { *element = {}; });
    }

  private:
    /* Calls visit(pointer, place in this band) for packets where memory allows that, and otherwise
     * for elements. Adjacent lanes go along whichever way is adjacent in memory. */
    template <typename Visit>
    __device__ __forceinline__ static void each(const view &matrices, int n, corner where,
                                                Visit visit)
    {
        T *const origin = &matrices.at<T>(where.matrix, where.top, where.left);
        const int rows = min(n - where.top, band_rows), columns = min(n - where.left, tile_order);
        const bool by_rows = matrices.column_stride == 1;
        if (by_rows && n % width == 0 && rows == band_rows) {
            constexpr int row_lanes = tile_order / width;
            const int column = lane() % row_lanes * width;
            if (column >= columns) return;
#pragma unroll
            for (int first = 0; first < band_rows; first += warp_size / row_lanes) {
                const int row = first + lane() / row_lanes;
                visit(reinterpret_cast<packet<T> *>(origin + (row * n + column)), row * pitch + column);
            }
        } else if (rows > 0) {
            /* Lanes that are past the edge repeat an element within it, which saves branches. */
            const int lines = by_rows ? rows : columns, length = by_rows ? columns : rows;
            const int step = by_rows ? 1 : 4;
#pragma unroll 1
            for (int first = 0; first < lines; first += 4 * step) {
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    const int line = min(first + (by_rows ? i / 2 : 2 * i + lane() / band_rows), lines - 1);
                    const int along = min(by_rows ? lane() + i % 2 * warp_size : lane() % band_rows, length - 1);
                    visit(origin + (line * n + along), by_rows ? line * pitch + along : along * pitch + line);
                }
            }
        }
    }
};

} // namespace nd::cholesky
