#include "server/core/work.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "server/core/thread.h"

/* Each flight holds its memory, and a few are enough to keep the device busy. */
enum { MOST_CONVOYS = 4 };
/* A convoy's first caller waits for the launches of all its followers. */
enum { MOST_FOLLOWERS = 15 };

/* A short call is answered even during a stop, or to a caller that has only shut its sending side.
 */
#define GRACE_SECONDS 0.25

void nd_work_destroy(nd_work *work)
{
    nd_charge charge = work->charge;
    work->destroy(work);
    nd_charge_refund(&charge);
}

void nd_pipeline_open(nd_pipeline *pipeline, nd_queue *queue, nd_stream *stream,
                      nd_client_usage *usage)
{
    *pipeline = (nd_pipeline){queue, stream, usage, .lock = ND_BRIEF_LOCK};
    nd_queue_open(&pipeline->awaiting);
}

void nd_pipeline_close(nd_pipeline *pipeline)
{
    nd_place last;
    nd_place_take(&last, pipeline->queue);
    nd_place_await_turn(&last);
    nd_place_leave(&last);
    nd_queue_close(&pipeline->awaiting);
    pthread_mutex_destroy(&pipeline->lock);
}

/* ---- Cancelling ---- */

/* Needs the lock held. */
static bool cancel(nd_pipeline *pipeline, nd_work *work, nd_code refusal, const char *reason)
{
    if (work->committed || work->cancelled) return work->cancelled;
    work->refusal = refusal;
    work->reason = reason;
    __atomic_store_n(&work->cancelled, 1, __ATOMIC_RELEASE);
    if (!work->job) nd_queue_rouse(pipeline->queue);
    return true;
}

bool nd_work_cancel(nd_pipeline *pipeline, nd_work *work)
{
    pthread_mutex_lock(&pipeline->lock);
    const bool in_time = cancel(pipeline, work, ND_CONFLICT, "its job was deleted");
    pthread_mutex_unlock(&pipeline->lock);
    return in_time;
}

void nd_pipeline_cancel(nd_pipeline *pipeline, nd_cancellation why)
{
    const double grace_began = nd_now() - GRACE_SECONDS;
    nd_work *work;
    pthread_mutex_lock(&pipeline->lock);
    LIST_FOREACH (work, &pipeline->unfinished, unfinished) {
        const bool may_go = work->dispensable && work->queued_at < grace_began;
        if (why == ND_DELETING && work->retire)
            cancel(pipeline, work, ND_CONFLICT, "an admin deleted this client");
        else if ((why == ND_HALTING && work->retire) || (why == ND_STOPPING && may_go))
            cancel(pipeline, work, ND_UNAVAILABLE, "the daemon is stopping");
        else if (may_go && !work->job && work->waiter.has_left(work->waiter.context))
            cancel(pipeline, work, ND_CONFLICT, "its connection was shut");
    }
    pthread_mutex_unlock(&pipeline->lock);
}

/* Returns st, unless the work has been cancelled: then any other failure may be an effect of that.
 */
static nd_status unless_cancelled(const nd_work *work, nd_status st)
{
    if (!__atomic_load_n(&work->cancelled, __ATOMIC_ACQUIRE)) return st;
    return nd_fail(work->refusal, "the call was cancelled and changed nothing, since %s",
                   work->reason);
}

nd_status nd_work_commit(nd_pipeline *pipeline, nd_work *work)
{
    pthread_mutex_lock(&pipeline->lock);
    work->committed = !work->cancelled;
    pthread_mutex_unlock(&pipeline->lock);
    return unless_cancelled(work, nd_ok());
}

/* ---- The beginning and the end of work ---- */

static void enlist(nd_pipeline *pipeline, nd_work *work, nd_task *task)
{
    task->overlaps = work->retire != NULL;
    work->queued_at = nd_now();
    pthread_mutex_lock(&pipeline->lock);
    LIST_INSERT_HEAD(&pipeline->unfinished, work, unfinished);
    pthread_mutex_unlock(&pipeline->lock);
}

static void delist(nd_pipeline *pipeline, nd_work *work)
{
    pthread_mutex_lock(&pipeline->lock);
    LIST_REMOVE(work, unfinished);
    pthread_mutex_unlock(&pipeline->lock);
}

