/* Parallel loops for the CPU back end, which can be cancelled between their pieces.
 *
 * The thread pool is the only OpenMP parallel region. OpenMP keeps a team for every thread that
 * ever opened one, and ends the process if it cannot start another; so the CPU device has one pool,
 * with a primary thread of its own, started before any request. */
#pragma once

#include "kernels/device/device.h"

/* One iteration of a loop. It should take a few milliseconds at most. One that can take longer
 * returns early when nd_stream_is_cancelled, and its loop then fails for it. */
typedef void nd_piece(const void *job, int64_t index);

/* The job of such a piece, or of one with a loop of its own. */
typedef struct {
    const nd_stream *stream;
    const void *task;
} nd_stream_job;

/* Calls piece(job, i) for each i below count, in any order, and returns when none is running. It
 * fails only if the stream is cancelled, and any of the pieces may then have been left out.
 *
 * cost is one piece's, in rough nanoseconds. Little work stays on the calling thread, and so does
 * any work for as long as another loop has the pool. So loops may nest. */
__attribute__((warn_unused_result)) nd_status nd_parallel_for(const nd_stream *stream,
                                                              int64_t count, double cost,
                                                              nd_piece *piece, const void *job);

/* The same for count items of so much cost each, in chunks of length items. */
typedef void nd_chunk_piece(const void *job, int64_t begin, int64_t end);
__attribute__((warn_unused_result)) nd_status nd_parallel_chunks(const nd_stream *stream,
                                                                 int64_t count, int64_t length,
                                                                 double cost, nd_chunk_piece *chunk,
                                                                 const void *job);

/* For pieces of work that share a minimum, of any integer type. */
#define ND_LOWER_ATOMICALLY(least, value)                                                          \
    do {                                                                                           \
        __typeof__(*(least)) offered_ = (value), seen_ = __atomic_load_n(least, __ATOMIC_RELAXED); \
        while (offered_ < seen_ &&                                                                 \
               !__atomic_compare_exchange_n(least, &seen_, offered_, true, __ATOMIC_RELAXED,       \
                                            __ATOMIC_RELAXED))                                     \
            continue;                                                                              \
    } while (0)

/* For iteration i of a serial loop: now and then, returns the failure of a cancelled stream. */
#define ND_POLL_CANCELLED(stream, i)                                                               \
    do {                                                                                           \
        if ((i) % 65536 == 0 && nd_stream_is_cancelled(stream))                                    \
            return nd_stream_check_cancelled(stream);                                              \
    } while (0)

/* size counts the thread that calls nd_parallel_for. */
nd_status nd_thread_pool_start(int size, nd_thread_pool **out);
void nd_thread_pool_stop(nd_thread_pool *pool);
