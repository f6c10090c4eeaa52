/* Operands are widened to 16 bits a slice at a time, for which compilers have vector
 * multiply-adds on every processor. */
#include "kernels/int8/cpu/stages.h"

#include "kernels/common/cpu/vectors.h"

enum { SLICE = 512, VECTOR = 32, GROUP = 4 };

/* Padded with zeros to whole groups of lines, and each line to whole vectors. */
typedef struct {
    _Alignas(64) int16_t lines[ND_INT8_SIDE][SLICE];
} slice;

static void widen(nd_int8_lines from, int start, int length, slice *restrict to)
{
    const int padded = (int)nd_round_up(length, VECTOR);
    for (int i = 0; i < from.count; i++) {
        for (int k = 0; k < length; k++)
            to->lines[i][k] = (int16_t)from.data[i * from.pitch + start + k];
        memset(to->lines[i] + length, 0, (padded - length) * sizeof(int16_t));
    }
    for (int i = from.count; i % GROUP; i++)
        memset(to->lines[i], 0, padded * sizeof(int16_t));
}

/* height is a constant up to GROUP, so that the sums stay in registers. */
static inline void add_block(const slice *a, const slice *b, int vectors, int row, int height,
                             int column, nd_int8_sums *sums)
{
    int32_t block[GROUP][GROUP] = {{0}};
    for (int k = 0; k < vectors * VECTOR; k++) {
#pragma GCC unroll 4
        for (int r = 0; r < height; r++)
#pragma GCC unroll 4
            for (int c = 0; c < GROUP; c++)
                block[r][c] += a->lines[row + r][k] * b->lines[column + c][k];
    }
#pragma GCC unroll 4
    for (int r = 0; r < height; r++)
#pragma GCC unroll 4
        for (int c = 0; c < GROUP; c++)
            sums->at[row + r][column + c] += block[r][c];
}

ND_PER_LEVEL void nd_int8_portable_dots(nd_int8_lines left, nd_int8_lines right, int depth,
                                        nd_int8_sums *sums)
{
    slice a, b;
    for (int start = 0; start < depth; start += SLICE) {
        const int length = ND_MIN(depth - start, SLICE);
        const int vectors = (int)nd_ceil_div(length, VECTOR);
        widen(left, start, length, &a);
        widen(right, start, length, &b);
        int row = 0;
        for (; row + GROUP <= left.count; row += GROUP)
            for (int column = 0; column < right.count; column += GROUP)
                add_block(&a, &b, vectors, row, GROUP, column, sums);
        for (; row < left.count; row++)
            for (int column = 0; column < right.count; column += GROUP)
                add_block(&a, &b, vectors, row, 1, column, sums);
    }
}
