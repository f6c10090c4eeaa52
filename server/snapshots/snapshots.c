/* Keeps a record for each client that has a file or is being saved, and runs the timer. */
#include "server/snapshots/snapshots.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/parse.h"
#include "server/core/log.h"
#include "server/core/thread.h"
#include "server/snapshots/record.h"

/* Most queues are finished sooner, and then a stop saves each client just once. */
#define HASTY_INTERVAL_SECONDS 2.0

/* A file that says, by being there, that the snapshots belong to clients who had tokens. */
#define TOKENS_MARKER "written-under-tokens"

typedef struct {
    nd_index_node node;
    nd_snapshots *snapshots;
    nd_record record;

    /* Guarded by the snapshots' lock. */
    nd_status refusal; /* why the file could not be restored; such a file is left alone */
    unsigned holders;
    bool due; /* the timer has asked for a save, which has yet to end */
} entry;

struct nd_snapshots {
    nd_disk disk;
    nd_registry *registry;
    nd_access *access;
    atomic_bool marked; /* the directory has TOKENS_MARKER */
    pthread_t timer;
    bool has_timer;
    atomic_size_t refusals;

    pthread_mutex_t lock; /* guards the rest; never held across a wait for the disk or a turn */
    nd_index entries;     /* in order of name, so the same clients find room at each start */
    size_t savers;        /* threads that the timer has started */
    double interval, next_save;
    bool stopping;
    pthread_cond_t wake_timer;
};

/* ---- Entries. These functions need the lock held. ---- */

/* Returns NULL if the host is out of memory. */
static entry *find_or_add(nd_snapshots *snapshots, const char *name)
{
    entry *item = nd_index_find(&snapshots->entries, name);
    if (item) return item;
    item = malloc(sizeof *item);
    if (!item) return NULL;
    *item = (entry){.snapshots = snapshots};
    nd_record_open(&item->record, &snapshots->disk, snapshots->registry, name);
    nd_index_add(&snapshots->entries, &item->node, item->record.client);
    return item;
}

static void free_entry(entry *item)
{
    nd_index_remove(&item->snapshots->entries, &item->node);
    nd_record_close(&item->record);
    free(item);
}

static void drop(entry *item)
{
    if (--item->holders == 0 && !item->record.on_disk) free_entry(item);
}

/* ---- One client ---- */

/* The entry lasts until release. */
static nd_status acquire(nd_snapshots *snapshots, const char *name, entry **out)
{
    pthread_mutex_lock(&snapshots->lock);
    entry *item = *out = find_or_add(snapshots, name);
    if (item) item->holders++;
    pthread_mutex_unlock(&snapshots->lock);
    return item ? nd_ok() : nd_no_host_memory();
}

static void release(entry *item)
{
    nd_snapshots *snapshots = item->snapshots;
    pthread_mutex_lock(&snapshots->lock);
    drop(item);
    pthread_mutex_unlock(&snapshots->lock);
}

static void set_refusal(entry *item, nd_status refusal)
{
    nd_snapshots *snapshots = item->snapshots;
    pthread_mutex_lock(&snapshots->lock);
    if (item->refusal.code) snapshots->refusals--;
    if (refusal.code) snapshots->refusals++;
    item->refusal = refusal;
    pthread_mutex_unlock(&snapshots->lock);
}

static nd_status naming_file(const entry *item, const char *what, nd_status st)
{
    nd_status_locate(&st, "the snapshot %.120s/%s %s", item->record.disk->path,
                     nd_snapshot_name(item->record.client, ND_SNAPSHOT_SUFFIX).text, what);
    return st;
}

/* This is done before each save, since a reread config can bring the first tokens. */
static nd_status mark_if_under_tokens(nd_snapshots *snapshots)
{
    if (snapshots->marked || !nd_access_has_tokens(snapshots->access)) return nd_ok();
    ND_TRY(nd_disk_touch(&snapshots->disk, TOKENS_MARKER));
    snapshots->marked = true;
    return nd_ok();
}

