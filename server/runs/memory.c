/* Takes checkpoints into host memory, and gives that memory up when the room is needed.
 *
 * A run takes turns with two images: each checkpoint overwrites the one before the newest. While
 * that one is being read or written to the disk, a third is needed. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/parse.h"
#include "server/core/log.h"
#include "server/runs/runs.h"

/* ---- Images. The helpers need the lock held. ---- */

static nd_image *pop_spare(nd_run *run)
{
    nd_image *spare = run->spares;
    if (spare) run->spares = spare->next;
    return spare;
}

static void push_spare(nd_run *run, nd_image *image)
{
    if (!image) return;
    image->next = run->spares;
    run->spares = image;
}

/* Lets go of the lock meanwhile. */
static nd_status reserve(nd_run *run, nd_image **image, uint64_t bytes)
{
    nd_heap *heap = &run->client->heap;
    pthread_mutex_unlock(&run->runs->lock);
    const nd_status st = nd_image_reserve(image, heap->memory, &heap->host, bytes);
    pthread_mutex_lock(&run->runs->lock);
    return st;
}

/* Finds a checkpoint that the next may overwrite. That is never the one which the run goes on from,
 * nor the newest, so a copy that fails leaves something to go back to. */
static nd_checkpoint *find_overwritable(const nd_run *run, int64_t after)
{
    ND_EACH_CHECKPOINT(item, run)
    {
        const nd_checkpoint *next = nd_checkpoint_next(run, item);
        if (next && (next->step <= after || item->step > after) && nd_checkpoint_is_idle(item))
            return item;
    }
    return NULL;
}

static void *prepare_spare(void *context)
{
    nd_run *run = context;
    pthread_mutex_t *lock = &run->runs->lock;
    pthread_mutex_lock(lock);
    nd_image *image = pop_spare(run);
    const bool wanted = run->owner[0] && !reserve(run, &image, run->expected_bytes).code;
    if (wanted) run->busy_bytes = image->bytes;
    pthread_mutex_unlock(lock);
    if (wanted)
        nd_image_prepare(image); /* If this fails, so does the copy, which reports it. */
    else
        nd_image_free(image);
    pthread_mutex_lock(lock);
    if (wanted) push_spare(run, image);
    run->busy_bytes = 0;
    nd_run_clear(run, &run->preparing);
    pthread_mutex_unlock(lock);
    return NULL;
}

void nd_run_tend_spares(nd_run *run)
{
    if (run->taking || run->preparing) return;
    const bool ready =
        run->spares ? nd_image_is_prepared(run->spares) : find_overwritable(run, INT64_MAX) != NULL;
    if (run->owner[0] ? run->wants_spare && run->expected_bytes && !ready : run->spares != NULL)
        nd_run_start(run, &run->preparing, prepare_spare);
    run->wants_spare = false;
}

static nd_status refuse_without_disk(const nd_run *run, uint64_t bytes)
{
    return nd_fail(ND_OUT_OF_MEMORY,
                   "the run \"%s\" needs room for two checkpoints of %s, which --host-memory does "
                   "not have, and the daemon has no --state-dir to write them to; give it either, "
                   "or remove other runs",
                   run->key.name, nd_size_show(bytes).text);
}

nd_status nd_run_reserve(nd_run *run, uint64_t bytes)
{
    nd_image *images[2] = {0};
    size_t had = 0;
    nd_status st = nd_ok();
    pthread_mutex_lock(&run->runs->lock);
    ND_EACH_CHECKPOINT(item, run)
    had += item->copy != NULL;
    for (size_t i = had; i < ND_COUNT(images) && !st.code; i++) {
        images[i] = pop_spare(run);
        st = reserve(run, &images[i], bytes);
    }
    for (size_t i = ND_COUNT(images); i-- > 0;)
        push_spare(run, images[i]);
    pthread_mutex_unlock(&run->runs->lock);
    return st.code ? refuse_without_disk(run, bytes) : st;
}

/* ---- Giving memory up ---- */

/* A rank's older checkpoint may be the only one that all ranks have. */
static nd_checkpoint *find_dispensable(const nd_run *run)
{
    ND_EACH_CHECKPOINT(item, run)
    {
        const bool outdone = run->key.member == ND_ALONE && nd_checkpoint_next(run, item);
        if (nd_checkpoint_is_idle(item) && (item->on_disk || outdone)) return item;
    }
    return NULL;
}

