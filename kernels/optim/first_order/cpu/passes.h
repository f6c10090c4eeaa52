/* The three passes of plan.h on the CPU. Each is an nd_piece that takes the plan and a chunk. */
#pragma once

#include "kernels/device/thread_pool.h"

typedef struct {
    nd_piece *measure, *dry_run, *apply;
} nd_chunk_passes;

extern const nd_chunk_passes nd_passes;
