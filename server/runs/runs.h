/* Every client's runs. A run is a series of checkpoints under a name. The two newest are kept in
 * host memory, and some go to the disk: at intervals, and as soon as the run's owner has gone.
 * Thread-safe. Unless a function says otherwise, it can wait, and its caller has no place in a
 * queue. */
#pragma once

#include "server/runs/run.h"

/* Call this once, before any request. snapshots is NULL if no state is kept, and interval is 0 for
 * no periodic saves. Borrows the first three until nd_runs_close. */
nd_status nd_runs_open(nd_registry *registry, nd_access *access, nd_snapshots *snapshots,
                       uint64_t interval, nd_runs **out);
/* Accepts NULL. */
void nd_runs_close(nd_runs *runs);

/* Writes the checkpoints in host memory to the disk: a client's, or with NULL everybody's. */
nd_status nd_runs_save(nd_runs *runs, const nd_client *client, nd_allowance allowance);

/* For the owner that has just claimed the run, which is made if it is new. bytes is the expected
 * size of a checkpoint, or 0. */
nd_status nd_runs_enter(nd_runs *runs, nd_client *client, const nd_key *key, const char *owner,
                        uint64_t bytes, bool *created);

/* Dooms the client's runs that overlap key, or with NULL all of them, and counts them. This does
 * not wait, so it can share a turn with the ending of their claims. nd_runs_delete must follow. */
size_t nd_runs_doom(nd_runs *runs, const nd_client *client, const nd_key *key);
/* Frees the client's doomed runs. One whose files cannot be removed stays, with what is left. */
nd_status nd_runs_delete(nd_runs *runs, const nd_client *client);

/* ---- Looking. A visitor runs under the runs' lock. ---- */

typedef void nd_run_visitor(void *context, const nd_run *run);

/* Visits a client's runs, or with NULL everybody's. It waits for no turn and no disk. */
void nd_runs_each(nd_runs *runs, const nd_client *client, nd_run_visitor *visit, void *context);
/* Visits one run. If settled is set, that is once no checkpoint of it is being copied. A key
 * without a rank stands for the lowest, if the run has ranks. */
nd_status nd_runs_visit(nd_runs *runs, const nd_client *client, const nd_key *key, bool settled,
                        nd_run_visitor *visit, void *context);

#define ND_NEWEST (-1)

/* Gives the contents of the checkpoint of *step, which may be ND_NEWEST and is then set. Contents
 * on the disk have been verified. The caller ends *out with nd_capture_drop, while it holds the
 * client. */
nd_status nd_runs_read(nd_runs *runs, const nd_client *client, const nd_key *key, int64_t *step,
                       nd_capture **out);

/* ---- Taking a checkpoint ---- */

typedef struct {
    int64_t step;
    int64_t after; /* checkpoints past this step go, once this one is whole */
    int64_t keep;  /* or -1, to leave that as it is */
    const char *tag;
    enum { ND_IF_DUE, ND_TO_DISK, ND_NOT_TO_DISK } disk;
    bool wait; /* for the copy to end */
} nd_taking;

/* Waits for the run's last checkpoint to be copied. One of the next two must follow. */
nd_status nd_runs_begin_taking(nd_runs *runs, const nd_client *client, const nd_key *key,
                               nd_run **out);
void nd_run_abandon_taking(nd_run *run);
/* Takes over the contents, which are still in their blocks. It returns once the rest can be done in
 * the background. After a failure the run's older checkpoints are as they were on the disk, and it
 * still has its newest. */
nd_status nd_run_take(nd_run *run, nd_capture *contents, const nd_taking *taking);
