/* How state is kept in 8 bits, for both back ends.
 *
 * A block, which for static state is the whole array, has a code for each element and one scale.
 * bitsandbytes rounds to the nearest entry of a dynamic book. That goes wrong in two ways.
 *
 *   Range.   A step divides by the root of a square, so the least one in a block matters as much as
 *            the largest, but a book reaches only seven decades and its last ones are coarse. So a
 *            block whose squares lie far apart is wide: its codes are small floats, with as many
 *            exponent bits as it takes. A negative scale marks it.
 *   Stalls.  A slow average changes by less than half the gap between two codes, so it would never
 *            leave its code. So its rounding is dithered, and is right on average.
 *
 * Both take time to go wrong, so the first steps of ordinary gradients give bitsandbytes' codes. */
#pragma once

#include "kernels/optim/first_order/rules.h"
#include "kernels/quant/book.h"

/* One tensor's constants for one step. */
typedef struct {
    bool early;       /* each step still changes an average by a large share, so nothing stalls */
    uint32_t phase;   /* of the dither */
    float reach;      /* a block is wide if its least square is under this share of its largest */
    float negligible; /* a square below it vanishes beside eps; never subnormal */
} nd_coding;

static inline nd_coding nd_coding_of(const nd_coefficients *c, int64_t step)
{
    const bool early = step <= 10;
    const float root = c->eps / c->unbias_root / 4;
    /* A square of one or two gradients is often tiny by chance, and little is lost if it rounds to
     * zero. Then a book serves to its last entry, and later while its gaps are under a third. */
    const float reach = step <= 2 ? 0 : early ? 0x1p-21f : 0x1p-10f;
    /* The phase advances by the golden ratio. Such a sequence covers its range more evenly than
     * random numbers do, so a steady drift crosses each gap about on time. */
    const nd_coding coding = {early, (uint32_t)step * 0x9e3779b9u, reach,
                              fmaxf(root * root, FLT_MIN)};
    return coding;
}

/* A fraction of 2^32. Another irrational stride sets the elements apart. An element's arrays share
 * its dither, so that a mean and its square tend to err together. */
ND_MATH uint32_t nd_dither(uint32_t phase, uint32_t element)
{
    return phase + element * 0xc13fa9a9u;
}

/* ---- Blocks that use a book ---- */

/* The signed book has no -1. Stored as the book's first entry at every step, the largest negative
 * average would lose 0.7% each time, so the scale is raised until that entry is exact. The scale
 * stays finite, or state that has overflowed would turn the zeros beside it into NaN. */
ND_MATH float nd_book_scale(const nd_coding *coding, nd_role role, float absmax)
{
    const float scale = role == ND_ROLE_SQUARE || coding->early ? absmax : absmax / 0.99296875f;
    return ND_MIN(scale, FLT_MAX);
}

ND_MATH float nd_decode_by_book(const nd_dynamic_book *book, int code, float scale)
{
    return book->values[code] * scale;
}

ND_MATH bool nd_is_dithered(const nd_coding *coding, nd_role role)
{
    return !coding->early && (role == ND_ROLE_SQUARE || role == ND_ROLE_SLOW_MEAN);
}

/* A subnormal scale may have no reciprocal. */
ND_MATH float nd_inverse_scale(float scale)
{
    return 1 / ND_MAX(scale, FLT_MIN);
}

/* ---- Wide blocks ---- */

/* The scale of a wide block is -2^e * (1 + f / 8). Its codes have f fraction bits, and 2^e is the
 * least of them that is not subnormal. A square's code has no sign; a mean's counts from 127. */
typedef struct {
    uint32_t base; /* the bits of 2^e */
    int shift;     /* how many of f32's fraction bits a code lacks */
    int code_of_zero, top_rank;
} nd_wide_format;

enum { ND_EXPONENT_MASK = 0x7f800000, ND_FRACTION_BITS = 23, ND_WIDE_FRACTION_AT = 20 };
#define ND_MOST_WIDE 0x1p126f

ND_MATH bool nd_is_wide(nd_role role, float scale)
{
    return role != ND_ROLE_MOMENTUM && scale < 0;
}

