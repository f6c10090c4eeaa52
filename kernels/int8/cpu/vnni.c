/* AVX-512 VNNI multiplies 64 pairs of bytes at once, but one side must be unsigned. So 128 is added
 * to b, and 128 times the sum of a's line is taken off again. Sums may wrap on the way. */
#include "kernels/int8/cpu/stages.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VNNI __attribute__((target("avx512f,avx512bw,avx512vnni")))
#define INLINE_VNNI VNNI __attribute__((always_inline)) static inline

enum { VECTOR = 64, GROUP = 4 };

/* Sums kept as __m512i, whose lanes are 64 bits, make GCC copy each one at every step. */
typedef int32_t lanes __attribute__((vector_size(VECTOR)));

static __mmask64 first_bytes(int count)
{
    return count >= VECTOR ? UINT64_MAX : ((uint64_t)1 << count) - 1;
}

VNNI static int32_t excess_of(const int8_t *line, int depth)
{
    __m512i sum = _mm512_setzero_si512();
    for (int k = 0; k < depth; k += VECTOR)
        sum = _mm512_dpbusd_epi32(sum, _mm512_set1_epi8(1),
                                  _mm512_maskz_loadu_epi8(first_bytes(depth - k), line + k));
    return 128 * _mm512_reduce_add_epi32(sum);
}

INLINE_VNNI __m512i interleave_sums(lanes first, lanes second)
{
    return _mm512_add_epi32(_mm512_unpacklo_epi32((__m512i)first, (__m512i)second),
                            _mm512_unpackhi_epi32((__m512i)first, (__m512i)second));
}

/* The sum of the lanes of each of four vectors. */
INLINE_VNNI __m128i totals(const lanes v[GROUP])
{
    const __m512i low = interleave_sums(v[0], v[1]), high = interleave_sums(v[2], v[3]);
    const __m512i all =
        _mm512_add_epi32(_mm512_unpacklo_epi64(low, high), _mm512_unpackhi_epi64(low, high));
    const __m256i half =
        _mm256_add_epi32(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64(all, 1));
    return _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
}

INLINE_VNNI void add_vectors(const int8_t *a, int64_t pitch, int height,
                             const int8_t *const b[GROUP], int k, __mmask64 mask,
                             lanes block[GROUP][GROUP])
{
    __m512i raised[GROUP];
#pragma GCC unroll 4
    for (int c = 0; c < GROUP; c++) {
        raised[c] =
            _mm512_xor_si512(_mm512_maskz_loadu_epi8(mask, b[c] + k), _mm512_set1_epi8(-128));
    }
#pragma GCC unroll 4
    for (int r = 0; r < height; r++) {
        const __m512i left = _mm512_maskz_loadu_epi8(mask, a + r * pitch + k);
#pragma GCC unroll 4
        for (int c = 0; c < GROUP; c++) {
            block[r][c] = (lanes)_mm512_dpbusd_epi32((__m512i)block[r][c], raised[c], left);
        }
    }
}

/* height is a constant up to GROUP, so that the sums stay in registers. */
INLINE_VNNI void add_rows(nd_int8_lines a, int row, int height, nd_int8_lines b, int depth,
                          nd_int8_sums *sums)
{
    const int8_t *left = a.data + row * a.pitch;
    int32_t excess[GROUP];
    for (int r = 0; r < height; r++)
        excess[r] = excess_of(left + r * a.pitch, depth);
    for (int column = 0; column < b.count; column += GROUP) {
        const int8_t *right[GROUP];
        for (int c = 0; c < GROUP; c++)
            right[c] = b.data + ND_MIN(column + c, b.count - 1) * b.pitch;
        lanes block[GROUP][GROUP] = {0};
        int k = 0;
        for (; k + VECTOR <= depth; k += VECTOR)
            add_vectors(left, a.pitch, height, right, k, UINT64_MAX, block);
        if (k < depth) add_vectors(left, a.pitch, height, right, k, first_bytes(depth - k), block);
#pragma GCC unroll 4
        for (int r = 0; r < height; r++) {
            __m128i *four = (__m128i *)&sums->at[row + r][column];
            const __m128i added = _mm_sub_epi32(totals(block[r]), _mm_set1_epi32(excess[r]));
            _mm_storeu_si128(four, _mm_add_epi32(_mm_loadu_si128(four), added));
        }
    }
}

VNNI static void vnni_dots(nd_int8_lines a, nd_int8_lines b, int depth, nd_int8_sums *sums)
{
    int row = 0;
    for (; row + GROUP <= a.count; row += GROUP)
        add_rows(a, row, GROUP, b, depth, sums);
    for (; row < a.count; row++)
        add_rows(a, row, 1, b, depth, sums);
}
#endif

nd_int8_dots *nd_int8_best_dots(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
        return vnni_dots;
#endif
    return nd_int8_portable_dots;
}
