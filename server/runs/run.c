/* The bookkeeping of one run: which checkpoints it has, and which of them stay in host memory. */
#include "server/runs/run.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "server/core/log.h"

enum { KEPT_IN_MEMORY = 2 };
/* Covers the records of its checkpoints too. */
#define RECORD_BYTES (4 * ND_KIB)

static void identify(const nd_client *client, const nd_key *key, nd_run *out)
{
    snprintf(out->id, sizeof out->id, "%s/%s", client->name, key ? nd_key_show(key).text : "");
}

nd_status nd_run_new(nd_runs *runs, nd_client *client, const nd_key *key, nd_run **out)
{
    nd_run *run = malloc(sizeof *run);
    if (!run) return nd_no_host_memory();
    *run = (nd_run){.runs = runs,
                    .client = nd_client_hold(client),
                    .key = *key,
                    .record = {&client->heap.records},
                    .keep = -1,
                    .idle_since = nd_now()};
    identify(client, key, run);
    TAILQ_INIT(&run->checkpoints);
    const nd_status st = nd_charge_add(&run->record, RECORD_BYTES);
    if (st.code)
        nd_run_free(run);
    else
        *out = run;
    return st;
}

void nd_run_free(nd_run *run)
{
    for (nd_checkpoint *item = TAILQ_FIRST(&run->checkpoints), *next; item; item = next) {
        next = TAILQ_NEXT(item, link);
        nd_capture_drop(item->copy);
        free(item);
    }
    for (nd_image *spare = run->spares, *next; spare; spare = next) {
        next = spare->next;
        nd_image_free(spare);
    }
    nd_charge_refund(&run->record);
    nd_client_drop(run->client);
    free(run);
}

nd_run *nd_run_next(const nd_runs *runs, const nd_client *client, const nd_run *previous)
{
    nd_run first;
    first.id[0] = '\0';
    if (client) identify(client, NULL, &first);
    nd_run *run = previous ? nd_index_next(&previous->node) : nd_index_from(&runs->index, first.id);
    return run && (!client || run->client == client) ? run : NULL;
}

nd_run *nd_run_find(const nd_runs *runs, const nd_client *client, const nd_key *key)
{
    nd_run wanted;
    identify(client, key, &wanted);
    return nd_index_find(&runs->index, wanted.id);
}

/* ---- Checkpoints ---- */

nd_checkpoint *nd_checkpoint_next(const nd_run *run, const nd_checkpoint *previous)
{
    nd_checkpoint *item = previous ? TAILQ_NEXT(previous, link) : TAILQ_FIRST(&run->checkpoints);
    return item && item->stale ? nd_checkpoint_next(run, item) : item;
}

nd_checkpoint *nd_checkpoint_previous(const nd_run *run, const nd_checkpoint *next)
{
    nd_checkpoint *item = next ? TAILQ_PREV(next, nd_checkpoints, link)
                               : TAILQ_LAST(&run->checkpoints, nd_checkpoints);
    return item && item->stale ? nd_checkpoint_previous(run, item) : item;
}

void nd_run_add(nd_run *run, nd_checkpoint *checkpoint, int64_t after)
{
    ND_EACH_CHECKPOINT(item, run)
    {
        if (item->step <= after) continue;
        item->stale = true;
        item->wanted = false;
        /* Until it is on the disk, a crash would bring back what it replaces. */
        checkpoint->wanted |= !checkpoint->on_disk && (item->on_disk || item == run->writing);
    }
    TAILQ_INSERT_TAIL(&run->checkpoints, checkpoint, link);
    run->last_serial = ND_MAX(run->last_serial, checkpoint->serial);
}

bool nd_checkpoint_is_idle(const nd_checkpoint *checkpoint)
{
    return checkpoint->copy && checkpoint->copy->holders == 1 && !checkpoint->wanted;
}

nd_image *nd_checkpoint_take_image(nd_checkpoint *checkpoint)
{
    nd_image *image = checkpoint->copy->image;
    checkpoint->copy->image = NULL;
    nd_capture_drop(checkpoint->copy);
    checkpoint->copy = NULL;
    return image;
}

void nd_run_tidy(nd_run *run)
{
    size_t newer = 0;
    for (nd_checkpoint *item = TAILQ_LAST(&run->checkpoints, nd_checkpoints), *older; item;
         item = older) {
        older = TAILQ_PREV(item, nd_checkpoints, link);
        const bool recent = !item->stale && newer++ < KEPT_IN_MEMORY;
        if (!recent && nd_checkpoint_is_idle(item)) {
            nd_image *image = nd_checkpoint_take_image(item);
            image->next = run->spares;
            run->spares = image;
        }
        if (item->copy || item->on_disk) continue;
        TAILQ_REMOVE(&run->checkpoints, item, link);
        free(item);
    }
}

bool nd_run_is_due(const nd_run *run)
{
    return run->runs->disk && !run->using_disk && nd_now() - run->saved_at >= run->runs->interval;
}

uint64_t nd_run_host_bytes(const nd_run *run)
{
    uint64_t bytes = run->busy_bytes;
    const nd_checkpoint *item;
    TAILQ_FOREACH (item, &run->checkpoints, link)
        if (item->copy) bytes += item->copy->image->bytes;
    for (const nd_image *spare = run->spares; spare; spare = spare->next)
        bytes += spare->bytes;
    return bytes;
}

uint64_t nd_run_disk_bytes(const nd_run *run)
{
    uint64_t bytes = 0;
    const nd_checkpoint *item;
    TAILQ_FOREACH (item, &run->checkpoints, link)
        if (item->on_disk) bytes += item->bytes;
    return bytes;
}

/* ---- Work ---- */

void nd_run_note(nd_run *run, bool of_disk, nd_status outcome)
{
    if (of_disk && outcome.code) outcome.code = ND_STORAGE_ERROR;
    if (!outcome.code && of_disk != (run->error.code == ND_STORAGE_ERROR)) return;
    if (outcome.code && outcome.code != run->error.code)
        nd_log("the client %s: %s", run->client->name, outcome.message);
    run->error = outcome;
}

bool nd_run_is_busy(const nd_run *run)
{
    return run->taking || run->preparing || run->using_disk;
}

void nd_run_want_all_on_disk(nd_run *run)
{
    ND_EACH_CHECKPOINT(item, run)
    item->wanted = run->runs->disk && !item->on_disk;
}

void nd_run_start(nd_run *run, bool *flag, void *(*work)(void *run))
{
    pthread_t thread;
    *flag = !nd_thread_start(&thread, work, run).code;
    if (*flag) pthread_detach(thread);
}

void nd_run_clear(nd_run *run, bool *flag)
{
    *flag = false;
    pthread_cond_broadcast(&run->runs->changed);
}
