/* The back end under test, and memory on it. */
#pragma once

#include "kernels/device/device.h"
#include "tests/support/check.h"

/* A group's set-up and tear-down. Each test's state is then the stream. */
int rig_open(void **state);
int rig_close(void **state);

/* A copy of the host's bytes, or uncleared if those are NULL. */
void *rig_array(nd_stream *stream, const void *host, size_t bytes);
void rig_free(nd_stream *stream, void *array);
/* In either direction, and waits. */
void rig_copy(nd_stream *stream, void *dst, const void *src, size_t bytes);
