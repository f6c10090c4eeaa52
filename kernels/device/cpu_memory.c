#include "kernels/device/cpu_memory.h"

#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/parse.h"

/* A large block is a mapping of its own. Once freed it is kept here, for any thread to use. A small
 * one stays in its thread's arena, which needs no lock that all threads share. */
#define LEAST_LARGE_BLOCK (512 * ND_KIB)
/* Kept and live blocks together exceed the most that were ever live by no more than this. */
#define LARGE_SURPLUS (32 * ND_MIB)
/* A thread that has freed this much more than it has taken gives the pages of further ones back. */
#define SMALL_SURPLUS (2 * ND_MIB)
enum { MOST_KEPT = 64 };

/* It lies in the block itself. */
typedef struct spare {
    size_t bytes;
    double freed_at;
    TAILQ_ENTRY(spare) link;
} spare;

static struct {
    _Atomic uint64_t live, peak, kept; /* in bytes */
    pthread_mutex_t lock;              /* guards the rest, and changes of kept */
    TAILQ_HEAD(, spare) spares;        /* oldest first */
    size_t count;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .spares = TAILQ_HEAD_INITIALIZER(pool.spares)};

static _Thread_local size_t small_surplus;

void nd_malloc_configure(void)
{
    mallopt(M_MMAP_THRESHOLD, LEAST_LARGE_BLOCK);
    mallopt(M_TRIM_THRESHOLD, 2 * LEAST_LARGE_BLOCK);
    /* Small chunks must merge as they are freed. If malloc_trim merges them into the end of a
     * thread's arena instead, it leaves them resident there. */
    mallopt(M_MXFAST, 0);
}

/* Applies to the whole pages within the block. */
static void advise(void *block, size_t bytes, int advice)
{
    const size_t page = (size_t)getpagesize(), lead = -(uintptr_t)block % page;
    if (bytes >= lead + page) madvise((char *)block + lead, (bytes - lead) / page * page, advice);
}

/* Needs the lock held. */
static void unlist(spare *item)
{
    TAILQ_REMOVE(&pool.spares, item, link);
    pool.kept -= item->bytes;
    pool.count--;
}

static bool keeps_too_much(void)
{
    return pool.kept > 0 && pool.live + pool.kept > pool.peak + LARGE_SURPLUS;
}

/* Frees those kept since before that time, and then the oldest while too much is kept. */
static void evict(double before)
{
    for (;;) {
        pthread_mutex_lock(&pool.lock);
        spare *oldest = TAILQ_FIRST(&pool.spares);
        const bool goes =
            oldest && (oldest->freed_at < before || pool.count > MOST_KEPT || keeps_too_much());
        if (goes) unlist(oldest);
        pthread_mutex_unlock(&pool.lock);
        if (!goes) return;
        free(oldest);
    }
}

static void *take_spare(size_t bytes)
{
    spare *found = NULL, *item;
    pthread_mutex_lock(&pool.lock);
    TAILQ_FOREACH (item, &pool.spares, link) /* to the end, since the newest is the warmest */
        if (item->bytes >= bytes && item->bytes - bytes <= bytes / 16) found = item;
    if (found) unlist(found);
    pthread_mutex_unlock(&pool.lock);
    return found;
}

nd_status nd_cpu_memory_alloc(size_t bytes, void **out)
{
    *out = bytes >= LEAST_LARGE_BLOCK ? take_spare(bytes) : NULL;
    if (!*out) {
        if (posix_memalign(out, 256, bytes))
            return nd_fail(ND_OUT_OF_MEMORY, "the host has no room for %s",
                           nd_size_show(bytes).text);
        if (bytes >= 2 * ND_HUGE_PAGE) advise(*out, bytes, MADV_HUGEPAGE);
    }
    bytes = malloc_usable_size(*out);
    if (bytes < LEAST_LARGE_BLOCK) small_surplus -= ND_MIN(small_surplus, bytes);
    const uint64_t live = atomic_fetch_add(&pool.live, bytes) + bytes;
    if (live > pool.peak) pool.peak = live;
    if (keeps_too_much()) evict(0);
    return nd_ok();
}

void nd_cpu_memory_free(void *block)
{
    const size_t bytes = malloc_usable_size(block);
    pool.live -= bytes;
    if (bytes < LEAST_LARGE_BLOCK) {
        if (small_surplus < SMALL_SURPLUS)
            small_surplus += bytes;
        else
            advise(block, bytes, MADV_DONTNEED);
        free(block);
        return;
    }
    spare *item = block;
    *item = (spare){bytes, nd_now()};
    pthread_mutex_lock(&pool.lock);
    TAILQ_INSERT_TAIL(&pool.spares, item, link);
    pool.kept += bytes;
    const bool too_many = ++pool.count > MOST_KEPT;
    pthread_mutex_unlock(&pool.lock);
    if (too_many) evict(0);
}

void nd_cpu_memory_release(double seconds)
{
    evict(nd_now() - seconds);
}
