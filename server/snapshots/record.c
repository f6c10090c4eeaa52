#include "server/snapshots/record.h"

#include <stdio.h>
#include <string.h>

#include "common/clock.h"
#include "server/optim/optimizer.h"
#include "server/snapshots/capture.h"

/* Less than this is written about as soon as an image could be had for it. */
#define WORTH_AN_IMAGE (4 * ND_MIB)

void nd_record_open(nd_record *record, nd_disk *disk, nd_registry *registry, const char *client)
{
    *record = (nd_record){.disk = disk,
                          .registry = registry,
                          .saving = PTHREAD_MUTEX_INITIALIZER,
                          .lock = PTHREAD_MUTEX_INITIALIZER};
    snprintf(record->client, sizeof record->client, "%s", client);
}

void nd_record_close(nd_record *record)
{
    pthread_mutex_destroy(&record->saving);
    pthread_mutex_destroy(&record->lock);
}

static nd_file_name name_of(const nd_record *record)
{
    return nd_snapshot_name(record->client, ND_SNAPSHOT_SUFFIX);
}

static nd_file_name partial_name_of(const nd_record *record)
{
    return nd_snapshot_name(record->client, ND_PARTIAL_SUFFIX);
}

/* Keeps the client from changing: by taking its turn at place, or with NULL by pausing its queue.
 */
static void hold_still(nd_client *client, nd_place *place)
{
    if (!place) {
        nd_queue_pause(&client->queue);
        return;
    }
    nd_place_take(place, &client->queue);
    nd_place_await_turn(place);
}

/* Also drops the client, which may be NULL. */
static void let_go(nd_client *client, nd_place *place)
{
    if (!client) return;
    if (place)
        nd_place_leave(place);
    else
        nd_queue_resume(&client->queue);
    nd_client_drop(client);
}

/* Holds the client still and then takes the lock. If there is no client, takes only the lock and
 * gives NULL; one that is made later is not saved until that is let go. */
static nd_client *hold_still_and_lock(nd_record *record, nd_place *place)
{
    /* Any earlier save's flush is waited for here, where that does not hold up the client. */
    pthread_mutex_lock(&record->lock);
    nd_client *client = nd_registry_find(record->registry, record->client);
    if (!client) return NULL;
    pthread_mutex_unlock(&record->lock);
    hold_still(client, place);
    pthread_mutex_lock(&record->lock);
    return client;
}

/* The client must be held still. Steps are counted, since one without gradients changes no buffer.
 */
static nd_mark mark_of(const nd_client *client, bool handover)
{
    const nd_buffers *buffers = &client->buffers;
    nd_mark mark = {buffers->epoch, buffers->last_version, buffers->removals,
                    client->resources.edits, .claims = handover ? client->owners.edits + 1 : 0};
    ND_EACH_RESOURCE (item, &client->resources, ND_OPTIMIZERS)
        mark.steps += (uint64_t)((const nd_optimizer *)item)->last.number;
    return mark;
}

static bool same_mark(const nd_mark *a, const nd_mark *b)
{
    return !strcmp(a->epoch.text, b->epoch.text) && a->last_version == b->last_version &&
           a->removals == b->removals && a->edits == b->edits && a->steps == b->steps &&
           a->claims == b->claims;
}

nd_status nd_record_restore(nd_record *record, const nd_terms *terms)
{
    int file;
    nd_client *client = NULL;
    ND_TRY(nd_file_open(record->disk, name_of(record).text, &file));
    nd_status st = nd_registry_client(record->registry, record->client, &client);
    if (!st.code) {
        nd_place place;
        hold_still(client, &place);
        nd_client_begin_restoring(client, terms);
        st = nd_registry_seat(client);
        if (!st.code) st = nd_snapshot_read(client, file, &record->contents);
        nd_client_end_restoring(client, terms);
        record->mark = mark_of(client, record->contents.claims);
        if (!st.code) record->matched_at = nd_now();
        let_go(client, &place);
    }
    nd_file_close(file);
    return st;
}

