/* Opens, finds, reads and deletes runs. */
#include "server/runs/runs.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "server/runs/contents.h"

#define KEEPER_SECONDS 0.05

/* ---- Looking ---- */

void nd_runs_each(nd_runs *runs, const nd_client *client, nd_run_visitor *visit, void *context)
{
    pthread_mutex_lock(&runs->lock);
    for (const nd_run *run = NULL; (run = nd_run_next(runs, client, run));)
        if (!run->deleting) visit(context, run);
    pthread_mutex_unlock(&runs->lock);
}

static nd_status refuse_missing(const nd_key *key)
{
    if (key->member == ND_ALONE)
        return nd_fail(ND_NOT_FOUND, "this client has no run named \"%s\"", key->name);
    return nd_fail(ND_NOT_FOUND, "this client has no rank %d of a run named \"%s\"", key->member,
                   key->name);
}

/* Needs the lock held. ND_ALONE is below every rank. */
static nd_run *find_lowest(const nd_runs *runs, const nd_client *client, const nd_key *key)
{
    nd_run *lowest = nd_run_find(runs, client, key);
    for (nd_run *run = NULL;
         !nd_run_find(runs, client, key) && (run = nd_run_next(runs, client, run));)
        if (key->member == ND_ALONE && nd_keys_overlap(&run->key, key) &&
            (!lowest || run->key.member < lowest->key.member))
            lowest = run;
    return lowest && !lowest->deleting ? lowest : NULL;
}

/* Needs the lock held. */
static nd_run *find_settled(nd_runs *runs, const nd_client *client, const nd_key *key)
{
    nd_run *run;
    while ((run = find_lowest(runs, client, key)) && run->taking)
        pthread_cond_wait(&runs->changed, &runs->lock);
    return run;
}

nd_status nd_runs_visit(nd_runs *runs, const nd_client *client, const nd_key *key, bool settled,
                        nd_run_visitor *visit, void *context)
{
    pthread_mutex_lock(&runs->lock);
    const nd_run *run = settled ? find_settled(runs, client, key) : find_lowest(runs, client, key);
    if (run) visit(context, run);
    pthread_mutex_unlock(&runs->lock);
    return run ? nd_ok() : refuse_missing(key);
}

nd_status nd_runs_begin_taking(nd_runs *runs, const nd_client *client, const nd_key *key,
                               nd_run **out)
{
    pthread_mutex_lock(&runs->lock);
    nd_run *run = *out = find_settled(runs, client, key);
    const bool found = run && run->key.member == key->member;
    if (found) run->taking = true;
    pthread_mutex_unlock(&runs->lock);
    return found ? nd_ok() : refuse_missing(key);
}

/* ---- Reading a checkpoint ---- */

static nd_status refuse_step(const nd_run *run, int64_t step)
{
    nd_text kept = {0};
    ND_EACH_CHECKPOINT(item, run)
    nd_text_item(&kept, "%" PRId64, item->step);
    const nd_status st =
        kept.data ? nd_fail(ND_NOT_FOUND,
                            "the run \"%s\" has no checkpoint of step %" PRId64 ", only of %s",
                            run->key.name, step, kept.data)
                  : nd_fail(ND_NOT_FOUND, "the run \"%s\" has no checkpoint yet", run->key.name);
    nd_text_free(&kept);
    return st;
}

static nd_checkpoint *find_step(const nd_run *run, int64_t step)
{
    nd_checkpoint *item = NULL;
    while ((item = nd_checkpoint_previous(run, item)) && step != ND_NEWEST && item->step != step)
        continue;
    return item;
}

/* A rerun opens a file several times, so one that has not changed since is verified only once. */
static nd_status open_file(const nd_runs *runs, const nd_path *path, struct timespec *verified,
                           nd_capture **out)
{
    int file;
    struct stat facts;
    ND_TRY(nd_disk_stat(runs->disk, path->text, &facts));
    ND_TRY(nd_file_open(runs->disk, path->text, &file));
    nd_status st = nd_capture_open(file, out);
    if (!st.code && memcmp(verified, &facts.st_ctim, sizeof *verified))
        st = nd_capture_verify(*out);
    if (!st.code) st = nd_capture_index(*out);
    if (st.code == ND_BAD_REQUEST || st.code == ND_BAD_ARGUMENT || st.code == ND_TOO_LARGE)
        nd_status_locate(&st, "it is damaged");
    if (!st.code) st = nd_checkpoint_check_format(*out);
    if (st.code) nd_capture_drop(*out);
    *verified = facts.st_ctim;
    return st;
}

