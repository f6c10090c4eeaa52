/* Independent pieces of work, shared among the host's cores when that pays.
 *
 * This holds the only OpenMP parallel region. OpenMP keeps a team for every thread that ever
 * opened one, and ends the process if it cannot start another; so the CPU device has one team, with
 * a leader of its own, started before any request. */
#pragma once

#include "kernels/device/device.h"

typedef void nd_piece(const void *job, int64_t index);

/* Calls piece(job, i) for each i below count, in any order, and returns when all are done.
 * cost is one piece's, in rough nanoseconds. Little work stays on the calling thread, and so does
 * any work for as long as the team is another caller's. */
void nd_spread(const nd_device *device, int64_t count, double cost, nd_piece *piece,
               const void *job);

nd_status nd_team_start(int size, nd_team **out);
void nd_team_stop(nd_team *team);
