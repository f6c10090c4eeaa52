/* Arrays on the back end under test, each with a copy on the host and a guard zone after it. */
#pragma once

#include "common/element.h"
#include "kernels/device/device.h"
#include "tests/support/check.h"
#include "tests/support/environment.h"
#include "tests/support/random.h"

extern nd_device *rig_device;
extern nd_stream *rig_stream;
int rig_start(void **state);
int rig_stop(void **state);
void *zeroed(int64_t count, size_t size);

typedef struct {
    nd_dtype dtype;
    int64_t count;
    void *host, *device;
} array;

/* With every bit set, which is NaN or the largest index. */
array array_open(nd_dtype dtype, int64_t count);
void array_close(array *a);
void array_clear(array *a);
/* Returns where the array is on the device. */
void *array_send(const array *a);
/* The guard zone must come back unchanged. */
void array_fetch(array *a);
void assert_untouched(const array *a);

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

/* A count that 32-bit offsets cannot reach. Skips the test unless the device should be given it. */
int64_t huge_count_or_skip(int bytes_an_element);
/* On the device alone. */
void *device_filled(int64_t bytes, uint8_t byte);
void copy_and_wait(void *to, const void *from, size_t bytes);
