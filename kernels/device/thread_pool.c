#include "kernels/device/thread_pool.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>

/* In nanoseconds: the least work that repays waking a team, and one thread's helping of it. */
#define TEAM_COST 1e6
#define HELPING_COST 20e3

typedef struct {
    nd_piece *piece; /* NULL ends the team */
    const void *job;
    int64_t end, helping;
} errand;

struct nd_team {
    int helpers; /* the thread that brings the work joins them */
    pthread_t leader;
    atomic_bool taken;
    errand errand; /* its taker's to write */
    _Atomic int64_t next;
    sem_t sent, done;
};

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore)) /* only a signal makes it fail */
        continue;
}

static void take_helpings(nd_team *team)
{
    const errand e = team->errand;
    for (int64_t first; (first = atomic_fetch_add(&team->next, e.helping)) < e.end;)
        for (int64_t i = first; i < ND_MIN(first + e.helping, e.end); i++)
            e.piece(e.job, i);
}

/* One region for good. Between regions OpenMP's threads would spin for milliseconds, on the cores
 * that the reply and its reader need. */
static void *lead(void *context)
{
    nd_team *team = context;
#pragma omp parallel num_threads(team->helpers)
    for (await(&team->sent); team->errand.piece; await(&team->sent)) {
        take_helpings(team);
        sem_post(&team->done);
    }
    return NULL;
}

static void rouse(nd_team *team)
{
    for (int i = 0; i < team->helpers; i++)
        sem_post(&team->sent);
}

static bool try_to_share(nd_team *team, errand work, int64_t first)
{
    if (team->taken || atomic_exchange(&team->taken, true)) return false;
    team->errand = work;
    team->next = first;
    rouse(team);
    take_helpings(team);
    for (int i = 0; i < team->helpers; i++)
        await(&team->done);
    team->taken = false;
    return true;
}

void nd_spread(const nd_device *device, int64_t count, double cost, nd_piece *piece,
               const void *job)
{
    const int64_t helping = 1 + (int64_t)(HELPING_COST / (1 + cost));
    for (int64_t i = 0; i < count; i++) {
        const bool pays = count - i > 1 && (double)(count - i) * cost >= TEAM_COST;
        if (pays && try_to_share(device->team, (errand){piece, job, count, helping}, i)) return;
        piece(job, i);
    }
}

static void nothing(const void *job, int64_t index)
{
    (void)job, (void)index;
}

nd_status nd_team_start(int size, nd_team **out)
{
    nd_team *team = calloc(1, sizeof *team);
    if (!team) return nd_no_host_memory();
    team->helpers = size - 1;
    sem_init(&team->sent, 0, 0);
    sem_init(&team->done, 0, 0);
    if (team->helpers > 0 && pthread_create(&team->leader, NULL, lead, team)) {
        free(team);
        return nd_fail(ND_UNAVAILABLE, "no thread can be started");
    }
    try_to_share(team, (errand){nothing, NULL, 0, 1}, 0); /* returns once the threads are there */
    *out = team;
    return nd_ok();
}

void nd_team_stop(nd_team *team)
{
    team->errand.piece = NULL;
    rouse(team);
    if (team->helpers > 0) pthread_join(team->leader, NULL);
    free(team);
}
