#include "kernels/device/team.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>

/* In nanoseconds: the least work that repays waking a team, and one thread's helping of it. */
#define TEAM_COST 1e6
#define HELPING_COST 20e3

typedef struct {
    nd_piece *piece; /* NULL ends the leader */
    const void *job;
    int64_t first, end, helping;
} errand;

struct nd_team {
    int size;
    pthread_t leader;
    atomic_bool taken;
    errand errand; /* its taker's to write */
    sem_t sent, done;
};

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore)) /* only a signal makes it fail */
        continue;
}

static void *lead(void *context)
{
    nd_team *team = context;
    for (await(&team->sent); team->errand.piece; await(&team->sent)) {
        const errand e = team->errand;
        /* The team is always whole, because OpenMP ends and restarts threads when it changes. */
#pragma omp parallel for num_threads(team->size) schedule(dynamic, e.helping)
        for (int64_t i = e.first; i < e.end; i++)
            e.piece(e.job, i);
        sem_post(&team->done);
    }
    return NULL;
}

static bool try_to_send(nd_team *team, errand work)
{
    if (team->taken || atomic_exchange(&team->taken, true)) return false;
    team->errand = work;
    sem_post(&team->sent);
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
        if (pays && try_to_send(device->team, (errand){piece, job, i, count, helping})) return;
        piece(job, i);
    }
}

static void idle(const void *job, int64_t index)
{
    (void)job, (void)index;
}

nd_status nd_team_start(int size, nd_team **out)
{
    nd_team *team = calloc(1, sizeof *team);
    if (!team) return nd_no_host_memory();
    team->size = size;
    sem_init(&team->sent, 0, 0);
    sem_init(&team->done, 0, 0);
    if (pthread_create(&team->leader, NULL, lead, team)) {
        free(team);
        return nd_fail(ND_UNAVAILABLE, "no thread can be started");
    }
    try_to_send(team, (errand){idle, NULL, 0, size, 1}); /* starts the other threads */
    *out = team;
    return nd_ok();
}

void nd_team_stop(nd_team *team)
{
    team->errand.piece = NULL;
    sem_post(&team->sent);
    pthread_join(team->leader, NULL);
    free(team);
}