static nd_status remove_file(nd_record *record)
{
    if (!record->on_disk) return nd_ok();
    record->mark = (nd_mark){0};
    ND_TRY(nd_disk_remove(record->disk, name_of(record).text));
    ND_TRY(nd_disk_sync(record->disk));
    record->on_disk = false;
    record->matched_at = 0;
    record->contents = (nd_contents){0};
    return nd_ok();
}

nd_status nd_record_delete_client(nd_record *record, bool *found)
{
    nd_client *client = nd_registry_find(record->registry, record->client);
    if (client) nd_pipeline_cancel(&client->pipeline, ND_DELETING);
    nd_client_drop(client);

    nd_place place;
    client = hold_still_and_lock(record, &place);
    *found = record->on_disk;
    const nd_status st = remove_file(record);
    if (!st.code && client) *found |= nd_client_empty_in_turn(client);
    pthread_mutex_unlock(&record->lock);
    let_go(client, &place);
    return st;
}

/* ---- Saving ---- */

typedef struct {
    enum { REMOVE, KEEP, REPLACE } outcome;
    int file;            /* the partial one, while it is open */
    nd_image *image;     /* until the capture takes it over */
    nd_capture *capture; /* while it has yet to be written */
    bool unmarked;       /* no request has changed the client since the file was written */
    nd_mark mark;
    nd_contents contents;
} draft;

/* Somebody may have removed it, and a stop that reports success must leave one. */
static bool file_is_there(const nd_record *record)
{
    int file;
    uint64_t bytes;
    if (nd_file_open(record->disk, name_of(record).text, &file).code) return false;
    const bool whole = !nd_file_size(file, &bytes).code && bytes == record->contents.bytes;
    nd_file_close(file);
    return whole;
}

/* The client must be held still. Leaves the draft without a capture if there is nothing to write.
 */
static nd_status list(const nd_record *record, nd_client *client, bool even_if_unchanged,
                      draft *fresh)
{
    const bool handover = record->registry->stopping && client->owners.count > 0;
    fresh->mark = mark_of(client, handover);
    fresh->unmarked =
        !even_if_unchanged && same_mark(&record->mark, &fresh->mark) && file_is_there(record);
    if (fresh->unmarked && !record->contents.mappable) {
        fresh->outcome = KEEP;
        return nd_ok();
    }
    const nd_contents *contents = &fresh->contents;
    ND_TRY(nd_capture_new(&fresh->capture));
    ND_TRY(nd_snapshot_list(client, handover, fresh->capture, &fresh->contents));
    if (contents->buffers || contents->optimizers || contents->pruners || contents->claims)
        return nd_ok();
    nd_capture_drop(fresh->capture);
    fresh->capture = NULL;
    return nd_ok();
}

/* Whether the draft is to be written from a copy in host memory, so that the client can go on
 * meanwhile. At a stop nobody is waiting to. */
static bool reserve_image(const nd_record *record, draft *fresh)
{
    nd_memory *memory = &record->registry->memory;
    return fresh->capture && fresh->capture->bytes >= WORTH_AN_IMAGE &&
           !record->registry->stopping &&
           !nd_image_reserve(&fresh->image, memory, &memory->host, fresh->capture->bytes).code;
}

static nd_status write_draft(const nd_record *record, draft *fresh)
{
    nd_contents *now = &fresh->contents;
    /* Writes to mapped memory leave no mark, so only reading it all can tell. */
    const bool same =
        fresh->unmarked &&
        !nd_capture_write(fresh->capture, ND_NO_FILE, NULL, &now->bytes, &now->checksum).code &&
        !strcmp(now->checksum.text, record->contents.checksum.text);
    fresh->outcome = same ? KEEP : REPLACE;
    if (same) return nd_ok();
    ND_TRY(nd_file_create(record->disk, partial_name_of(record).text, &fresh->file));
    return nd_capture_write(fresh->capture, fresh->file, NULL, &now->bytes, &now->checksum);
}