nd_disk *nd_snapshots_disk(nd_snapshots *snapshots)
{
    return &snapshots->disk;
}

nd_status nd_snapshots_prepare_directory(nd_snapshots *snapshots)
{
    bool renewed = false;
    ND_TRY(nd_disk_renew(&snapshots->disk, &renewed));
    if (renewed) {
        nd_log("%s had been removed, and has been made again", snapshots->disk.path);
        snapshots->marked = false;
    }
    return mark_if_under_tokens(snapshots);
}

static nd_status save(entry *item, nd_save_kind kind, nd_contents *out)
{
    nd_status st = nd_snapshots_prepare_directory(item->snapshots);
    if (!st.code) st = nd_record_save(&item->record, kind, out);
    if (st.code)
        nd_usage_add(item->snapshots->registry->usage, item->record.client,
                     (nd_use){.failed_saves = 1});
    return naming_file(item, "was not saved", st);
}

nd_status nd_snapshots_check(nd_snapshots *snapshots, const char *name)
{
    if (!snapshots || snapshots->refusals == 0) return nd_ok();
    pthread_mutex_lock(&snapshots->lock);
    const entry *item = nd_index_find(&snapshots->entries, name);
    const nd_status st = item ? item->refusal : nd_ok();
    pthread_mutex_unlock(&snapshots->lock);
    return st;
}

nd_status nd_snapshots_save(nd_snapshots *snapshots, nd_client *client, nd_contents *out)
{
    if (!snapshots)
        return nd_fail(ND_CONFLICT, "this daemon keeps no snapshots; give it a --state-dir");
    entry *item;
    ND_TRY(nd_snapshots_check(snapshots, client->name));
    ND_TRY(acquire(snapshots, client->name, &item));
    const nd_status st = save(item, ND_SAVE_ASKED_FOR, out);
    release(item);
    return st;
}

nd_status nd_snapshots_delete_client(nd_snapshots *snapshots, const char *name, bool *found)
{
    entry *item;
    ND_TRY(acquire(snapshots, name, &item));
    const nd_status st =
        naming_file(item, "was not removed", nd_record_delete_client(&item->record, found));
    if (!st.code) set_refusal(item, nd_ok());
    release(item);
    return st;
}

/* ---- Every client ---- */

void nd_snapshots_each(nd_snapshots *snapshots, const char *only,
                       void (*visit)(void *context, const nd_snapshot_state *state), void *context)
{
    if (!snapshots) return;
    pthread_mutex_lock(&snapshots->lock);
    ND_EACH_INDEXED (entry, item, &snapshots->entries) {
        const char *client = item->record.client;
        const double matched_at = item->record.matched_at;
        const char *unrestored = item->refusal.code ? item->refusal.message : NULL;
        if ((unrestored || matched_at > 0) && (!only || !strcmp(only, client)))
            visit(context, &(nd_snapshot_state){client, unrestored, nd_now() - matched_at});
    }
    pthread_mutex_unlock(&snapshots->lock);
}

/* Needs the lock held, and takes it off meanwhile. */
static nd_status save_if_changed(entry *item)
{
    nd_snapshots *snapshots = item->snapshots;
    pthread_mutex_unlock(&snapshots->lock);
    const nd_status st = nd_logged(save(item, ND_SAVE_CHANGES, &(nd_contents){0}));
    pthread_mutex_lock(&snapshots->lock);
    return st;
}

/* Needs the lock held. Afterwards the entries are all that could need saving: the clients that
 * hold anything, and those that have a file, even if they have been evicted since. */
static nd_status add_clients(nd_snapshots *snapshots)
{
    nd_status st = nd_ok();
    for (nd_client *client = NULL; (client = nd_registry_next(snapshots->registry, client));)
        if (!find_or_add(snapshots, client->name)) st = nd_no_host_memory();
    return st;
}

