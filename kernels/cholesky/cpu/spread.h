/* Independent pieces of work, shared among the host's cores when that pays. */
#pragma once

#include "kernels/device/device.h"

typedef void nd_piece(const void *job, int64_t index);

/* Calls piece(job, i) for each i below count, in any order, and returns when all are done.
 * cost is one piece's, in rough nanoseconds. Little work stays on the calling thread, and so does
 * a call from within a piece that is itself one of a team's. */
void nd_spread(const nd_device *device, int64_t count, double cost, nd_piece *piece,
               const void *job);
