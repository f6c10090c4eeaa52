/* The three passes of plan.h on the CPU. Each is an nd_piece that takes the plan and a chunk. */
#pragma once

#include "kernels/device/thread_pool.h"
#include "kernels/optim/first_order/average.h"

typedef struct {
    nd_piece *measure, *dry_run, *apply;
} nd_chunk_passes;

extern const nd_chunk_passes nd_passes;

nd_status nd_average_on_cpu(nd_stream *stream, const nd_average_task *task);
