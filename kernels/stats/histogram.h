/* Adds values into the cells of a matrix, with a result that does not depend on their order.
 *
 * Integer addition is associative, so the sums are taken in fixed point, in three passes:
 *
 *   scale   finds the largest magnitude among each cell's entries.
 *   add     cuts each entry into two integers, in units that its cell's scale sets, and sums those.
 *   finish  rounds the sums, with what the cell held, to f32.
 *
 * Each integer has as many bits as the count of entries leaves free in 62. So up to 2^32 entries
 * keep 60 bits below their cell's largest, which is more than a sum in f64 would. */
#pragma once

#include "kernels/common/keys.h"

typedef struct {
    int64_t high, low;
} nd_fixed;

typedef struct {
    nd_dtype dtype; /* any integer type */
    const void *data;
    int64_t bound;
    uint64_t *first_bad; /* lowered to the first index that is negative or not below bound */
} nd_axis;

typedef struct {
    int64_t count; /* of entries; above 0 */
    int bits;      /* nd_fixed_bits(count) */
    nd_axis rows, columns;
    nd_dtype dtype; /* of values: f32, f16 or bf16 */
    const void *values;

    /* One for each cell. */
    uint32_t *scales; /* the bits of a magnitude; zeroed */
    nd_fixed *sums;   /* zeroed */
    float *cells;     /* added to */
} nd_histogram_task;

typedef struct {
    bool bad_row, bad_column;
    int64_t cell; /* -1 if either index is bad */
    float value;
} nd_histogram_entry;

enum { ND_INFINITE_SCALE = 0x7f800000 }; /* those above it are NaN */

ND_MATH int nd_fixed_bits(int64_t count)
{
    int bits = 62;
    for (int64_t rest = count - 1; rest > 0; rest /= 2)
        bits--;
    return bits;
}

/* Every pass checks the indices that it reads, since they may lie in mapped memory. */
ND_MATH nd_histogram_entry nd_read_entry(const nd_histogram_task *task, int64_t i)
{
    const int64_t row = nd_load_integer(task->rows.dtype, task->rows.data, i);
    const int64_t column = nd_load_integer(task->columns.dtype, task->columns.data, i);
    nd_histogram_entry entry = {(uint64_t)row >= (uint64_t)task->rows.bound,
                                (uint64_t)column >= (uint64_t)task->columns.bound, -1,
                                nd_load_f32(task->dtype, task->values, i)};
    if (!entry.bad_row && !entry.bad_column) entry.cell = row * task->columns.bound + column;
    return entry;
}

ND_MATH double nd_power_of_two(int exponent)
{
    const uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double power;
    memcpy(&power, &bits, sizeof power);
    return power;
}

/* The exponent of the unit of high. No magnitude up to the scale reaches 2^bits such units. */
ND_MATH int nd_unit_exponent(uint32_t scale, int bits)
{
    return (int)(scale >> 23) - 126 - bits;
}

/* In a cell whose scale is not finite, the two integers count infinities of either sign. */
ND_MATH nd_fixed nd_to_fixed(float value, uint32_t scale, int bits)
{
    nd_fixed fixed = {value == INFINITY, value == -INFINITY};
    /* A value is above its scale only if it has been rewritten since the first pass. */
    if (scale >= ND_INFINITE_SCALE || (uint32_t)nd_size_bits(value) > scale) return fixed;
    const double units = value * nd_power_of_two(-nd_unit_exponent(scale, bits));
    fixed.high = (int64_t)units;
    fixed.low = (int64_t)((units - (double)fixed.high) * nd_power_of_two(bits));
    return fixed;
}

/* Its products are by powers of two, so it does not matter whether they are fused with the sums. */
ND_MATH double nd_from_fixed(nd_fixed sum, uint32_t scale, int bits)
{
    if (scale > ND_INFINITE_SCALE) return NAN;
    if (scale == ND_INFINITE_SCALE) return !sum.low ? INFINITY : sum.high ? NAN : -INFINITY;
    const double units = (double)sum.high + (double)sum.low * nd_power_of_two(-bits);
    return units * nd_power_of_two(nd_unit_exponent(scale, bits));
}

ND_MATH void nd_finish_cell(const nd_histogram_task *task, int64_t cell)
{
    const uint32_t scale = task->scales[cell];
    if (!scale) return;
    const double added = nd_from_fixed(task->sums[cell], scale, task->bits);
    task->cells[cell] = (float)(task->cells[cell] + added);
}