static void conclude(nd_pipeline *pipeline, nd_work *work, nd_status outcome)
{
    work->outcome = unless_cancelled(work, outcome);
    work->finished_at = nd_now();
    if (work->deferred) return;
    nd_client_usage_add_work(pipeline->usage, work->started_at - work->queued_at,
                             work->finished_at - work->started_at);
    if (work->on_host) nd_client_usage_add_host_call(pipeline->usage);
    if (work->on_finish) work->on_finish(work);
}

static void finish(nd_pipeline *pipeline, nd_work *work, nd_status outcome)
{
    delist(pipeline, work);
    conclude(pipeline, work, outcome);
}

/* ---- Flights ---- */

static void retire(nd_pipeline *pipeline, nd_work *work, nd_status outcome)
{
    /* Time on the stream behind an earlier flight counts as time in the queue. */
    work->started_at = fmax(work->started_at, pipeline->last_finished_at);
    const int *const outer = pipeline->stream->cancelled;
    pipeline->stream->cancelled = &work->cancelled;
    outcome = work->retire(work, unless_cancelled(work, outcome));
    pipeline->stream->cancelled = outer;
    pipeline->last_finished_at = nd_now();
    finish(pipeline, work, outcome);
}

static nd_status await_device(const nd_flight *flight)
{
    nd_device *device = flight->pipeline->stream->device;
    return device->wait_event(device, flight->done);
}

/* waited is the outcome of a wait for this flight or a later one. */
static void retire_oldest(nd_pipeline *pipeline, nd_status waited)
{
    nd_flight *flight = pipeline->oldest;
    pipeline->oldest = flight->next;
    retire(pipeline, flight->work, waited);
    pipeline->queue->flights--;
    __atomic_store_n(&flight->retired, 1, __ATOMIC_RELEASE); /* its owner may now free it */
    nd_queue_rouse(pipeline->queue);
}

/* The convoy that is still being put together has no event yet. */
static void retire_oldest_convoy(nd_pipeline *pipeline)
{
    const nd_flight *last = pipeline->oldest;
    size_t count = 1;
    for (; !last->ends_convoy && last->next; last = last->next)
        count++;
    const nd_status waited =
        last->ends_convoy ? await_device(last) : nd_stream_wait(pipeline->stream);
    while (count--)
        retire_oldest(pipeline, waited);
}

void nd_pipeline_drain(nd_pipeline *pipeline)
{
    while (pipeline->oldest)
        retire_oldest_convoy(pipeline);
}

bool nd_pipeline_will_store(const nd_pipeline *pipeline, const char *name)
{
    for (const nd_flight *flight = pipeline->oldest; flight; flight = flight->next)
        for (size_t i = 0; i < flight->work->store_count; i++)
            if (!strcmp(flight->work->stores[i], name)) return true;
    return false;
}

/* For the leader of the convoy that ends in this flight, without the turn. Whoever has the turn may
 * retire the flights first. */
static void see_retired(nd_flight *last, nd_place *place)
{
    nd_pipeline *pipeline = last->pipeline;
    const nd_status waited = await_device(last);
    nd_place_take_first(place, pipeline->queue);
    if (nd_place_await_turn_unless(place, &last->retired))
        while (!last->retired)
            retire_oldest(pipeline, waited);
    pipeline->stream->device->close_event(pipeline->stream->device, last->done);
}

static void begin_convoy(nd_pipeline *pipeline)
{
    size_t convoys = 0;
    for (const nd_flight *flight = pipeline->oldest; flight; flight = flight->next)
        convoys += flight->ends_convoy;
    if (convoys == MOST_CONVOYS) retire_oldest_convoy(pipeline);
}

/* Marks the end of the convoy's launches, and returns its last flight. It returns NULL if none of
 * its work is left in flight. */
static nd_flight *end_convoy(nd_pipeline *pipeline)
{
    nd_flight *last = pipeline->oldest;
    while (last && last->next)
        last = last->next;
    if (!last || last->ends_convoy) return NULL;

    nd_device *device = pipeline->stream->device;
    if (!device->open_event(device, &last->done).code) {
        last->ends_convoy = !device->mark(pipeline->stream, last->done).code;
        if (last->ends_convoy) return last;
        device->close_event(device, last->done);
    }
    nd_pipeline_drain(pipeline);
    return NULL;
}

