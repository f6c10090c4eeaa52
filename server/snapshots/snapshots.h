/* The snapshots under --state-dir: a file for each client that holds anything. Thread-safe.
 *
 * Saving and deleting wait for the client's turn or a pause, so their caller must have no place in
 * a queue. */
#pragma once

#include "server/access/access.h"
#include "server/core/registry.h"
#include "server/snapshots/disk.h"
#include "server/snapshots/format.h"

typedef struct nd_snapshots nd_snapshots;

/* Creates the directory if it is missing, and locks it. */
nd_status nd_snapshots_open(const char *directory, nd_snapshots **out);
/* Call this once, before any request. It restores every client that it can, and then saves those
 * that have changed every interval seconds, unless that is 0. It refuses a directory that was
 * written under tokens unless access has some. Borrows registry and access until
 * nd_snapshots_close. */
nd_status nd_snapshots_start(nd_snapshots *snapshots, nd_registry *registry, nd_access *access,
                             uint64_t interval);
/* Saves every few seconds from now on. A stop calls this while it waits for the queues, so that a
 * stop which is killed has still saved what was committed. */
void nd_snapshots_hasten(nd_snapshots *snapshots);
/* In that client's turn, removes its snapshot, restorable or not, and unless that fails, frees all
 * that it holds. *found is whether there was anything. name must be a valid one. */
nd_status nd_snapshots_delete_client(nd_snapshots *snapshots, const char *name, bool *found);
/* Saves every client that has changed, and fails if any save did. Call it once nothing can change
 * any more. It may be called again. */
nd_status nd_snapshots_finish(nd_snapshots *snapshots);

/* For the runs, whose files share the directory. They prepare it before each write. */
nd_disk *nd_snapshots_disk(nd_snapshots *snapshots);
nd_status nd_snapshots_prepare_directory(nd_snapshots *snapshots);

/* The rest accept NULL, which is a daemon that keeps no state. */

void nd_snapshots_close(nd_snapshots *snapshots);

/* Fails with unavailable, naming the file and the cause, if that client's snapshot could not be
 * restored. */
nd_status nd_snapshots_check(nd_snapshots *snapshots, const char *name);

typedef struct {
    const char *client;
    const char *unrestored; /* why it could not be restored, or NULL */
    double age; /* otherwise: seconds since it was written, found unchanged or restored */
} nd_snapshot_state;

/* Visits each snapshot, or unless only is NULL, that client's. Waits for no turn and no disk.
 * visit must not use snapshots. */
void nd_snapshots_each(nd_snapshots *snapshots, const char *only,
                       void (*visit)(void *context, const nd_snapshot_state *state), void *context);

/* Saves all that the client's queued work leaves. It is on the disk when this returns. *out is all
 * zeros if the client holds nothing, and so has no file. */
nd_status nd_snapshots_save(nd_snapshots *snapshots, nd_client *client, nd_contents *out);
