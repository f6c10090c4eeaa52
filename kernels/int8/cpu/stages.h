/* The entries of the CPU's table, and what they share. */
#pragma once

#include "kernels/device/thread_pool.h"
#include "kernels/int8/rules.h"
#include "kernels/int8/tiles.h"

nd_status nd_int8_cpu_quantize(nd_stream *stream, const nd_int8_quantization *task);
nd_status nd_int8_cpu_take_out_columns(nd_stream *stream, const nd_int8_marked *task);
nd_status nd_int8_cpu_count_triples(nd_stream *stream, const nd_int8_triples *task);
nd_status nd_int8_cpu_fill_triples(nd_stream *stream, const nd_int8_triples *task);
size_t nd_int8_cpu_product_workspace(const nd_int8_product *task);
nd_status nd_int8_cpu_multiply(nd_stream *stream, const nd_int8_product *task, void *workspace);
nd_status nd_int8_cpu_dequantize(nd_stream *stream, const nd_int8_result *result, nd_dtype dtype,
                                 const void *sums);

/* Results are made a square tile at a time. */
enum { ND_INT8_SIDE = 64 };

typedef struct {
    int32_t at[ND_INT8_SIDE][ND_INT8_SIDE];
} nd_int8_sums;

/* Some lines of one operand. */
typedef struct {
    const int8_t *data;
    int count; /* 1 to ND_INT8_SIDE */
    int64_t pitch;
} nd_int8_lines;

/* Adds the product of line r of a and line c of b to sums->at[r][c]. The rest of those rows of sums
 * must have been set, and may change. */
typedef void nd_int8_dots(nd_int8_lines a, nd_int8_lines b, int depth, nd_int8_sums *sums);

void nd_int8_portable_dots(nd_int8_lines left, nd_int8_lines right, int depth, nd_int8_sums *sums);
/* The quickest version that this processor can run. */
nd_int8_dots *nd_int8_best_dots(void);

void nd_int8_cpu_finish(const nd_int8_result *result, const nd_int8_tile *tile,
                        const nd_int8_sums *sums);