static void take_off(nd_flight *flight)
{
    nd_flight **link = &flight->pipeline->oldest;
    while (*link)
        link = &(*link)->next;
    *link = flight;
    flight->pipeline->queue->flights++;
}

/* Does the work's part in its turn, and gives whether it is then in flight. flight may be NULL. */
static bool perform(nd_pipeline *pipeline, nd_work *work, nd_flight *flight)
{
    work->started_at = nd_now();
    if (!work->retire) {
        const nd_status st = nd_work_commit(pipeline, work);
        finish(pipeline, work, st.code ? st : work->perform(work));
        return false;
    }

    pipeline->stream->cancelled = &work->cancelled;
    nd_status st = unless_cancelled(work, nd_ok());
    if (!st.code) st = work->perform(work);
    pipeline->stream->cancelled = NULL;
    if (!st.code && flight && pipeline->stream->device->asynchronous) {
        take_off(flight);
        return true;
    }

    nd_pipeline_drain(pipeline);
    const nd_status waited = nd_stream_wait(pipeline->stream);
    retire(pipeline, work, waited.code ? waited : st);
    return false;
}

/* ---- Work that has a caller, and work that has none ---- */

static bool is_small(void *flight)
{
    const nd_gauge gauge = ((const nd_flight *)flight)->work->gauge;
    return gauge.is_small && gauge.is_small(gauge.context);
}

static void lead_convoy(nd_flight *own, nd_place *place)
{
    nd_pipeline *pipeline = own->pipeline;
    nd_place *followers[MOST_FOLLOWERS];
    size_t count = 0;
    begin_convoy(pipeline);
    if (!perform(pipeline, own->work, own)) return;
    while (count < MOST_FOLLOWERS &&
           (followers[count] = nd_queue_take_follower(pipeline->queue, is_small))) {
        nd_flight *flight = followers[count++]->link.offer;
        perform(pipeline, flight->work, flight);
    }

    nd_flight *last = end_convoy(pipeline);
    nd_place_leave(place);
    if (last) see_retired(last, place);
    /* Waking a thread is a system call, which those in line need not wait for. */
    if (count) nd_place_leave(place);
    for (size_t i = 0; i < count; i++)
        nd_place_dismiss(followers[i]);
}

void nd_work_run(nd_pipeline *pipeline, nd_work *work, nd_place *place, nd_waiter waiter)
{
    nd_flight flight = {.pipeline = pipeline, .work = work};
    work->waiter = waiter;
    enlist(pipeline, work, &place->link);
    if (nd_place_await_turn_or_follow(place, &work->cancelled, &flight)) {
        lead_convoy(&flight, place);
    } else if (place->queue) { /* It was cancelled in line, and no leader has done it. */
        work->started_at = nd_now();
        finish(pipeline, work, nd_ok());
    }
}

void nd_work_run_unqueued(nd_pipeline *pipeline, nd_work *work)
{
    work->queued_at = work->started_at = nd_now();
    conclude(pipeline, work, work->retire(work, work->perform(work)));
}

nd_status nd_work_post(nd_pipeline *pipeline, nd_work *work, nd_place *place, nd_task *task)
{
    enlist(pipeline, work, task);
    const nd_status st = nd_place_hand_over(place, task);
    if (st.code) delist(pipeline, work);
    return st;
}

static void await_job(nd_task *task)
{
    nd_place place;
    see_retired((nd_flight *)task, &place);
    nd_place_leave(&place);
    free(task);
}

void nd_work_run_posted(nd_pipeline *pipeline, nd_work *work)
{
    nd_flight *flight = malloc(sizeof *flight);
    if (flight) *flight = (nd_flight){{await_job}, pipeline, work};
    begin_convoy(pipeline);
    if (perform(pipeline, work, flight) && end_convoy(pipeline)) {
        if (!nd_queue_post(&pipeline->awaiting, &flight->task).code) return;
        nd_pipeline_drain(pipeline);
        pipeline->stream->device->close_event(pipeline->stream->device, flight->done);
    }
    free(flight);
}
