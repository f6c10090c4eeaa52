/* The names of runs' files, and finding the runs again from them. A checkpoint is the file
 * runs/CLIENT/RUN/STEP-SERIAL-TAG.safetensors, so a start opens none, and a damaged one still has
 * its place in the run. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "server/runs/run.h"

nd_path nd_run_path(const nd_run *run, const nd_checkpoint *checkpoint)
{
    nd_path path;
    const nd_key_label label = nd_key_show(&run->key);
    const char *suffix = label.text + strlen(run->key.name);
    const int length = snprintf(path.text, sizeof path.text, ND_RUNS_FOLDER "/%s/%s",
                                nd_snapshot_name(run->client->name, "").text,
                                nd_snapshot_name(run->key.name, suffix).text);
    if (checkpoint)
        snprintf(path.text + length, sizeof path.text - length,
                 "/%" PRId64 "-%" PRIu64 "-%s.safetensors", checkpoint->step, checkpoint->serial,
                 checkpoint->tag);
    return path;
}

nd_path nd_run_partial_path(const nd_run *run)
{
    nd_path path = nd_run_path(run, NULL);
    const size_t length = strlen(path.text);
    snprintf(path.text + length, sizeof path.text - length, "/partial");
    return path;
}

/* A name is ours only if it is the very one that its parts would be written as. */
static bool ends_in(const nd_path *path, const char *name)
{
    return !strcmp(strrchr(path->text, '/') + 1, name);
}

typedef struct {
    nd_runs *runs;
    nd_client *client;
    nd_run *run;
    uint64_t bytes;
} scan;

static void insert_by_serial(nd_run *run, nd_checkpoint *fresh)
{
    nd_checkpoint *later;
    TAILQ_FOREACH (later, &run->checkpoints, link)
        if (later->serial > fresh->serial) break;
    if (later)
        TAILQ_INSERT_BEFORE(later, fresh, link);
    else
        TAILQ_INSERT_TAIL(&run->checkpoints, fresh, link);
    run->last_serial = ND_MAX(run->last_serial, fresh->serial);
}

static nd_status notice_checkpoint(void *context, const char *name)
{
    scan *s = context;
    char *rest;
    struct stat facts;
    nd_checkpoint found = {.step = strtoll(name, &rest, 10), .on_disk = true};
    if (*rest == '-') found.serial = strtoull(rest + 1, &rest, 10);
    if (*rest == '-')
        snprintf(found.tag, sizeof found.tag, "%.*s", (int)strcspn(rest + 1, "."), rest + 1);
    const nd_path path = nd_run_path(s->run, &found);
    if (found.step < 0 || !found.serial || nd_check_tag(found.tag).code || !ends_in(&path, name))
        return nd_ok();
    if (!nd_disk_stat(s->runs->disk, path.text, &facts).code) {
        s->bytes += found.bytes = (uint64_t)facts.st_size;
        found.taken_at = nd_now() - ND_MAX(difftime(time(NULL), facts.st_mtime), 0);
    }
    nd_checkpoint *checkpoint = malloc(sizeof *checkpoint);
    if (!checkpoint) return nd_no_host_memory();
    *checkpoint = found;
    insert_by_serial(s->run, checkpoint);
    return nd_ok();
}

/* A crash can leave the files that a later checkpoint has gone back behind. */
static void mark_stale(nd_run *run)
{
    int64_t lowest = INT64_MAX;
    nd_checkpoint *item;
    TAILQ_FOREACH_REVERSE(item, &run->checkpoints, nd_checkpoints, link)
    {
        item->stale = item->step >= lowest;
        lowest = ND_MIN(lowest, item->step);
    }
}

static nd_status notice_run(void *context, const char *name)
{
    scan *s = context;
    const char *at = strchr(name, '@');
    const long rank = at ? strtol(at + 1, NULL, 10) : ND_ALONE;
    nd_key key = nd_run_key("", (int)rank);
    nd_file_name_decode(name, "@", key.name);
    if (nd_check_run_name(key.name).code || (at && (rank < 0 || rank > ND_MAX_MEMBER)))
        return nd_ok();

    ND_TRY(nd_run_new(s->runs, s->client, &key, &s->run));
    nd_run *run = s->run;
    const nd_path folder = nd_run_path(run, NULL);
    struct stat facts;
    const nd_status seen = nd_disk_stat(s->runs->disk, folder.text, &facts);
    if (!ends_in(&folder, name) || seen.code || !S_ISDIR(facts.st_mode)) {
        nd_run_free(run);
        return seen.code == ND_NOT_FOUND ? nd_ok() : seen;
    }
    nd_index_add(&s->runs->index, &run->node, run->id);
    nd_disk_remove(s->runs->disk, nd_run_partial_path(run).text);
    nd_status st = nd_disk_list(s->runs->disk, folder.text, notice_checkpoint, s);
    mark_stale(run);
    const nd_checkpoint *newest = nd_checkpoint_previous(run, NULL);
    if (newest) run->idle_since = newest->taken_at;
    nd_status_locate(&st, "%.150s", name);
    return st;
}

static nd_status notice_client(void *context, const char *name)
{
    scan *s = context;
    char client[ND_MAX_LABEL + 1];
    nd_path folder;
    struct stat facts;
    snprintf(folder.text, sizeof folder.text, ND_RUNS_FOLDER "/%s", name);
    if (!nd_snapshot_owner(name, "", client)) return nd_ok();
    const nd_status seen = nd_disk_stat(s->runs->disk, folder.text, &facts);
    if (seen.code) return seen.code == ND_NOT_FOUND ? nd_ok() : seen;
    if (!S_ISDIR(facts.st_mode)) return nd_ok();
    ND_TRY(nd_registry_client(s->runs->registry, client, &s->client));
    const nd_terms terms = nd_access_terms(s->runs->access, client);
    nd_client_begin_restoring(s->client, &terms);
    nd_status st = nd_registry_seat(s->client);
    if (!st.code) st = nd_disk_list(s->runs->disk, folder.text, notice_run, s);
    nd_client_end_restoring(s->client, &terms);
    nd_client_drop(s->client);
    nd_status_locate(&st, "%.150s", folder.text);
    return st;
}

/* A folder that cannot be listed stops the start, since its run would otherwise begin again. */
nd_status nd_runs_scan(nd_runs *runs, uint64_t *bytes)
{
    scan s = {runs};
    *bytes = 0;
    if (nd_disk_stat(runs->disk, ND_RUNS_FOLDER, &(struct stat){0}).code == ND_NOT_FOUND)
        return nd_ok();
    nd_status st = nd_disk_list(runs->disk, ND_RUNS_FOLDER, notice_client, &s);
    nd_status_locate(&st, "the runs in %.200s", runs->disk->path);
    *bytes = s.bytes;
    return st;
}
