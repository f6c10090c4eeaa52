/* Four-bit codes to f32 on the CPU, for functions that are compiled for wide vectors. */
#pragma once

#include "kernels/quant/quant.h"

enum { ND_WORD_CODES = 8 };

typedef float nd_eight_floats __attribute__((vector_size(ND_WORD_CODES * sizeof(float))));
typedef uint32_t nd_eight_codes __attribute__((vector_size(sizeof(nd_eight_floats))));

/* The sixteen values, as two registers hold them. */
typedef struct {
    nd_eight_floats low, high;
} nd_nibble_table;

static inline void nd_fill_nibble_table(const nd_quantized *tensor, nd_nibble_table *out)
{
    for (int code = 0; code < ND_WORD_CODES; code++) {
        out->low[code] = nd_quantized_value(tensor, code);
        out->high[code] = nd_quantized_value(tensor, ND_WORD_CODES + code);
    }
}

static inline void nd_unpack_word(const nd_nibble_table *table, const uint8_t *bytes, float scale,
                                  float *out)
{
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    const nd_eight_codes codes = word >> (nd_eight_codes){4, 0, 12, 8, 20, 16, 28, 24} & 15;
#ifdef __clang__
    for (int i = 0; i < ND_WORD_CODES; i++)
        out[i] = (codes[i] < 8 ? table->low : table->high)[codes[i] % 8] * scale;
#else
    const nd_eight_floats values = __builtin_shuffle(table->low, table->high, codes) * scale;
    memcpy(out, &values, sizeof values);
#endif
}

/* Any count elements from start on. Most go in runs that no block ends within. */
static inline void nd_unpack(const nd_quantized *tensor, const nd_nibble_table *table,
                             int64_t start, int count, float *restrict out)
{
    enum { RUN = 1 << ND_LEAST_BLOCK_SHIFT };
    const nd_quantized from = *tensor; /* copies that no store can reach stay in registers */
    const nd_nibble_table values = *table;
    const int64_t end = start + count;
    int64_t i = start;
    for (; i < end && i % RUN; i++)
        *out++ = nd_quantized_element(&from, i);
    for (; i + RUN <= end; i += RUN, out += RUN) {
        const float scale = nd_quantized_scale(&from, i);
        for (int j = 0; j < RUN; j += ND_WORD_CODES)
            nd_unpack_word(&values, from.codes + (i >> 1) + j / 2, scale, out + j);
    }
    for (; i < end; i++)
        *out++ = nd_quantized_element(&from, i);
}
