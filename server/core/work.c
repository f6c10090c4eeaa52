#include "server/core/work.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

/* Each flight holds its memory, and a few are enough to keep the device busy. */
enum { MOST_FLIGHTS = 4 };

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
    *pipeline = (nd_pipeline){queue, stream, usage, .lock = PTHREAD_MUTEX_INITIALIZER};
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

static void finish(nd_pipeline *pipeline, nd_work *work, nd_status outcome)
{
    delist(pipeline, work);
    work->outcome = unless_cancelled(work, outcome);
    work->finished_at = nd_now();
    if (work->deferred) return;
    nd_client_usage_add_work(pipeline->usage, work->started_at - work->queued_at,
                             work->finished_at - work->started_at);
    if (work->on_finish) work->on_finish(work);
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

void nd_pipeline_drain(nd_pipeline *pipeline)
{
    while (pipeline->oldest)
        retire_oldest(pipeline, await_device(pipeline->oldest));
}

bool nd_pipeline_will_store(const nd_pipeline *pipeline, const char *name)
{
    for (const nd_flight *flight = pipeline->oldest; flight; flight = flight->next)
        for (size_t i = 0; i < flight->work->store_count; i++)
            if (!strcmp(flight->work->stores[i], name)) return true;
    return false;
}

/* For the flight's owner, without the turn. Whoever has the turn may retire the flight first. */
static void see_retired(nd_flight *flight, nd_place *place)
{
    nd_pipeline *pipeline = flight->pipeline;
    const nd_status waited = await_device(flight);
    nd_place_take_first(place, pipeline->queue);
    if (nd_place_await_turn_unless(place, &flight->retired))
        while (!flight->retired)
            retire_oldest(pipeline, waited);
    pipeline->stream->device->close_event(pipeline->stream->device, flight->done);
}

/* Marks the end of the work's launches. False if the flight cannot begin, or need not. */
static bool take_off(nd_flight *flight)
{
    nd_pipeline *pipeline = flight->pipeline;
    nd_device *device = pipeline->stream->device;
    if (!device->asynchronous || device->open_event(device, &flight->done).code) return false;
    if (device->mark(pipeline->stream, flight->done).code) {
        device->close_event(device, flight->done);
        return false;
    }
    nd_flight **link = &pipeline->oldest;
    while (*link)
        link = &(*link)->next;
    *link = flight;
    pipeline->queue->flights++;
    return true;
}

/* Does the work's part in its turn, and gives whether it is then in flight. flight may be NULL. */
static bool perform(nd_pipeline *pipeline, nd_work *work, nd_flight *flight)
{
    if (pipeline->queue->flights == MOST_FLIGHTS)
        retire_oldest(pipeline, await_device(pipeline->oldest));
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
    if (!st.code && flight && take_off(flight)) return true;

    nd_pipeline_drain(pipeline);
    const nd_status waited = nd_stream_wait(pipeline->stream);
    retire(pipeline, work, waited.code ? waited : st);
    return false;
}

/* ---- Work that has a caller, and work that has none ---- */

void nd_work_run(nd_pipeline *pipeline, nd_work *work, nd_place *place, nd_waiter waiter)
{
    nd_flight flight = {.pipeline = pipeline, .work = work};
    work->waiter = waiter;
    enlist(pipeline, work, &place->link);
    if (!nd_place_await_turn_unless(place, &work->cancelled)) {
        work->started_at = nd_now();
        finish(pipeline, work, nd_ok());
    } else if (perform(pipeline, work, &flight)) {
        nd_place_leave(place);
        see_retired(&flight, place);
    }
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
    if (perform(pipeline, work, flight)) {
        if (!nd_queue_post(&pipeline->awaiting, &flight->task).code) return;
        nd_pipeline_drain(pipeline);
        pipeline->stream->device->close_event(pipeline->stream->device, flight->done);
    }
    free(flight);
}
