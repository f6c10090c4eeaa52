/* A run and its checkpoints, as the files of this folder share them. Routes may read these
 * structures while they visit a run.
 *
 * One lock guards all runs. It is never held across a charge, a wait for the disk or a turn. A
 * thread that works on a run without it first sets one of the run's three flags, and the run is not
 * freed while any is set. */
#pragma once

#include "server/snapshots/capture.h"
#include "server/snapshots/snapshots.h"

typedef struct nd_checkpoint {
    int64_t step;
    uint64_t serial; /* orders a run's checkpoints by when they were taken */
    char tag[ND_MAX_TAG + 1];
    uint64_t bytes;
    double taken_at;
    nd_capture *copy; /* held; NULL unless it is in host memory */
    bool on_disk;
    bool wanted; /* on the disk, where it is not yet */
    bool stale;  /* a later one has gone back behind it, so it only waits to be removed */
    struct timespec verified; /* when its file last changed, if that has been seen to be whole */
    TAILQ_ENTRY(nd_checkpoint) link;
} nd_checkpoint;

typedef struct nd_runs nd_runs;

typedef struct {
    nd_index_node node;
    char id[ND_MAX_LABEL + 1 + sizeof(nd_key_label)]; /* CLIENT/LABEL */
    nd_runs *runs;
    nd_client *client; /* held */
    nd_key key;
    nd_charge record;

    /* In order of serial. Those that are not stale are thereby in order of step. */
    TAILQ_HEAD(nd_checkpoints, nd_checkpoint) checkpoints;
    uint64_t last_serial;
    int64_t keep;    /* a step that stays on the disk, or -1 */
    nd_status error; /* why the last copy or write failed */

    char owner[ND_MAX_LABEL + 1]; /* the id of the one that opened it; empty once that has gone */
    double idle_since;
    int64_t paced_step; /* the owner's last checkpoint was of this step, at that time, or at 0 */
    double paced_at, steps_per_second;

    nd_image *spares;
    uint64_t busy_bytes;     /* of the image that is being prepared or copied into */
    uint64_t expected_bytes; /* of the next checkpoint */
    double copy_rate;        /* of the last one into host memory, in bytes a second; or 0 */
    bool wants_spare;        /* something has happened that may have left it without one */
    bool went_straight;      /* to the disk, and the log has said so */

    double saved_at; /* when a checkpoint was last sent to the disk */
    double retry_at; /* if a write has failed; otherwise 0 */
    const nd_checkpoint *writing;
    uint64_t incoming_bytes; /* of that one, once the quota has made room for it */

    bool taking, preparing, using_disk;
    atomic_bool deleting;
} nd_run;

struct nd_runs {
    nd_registry *registry;
    nd_access *access;
    nd_snapshots *snapshots; /* this and the next are NULL if no state is kept */
    nd_disk *disk;
    double interval;        /* between a run's checkpoints on the disk */
    uint64_t default_quota; /* of a client's, on the disk */
    nd_ticker keeper;

    pthread_mutex_t lock;
    pthread_cond_t changed; /* a flag has been cleared, or a run has gone */
    nd_index index;
};

/* Loops over a run's checkpoints that are not stale. The body must not remove the current one. */
#define ND_EACH_CHECKPOINT(item, run)                                                              \
    for (nd_checkpoint * (item) = nd_checkpoint_next(run, NULL); (item);                           \
         (item) = nd_checkpoint_next(run, item))

/* ---- run.c. All but the first need the lock held. ---- */

/* Makes a run without checkpoints, for the caller to add to the index or to free. */
nd_status nd_run_new(nd_runs *runs, nd_client *client, const nd_key *key, nd_run **out);
/* It must be out of the index, and keep nothing in host memory unless the lock is not held. */
void nd_run_free(nd_run *run);
/* Walks a client's runs, or with NULL everybody's. Start with NULL. */
nd_run *nd_run_next(const nd_runs *runs, const nd_client *client, const nd_run *previous);
/* Returns NULL if there is none. */
nd_run *nd_run_find(const nd_runs *runs, const nd_client *client, const nd_key *key);