static void *run_saver(void *context)
{
    entry *item = context;
    nd_snapshots *snapshots = item->snapshots;
    pthread_mutex_lock(&snapshots->lock);
    save_if_changed(item);
    item->due = false;
    drop(item);
    snapshots->savers--;
    pthread_cond_signal(&snapshots->wake_timer);
    pthread_mutex_unlock(&snapshots->lock);
    return NULL;
}

/* Needs the lock held. Each client gets a thread, so that one client's long save delays no other's.
 */
static nd_status start_savers(nd_snapshots *snapshots)
{
    nd_status st = add_clients(snapshots);
    ND_EACH_INDEXED (entry, item, &snapshots->entries) {
        pthread_t saver;
        if (item->due || item->refusal.code) continue;
        const nd_status started = nd_thread_start(&saver, run_saver, item);
        if (started.code) {
            st = started;
            continue;
        }
        pthread_detach(saver);
        item->due = true;
        item->holders++;
        snapshots->savers++;
    }
    nd_status_locate(&st, "some snapshots are put off");
    return st;
}

static void *run_timer(void *context)
{
    nd_snapshots *snapshots = context;
    pthread_mutex_lock(&snapshots->lock);
    while (!snapshots->stopping) {
        const struct timespec deadline = nd_deadline(snapshots->next_save);
        pthread_cond_clockwait(&snapshots->wake_timer, &snapshots->lock, CLOCK_MONOTONIC,
                               &deadline);
        if (snapshots->stopping || nd_now() < snapshots->next_save) continue;
        nd_logged(start_savers(snapshots));
        snapshots->next_save = nd_now() + snapshots->interval;
    }
    while (snapshots->savers > 0)
        pthread_cond_wait(&snapshots->wake_timer, &snapshots->lock);
    pthread_mutex_unlock(&snapshots->lock);
    return NULL;
}

/* Starts the timer, or makes it faster. */
static nd_status save_every(nd_snapshots *snapshots, double seconds)
{
    pthread_mutex_lock(&snapshots->lock);
    snapshots->interval = fmin(snapshots->interval, seconds);
    snapshots->next_save = fmin(snapshots->next_save, nd_now() + seconds);
    pthread_cond_signal(&snapshots->wake_timer);
    pthread_mutex_unlock(&snapshots->lock);
    if (!snapshots->has_timer) ND_TRY(nd_thread_start(&snapshots->timer, run_timer, snapshots));
    snapshots->has_timer = true;
    return nd_ok();
}

void nd_snapshots_hasten(nd_snapshots *snapshots)
{
    /* Without a timer they are still saved, once every queue is finished. */
    nd_logged(save_every(snapshots, HASTY_INTERVAL_SECONDS));
}

static void stop_timer(nd_snapshots *snapshots)
{
    if (!snapshots->has_timer) return;
    pthread_mutex_lock(&snapshots->lock);
    snapshots->stopping = true;
    pthread_cond_signal(&snapshots->wake_timer);
    pthread_mutex_unlock(&snapshots->lock);
    pthread_join(snapshots->timer, NULL);
    snapshots->has_timer = false;
}

nd_status nd_snapshots_finish(nd_snapshots *snapshots)
{
    stop_timer(snapshots);
    pthread_mutex_lock(&snapshots->lock);
    bool failed = nd_logged(add_clients(snapshots)).code;
    for (entry *item = nd_index_from(&snapshots->entries, ""), *next; item; item = next) {
        item->holders++;
        if (!item->refusal.code && save_if_changed(item).code) failed = true;
        next = nd_index_next(&item->node);
        drop(item);
    }
    pthread_mutex_unlock(&snapshots->lock);
    return failed ? nd_fail(ND_STORAGE_ERROR, "not every client was saved") : nd_ok();
}

/* ---- Starting ---- */

