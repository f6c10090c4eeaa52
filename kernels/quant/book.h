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

/* |z|, within the buckets. NaN counts as the least. */
ND_MATH float nd_bucketed_size(float z)
{
    const float raised = fabsf(z) > 0x1p-23f ? fabsf(z) : 0x1p-23f;
    return raised < 1 ? raised : 1;
}

/* Negative values mirror positive ones as far as the book goes. */
ND_MATH int nd_code_of_rank(const nd_dynamic_book *book, float z, int rank)
{
    const int code = book->code_of_zero + (z < 0 ? -rank : rank);
    return ND_MAX(code, 0);
}

/* nd_nearest_code in two look-ups. NaN gets the code of zero. */
ND_MATH int nd_nearest_dynamic(const nd_dynamic_book *book, float z)
{
    const float size = nd_bucketed_size(z);
    const int bucket = (int)(nd_f32_bits(size) >> ND_BUCKET_SHIFT) - ND_FIRST_BUCKET;
    const int rank = nd_least_rank(book, bucket);
    return nd_code_of_rank(book, z, rank + (size >= book->next_rank_from[rank]));
}

/* One of the two codes around z. dither is a fraction of 2^32, and over all of its values the code
 * is worth z on average. NaN gets the code of zero. */
ND_MATH int nd_dithered_dynamic(const nd_dynamic_book *book, float z, uint32_t dither)
{
    /* The code of the nearest edge of a bucket is one of the two. */
    const uint32_t rounded = nd_f32_bits(nd_bucketed_size(z)) + (1u << (ND_BUCKET_SHIFT - 1));
    const int rank = nd_least_rank(book, (int)(rounded >> ND_BUCKET_SHIFT) - ND_FIRST_BUCKET);
    const int one = book->code_of_zero + rank;
    const float past = fabsf(z) - book->values[one];
    const int is_upper = (past < 0) | (one == ND_BOOK_SIZE - 1);
    const float gap = fabsf(book->values[one + 1 - 2 * is_upper] - book->values[one]);
    /* It lies in (0, 1] from the lower code, and so in (-1, 0] from the upper. */
    const float border = (float)(2 - is_upper) - nd_f32_from_bits(nd_f32_bits(1) | dither >> 9);
    return nd_code_of_rank(book, z, rank - is_upper + (past >= border * gap));
}

ND_END_C
