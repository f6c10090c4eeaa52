/* Arrays on the back end under test, each with a copy on the host and a guard zone after it. */
#pragma once

#include "tests/support/rig.h"

/* A run of these bytes is NaN, which spreads if it is read, or else the largest index. */
enum { NAN_BYTE = 0xff };

typedef struct {
    nd_dtype dtype;
    int64_t count;
    bool pinned;    /* the device's copy is in pinned host memory */
    uint8_t poison; /* fills the guard zone, and at first the elements too */
    void *host, *device;
} array;

/* Both copies start full of NAN_BYTE. An empty array has a guard zone too. */
array array_open(nd_dtype dtype, int64_t count);
/* The same, but an empty array stands for one that is absent: both its pointers are NULL. */
array array_or_none(nd_dtype dtype, int64_t count, bool pinned);
/* Work that uses the array must have been waited for, as fetching it does. */
void array_close(array *a);

size_t array_bytes(const array *a);
/* Zeroes the host's copy. */
void array_clear(array *a);
/* Returns where the array is on the device. */
void *array_send(const array *a);
/* Both fail the test if the guard zone has been written. */
void array_fetch(array *a);
void assert_untouched(const array *a);
/* Adds the host's copy to a hash, which may start from 0. */
uint64_t array_digest(uint64_t digest, const array *a);

/* These two serve threads with streams of their own, which may not use cmocka's assertions. The
 * first sets a->device from the other fields, and makes no copy on the host. */
nd_status array_reserve(nd_stream *stream, array *a);
nd_status array_check_guard(nd_stream *stream, const array *a);