/* The run that has been idle for longest gives way first, and a live one gives up only spares. */
static nd_run *choose_donor(const nd_runs *runs, const nd_account *account)
{
    const nd_memory *memory = &runs->registry->memory;
    const bool of_all = account == &memory->host || account == &memory->paged;
    nd_run *idle = NULL, *live = NULL;
    for (nd_run *run = NULL; (run = nd_run_next(runs, NULL, run));) {
        if (!of_all && account != &run->client->heap.host) continue;
        if (run->owner[0] && run->spares && runs->disk) live = run;
        if (!run->owner[0] && (run->spares || find_dispensable(run)) &&
            (!idle || run->idle_since < idle->idle_since))
            idle = run;
    }
    return idle ? idle : live;
}

bool nd_runs_reclaim(void *context, const nd_account *account)
{
    nd_runs *runs = context;
    pthread_mutex_lock(&runs->lock);
    nd_run *run = choose_donor(runs, account);
    nd_client *client = run ? nd_client_hold(run->client) : NULL;
    nd_image *image = run ? pop_spare(run) : NULL;
    if (run && !image) {
        image = nd_checkpoint_take_image(find_dispensable(run));
        nd_run_tidy(run);
    }
    pthread_mutex_unlock(&runs->lock);
    nd_image_free(image);
    nd_client_drop(client);
    return client != NULL;
}

/* ---- Taking a checkpoint ---- */

typedef struct {
    nd_checkpoint checkpoint; /* first: the run frees it by this address */
    nd_run *run;
    nd_image *image;
    nd_taking taking;
    double delay; /* before its copy begins */
} draft;

/* Needs the lock held. Adds the checkpoint to the run, unless it has failed. */
static nd_status conclude(draft *fresh, nd_status st)
{
    nd_run *run = fresh->run;
    nd_checkpoint *checkpoint = &fresh->checkpoint;
    if (st.code) {
        free(fresh);
    } else {
        const bool due = fresh->taking.disk == ND_IF_DUE && nd_run_is_due(run);
        checkpoint->wanted =
            run->runs->disk && !checkpoint->on_disk && (due || fresh->taking.disk == ND_TO_DISK);
        if (checkpoint->wanted || checkpoint->on_disk) run->saved_at = checkpoint->taken_at;
        if (run->paced_at > 0 && checkpoint->step > run->paced_step)
            run->steps_per_second = (double)(checkpoint->step - run->paced_step) /
                                    (checkpoint->taken_at - run->paced_at);
        run->paced_step = checkpoint->step;
        run->paced_at = checkpoint->taken_at;
        run->wants_spare = true;
        nd_run_add(run, checkpoint, fresh->taking.after);
    }
    run->busy_bytes = 0;
    nd_run_tidy(run);
    nd_run_clear(run, &run->taking);
    return st;
}

static nd_status copy(draft *fresh)
{
    nd_run *run = fresh->run;
    pthread_mutex_t *lock = &run->runs->lock;
    const double began = nd_now(), bytes = (double)fresh->checkpoint.copy->bytes;
    nd_status st = nd_capture_copy(fresh->checkpoint.copy, fresh->image);
    if (st.code) nd_capture_drop(fresh->checkpoint.copy);
    nd_status_locate(&st, "step %" PRId64 " of the run \"%s\" was not copied",
                     fresh->checkpoint.step, run->key.name);
    pthread_mutex_lock(lock);
    run->copy_rate = bytes / (nd_now() - began);
    nd_run_note(run, false, st);
    st = conclude(fresh, st);
    pthread_mutex_unlock(lock);
    return st;
}

/* A copy fills the bus, and so slows the trainer's launches. That costs the trainer time only until
 * its launches are well ahead of the card, so a long copy lets the first part of an iteration pass,
 * if the optimizers' state will still be copied before their next step. */
