/* Two passes over tiles: one for the statistics, and one for the codes. */
#include "kernels/common/cpu/vectors.h"
#include "kernels/common/keys.h"
#include "kernels/int8/cpu/stages.h"

enum { HEIGHT = 32, WIDTH = 2048 };

static void raise_absmax(float *absmax, int32_t bits)
{
    float seen, offered = nd_f32_from_bits(bits);
    __atomic_load(absmax, &seen, __ATOMIC_RELAXED);
    while (offered > seen && !__atomic_compare_exchange(absmax, &seen, &offered, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

static void mark(uint32_t *marks, int64_t column)
{
    const uint32_t bit = 1u << column % 32;
    if (!(__atomic_load_n(&marks[column / 32], __ATOMIC_RELAXED) & bit))
        __atomic_fetch_or(&marks[column / 32], bit, __ATOMIC_RELAXED);
}

static void report_non_finite(const nd_int8_quantization *task, const float *values, int length,
                              int64_t start)
{
    for (int c = 0; c < length; c++) {
        if (isfinite(values[c])) continue;
        ND_LOWER_ATOMICALLY(task->first_bad, (uint64_t)(start + c));
        return;
    }
}

ND_PER_LEVEL static void measure_tile(const void *job, int64_t index)
{
    const nd_int8_quantization *task = job;
    const nd_int8_floats x = task->x;
    const nd_int8_tile tile = nd_int8_tile_at(x.extent, HEIGHT, WIDTH, index);
    const int32_t limit = (int32_t)nd_f32_bits(x.limit), infinity = 0x7f800000;
    float room[WIDTH];
    int32_t column_most[WIDTH] = {0}, column_outliers[WIDTH] = {0};
    for (int r = 0; r < tile.rows; r++) {
        const int64_t row = nd_int8_tile_row(x.extent, &tile, r);
        const int64_t start = nd_int8_tile_start(x.extent, &tile, r);
        const float *values = nd_widen(x.dtype, x.data, start, tile.columns, room);
        int32_t most = 0, largest = 0, outliers = 0;
        for (int c = 0; c < tile.columns; c++) {
            const int32_t size = nd_size_bits(values[c]);
            const int32_t inlier = size < limit ? size : 0;
            most = ND_MAX(most, inlier);
            largest = ND_MAX(largest, size);
            outliers += size >= limit;
            column_most[c] = ND_MAX(column_most[c], inlier);
            column_outliers[c] += size >= limit;
        }
        raise_absmax(&task->row_absmax[row], most);
        if (largest >= infinity) report_non_finite(task, values, tile.columns, start);
        if (task->row_outliers)
            __atomic_fetch_add(&task->row_outliers[row], outliers, __ATOMIC_RELAXED);
    }
    const int64_t first = tile.batch * x.extent.columns + tile.column;
    for (int c = 0; c < tile.columns; c++) {
        if (task->col_absmax) raise_absmax(&task->col_absmax[first + c], column_most[c]);
        if (task->marks && column_outliers[c]) mark(task->marks, tile.column + c);
    }
}

ND_PER_LEVEL static void encode_tile(const void *job, int64_t index)
{
    const nd_int8_quantization task = *(const nd_int8_quantization *)job;
    const nd_int8_floats x = task.x;
    const nd_int8_tile tile = nd_int8_tile_at(x.extent, HEIGHT, WIDTH, index);
    const int64_t first = tile.batch * x.extent.columns + tile.column;
    float room[WIDTH];
    nd_int8_scale column_scales[WIDTH];
    if (task.q_col)
        for (int c = 0; c < tile.columns; c++)
            column_scales[c] = nd_int8_scale_for(task.col_absmax[first + c]);

    for (int r = 0; r < tile.rows; r++) {
        const int64_t start = nd_int8_tile_start(x.extent, &tile, r);
        const float *values = nd_widen(x.dtype, x.data, start, tile.columns, room);
        const nd_int8_scale scale =
            nd_int8_scale_for(task.row_absmax[nd_int8_tile_row(x.extent, &tile, r)]);
        for (int c = 0; c < tile.columns; c++)
            task.q_row[start + c] = nd_int8_encode(nd_int8_inlier(values[c], x.limit), scale);
        if (!task.q_col) continue;
        for (int c = 0; c < tile.columns; c++)
            task.q_col[start + c] =
                nd_int8_encode(nd_int8_inlier(values[c], x.limit), column_scales[c]);
    }
}

nd_status nd_int8_cpu_quantize(nd_stream *stream, const nd_int8_quantization *task)
{
    const int64_t tiles = nd_int8_tile_count(task->x.extent, HEIGHT, WIDTH);
    const double cost = 0.5 * (double)nd_int8_elements(task->x.extent) / (double)ND_MAX(tiles, 1);
    ND_TRY(nd_int8_clear_statistics(stream, task));
    ND_TRY(nd_parallel_for(stream, tiles, cost, measure_tile, task));
    return task->q_row ? nd_parallel_for(stream, tiles, cost, encode_tile, task) : nd_ok();
}
