/* The back end under test, for programs that call kernels directly, and plain memory on it. */
#pragma once

#include "common/element.h"
#include "kernels/device/device.h"
#include "tests/support/check.h"
#include "tests/support/environment.h"

extern nd_device *rig_device;
extern nd_stream *rig_stream;

/* A group's set-up and tear-down, which open and close the device and the stream above. */
int rig_start(void **state);
int rig_start_with_cholesky(void **state);
int rig_stop(void **state);

/* Host memory, which the caller frees. It is never NULL. */
void *zeroed(int64_t count, size_t size);

/* Device memory without a guard zone or a copy on the host, for arrays too large for those. */
void *device_filled(size_t bytes, uint8_t byte);
void device_free(void *memory);
double device_element(nd_dtype dtype, const void *memory, int64_t i);
void copy_and_wait(void *to, const void *from, size_t bytes);

/* A count that 32-bit offsets cannot reach. Skips the test unless the device should be given it. */
int64_t huge_count_or_skip(int bytes_an_element);