/* What was read from a device that has faulted since cannot be trusted. */
static nd_status check_device(const nd_record *record)
{
    nd_device *device = record->registry->memory.device;
    if (device->healthy(device)) return nd_ok();
    return nd_fail(ND_DEVICE_ERROR, "the GPU has faulted, so the last snapshot stays as it is");
}

static nd_status replace(nd_record *record, draft *fresh)
{
    const int file = fresh->file;
    fresh->file = ND_NO_FILE;
    ND_TRY(nd_file_finish(file));
    ND_TRY(check_device(record));
    ND_TRY(nd_disk_rename(record->disk, partial_name_of(record).text, name_of(record).text));
    record->on_disk = true;
    record->mark = (nd_mark){0};
    ND_TRY(nd_disk_sync(record->disk));
    record->mark = fresh->mark;
    record->contents = fresh->contents;
    return nd_ok();
}

static nd_status publish(nd_record *record, draft *fresh)
{
    if (fresh->outcome == REPLACE) return replace(record, fresh);
    ND_TRY(check_device(record));
    return fresh->outcome == REMOVE ? remove_file(record) : nd_ok();
}

/* Holds the client still, takes the lock, and lists what *client holds, if there is such a client.
 * Getting an image ready takes seconds, which the client must not wait for. So it is let go for
 * that time, and then listed afresh. */
static nd_status begin_draft(nd_record *record, nd_place *place, bool even_if_unchanged,
                             draft *fresh, nd_client **client)
{
    for (bool prepared = false;; prepared = true) {
        *fresh = (draft){REMOVE, ND_NO_FILE, fresh->image};
        *client = hold_still_and_lock(record, place);
        if (*client) ND_TRY(list(record, *client, even_if_unchanged, fresh));
        if (prepared || !reserve_image(record, fresh)) return nd_ok();
        nd_capture_drop(fresh->capture);
        pthread_mutex_unlock(&record->lock);
        let_go(*client, place);
        nd_image_prepare(fresh->image);
    }
}

static nd_status copy_to_image(draft *fresh)
{
    const nd_status st = nd_capture_copy(fresh->capture, fresh->image);
    fresh->image = NULL;
    if (!st.code) return st;
    nd_capture_drop(fresh->capture);
    fresh->capture = NULL;
    return st;
}

static nd_status save(nd_record *record, nd_place *place, bool even_if_unchanged, nd_contents *out)
{
    draft fresh = {0};
    nd_client *client;
    nd_status st = begin_draft(record, place, even_if_unchanged, &fresh, &client);
    const double drafted_at = nd_now();
    const bool copies = !st.code && reserve_image(record, &fresh);
    if (copies) {
        st = copy_to_image(&fresh);
        let_go(client, place);
    }
    nd_disk_enter(record->disk);
    if (!st.code && fresh.capture) st = write_draft(record, &fresh);
    /* Later work finds no block shared, and does not wait for the disk's flush. */
    nd_capture_drop(fresh.capture);
    if (!copies) let_go(client, place);
    nd_image_free(fresh.image);

    if (!st.code) st = publish(record, &fresh);
    if (!st.code && fresh.outcome != REMOVE) record->matched_at = drafted_at;
    nd_file_close(fresh.file);
    nd_disk_leave(record->disk);
    if (st.code && fresh.outcome == REPLACE)
        nd_disk_remove(record->disk, partial_name_of(record).text);
    *out = record->contents;
    pthread_mutex_unlock(&record->lock);
    return st;
}

nd_status nd_record_save(nd_record *record, nd_save_kind kind, nd_contents *out)
{
    if (kind == ND_SAVE_CHANGES) return save(record, NULL, false, out);
    /* Without this lock two saves could queue together, and the second would keep the turn while it
     * waited for the first one's flush. */
    pthread_mutex_lock(&record->saving);
    const nd_status st = save(record, &(nd_place){0}, true, out);
    pthread_mutex_unlock(&record->saving);
    return st;
}
