/* Finds the threshold a bit at a time. Counting vectorizes where a histogram would not, and takes
 * no longer when many magnitudes are equal. */
#include "kernels/sparse/cpu/largest.h"

#include "kernels/common/cpu/vectors.h"
#include "kernels/common/keys.h"

/* So many elements are passed over at once if none of them reaches the threshold. */
enum { STRIDE = 16 };

static int count_from(const float *values, int length, int32_t least)
{
    int count = 0;
    for (int i = 0; i < length; i++)
        count += nd_magnitude_key(values[i]) >= least;
    return count;
}

/* At least kept keys reach the result, and at most kept exceed it. */
static int32_t find_threshold(const float *values, int length, int kept)
{
    int32_t in_use = 0, threshold = 0;
    for (int i = 0; i < length; i++)
        in_use |= nd_magnitude_key(values[i]);
    int reaching = length;
    for (int32_t bit = 1 << 30; bit && reaching > kept; bit >>= 1) {
        const int count = in_use & bit ? count_from(values, length, threshold | bit) : 0;
        if (count < kept) continue;
        threshold |= bit;
        reaching = count;
    }
    return threshold;
}

ND_PER_LEVEL void nd_find_largest(const float *values, int length, int kept, uint16_t *indices)
{
    const int32_t threshold = find_threshold(values, length, kept);
    int ties = kept - count_from(values, length, threshold + 1), entry = 0;
    int32_t least = ties ? threshold : threshold + 1;
    for (int start = 0; start < length && entry < kept; start += STRIDE) {
        if (start + STRIDE <= length && !count_from(values + start, STRIDE, least)) continue;
        for (int i = start; i < ND_MIN(start + STRIDE, length) && entry < kept; i++) {
            const int32_t key = nd_magnitude_key(values[i]);
            indices[entry] = (uint16_t)i;
            entry += key >= least;
            if (key == threshold && --ties == 0) least++;
        }
    }
}