nd_status nd_runs_read(nd_runs *runs, const nd_client *client, const nd_key *key, int64_t *step,
                       nd_capture **out)
{
    nd_checkpoint found = {0};
    nd_path path;
    pthread_mutex_lock(&runs->lock);
    const nd_run *run = find_settled(runs, client, key);
    nd_checkpoint *item = run ? find_step(run, *step) : NULL;
    nd_status st = item ? nd_ok() : run ? refuse_step(run, *step) : refuse_missing(key);
    if (item) found = *item, path = nd_run_path(run, item), *step = item->step;
    *out = found.copy ? nd_capture_hold(found.copy) : NULL;
    pthread_mutex_unlock(&runs->lock);
    if (st.code || *out) return st;

    st = open_file(runs, &path, &found.verified, out);
    if (st.code) {
        nd_status_locate(&st, "the checkpoint %.100s/%.200s cannot be used", runs->disk->path,
                         path.text);
        if (st.code != ND_OUT_OF_MEMORY) st.code = ND_STORAGE_ERROR;
        return st;
    }
    pthread_mutex_lock(&runs->lock);
    run = find_lowest(runs, client, key);
    item = run ? find_step(run, *step) : NULL;
    if (item && item->serial == found.serial) item->verified = found.verified;
    pthread_mutex_unlock(&runs->lock);
    return st;
}

/* ---- Entering, saving and deleting ---- */

/* Needs the lock held. Gives the run with its flag taking, and takes over *fresh if it is new. */
static nd_run *find_or_add(nd_runs *runs, nd_run **fresh)
{
    nd_run *run;
    while ((run = nd_index_find(&runs->index, (*fresh)->id)) && (run->deleting || run->taking))
        pthread_cond_wait(&runs->changed, &runs->lock);
    if (!run) {
        run = *fresh;
        *fresh = NULL;
        nd_index_add(&runs->index, &run->node, run->id);
    }
    run->taking = true;
    return run;
}

/* Needs the lock held. A run whose files are being written has a folder, and has just been looked
 * over, so its new owner need not wait for that. */
static nd_status look_over_files(nd_run *run)
{
    if (run->using_disk) return nd_ok();
    run->using_disk = true;
    nd_run_forget_missing(run);
    nd_status st = run->key.member == ND_ALONE ? nd_ok() : nd_run_make_folder(run);
    nd_status_locate(&st, "the run \"%s\" cannot be kept on the disk", run->key.name);
    nd_run_clear(run, &run->using_disk);
    return st;
}

nd_status nd_runs_enter(nd_runs *runs, nd_client *client, const nd_key *key, const char *owner,
                        uint64_t bytes, bool *created)
{
    nd_run *fresh;
    ND_TRY(nd_run_new(runs, client, key, &fresh));
    pthread_mutex_lock(&runs->lock);
    nd_run *run = find_or_add(runs, &fresh);
    *created = !fresh;
    nd_status st = runs->disk ? look_over_files(run) : nd_ok();
    if (strcmp(run->owner, owner)) {
        if (run->paced_at > 0) nd_run_want_all_on_disk(run);
        snprintf(run->owner, sizeof run->owner, "%s", owner);
        run->paced_at = run->steps_per_second = 0;
        run->saved_at = nd_now();
    }
    run->expected_bytes = ND_MAX(run->expected_bytes, bytes);
    run->wants_spare = true;
    pthread_mutex_unlock(&runs->lock);

    if (fresh) nd_run_free(fresh);
    if (!runs->disk && bytes) st = nd_run_reserve(run, bytes);
    /* If it stayed, a second try would take a rank for one that the daemon has known all along. */
    const bool doomed = st.code && *created;
    if (doomed) run->deleting = true;
    nd_run_abandon_taking(run);
    if (doomed) nd_runs_delete(runs, client);
    return st;
}

