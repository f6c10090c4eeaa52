/* Code books: the 256 ascending values that a byte can stand for, and the way back to the byte. */
#pragma once

#include "common/element.h"

ND_BEGIN_C

enum { ND_BOOK_SIZE = 256 };

/* The index of the closest of any book's values. Borders lie halfway between neighbours, in f32,
 * and a z on a border takes the even index. */
ND_MATH int nd_nearest_code(const float *values, float z)
{
    int code = 0;
    for (int stride = ND_BOOK_SIZE / 2; stride; stride /= 2) {
        const int above = code + stride;
        const float border = (values[above - 1] + values[above]) * 0.5f;
        if (z > border || (z == border && above % 2 == 0)) code = above;
    }
    return code;
}

/* Magnitudes from 2^-23, which is below every border of a dynamic book, up to 1 fall into buckets
 * by the upper half of their bits. No bucket is wide enough to hold two borders. */
enum {
    ND_BUCKET_SHIFT = 16,
    ND_FIRST_BUCKET = (127 - 23) << 7,
    ND_LAST_BUCKET = 127 << 7,
};

/* A dynamic book cuts each decade from 1e-7 to 1 into equal cells, twice as many as in the decade
 * below, and holds their centres, 0 and 1. It has no pointers, so a copy works on any device. */
typedef struct __attribute__((aligned(16))) {
    float values[ND_BOOK_SIZE];
    /* A magnitude's rank is how far its code lies above that of zero. */
    float next_rank_from[ND_BOOK_SIZE];
    uint32_t least_ranks[(ND_LAST_BUCKET - ND_FIRST_BUCKET) / 4 + 1]; /* a byte for each bucket */
    int code_of_zero;
} nd_dynamic_book;

/* Two of them, for good: the signed book, then the unsigned one. */
const nd_dynamic_book *nd_dynamic_books(void);

/* A card loads the byte, but a processor's vectors gather only words. */
ND_MATH int nd_least_rank(const nd_dynamic_book *book, int bucket)
{
#ifdef __CUDA_ARCH__
    return ((const uint8_t *)book->least_ranks)[bucket];
#else
    return (int)(book->least_ranks[bucket >> 2] >> (bucket & 3) * 8 & 0xff);
#endif
}

/* nd_nearest_code in two look-ups. NaN gets the code of zero. */
ND_MATH int nd_nearest_dynamic(const nd_dynamic_book *book, float z)
{
    const float raised = fabsf(z) > 0x1p-23f ? fabsf(z) : 0x1p-23f;
    const float size = raised < 1 ? raised : 1;
    const int bucket = (int)(nd_f32_bits(size) >> ND_BUCKET_SHIFT) - ND_FIRST_BUCKET;
    int rank = nd_least_rank(book, bucket);
    rank += size >= book->next_rank_from[rank];
    /* Negative values mirror positive ones as far as the book goes, and so do their ties. */
    const int code = book->code_of_zero + (z < 0 ? -rank : rank);
    return ND_MAX(code, 0);
}

ND_END_C
