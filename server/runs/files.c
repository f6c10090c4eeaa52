/* Writes checkpoints to the disk, and decides which of them stay there. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "common/clock.h"
#include "common/parse.h"
#include "server/runs/run.h"

/* Of a run on the disk: the two newest, and four older ones. */
enum { NEWEST_KEPT = 2, MOST_KEPT = 6 };
#define RETRY_SECONDS 10

static void unlock(const nd_run *run)
{
    pthread_mutex_unlock(&run->runs->lock);
}

static void lock(const nd_run *run)
{
    pthread_mutex_lock(&run->runs->lock);
}

/* ---- Which to remove ---- */

static const nd_checkpoint *next_on_disk(const nd_run *run, const nd_checkpoint *item)
{
    while ((item = nd_checkpoint_next(run, item)) && !item->on_disk)
        continue;
    return item;
}

static size_t count_on_disk(const nd_run *run)
{
    size_t count = 0;
    ND_EACH_CHECKPOINT(item, run)
    count += item->on_disk;
    return count;
}

/* Finds the file that would be missed least, other than the newest so many: the one whose loss
 * leaves the smallest gap for its age. What stays is thereby spaced ever wider. */
static nd_checkpoint *find_least_missed(const nd_run *run, size_t spared)
{
    size_t newer = count_on_disk(run);
    nd_checkpoint *least = NULL;
    TAILQ_FOREACH (least, &run->checkpoints, link)
        if (least->stale && least->on_disk && newer > 0) return least;

    double least_loss = INFINITY;
    int64_t before = 0;
    ND_EACH_CHECKPOINT(item, run)
    {
        if (!item->on_disk) continue;
        if (--newer < spared) break;
        const double age = (double)(nd_checkpoint_previous(run, NULL)->step - item->step);
        const double loss = (double)(next_on_disk(run, item)->step - before) / age;
        if (loss < least_loss && item->step != run->keep) least = item, least_loss = loss;
        before = item->step;
    }
    return least;
}

/* The checkpoint may be of another run than the caller's, which can go while the lock is off. If
 * the file cannot be removed, it is found again at the next start. */
static nd_status remove_file(nd_run *run, nd_checkpoint *checkpoint)
{
    nd_runs *runs = run->runs;
    const nd_path path = nd_run_path(run, checkpoint);
    checkpoint->on_disk = false;
    nd_run_tidy(run);
    pthread_mutex_unlock(&runs->lock);
    const nd_status st = nd_disk_remove(runs->disk, path.text);
    pthread_mutex_lock(&runs->lock);
    return st;
}

static void thin_out(nd_run *run)
{
    for (nd_checkpoint *item; (item = find_least_missed(run, NEWEST_KEPT));) {
        if (!item->stale && count_on_disk(run) <= MOST_KEPT) return;
        remove_file(run, item);
    }
}

/* ---- Room ---- */

/* A rank's newest checkpoint may be one that the others lack. */
static size_t count_indispensable(const nd_run *run)
{
    return run->key.member == ND_ALONE ? 1 : NEWEST_KEPT;
}

static uint64_t dispensable_bytes(const nd_run *run)
{
    uint64_t bytes = 0;
    size_t newer = count_on_disk(run);
    const bool has_any = newer > 0;
    const nd_checkpoint *item;
    TAILQ_FOREACH (item, &run->checkpoints, link) {
        if (!item->on_disk) continue;
        if (item->stale ? has_any : --newer >= count_indispensable(run) && item->step != run->keep)
            bytes += item->bytes;
    }
    return run->deleting ? 0 : bytes;
}

/* Runs without an owner give way first, and among those the one that has most to spare. */
static bool gives_way_before(const nd_run *a, const nd_run *b)
{
    if (!a->owner[0] != !b->owner[0]) return !a->owner[0];
    return dispensable_bytes(a) > dispensable_bytes(b);
}

/* Fails if the client's quota cannot be made to fit so many more bytes. Otherwise *donor is NULL if
 * they fit already, or else the run that is to give up a checkpoint. */