nd_status nd_runs_save(nd_runs *runs, const nd_client *client, nd_allowance allowance)
{
    nd_status outcome = nd_ok();
    pthread_mutex_lock(&runs->lock);
    for (nd_run *run = runs->disk ? nd_run_next(runs, client, NULL) : NULL; run;) {
        if (!run->deleting && (run->taking || run->using_disk)) {
            /* The run may go during the wait, so its place is found again by name. */
            char id[sizeof run->id];
            memcpy(id, run->id, sizeof id);
            pthread_cond_wait(&runs->changed, &runs->lock);
            run = nd_index_from(&runs->index, id);
            if (run && client && run->client != client) break;
            continue;
        }
        if (!run->deleting) {
            run->using_disk = true;
            nd_run_forget_missing(run);
            nd_run_want_all_on_disk(run);
            const nd_status st = nd_run_flush(run, allowance);
            if (st.code) outcome = st;
            nd_run_clear(run, &run->using_disk);
        }
        run = nd_run_next(runs, client, run);
    }
    pthread_mutex_unlock(&runs->lock);
    return outcome;
}

size_t nd_runs_doom(nd_runs *runs, const nd_client *client, const nd_key *key)
{
    size_t count = 0;
    pthread_mutex_lock(&runs->lock);
    for (nd_run *run = NULL; (run = nd_run_next(runs, client, run));) {
        if (key && (!nd_keys_overlap(&run->key, key) ||
                    (key->member != ND_ALONE && run->key.member == ND_ALONE)))
            continue;
        run->deleting = true;
        count++;
    }
    pthread_mutex_unlock(&runs->lock);
    return count;
}

/* Needs the lock held. Waits until a doomed run is left alone, and gives NULL once there is none.
 */
static nd_run *await_doomed(nd_runs *runs, const nd_client *client)
{
    for (;;) {
        nd_run *run = NULL;
        while ((run = nd_run_next(runs, client, run)) && !run->deleting)
            continue;
        if (!run || !nd_run_is_busy(run)) return run;
        pthread_cond_wait(&runs->changed, &runs->lock);
    }
}

nd_status nd_runs_delete(nd_runs *runs, const nd_client *client)
{
    nd_status outcome = nd_ok();
    pthread_mutex_lock(&runs->lock);
    for (nd_run *run; (run = await_doomed(runs, client));) {
        run->using_disk = true;
        nd_status st = runs->disk ? nd_run_remove_files(run) : nd_ok();
        nd_status_locate(&st, "the run \"%s\" was not removed", run->key.name);
        nd_run_clear(run, &run->using_disk);
        if (st.code) outcome = st;
        if (st.code && !TAILQ_EMPTY(&run->checkpoints)) {
            run->deleting = false;
            nd_run_tidy(run);
            continue;
        }
        nd_index_remove(&runs->index, &run->node);
        pthread_mutex_unlock(&runs->lock);
        nd_run_free(run);
        pthread_mutex_lock(&runs->lock);
    }
    pthread_mutex_unlock(&runs->lock);
    return outcome;
}

/* ---- Starting and ending ---- */

nd_status nd_runs_open(nd_registry *registry, nd_access *access, nd_snapshots *snapshots,
                       uint64_t interval, nd_runs **out)
{
    nd_runs *runs = malloc(sizeof *runs);
    if (!runs) return nd_no_host_memory();
    *runs = (nd_runs){registry,
                      access,
                      snapshots,
                      snapshots ? nd_snapshots_disk(snapshots) : NULL,
                      interval ? (double)interval : INFINITY,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .changed = PTHREAD_COND_INITIALIZER};
    uint64_t stored = 0;
    nd_status st = runs->disk ? nd_runs_scan(runs, &stored) : nd_ok();
    if (runs->disk) runs->default_quota = nd_disk_free_bytes(runs->disk) / 2 + stored / 2;
    registry->memory.image_reclaimer = (nd_reclaimer){nd_runs_reclaim, runs};
    if (!st.code) st = nd_ticker_start(&runs->keeper, KEEPER_SECONDS, nd_runs_tend, runs);
    if (st.code)
        nd_runs_close(runs);
    else
        *out = runs;
    return st;
}

void nd_runs_close(nd_runs *runs)
{
    if (!runs) return;
    nd_ticker_stop(&runs->keeper);
    pthread_mutex_lock(&runs->lock);
    for (nd_run *run; (run = nd_run_next(runs, NULL, NULL));) {
        while (nd_run_is_busy(run))
            pthread_cond_wait(&runs->changed, &runs->lock);
        nd_index_remove(&runs->index, &run->node);
        nd_run_free(run);
    }
    pthread_mutex_unlock(&runs->lock);
    runs->registry->memory.image_reclaimer = (nd_reclaimer){0};
    pthread_cond_destroy(&runs->changed);
    pthread_mutex_destroy(&runs->lock);
    free(runs);
}