/* These two pass over stale ones. They start with NULL, and end with it. */
nd_checkpoint *nd_checkpoint_next(const nd_run *run, const nd_checkpoint *previous);
nd_checkpoint *nd_checkpoint_previous(const nd_run *run, const nd_checkpoint *next);
/* Takes over the checkpoint. Those that are older, but past the step after, become stale. */
void nd_run_add(nd_run *run, nd_checkpoint *checkpoint, int64_t after);
/* Makes spares of the images that are no longer needed, and forgets what lies nowhere. */
void nd_run_tidy(nd_run *run);
/* Takes the image of a checkpoint that nobody is reading. Tidy the run afterwards. */
nd_image *nd_checkpoint_take_image(nd_checkpoint *checkpoint);
/* Whether the checkpoint has an image that nobody reads or waits to write. */
bool nd_checkpoint_is_idle(const nd_checkpoint *checkpoint);
/* Whether a checkpoint taken now would go to the disk by default. */
bool nd_run_is_due(const nd_run *run);
uint64_t nd_run_host_bytes(const nd_run *run);
uint64_t nd_run_disk_bytes(const nd_run *run);

/* Keeps a failure, and logs it unless the last was of its kind. A success ends one of its kind. */
void nd_run_note(nd_run *run, bool of_disk, nd_status outcome);
/* Whether any of the three flags is set. */
bool nd_run_is_busy(const nd_run *run);
void nd_run_want_all_on_disk(nd_run *run);
/* Sets the flag and has a new thread do the work, which must clear the flag. */
void nd_run_start(nd_run *run, bool *flag, void *(*work)(void *run));
void nd_run_clear(nd_run *run, bool *flag);

/* ---- keeper.c ---- */

/* One round of the keeper, which takes the lock. The context is the runs. */
void nd_runs_tend(void *context);

/* ---- memory.c ---- */

/* The reclaimer of host memory. */
bool nd_runs_reclaim(void *runs, const nd_account *account);
/* Needs the lock held. Starts getting a spare ready, or freeing those of a run without an owner. */
void nd_run_tend_spares(nd_run *run);
/* With the flag taking, and without the lock. Gets room for two checkpoints, or fails. */
nd_status nd_run_reserve(nd_run *run, uint64_t bytes);

/* ---- files.c. The caller has the flag using_disk, and holds the lock, which these let go of
 * meanwhile. ---- */

/* How much a write may take. A stop saves whatever was accepted, for as long as the disk has room.
 */
typedef enum { ND_WITHIN_QUOTA, ND_REGARDLESS } nd_allowance;

nd_status nd_run_make_folder(nd_run *run);
nd_status nd_run_write(nd_run *run, nd_checkpoint *checkpoint, nd_capture *contents,
                       nd_allowance allowance);
/* Writes the checkpoints that are wanted, and thins out the rest. */
nd_status nd_run_flush(nd_run *run, nd_allowance allowance);
/* These two need only the lock. The second says at once if a checkpoint of that size will not fit
 * the quota, so that a trainer hears of it before it ends. */
bool nd_run_has_disk_work(const nd_run *run);
void nd_run_foresee_write(nd_run *run, uint64_t bytes);
/* Forgets the files that somebody has removed. */
void nd_run_forget_missing(nd_run *run);
nd_status nd_run_remove_files(nd_run *run);

/* ---- scan.c ---- */

typedef struct {
    char text[2 * NAME_MAX];
} nd_path;

/* The run's folder, or with a checkpoint, its file. */
nd_path nd_run_path(const nd_run *run, const nd_checkpoint *checkpoint);
/* The file of a write in progress. */
nd_path nd_run_partial_path(const nd_run *run);
/* At the start: finds the runs on the disk, and adds up the bytes of their files. */
nd_status nd_runs_scan(nd_runs *runs, uint64_t *bytes);
