/* Blockwise quantization, in the formats of bitsandbytes. Each block of consecutive elements is
 * divided by its largest magnitude, and each element becomes the code of a nearby value.
 *
 * Pointers are the stream's device's and aligned to 16 bytes, dtypes are f32, f16 or bf16, and
 * counts are above 0. Work is queued and not waited for. Both back ends give the same bits, but
 * that each sums a mean in its own order. */
#pragma once

#include "kernels/device/device.h"
#include "kernels/quant/nibble.h"

ND_BEGIN_C

typedef enum { ND_DYNAMIC8, ND_FP4, ND_NF4 } nd_quant_format;

enum { ND_BYTE_VALUES = 256 };

/* Those of the signed dynamic book, in the host's memory. */
const float *nd_dynamic8_values(void);

enum {
    ND_LEAST_BLOCK_SHIFT = 5,
    ND_MOST_BLOCK_SHIFT = 12,
    ND_ONE_BLOCK_SHIFT = 62, /* the whole tensor */
};

typedef struct {
    nd_quant_format format;
    int block_shift; /* element i is in block i >> block_shift */
    int64_t count;
    uint8_t *codes;
    float *absmax; /* one for each block; NULL if nothing is scaled */
    /* What each code stands for. NULL means the format's own values, which only four-bit formats
     * can be decoded by. */
    const float *values;
} nd_quantized;

ND_MATH int64_t nd_quantized_blocks(const nd_quantized *tensor)
{
    return tensor->count ? ((tensor->count - 1) >> tensor->block_shift) + 1 : 0;
}

ND_MATH int64_t nd_quantized_bytes(const nd_quantized *tensor)
{
    return tensor->format == ND_DYNAMIC8 ? tensor->count : nd_ceil_div(tensor->count, 2);
}

ND_MATH float nd_quantized_value(const nd_quantized *tensor, int code)
{
    if (tensor->values) return tensor->values[code];
    return tensor->format == ND_NF4 ? nd_nf4_value(code) : nd_fp4_value(code);
}

/* What the value of element i's code is multiplied by. */
ND_MATH float nd_quantized_scale(const nd_quantized *tensor, int64_t i)
{
    return tensor->absmax ? tensor->absmax[i >> tensor->block_shift] : 1;
}

ND_MATH float nd_quantized_element(const nd_quantized *tensor, int64_t i)
{
    const int code =
        tensor->format == ND_DYNAMIC8 ? tensor->codes[i] : nd_nibble_at(tensor->codes, i);
    return nd_quantized_value(tensor, code) * nd_quantized_scale(tensor, i);
}

/* count elements from first on, as a tensor of their own. first is the start of a block, unless the
 * whole tensor is one, and of a byte. */
static inline nd_quantized nd_quantized_part(nd_quantized tensor, int64_t first, int64_t count)
{
    tensor.count = count;
    tensor.codes += tensor.format == ND_DYNAMIC8 ? first : first / 2;
    if (tensor.absmax) tensor.absmax += first >> tensor.block_shift;
    return tensor;
}

/* A tensor's absmax, less its mean, quantized in turn to eight bits. */
typedef struct {
    nd_quantized centred; /* with values */
    float *offset;        /* the mean */
} nd_nested;

/* Enough for either function that takes a workspace. */
enum { ND_QUANT_WORKSPACE = 16 << 10 };

typedef struct {
    /* Fills to's codes and absmax. first_bad is lowered to the first element that is not finite;
     * if there is one, the results mean nothing. Only eight-bit codes may have values. */
    nd_status (*encode)(nd_stream *stream, nd_dtype dtype, const void *x, const nd_quantized *to,
                        uint64_t *first_bad, void *workspace);
    nd_status (*decode)(nd_stream *stream, const nd_quantized *from, nd_dtype dtype, void *y);

    /* Finds the mean of count numbers, summed in a fixed order, and subtracts it from each. */
    nd_status (*centre)(nd_stream *stream, int64_t count, float *absmax, float *offset,
                        void *workspace);
    /* Lowers each code whose absmax was rounded up past what dtype can hold. */
    nd_status (*cap)(nd_stream *stream, const nd_nested *nested, nd_dtype dtype);
    nd_status (*expand)(nd_stream *stream, const nd_nested *nested, float *absmax);
} nd_quant_kernels;

extern const nd_quant_kernels nd_quant_cpu, nd_quant_cuda;

static inline const nd_quant_kernels *nd_quant_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_quant_cpu, &nd_quant_cuda);
}

ND_END_C