static nd_status find_donor(const nd_run *run, uint64_t bytes, uint64_t quota, nd_run **donor)
{
    uint64_t used = 0, dispensable = 0;
    *donor = NULL;
    for (nd_run *each = NULL; (each = nd_run_next(run->runs, run->client, each));) {
        used += nd_run_disk_bytes(each) + (each == run ? 0 : each->incoming_bytes);
        dispensable += dispensable_bytes(each);
        if (dispensable_bytes(each) && (!*donor || gives_way_before(each, *donor))) *donor = each;
    }
    if (used + bytes <= quota) *donor = NULL;
    if (used - dispensable + bytes <= quota) return nd_ok();
    return nd_fail(ND_STORAGE_ERROR,
                   "it needs %s, but the client's disk quota is %s, and its runs' last "
                   "checkpoints take %s; remove a run, or raise --disk-quota",
                   nd_size_show(bytes).text, nd_size_show(quota).text,
                   nd_size_show(used - dispensable).text);
}

static bool is_superseded_on_disk(const nd_run *run, const nd_checkpoint *item)
{
    size_t newer = 0;
    for (const nd_checkpoint *each = item; (each = next_on_disk(run, each));)
        newer++;
    return newer >= count_indispensable(run) && item->step != run->keep;
}

/* A checkpoint that would itself have to give way displaces none. Otherwise one that has given way,
 * and is still in memory, would come back at the cost of another. */
static nd_status fit_quota(nd_run *run, uint64_t bytes, uint64_t quota)
{
    for (nd_run *donor;;) {
        ND_TRY(find_donor(run, bytes, quota, &donor));
        if (!donor) return nd_ok();
        if (is_superseded_on_disk(run, run->writing))
            return nd_fail(ND_STORAGE_ERROR,
                           "the client's disk quota has no room for an older one");
        ND_TRY(remove_file(donor, find_least_missed(donor, count_indispensable(donor))));
    }
}

static uint64_t quota_of(const nd_run *run)
{
    const nd_runs *runs = run->runs;
    const uint64_t own = nd_access_terms(runs->access, run->client->name).disk;
    const uint64_t limit = runs->registry->limits.disk_quota;
    if (limit) return ND_MIN(own, limit);
    return own == UINT64_MAX ? runs->default_quota : own;
}

/* A disk that is full costs no older checkpoint, since it is not known who has filled it. */
static nd_status make_room(nd_run *run, uint64_t bytes)
{
    unlock(run);
    const uint64_t left = nd_disk_free_bytes(run->runs->disk);
    lock(run);
    const uint64_t for_snapshots = run->runs->registry->memory.total.used;
    if (bytes + for_snapshots <= left) return fit_quota(run, bytes, quota_of(run));
    return nd_fail(ND_STORAGE_ERROR,
                   "the disk is too full to take %s and still leave %s for snapshots; free some of "
                   "it",
                   nd_size_show(bytes).text, nd_size_show(for_snapshots).text);
}

static nd_status naming_run(const nd_run *run, nd_status st)
{
    nd_status_locate(&st, "a checkpoint of the run \"%s\" was not written to the disk",
                     run->key.name);
    return st;
}

void nd_run_foresee_write(nd_run *run, uint64_t bytes)
{
    const nd_status st = find_donor(run, bytes, quota_of(run), &(nd_run *){NULL});
    if (!st.code) return;
    nd_run_note(run, true, naming_run(run, st));
    if (run->retry_at == 0) run->retry_at = nd_now() + RETRY_SECONDS;
}

/* ---- Writing ---- */

static nd_status make_folder(const nd_run *run)
{
    ND_TRY(nd_snapshots_prepare_directory(run->runs->snapshots));
    return nd_disk_make_folder(run->runs->disk, nd_run_path(run, NULL).text);
}

nd_status nd_run_make_folder(nd_run *run)
{
    unlock(run);
    const nd_status st = make_folder(run);
    lock(run);
    return st;
}

static nd_status write_file(const nd_run *run, const nd_path *path, const nd_capture *contents,
                            uint64_t *bytes)
{
    const nd_disk *disk = run->runs->disk;
    nd_device *device = run->runs->registry->memory.device;
    int file;
    ND_TRY(make_folder(run));
    ND_TRY(nd_file_create(disk, nd_run_partial_path(run).text, &file));
    const nd_status st = nd_capture_write(contents, file, &run->deleting, bytes, &(nd_digits){0});
    if (st.code) {
        nd_file_close(file);
        return st;
    }
    ND_TRY(nd_file_finish(file));
    if (!contents->image && !device->healthy(device))
        return nd_fail(ND_DEVICE_ERROR,
                       "the GPU has faulted, so what was read from it is not kept");
    ND_TRY(nd_disk_rename(disk, nd_run_partial_path(run).text, path->text));
    return nd_disk_sync_folder(disk, nd_run_path(run, NULL).text);
}