ND_MATH int nd_top_wide_rank(nd_role role)
{
    return role == ND_ROLE_SQUARE ? ND_BOOK_SIZE - 1 : ND_SIGNED_CODE_OF_ZERO;
}

ND_MATH nd_wide_format nd_wide_format_of(nd_role role, float scale)
{
    const uint32_t bits = nd_f32_bits(scale);
    const nd_wide_format format = {
        bits & ND_EXPONENT_MASK, ND_FRACTION_BITS - (int)(bits >> ND_WIDE_FRACTION_AT & 7),
        role == ND_ROLE_SQUARE ? ND_UNSIGNED_CODE_OF_ZERO : ND_SIGNED_CODE_OF_ZERO,
        nd_top_wide_rank(role)};
    return format;
}

/* A rank is how far a code lies from that of zero. This one has all of f32's fraction bits. The sum
 * moves subnormal sizes into the octave above 2^e, and all others up by an octave. */
ND_MATH uint32_t nd_fine_rank(uint32_t base, float size)
{
    const float capped = ND_MIN(size, ND_MOST_WIDE);
    return nd_f32_bits(capped + ND_MAX(capped, nd_f32_from_bits(base))) - base;
}

/* The finest format that reaches from least to most. If none does, the low end gives way. */
ND_MATH float nd_wide_scale(nd_role role, float least, float most)
{
    const int top = nd_top_wide_rank(role);
    const int32_t reached = (int32_t)nd_f32_bits(most) - ((top - 2) << ND_FRACTION_BITS);
    const uint32_t base = ND_MAX((int32_t)nd_f32_bits(least), reached) & ND_EXPONENT_MASK;
    const uint32_t span = nd_fine_rank(base, most);
    uint32_t fraction_bits = 0;
    for (int bits = 1; bits < 8; bits++)
        fraction_bits += span <= (uint32_t)top << (ND_FRACTION_BITS - bits);
    return -nd_f32_from_bits(base | fraction_bits << ND_WIDE_FRACTION_AT);
}

ND_MATH float nd_decode_wide(nd_wide_format format, int code)
{
    const int rank = code - format.code_of_zero;
    const float raised =
        nd_f32_from_bits(format.base + ((uint32_t)(rank < 0 ? -rank : rank) << format.shift));
    const float subnormal = raised - nd_f32_from_bits(format.base), normal = raised * 0.5f;
    const float size = ND_MIN(subnormal, normal);
    return rank < 0 ? -size : size;
}

/* NaN gets the code of zero. A positive square does not, or its element would forget its means. */
ND_MATH int nd_encode_wide(nd_wide_format format, nd_role role, float x, uint32_t dither)
{
    const uint32_t fine = nd_fine_rank(format.base, fabsf(x) > 0 ? fabsf(x) : 0);
    const int rounded = (int)((fine + (dither >> (32 - format.shift))) >> format.shift);
    const int least = (role == ND_ROLE_SQUARE) & (x > 0);
    const int rank = ND_MIN(ND_MAX(rounded, least), format.top_rank);
    return format.code_of_zero + (x < 0 && role != ND_ROLE_SQUARE ? -rank : rank);
}

/* ---- Choosing between the two ---- */

/* Grows as a positive square shrinks, and is 0 for 0, so that a maximum passes over zeros. */
ND_MATH uint32_t nd_smallness(float square)
{
    return 0u - nd_f32_bits(square);
}

/* smallness is the greatest among the block's squares, whatever the role. A mean counts only beside
 * the root of its square, so it needs no finer codes than a share of the least root. A slow mean
 * remembers its errors for longer, so its share is smaller. */
ND_MATH float nd_choose_scale(const nd_coding *coding, nd_role role, float absmax,
                              uint32_t smallness)
{
    const float found = nd_f32_from_bits(0u - smallness);
    const float least = found > coding->negligible ? found : coding->negligible;
    if (role == ND_ROLE_SQUARE && least < coding->reach * absmax)
        return nd_wide_scale(role, least, absmax);
    if (nd_is_mean(role) && 64 * least < coding->reach * absmax * absmax)
        return nd_wide_scale(role, sqrtf(least) / (role == ND_ROLE_MEAN ? 8 : 256), absmax);
    return nd_book_scale(coding, role, absmax);
}
