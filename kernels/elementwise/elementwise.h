/* Kernels that treat each element by itself: casts, reordering, fills, products and validation.
 * Pointers are the stream's device's, sizes may be 0, and dst never overlaps src. */
#pragma once

#include "common/element.h"
#include "common/shape.h"
#include "kernels/sparse/sparse.h"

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
    nd_dtype dtype; /* of all three: f32, f16 or bf16 */
    int64_t count;
    const void *a, *b;
    void *product; /* overlaps neither */
} nd_multiply_task;

/* Validation stands between a caller's tensors and the kernels that must be able to trust them. */
typedef enum {
    ND_FIND_NAN,       /* in src, of f32, f16 or bf16; there is no dst */
    ND_NARROW_INDICES, /* rows of pattern, from any integer dtype to uint16_t; i16 is unsigned */
    ND_WIDEN_INDICES,  /* from uint16_t to int32_t; there is no first_bad */
} nd_validation_kind;

typedef struct {
    nd_validation_kind kind;
    int64_t count;
    nd_dtype dtype; /* of src */
    const void *src;
    void *dst;
    nd_pattern pattern;
    uint64_t *first_bad; /* lowered to the first NaN, or the first index outside its block */
} nd_validation_task;

ND_MATH int64_t nd_load_index(nd_dtype dtype, const void *array, int64_t i)
{
    return dtype == ND_I16 ? ((const uint16_t *)array)[i] : nd_load_integer(dtype, array, i);
}

/* The block that an entry belongs to, counted through any number of rows. */
ND_MATH nd_span nd_span_of_entry(const nd_pattern *pattern, int64_t entry)
{
    return nd_pattern_span(pattern, entry % nd_pattern_entries(pattern) / pattern->kept);
}

/* The word that makes fill repeat an f32. */
static inline uint64_t nd_f32_fill_word(float value)
{
    return nd_f32_bits(value) * UINT64_C(0x100000001);
}

typedef struct {
    nd_status (*cast)(nd_stream *stream, const nd_cast_task *task);
    nd_status (*move_rows)(nd_stream *stream, const nd_rows_task *task);
    /* src holds a tensor of this spec in column-major order. */
    nd_status (*to_row_major)(nd_stream *stream, const nd_spec *spec, void *dst, const void *src);
    /* Repeats the 8 bytes of word. The last repeat may be cut short. dst is aligned to 16 bytes. */
    nd_status (*fill)(nd_stream *stream, void *dst, uint64_t word, int64_t bytes);
    /* dst[i] = i, rounded to dtype. */
    nd_status (*arange)(nd_stream *stream, nd_dtype dtype, void *dst, int64_t count);
    nd_status (*multiply)(nd_stream *stream, const nd_multiply_task *task);
    nd_status (*validate)(nd_stream *stream, const nd_validation_task *task);
} nd_elementwise_kernels;

extern const nd_elementwise_kernels nd_elementwise_cpu, nd_elementwise_cuda;

static inline const nd_elementwise_kernels *nd_elementwise_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_elementwise_cpu, &nd_elementwise_cuda);
}

ND_END_C
