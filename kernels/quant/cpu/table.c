/* Work is cut into tiles of whole blocks, and each step over a tile is a loop that vectorizes. */
#include "kernels/common/cpu/vectors.h"
#include "kernels/device/thread_pool.h"
#include "kernels/quant/cpu/unpack.h"
#include "kernels/quant/scale.h"

enum { TILE = 1 << ND_MOST_BLOCK_SHIFT, ELEMENT_COST = 1 /* in nanoseconds */ };

/* How many elements of a tile share a scale. */
static int block_length(const nd_quantized *tensor)
{
    return 1 << ND_MIN(tensor->block_shift, ND_MOST_BLOCK_SHIFT);
}

/* ---- Encoding ---- */

typedef struct {
    nd_dtype dtype;
    const void *x;
    nd_quantized to;
    uint64_t *first_bad;
    int32_t *negated_size; /* of the whole tensor */
} encoding;

static int32_t largest_size(const float *x, int length)
{
    int32_t largest = 0;
    for (int i = 0; i < length; i++)
        largest = ND_MAX(largest, nd_size_bits(x[i]));
    return largest;
}

ND_PER_LEVEL static void absmax_tile(const void *context, int64_t start, int64_t end)
{
    const encoding *job = context;
    const int length = (int)(end - start);
    float room[TILE];
    const float *x = nd_widen(job->dtype, job->x, start, length, room);
    ND_LOWER_ATOMICALLY(job->negated_size, -largest_size(x, length));
}

/* x holds the elements from start on: a block, or a tile's share of one. */
static void scale_block(const encoding *job, int64_t start, int length, const float *x,
                        float *restrict z)
{
    const int32_t size = largest_size(x, length);
    for (int i = 0; !nd_size_is_finite(size) && i < length; i++)
        if (!isfinite(x[i])) ND_LOWER_ATOMICALLY(job->first_bad, start + i);
    if (nd_is_blockwise(&job->to))
        job->to.absmax[start >> job->to.block_shift] = nd_absmax_of(size);
    const float inverse = nd_inverse_absmax(nd_quantized_scale(&job->to, start));
    for (int i = 0; i < length; i++)
        z[i] = x[i] * inverse;
}

static void write_bytes(const float *values, const float *z, int length, uint8_t *restrict codes)
{
    const nd_dynamic_book *book = nd_dynamic_books();
    int wide[TILE]; /* look-ups vectorize only among words */
    if (values)
        for (int i = 0; i < length; i++)
            wide[i] = nd_nearest_code(values, z[i]);
    else
        for (int i = 0; i < length; i++)
            wide[i] = nd_nearest_dynamic(book, z[i]);
    for (int i = 0; i < length; i++)
        codes[i] = (uint8_t)wide[i];
}

static int nf4_code(float z)
{
    int code = 0;
#pragma GCC unroll 15
    for (int i = 0; i < ND_NIBBLE_VALUES - 1; i++)
        code += z > nd_nf4_border(i);
    return code;
}

static int fp4_code(float z)
{
    int rank = 0;
#pragma GCC unroll 7
    for (int i = 0; i < ND_FP4_SIGN - 1; i++)
        rank += fabsf(z) > nd_fp4_border(i);
    return nd_fp4_code(rank, z < 0);
}

static void write_nibbles(nd_quant_format format, const float *z, int bytes,
                          uint8_t *restrict codes)
{
    if (format == ND_NF4)
        for (int i = 0; i < bytes; i++, z += 2)
            codes[i] = (uint8_t)(nf4_code(z[0]) << 4 | nf4_code(z[1]));
    else
        for (int i = 0; i < bytes; i++, z += 2)
            codes[i] = (uint8_t)(fp4_code(z[0]) << 4 | fp4_code(z[1]));
}

