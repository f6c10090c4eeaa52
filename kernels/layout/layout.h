/* Moving elements about without computing on them: other dtypes, other orders, chosen rows.
 * Pointers are the stream's device's, sizes may be 0, and dst never overlaps src. */
#pragma once

#include "common/shape.h"
#include "kernels/device/device.h"

ND_BEGIN_C

typedef struct {
    nd_dtype to, from;
    int64_t count;
    void *dst;
    const void *src;
    /* NULL, or a word that is lowered to the index of the first element that loses more than
     * rounding (see nd_store_real). */
    uint64_t *first_lost;
} nd_cast_task;

/* Rows are whole numbers of 4-byte words. */
typedef struct {
    bool scatter; /* dst[rows[i]] = src[i]; otherwise dst[i] = src[rows[i]] */
    int64_t count, row_bytes;
    const int64_t *rows; /* the daemon's own, so distinct and in range */
    void *dst;
    const void *src;
} nd_rows_task;

typedef struct {
    nd_status (*cast)(nd_stream *stream, const nd_cast_task *task);
    nd_status (*move_rows)(nd_stream *stream, const nd_rows_task *task);
    nd_status (*fill_words)(nd_stream *stream, void *dst, uint32_t word, int64_t count);
    /* src holds a tensor of this spec in column-major order. */
    nd_status (*to_row_major)(nd_stream *stream, const nd_spec *spec, void *dst, const void *src);
} nd_layout_kernels;

extern const nd_layout_kernels nd_layout_cpu, nd_layout_cuda;

static inline const nd_layout_kernels *nd_layout_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_layout_cpu, &nd_layout_cuda);
}

ND_END_C