nd_status nd_run_write(nd_run *run, nd_checkpoint *checkpoint, nd_capture *contents,
                       nd_allowance allowance)
{
    nd_disk *disk = run->runs->disk;
    const nd_path path = nd_run_path(run, checkpoint);
    uint64_t bytes = checkpoint->bytes;
    /* The hold keeps the checkpoint in its run, even if it becomes stale meanwhile. */
    nd_capture_hold(contents);
    run->writing = checkpoint;
    nd_status st = allowance == ND_WITHIN_QUOTA ? make_room(run, bytes) : nd_ok();
    if (!st.code) {
        run->incoming_bytes = bytes;
        unlock(run);
        nd_disk_enter(disk);
        st = write_file(run, &path, contents, &bytes);
        nd_disk_leave(disk);
        if (st.code) {
            nd_disk_remove(disk, nd_run_partial_path(run).text);
            nd_disk_remove(disk, path.text);
        }
        lock(run);
    }
    nd_capture_drop(contents);
    run->writing = NULL;
    run->incoming_bytes = 0;
    checkpoint->wanted = false;
    checkpoint->on_disk = !st.code;
    if (!st.code) checkpoint->bytes = bytes;
    return naming_run(run, st);
}

static nd_checkpoint *find_newest_wanted(const nd_run *run)
{
    nd_checkpoint *item = NULL;
    while ((item = nd_checkpoint_previous(run, item)) && !item->wanted)
        continue;
    return item;
}

nd_status nd_run_flush(nd_run *run, nd_allowance allowance)
{
    nd_status outcome = nd_ok();
    for (nd_checkpoint *item; !run->deleting && (item = find_newest_wanted(run));) {
        const nd_status st = nd_run_write(run, item, item->copy, allowance);
        /* An older one is no loss beside a newer one on the disk. */
        if (!run->deleting && !item->stale && !next_on_disk(run, item)) {
            run->retry_at = st.code ? nd_now() + RETRY_SECONDS : 0;
            nd_run_note(run, true, outcome = st);
        }
        nd_run_tidy(run);
    }
    thin_out(run);
    return outcome;
}

bool nd_run_has_disk_work(const nd_run *run)
{
    const nd_checkpoint *spare = find_least_missed(run, NEWEST_KEPT);
    return find_newest_wanted(run) || (spare && (spare->stale || count_on_disk(run) > MOST_KEPT));
}

/* ---- Files that go ---- */

static nd_checkpoint *find_on_disk_after(const nd_run *run, uint64_t serial)
{
    nd_checkpoint *item;
    TAILQ_FOREACH (item, &run->checkpoints, link)
        if (item->on_disk && item->serial > serial) break;
    return item;
}

void nd_run_forget_missing(nd_run *run)
{
    uint64_t serial = 0;
    for (nd_checkpoint *item; (item = find_on_disk_after(run, serial));) {
        const nd_path path = nd_run_path(run, item);
        serial = item->serial;
        unlock(run);
        const nd_status st = nd_disk_stat(run->runs->disk, path.text, &(struct stat){0});
        lock(run);
        item = find_on_disk_after(run, serial - 1);
        if (st.code == ND_NOT_FOUND && item && item->serial == serial) item->on_disk = false;
        nd_run_tidy(run);
    }
}

/* The oldest go first, so a crash meanwhile cannot leave a run that resumes from an old step. */
nd_status nd_run_remove_files(nd_run *run)
{
    for (nd_checkpoint *item; (item = find_on_disk_after(run, 0));) {
        const nd_path path = nd_run_path(run, item);
        unlock(run);
        const nd_status st = nd_disk_remove(run->runs->disk, path.text);
        lock(run);
        ND_TRY(st);
        item->on_disk = false;
    }
    unlock(run);
    const nd_status st = nd_disk_remove_folder(run->runs->disk, nd_run_path(run, NULL).text);
    lock(run);
    return st;
}
