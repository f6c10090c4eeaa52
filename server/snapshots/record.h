/* One client's snapshot: what is known of its file, and each way in which that file changes.
 * Thread-safe once it is restored. The caller of any function here has no place in a queue. */
#pragma once

#include "server/core/registry.h"
#include "server/snapshots/disk.h"
#include "server/snapshots/format.h"

/* A client's mark differs once a request has changed anything that is saved. */
typedef struct {
    nd_id epoch;
    uint64_t last_version, removals, edits, steps;
    uint64_t claims; /* 0 unless they are saved too */
} nd_mark;

typedef struct {
    nd_disk *disk;
    nd_registry *registry;
    char client[ND_MAX_LABEL + 1];
    /* A save that waits in the queue holds this from before it takes its place. */
    pthread_mutex_t saving;

    /* Guards the file and the rest. Its holder never waits for the client's turn or a pause, so
     * whoever has either may wait for it. */
    pthread_mutex_t lock;
    bool on_disk; /* there is a file, or could be after a loss of power */
    nd_mark mark; /* the client's when it held what the file does; {0} if that is in doubt */
    nd_contents contents;
    /* When the client was last known to hold what the file does, or 0. Anyone may read it. */
    _Atomic double matched_at;
} nd_record;

void nd_record_open(nd_record *record, nd_disk *disk, nd_registry *registry, const char *client);
void nd_record_close(nd_record *record);

/* After a failure the client holds nothing. */
nd_status nd_record_restore(nd_record *record, const nd_terms *terms);

typedef enum {
    ND_SAVE_ASKED_FOR, /* after the work that is queued, and even if nothing has changed */
    ND_SAVE_CHANGES,   /* what is committed now, whatever is queued or running */
} nd_save_kind;

/* A client that holds nothing, or is no more, is saved by removing its file. After a failure the
 * file is whole, and is the old one unless only the directory's flush failed. */
nd_status nd_record_save(nd_record *record, nd_save_kind kind, nd_contents *out);
/* Removes the file and then empties the client, in one turn ahead of any dispensable work. After a
 * failure the client holds what it did. *found is whether there was a file or anything to free. */
nd_status nd_record_delete_client(nd_record *record, bool *found);