static nd_status notice_file(void *context, const char *name)
{
    nd_snapshots *snapshots = context;
    char client[ND_MAX_LABEL + 1];
    /* A partial file that cannot be removed blocks only that client's saves, which report it. */
    if (nd_snapshot_owner(name, ND_PARTIAL_SUFFIX, client)) nd_disk_remove(&snapshots->disk, name);
    if (!strcmp(name, TOKENS_MARKER)) snapshots->marked = true;
    if (!nd_snapshot_owner(name, ND_SNAPSHOT_SUFFIX, client)) return nd_ok();
    entry *item = find_or_add(snapshots, client);
    if (!item) return nd_no_host_memory();
    item->record.on_disk = true;
    return nd_ok();
}

static void restore(entry *item, nd_access *access)
{
    const nd_terms terms = nd_access_terms(access, item->record.client);
    const double start = nd_now();
    nd_status st =
        naming_file(item, "cannot be restored", nd_record_restore(&item->record, &terms));
    if (!nd_logged(st).code) {
        nd_log("restored the client %s (%s) in %.3f s", item->record.client,
               nd_size_show(item->record.contents.bytes).text, nd_now() - start);
        return;
    }
    set_refusal(item, nd_fail(ND_UNAVAILABLE,
                              "%.370s. It is kept until a start restores it or an admin deletes "
                              "the client",
                              st.message));
}

/* Without tokens anyone can act as any client, and so read or delete what others have left. */
static nd_status check_tokens(nd_snapshots *snapshots)
{
    const bool has_files = nd_index_from(&snapshots->entries, "") ||
                           !nd_disk_stat(&snapshots->disk, ND_RUNS_FOLDER, &(struct stat){0}).code;
    if (nd_access_has_tokens(snapshots->access))
        return has_files ? mark_if_under_tokens(snapshots) : nd_ok();
    if (!snapshots->marked) return nd_ok();
    if (has_files)
        return nd_fail(ND_UNAVAILABLE,
                       "the state in %.200s was written under tokens, and this daemon has none. "
                       "Give it the --config or another --state-dir; or, to let everyone use that "
                       "state, remove the file " TOKENS_MARKER " there",
                       snapshots->disk.path);
    snapshots->marked = false;
    return nd_disk_remove(&snapshots->disk, TOKENS_MARKER);
}

nd_status nd_snapshots_start(nd_snapshots *snapshots, nd_registry *registry, nd_access *access,
                             uint64_t interval)
{
    snapshots->registry = registry;
    snapshots->access = access;
    nd_disk_allow(&snapshots->disk, (unsigned)registry->limits.open_saves);
    ND_TRY(nd_disk_list(&snapshots->disk, ".", notice_file, snapshots));
    ND_TRY(check_tokens(snapshots));
    /* What is restored counts as saved, but the last daemon may have died just after a rename. */
    ND_TRY(nd_disk_sync(&snapshots->disk));
    ND_EACH_INDEXED (entry, item, &snapshots->entries)
        restore(item, access);
    return interval ? save_every(snapshots, (double)interval) : nd_ok();
}

nd_status nd_snapshots_open(const char *directory, nd_snapshots **out)
{
    nd_snapshots *snapshots = malloc(sizeof *snapshots);
    if (!snapshots) return nd_no_host_memory();
    *snapshots = (nd_snapshots){.lock = PTHREAD_MUTEX_INITIALIZER,
                                .interval = INFINITY,
                                .next_save = INFINITY,
                                .wake_timer = PTHREAD_COND_INITIALIZER};
    const nd_status st = nd_disk_open(&snapshots->disk, directory);
    if (st.code)
        nd_snapshots_close(snapshots);
    else
        *out = snapshots;
    return st;
}

void nd_snapshots_close(nd_snapshots *snapshots)
{
    if (!snapshots) return;
    stop_timer(snapshots);
    for (entry *item; (item = nd_index_from(&snapshots->entries, ""));)
        free_entry(item);
    nd_disk_close(&snapshots->disk);
    pthread_cond_destroy(&snapshots->wake_timer);
    pthread_mutex_destroy(&snapshots->lock);
    free(snapshots);
}
