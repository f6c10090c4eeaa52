/* What the tests of sparse kernels fill their arrays with, and what they compare them with. */
#pragma once

#include "tests/support/array.h"
#include "tests/support/random.h"

static inline float get(const array *a, int64_t i)
{
    return nd_load_f32(a->dtype, a->host, i);
}

static inline void set(array *a, int64_t i, double value)
{
    nd_store_real(a->dtype, a->host, i, value);
}

/* By value, with NaN equal to NaN. */
void assert_same(const char *what, int64_t i, float found, float wanted);

typedef enum { NORMAL, FEW_VALUES, ZEROS, MOSTLY_ZEROS, RISING, MANY_DECADES, FILLINGS } filling;

void array_draw(array *a, filling kind, test_random *random);

/* The indices of the kept largest magnitudes in ascending order, by sorting. */
void sort_out_largest(const float *values, int length, int kept, uint16_t *indices);
