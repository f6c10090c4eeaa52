/* Runs numbered tasks on threads that last only as long as they do, so that the library leaves no
 * thread behind for a fork to lose. */
#pragma once

#include "clients/c/request.h"

/* The caller's thread is number 0. A task that makes requests uses the connection of that number.
 */
typedef numd_status (*nd_task)(void *context, int thread, uint64_t index);

/* The client whose progress callback is to hear of a meter while the caller's thread waits. */
typedef struct {
    const numd_client *client;
    nd_meter *meter;
} nd_reporter;

/* Starts the tasks in order. After a failure no further task starts, but those under way run to
 * their end, so that the daemon holds nothing for them once this returns the first failure.
 * reporter may be NULL. A task that has others beside it gets no further threads from this. */
numd_status nd_parallel_run(int threads, uint64_t count, nd_task task, void *context,
                            const nd_reporter *reporter);

/* Does what memcpy does, on up to so many threads. One core moves a fraction of what the memory
 * can, and far less into pages that it must fault in. */
void nd_parallel_copy(int threads, void *dst, const void *src, uint64_t bytes);
