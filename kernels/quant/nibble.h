/* The four-bit formats, NF4 and FP4: what each code stands for, and the way back to the code.
 * Two codes share a byte, the earlier element's in the high half. */
#pragma once

#include "common/element.h"

enum { ND_NIBBLE_VALUES = 16, ND_FP4_SIGN = 8 };

/* The tables are local because a card cannot read the host's. There, a code that is not known
 * when compiling costs a load: hot loops keep the sixteen values in registers or shared memory. */
ND_MATH float nd_nf4_value(int code)
{
    // clang-format off
    static const float values[ND_NIBBLE_VALUES] = {
        -1.0f,                 -0.6961928009986877f,  -0.5250730514526367f,  -0.39491748809814453f,
        -0.28444138169288635f, -0.18477343022823334f, -0.09105003625154495f, 0.0f,
        0.07958029955625534f,  0.16093020141124725f,  0.24611230194568634f,  0.33791524171829224f,
        0.44070982933044434f,  0.5626170039176941f,   0.7229568362236023f,   1.0f};
    // clang-format on
    return values[code];
}

ND_MATH float nd_fp4_value(int code)
{
    // clang-format off
    static const float values[ND_NIBBLE_VALUES] = {
        0, 1.0f / 192,  2.0f / 3,  1,  1.0f / 3,  0.5f,  1.0f / 6,  0.25f,
        0, -1.0f / 192, -2.0f / 3, -1, -1.0f / 3, -0.5f, -1.0f / 6, -0.25f};
    // clang-format on
    return values[code];
}

ND_MATH int nd_nibble_at(const uint8_t *codes, int64_t i)
{
    return i % 2 ? codes[i / 2] & 15 : codes[i / 2] >> 4;
}

/* An NF4 code is the number of these 15 borders that lie strictly below the element. */
ND_MATH float nd_nf4_border(int i)
{
    return (nd_nf4_value(i) + nd_nf4_value(i + 1)) * 0.5f;
}

/* In FP4, the number of these 7 borders strictly below an element's magnitude is its rank. They
 * are the format's own roundings of the midpoints. */
ND_MATH float nd_fp4_border(int i)
{
    static const float borders[] = {0.00260417f, 0.0859375f, 0.20833333f, 0.29166667f,
                                    0.4166667f,  0.583333f,  0.8333333f};
    return borders[i];
}

ND_MATH int nd_fp4_code(int rank, bool negative)
{
    const uint32_t code_of_rank = 0x32547610; /* a digit for each, from the right */
    return (int)(code_of_rank >> 4 * rank & 7) | (negative ? ND_FP4_SIGN : 0);
}
