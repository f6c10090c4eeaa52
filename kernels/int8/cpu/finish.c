/* From a tile of integer sums to the same tile of a result. */
#include "kernels/common/cpu/vectors.h"
#include "kernels/int8/cpu/stages.h"

enum { SIDE = ND_INT8_SIDE };

static void store_integers(const nd_int8_result *result, const nd_int8_tile *tile,
                           const nd_int8_sums *sums)
{
    const int columns = tile->columns;
    for (int r = 0; r < tile->rows; r++) {
        const int64_t start = nd_int8_tile_start(result->extent, tile, r);
        if (result->dtype == ND_I32) {
            memcpy((int32_t *)result->data + start, sums->at[r], columns * sizeof(int32_t));
            continue;
        }
        const float scale = nd_int8_entry(&result->row_scale, tile->batch, tile->row + r, 1);
        int8_t *codes = (int8_t *)result->data + start;
        for (int c = 0; c < columns; c++)
            codes[c] = nd_int8_saturate(sums->at[r][c], scale);
    }
}

static void add_outliers(const nd_int8_result *result, const nd_int8_tile *tile,
                         const float *column_steps, float values[SIDE][SIDE])
{
    const nd_int8_outliers outliers = result->outliers;
    for (int64_t j = 0; j < *outliers.count; j++) {
        const int64_t k = outliers.list[j];
        float weights[SIDE];
        for (int c = 0; c < tile->columns; c++)
            weights[c] = outliers.w[(tile->column + c) * outliers.depth + k] * column_steps[c];
        for (int r = 0; r < tile->rows; r++) {
            const float x =
                nd_load_f32(result->dtype, outliers.x, (tile->row + r) * outliers.depth + k);
            for (int c = 0; c < tile->columns; c++)
                values[r][c] += x * weights[c];
        }
    }
}

static void store_floats(const nd_int8_result *result, const nd_int8_tile *tile,
                         const nd_int8_sums *sums)
{
    float column_steps[SIDE], biases[SIDE], values[SIDE][SIDE];
    for (int c = 0; c < tile->columns; c++) {
        column_steps[c] = nd_int8_step(&result->col_scale, tile->batch, tile->column + c);
        biases[c] = nd_int8_entry(&result->bias, tile->batch, tile->column + c, 0);
    }
    for (int r = 0; r < tile->rows; r++) {
        const float row_step = nd_int8_step(&result->row_scale, tile->batch, tile->row + r);
        for (int c = 0; c < tile->columns; c++)
            values[r][c] = nd_int8_decode(sums->at[r][c], row_step, column_steps[c], biases[c]);
    }
    if (result->outliers.list) add_outliers(result, tile, column_steps, values);
    for (int r = 0; r < tile->rows; r++)
        nd_narrow(result->dtype, result->data, nd_int8_tile_start(result->extent, tile, r),
                  tile->columns, values[r]);
}

ND_PER_LEVEL void nd_int8_cpu_finish(const nd_int8_result *result, const nd_int8_tile *tile,
                                     const nd_int8_sums *sums)
{
    if (nd_dtype_is_float(result->dtype))
        store_floats(result, tile, sums);
    else
        store_integers(result, tile, sums);
}

typedef struct {
    const nd_int8_result *result;
    nd_dtype dtype;
    const void *sums;
} dequantize_job;

static void dequantize_tile(const void *context, int64_t index)
{
    const dequantize_job job = *(const dequantize_job *)context;
    const nd_int8_tile tile = nd_int8_tile_at(job.result->extent, SIDE, SIDE, index);
    nd_int8_sums sums;
    for (int r = 0; r < tile.rows; r++) {
        const int64_t start = nd_int8_tile_start(job.result->extent, &tile, r);
        if (job.dtype == ND_I32)
            memcpy(sums.at[r], (const int32_t *)job.sums + start, tile.columns * sizeof(int32_t));
        else
            for (int c = 0; c < tile.columns; c++)
                sums.at[r][c] = (int32_t)((const int8_t *)job.sums)[start + c];
    }
    nd_int8_cpu_finish(job.result, &tile, &sums);
}

nd_status nd_int8_cpu_dequantize(nd_stream *stream, const nd_int8_result *result, nd_dtype dtype,
                                 const void *sums)
{
    const int64_t tiles = nd_int8_tile_count(result->extent, SIDE, SIDE);
    return nd_parallel_for(stream, tiles, (double)nd_int8_elements(result->extent) / (double)tiles,
                           dequantize_tile, &(dequantize_job){result, dtype, sums});
}