ND_PER_LEVEL static void encode_tile(const void *context, int64_t start, int64_t end)
{
    const encoding *job = context;
    const nd_quantized *to = &job->to;
    const int length = (int)(end - start), block = block_length(to);
    float room[TILE], z[TILE] = {0}; /* a spare nibble holds the code of zero */
    const float *x = nd_widen(job->dtype, job->x, start, length, room);
    for (int i = 0; i < length; i += block)
        scale_block(job, start + i, ND_MIN(block, length - i), x + i, z + i);
    if (to->format == ND_DYNAMIC8)
        write_bytes(to->values, z, length, to->codes + start);
    else
        write_nibbles(to->format, z, (length + 1) / 2, to->codes + start / 2);
}

static nd_status encode(nd_stream *stream, nd_dtype dtype, const void *x, const nd_quantized *to,
                        uint64_t *first_bad, void *workspace)
{
    (void)workspace;
    int32_t negated_size = 0;
    const encoding job = {dtype, x, *to, first_bad, &negated_size};
    if (to->absmax && !nd_is_blockwise(to)) {
        ND_TRY(nd_parallel_chunks(stream, to->count, TILE, ELEMENT_COST, absmax_tile, &job));
        *to->absmax = nd_absmax_of(-negated_size);
    }
    return nd_parallel_chunks(stream, to->count, TILE, ELEMENT_COST, encode_tile, &job);
}

/* ---- Decoding ---- */

typedef struct {
    nd_nibble_table table; /* for four-bit codes */
    nd_quantized from;
    nd_dtype dtype;
    void *y;
} decoding;

static void decode_bytes(const nd_quantized *from, int64_t start, int length, float *restrict y)
{
    const int block = block_length(from);
    for (int first = 0; first < length; first += block) {
        const float scale = nd_quantized_scale(from, start + first);
        for (int64_t i = first; i < ND_MIN(first + block, length); i++)
            y[i] = from->values[from->codes[start + i]] * scale;
    }
}

ND_PER_LEVEL static void decode_tile(const void *context, int64_t start, int64_t end)
{
    const decoding *job = context;
    const int length = (int)(end - start);
    _Alignas(64) float room[TILE] = {0};
    float *y = job->dtype == ND_F32 ? (float *)job->y + start : room;
    if (job->from.format == ND_DYNAMIC8)
        decode_bytes(&job->from, start, length, y);
    else
        nd_unpack(&job->from, &job->table, start, length, y);
    if (y == room) nd_narrow(job->dtype, job->y, start, length, room);
}

static nd_status decode(nd_stream *stream, const nd_quantized *from, nd_dtype dtype, void *y)
{
    decoding job = {.from = *from, .dtype = dtype, .y = y};
    if (from->format != ND_DYNAMIC8) nd_fill_nibble_table(from, &job.table);
    return nd_parallel_chunks(stream, from->count, TILE, ELEMENT_COST, decode_tile, &job);
}

/* ---- Nesting, which touches one number for each block and so stays on one thread ---- */

static nd_status centre(nd_stream *stream, int64_t count, float *absmax, float *offset,
                        void *workspace)
{
    (void)workspace;
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        ND_POLL_CANCELLED(stream, i);
        sum += absmax[i];
    }
    const float mean = *offset = (float)(sum / (double)count);
    for (int64_t i = 0; i < count; i++)
        absmax[i] -= mean;
    return nd_ok();
}

static nd_status cap(nd_stream *stream, const nd_nested *nested, nd_dtype dtype)
{
    for (int64_t i = 0; i < nested->centred.count; i++) {
        ND_POLL_CANCELLED(stream, i);
        nd_cap_nested(nested, dtype, i);
    }
    return nd_ok();
}

static nd_status expand(nd_stream *stream, const nd_nested *nested, float *absmax)
{
    for (int64_t i = 0; i < nested->centred.count; i++) {
        ND_POLL_CANCELLED(stream, i);
        absmax[i] = nd_nested_absmax(nested, i);
    }
    return nd_ok();
}

const nd_quant_kernels nd_quant_cpu = {encode, decode, centre, cap, expand};
