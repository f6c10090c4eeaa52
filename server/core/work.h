/* Takes a client's work through its turn, keeps it in flight after that, and cancels it.
 *
 * Most work does everything in its turn. Work that has a retire function only queues launches
 * there, so the next work's launches can follow at once. It is then in flight until a later turn
 * retires it. Flights are retired in the order in which they began, and only then change anything.
 *
 * A caller that has the turn also performs the small work that waits right behind it. Together they
 * are a convoy: one event marks its end, and one thread waits for that and retires all its flights.
 */
#pragma once

#include <sys/queue.h>

#include "kernels/device/device.h"
#include "server/core/account.h"
#include "server/core/queue.h"
#include "server/core/usage.h"

/* Whoever waits for work. */
typedef struct {
    bool (*has_left)(void *context);
    void *context;
} nd_waiter;

/* Tells, in the client's turn, whether work is so brief that others can be made to wait for it. */
typedef struct {
    bool (*is_small)(void *context);
    void *context;
} nd_gauge;

/* Whatever is to be done embeds this as its first member. */
typedef struct nd_work {
    /* Called at most once, in the client's turn. */
    nd_status (*perform)(struct nd_work *work);
    void (*destroy)(struct nd_work *work);
    /* Optional. Called once, in a turn, when the device has finished what perform queued. It gets
     * the outcome so far and returns the final one. Work that has it can be cancelled while it
     * runs, up to its nd_work_commit; other work only until its turn. */
    nd_status (*retire)(struct nd_work *work, nd_status outcome);
    bool on_host;   /* it is a host call, which needs neither the turn nor the stream */
    nd_gauge gauge; /* optional, for work that has a retire */
    /* It is only for its results, so it is cancelled once nobody wants those. */
    bool dispensable;
    const char **stores; /* the names of the buffers that its retire sets */
    size_t store_count;
    nd_charge charge; /* for the host memory that it keeps until its end */

    /* The pipeline sets the rest. */
    nd_status outcome;
    double queued_at, started_at, finished_at;
    struct nd_job *job;                      /* or NULL */
    void (*on_finish)(struct nd_work *work); /* for a job; the work may be gone after it */
    bool deferred;                           /* see jobs.h */

    /* The pipeline's lock guards these, but kernels read the flag. */
    nd_waiter waiter;
    int cancelled;
    nd_code refusal; /* this and the next say why it was cancelled */
    const char *reason;
    bool committed;
    LIST_ENTRY(nd_work) unfinished;
} nd_work;

/* The one way to end work. */
void nd_work_destroy(nd_work *work);

typedef struct nd_flight {
    nd_task task; /* first: the queue hands back its address */
    struct nd_pipeline *pipeline;
    nd_work *work;
    bool ends_convoy; /* only such a flight has an event */
    nd_event *done;
    int retired;
    struct nd_flight *next;
} nd_flight;

typedef struct nd_pipeline {
    nd_queue *queue; /* these three are borrowed */
    nd_stream *stream;
    nd_client_usage *usage;
    nd_queue awaiting; /* its thread awaits the flights of jobs, which have no caller to do that */

    /* For whoever has the turn. */
    nd_flight *oldest;
    double last_finished_at;

    pthread_mutex_t lock;
    LIST_HEAD(, nd_work) unfinished;
} nd_pipeline;

void nd_pipeline_open(nd_pipeline *pipeline, nd_queue *queue, nd_stream *stream,
                      nd_client_usage *usage);
/* Finishes all the work first. Nobody may have a place in the queue. */
void nd_pipeline_close(nd_pipeline *pipeline);

/* Returns when the work has finished or been deferred. The caller then leaves its place. */
void nd_work_run(nd_pipeline *pipeline, nd_work *work, nd_place *place, nd_waiter waiter);
/* Runs a host call at once and to its end. It is too brief to be cancelled. */
void nd_work_run_unqueued(nd_pipeline *pipeline, nd_work *work);
/* For a job: posts task at the place. The task is to call nd_work_run_posted. */
nd_status nd_work_post(nd_pipeline *pipeline, nd_work *work, nd_place *place, nd_task *task);
void nd_work_run_posted(nd_pipeline *pipeline, nd_work *work);

/* From a perform that cannot follow the flights before it: waits for them, and retires them. */
void nd_pipeline_drain(nd_pipeline *pipeline);
/* In a turn: whether a flight is still to set that buffer. */
bool nd_pipeline_will_store(const nd_pipeline *pipeline, const char *name);

/* Before work changes anything. Fails if the work has been cancelled, and otherwise
 * makes it too late for that. */
nd_status nd_work_commit(nd_pipeline *pipeline, nd_work *work);
/* Gives whether it was in time, so that the work changes nothing. */
bool nd_work_cancel(nd_pipeline *pipeline, nd_work *work);

typedef enum {
    ND_ABANDONED, /* cancels dispensable work whose caller has left */
    ND_STOPPING,  /* all dispensable work */
    ND_DELETING,  /* all work that can be cancelled while it runs */
    ND_HALTING,   /* the same, at a second signal */
} nd_cancellation;

/* The first two spare work for its first moments, so they are to be repeated. */
void nd_pipeline_cancel(nd_pipeline *pipeline, nd_cancellation why);
