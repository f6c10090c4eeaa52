#include "kernels/device/thread_pool.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>

/* In nanoseconds: the least work that repays waking the workers, and what one takes at a time. */
#define WAKING_COST 1e6
#define GRAIN_COST 20e3

typedef struct {
    const nd_stream *stream;
    nd_piece *piece; /* NULL stops the workers */
    const void *job;
    int64_t end, grain;
} loop;

struct nd_thread_pool {
    int workers; /* the thread that brings a loop joins them */
    pthread_t primary;
    atomic_bool busy;
    loop current; /* written by the thread that set busy */
    _Atomic int64_t next;
    sem_t sent, done;
};

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore)) /* only a signal makes it fail */
        continue;
}

static void run_pieces(nd_thread_pool *pool)
{
    const loop work = pool->current;
    for (int64_t first; (first = atomic_fetch_add(&pool->next, work.grain)) < work.end;) {
        for (int64_t i = first; i < ND_MIN(first + work.grain, work.end); i++) {
            if (nd_stream_is_cancelled(work.stream)) return;
            work.piece(work.job, i);
        }
    }
}

/* The region lasts as long as the pool. Between regions OpenMP's threads would spin for
 * milliseconds, on the cores that the reply and its reader need. */
static void *run_workers(void *context)
{
    nd_thread_pool *pool = context;
#pragma omp parallel num_threads(pool->workers)
    for (await(&pool->sent); pool->current.piece; await(&pool->sent)) {
        run_pieces(pool);
        sem_post(&pool->done);
    }
    return NULL;
}

static void wake_workers(nd_thread_pool *pool)
{
    for (int i = 0; i < pool->workers; i++)
        sem_post(&pool->sent);
}

static bool try_in_parallel(nd_thread_pool *pool, loop work, int64_t first)
{
    if (!pool || pool->busy || atomic_exchange(&pool->busy, true)) return false;
    pool->current = work;
    pool->next = first;
    wake_workers(pool);
    run_pieces(pool);
    for (int i = 0; i < pool->workers; i++)
        await(&pool->done);
    pool->busy = false;
    return true;
}

nd_status nd_parallel_for(const nd_stream *stream, int64_t count, double cost, nd_piece *piece,
                          const void *job)
{
    const loop work = {stream, piece, job, count, 1 + (int64_t)(GRAIN_COST / (1 + cost))};
    for (int64_t i = 0; i < count && !nd_stream_is_cancelled(stream); i++) {
        const bool pays = count - i > 1 && (double)(count - i) * cost >= WAKING_COST;
        if (pays && try_in_parallel(stream->device->thread_pool, work, i)) break;
        piece(job, i);
    }
    return nd_stream_check_cancelled(stream);
}

typedef struct {
    nd_chunk_piece *chunk;
    const void *job;
    int64_t count, length;
} chunked_loop;

static void run_chunk(const void *context, int64_t index)
{
    const chunked_loop *work = context;
    work->chunk(work->job, index * work->length, ND_MIN((index + 1) * work->length, work->count));
}

nd_status nd_parallel_chunks(const nd_stream *stream, int64_t count, int64_t length, double cost,
                             nd_chunk_piece *chunk, const void *job)
{
    return nd_parallel_for(stream, nd_ceil_div(count, length), cost * (double)length, run_chunk,
                           &(chunked_loop){chunk, job, count, length});
}

static void nothing(const void *job, int64_t index)
{
    (void)job, (void)index;
}

nd_status nd_thread_pool_start(int size, nd_thread_pool **out)
{
    nd_thread_pool *pool = calloc(1, sizeof *pool);
    if (!pool) return nd_no_host_memory();
    pool->workers = size - 1;
    sem_init(&pool->sent, 0, 0);
    sem_init(&pool->done, 0, 0);
    if (pool->workers > 0 && pthread_create(&pool->primary, NULL, run_workers, pool)) {
        free(pool);
        return nd_fail(ND_UNAVAILABLE, "no thread can be started");
    }
    /* An empty loop returns once the threads are there. */
    try_in_parallel(pool, (loop){.piece = nothing, .grain = 1}, 0);
    *out = pool;
    return nd_ok();
}

void nd_thread_pool_stop(nd_thread_pool *pool)
{
    pool->current.piece = NULL;
    wake_workers(pool);
    if (pool->workers > 0) pthread_join(pool->primary, NULL);
    free(pool);
}
