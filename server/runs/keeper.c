/* Sees to what runs need while nobody asks: their owners' going, their writes and their spares.
 * The lock is held throughout. */
#include "common/clock.h"
#include "server/runs/run.h"

/* Once the owner is not live, its checkpoints may be the last that there will be. */
static void watch_owner(nd_run *run)
{
    nd_claim claim;
    if (!run->owner[0] || run->taking) return;
    const bool claimed = nd_claims_find(&run->client->owners, &run->key, &claim) &&
                         !strcmp(claim.owner.id, run->owner);
    if (claimed && !claim.silent) return;
    if (run->paced_at > 0) nd_run_want_all_on_disk(run);
    run->paced_at = run->steps_per_second = 0;
    if (claimed) return;
    run->owner[0] = '\0';
    run->idle_since = nd_now();
}

static void *flush_in_background(void *context)
{
    nd_run *run = context;
    pthread_mutex_t *lock = &run->runs->lock;
    pthread_mutex_lock(lock);
    nd_run_forget_missing(run);
    nd_run_flush(run, run->runs->registry->stopping ? ND_REGARDLESS : ND_WITHIN_QUOTA);
    nd_run_clear(run, &run->using_disk);
    pthread_mutex_unlock(lock);
    return NULL;
}

static void tend_files(nd_run *run)
{
    const nd_runs *runs = run->runs;
    nd_checkpoint *newest = nd_checkpoint_previous(run, NULL);
    if (!newest || run->using_disk) return;
    const bool overdue =
        !run->owner[0] || runs->registry->stopping || nd_now() - newest->taken_at >= runs->interval;
    if (!newest->on_disk && (run->retry_at > 0 ? nd_now() >= run->retry_at : overdue)) {
        newest->wanted = true;
        run->wants_spare = true;
    }
    if (nd_run_has_disk_work(run)) nd_run_start(run, &run->using_disk, flush_in_background);
}

/* A rank without checkpoints stays, since that tells its team that it has lost none. */
static bool is_nothing(const nd_run *run)
{
    return !run->owner[0] && TAILQ_EMPTY(&run->checkpoints) && !run->spares &&
           !nd_run_is_busy(run) && (run->key.member == ND_ALONE || !run->runs->disk);
}

void nd_runs_tend(void *context)
{
    nd_runs *runs = context;
    pthread_mutex_lock(&runs->lock);
    for (nd_run *run = nd_run_next(runs, NULL, NULL), *next; run; run = next) {
        next = nd_run_next(runs, NULL, run);
        if (run->deleting) continue;
        watch_owner(run);
        nd_run_tidy(run);
        if (runs->disk) tend_files(run);
        nd_run_tend_spares(run);
        if (!is_nothing(run)) continue;
        nd_index_remove(&runs->index, &run->node);
        nd_run_free(run);
    }
    pthread_mutex_unlock(&runs->lock);
}