static double choose_delay(const nd_run *run, const nd_capture *contents)
{
    const double longest = 0.1, margin = 1.25;
    if (!run->runs->registry->memory.device->asynchronous || run->copy_rate == 0) return 0;
    const double slack =
        contents->next_write - margin * (double)contents->urgent_bytes / run->copy_rate;
    const double duration = (double)contents->bytes / run->copy_rate;
    return fmax(fmin(fmin(slack, contents->next_write / 3), fmin(duration, longest)), 0);
}

static void *copy_in_background(void *context)
{
    draft *fresh = context;
    usleep((useconds_t)(1e6 * fresh->delay));
    copy(fresh);
    return NULL;
}

/* Needs the lock held. */
static nd_status write_straight(draft *fresh)
{
    nd_run *run = fresh->run;
    nd_runs *runs = run->runs;
    nd_capture *contents = fresh->checkpoint.copy;
    fresh->checkpoint.copy = NULL;
    nd_status st = refuse_without_disk(run, contents->bytes);
    if (runs->disk) {
        if (!run->went_straight)
            nd_log(
                "the client %s: checkpoints of the run \"%s\" (%s) go straight to the disk, which "
                "holds up its trainer, since --host-memory has no room for them",
                run->client->name, run->key.name, nd_size_show(contents->bytes).text);
        run->went_straight = true;
        while (run->using_disk)
            pthread_cond_wait(&runs->changed, &runs->lock);
        run->using_disk = true;
        st = nd_run_write(run, &fresh->checkpoint, contents, ND_WITHIN_QUOTA);
        nd_run_note(run, true, st);
        nd_run_clear(run, &run->using_disk);
    }
    pthread_mutex_unlock(&runs->lock);
    nd_capture_drop(contents);
    pthread_mutex_lock(&runs->lock);
    return conclude(fresh, st);
}

/* Needs the lock held. */
static nd_status find_image(draft *fresh)
{
    nd_run *run = fresh->run;
    nd_capture *contents = fresh->checkpoint.copy;
    while (run->preparing)
        pthread_cond_wait(&run->runs->changed, &run->runs->lock);
    fresh->image = pop_spare(run);
    nd_checkpoint *old = fresh->image ? NULL : find_overwritable(run, fresh->taking.after);
    if (old) fresh->image = nd_checkpoint_take_image(old);
    nd_run_tidy(run);
    const nd_status st = reserve(run, &fresh->image, contents->bytes);
    if (st.code)
        push_spare(run, fresh->image);
    else
        run->busy_bytes = fresh->image->bytes;
    return st;
}

nd_status nd_run_take(nd_run *run, nd_capture *contents, const nd_taking *taking)
{
    pthread_mutex_t *lock = &run->runs->lock;
    draft *fresh = malloc(sizeof *fresh);
    if (!fresh) {
        nd_capture_drop(contents);
        nd_run_abandon_taking(run);
        return nd_no_host_memory();
    }
    *fresh = (draft){
        {taking->step, .bytes = nd_capture_bound(contents), .taken_at = nd_now(), .copy = contents},
        run,
        .taking = *taking};
    snprintf(fresh->checkpoint.tag, sizeof fresh->checkpoint.tag, "%s", taking->tag);
    contents->record.account = &run->client->heap.host;
    nd_status st = nd_charge_add(&contents->record, nd_capture_footprint(contents));

    pthread_mutex_lock(lock);
    fresh->checkpoint.serial = ++run->last_serial;
    run->expected_bytes = contents->bytes;
    if (taking->keep >= 0) run->keep = taking->keep;
    if (!st.code) st = find_image(fresh);
    const bool has_image = !st.code;
    fresh->delay = choose_delay(run, contents);
    if (has_image && run->runs->disk) nd_run_foresee_write(run, fresh->checkpoint.bytes);
    if (!has_image) st = write_straight(fresh);
    pthread_mutex_unlock(lock);
    if (!has_image) return st;

    pthread_t thread;
    if (taking->wait || nd_thread_start(&thread, copy_in_background, fresh).code)
        return copy(fresh);
    pthread_detach(thread);
    return st;
}

void nd_run_abandon_taking(nd_run *run)
{
    pthread_mutex_t *lock = &run->runs->lock;
    pthread_mutex_lock(lock);
    nd_run_clear(run, &run->taking);
    pthread_mutex_unlock(lock);
}
