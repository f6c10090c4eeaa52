/* Work that was queued without waiting for it, and its outcome until that is deleted or expires.
 * Also work that has had its turn and waits for other work, which is called deferred. Thread-safe.
 */
#pragma once

#include "server/core/index.h"
#include "server/core/limits.h"
#include "server/core/names.h"
#include "server/core/work.h"

typedef struct nd_job nd_job;

/* Whoever defers work sets all but the last. */
typedef struct nd_deferral {
    nd_work *work;
    double deadline;
    /* Called in a turn, and must conclude the work. reason is NULL if the deadline has passed. */
    void (*interrupt)(struct nd_deferral *deferral, const nd_status *reason);
    struct nd_deferral *next;
} nd_deferral;

typedef struct {
    nd_pipeline *pipeline; /* borrowed */
    pthread_mutex_t lock;
    pthread_cond_t finished;
    nd_job *first, **end; /* oldest first */
    nd_index index;       /* by id */
    atomic_size_t count;
    size_t limit, deferred_jobs; /* which the limit leaves out */
    double ttl;                  /* seconds from a job's end to its expiry */

    /* For whoever has the turn, though anyone may read what is atomic. */
    nd_deferral *deferrals;
    atomic_size_t deferral_count;
    size_t deferral_limit;
    nd_status dismissal;          /* once it is a failure, no work is deferred */
    _Atomic double next_deadline; /* none comes sooner */
} nd_jobs;

void nd_jobs_open(nd_jobs *jobs, const nd_limits *limits, nd_pipeline *pipeline);
/* The pipeline must have been closed. */
void nd_jobs_close(nd_jobs *jobs);

/* Puts work at the caller's place in the queue. Takes it over, even if that fails. */
nd_status nd_jobs_submit(nd_jobs *jobs, nd_place *place, nd_work *work, nd_id *id);

/* Waits up to so many seconds. *out is NULL if the job is still pending then; otherwise it counts
 * as fetched, and the caller may read its work until nd_job_drop. */
nd_status nd_jobs_fetch(nd_jobs *jobs, const char *id, double seconds, nd_job **out);
const nd_work *nd_job_work(const nd_job *job);
void nd_job_drop(nd_job *job);

/* A pending job is cancelled if it is dispensable, or with cancel. *cancelled says whether the job
 * is sure to change nothing. */
nd_status nd_jobs_delete(nd_jobs *jobs, const char *id, bool cancel, bool *cancelled);
void nd_jobs_delete_finished(nd_jobs *jobs);
/* Visits the jobs that failed and have not been fetched. visit must not use jobs. */
void nd_jobs_each_failure(nd_jobs *jobs, void (*visit)(void *context, const char *id),
                          void *context);
void nd_jobs_expire(nd_jobs *jobs);

/* ---- Deferred work. All but the last are called in the client's turn. ---- */

/* From the work's perform, which then returns success. Its turn ends, and it stays unfinished until
 * a later one concludes it. Borrows deferral until then. */
nd_status nd_jobs_defer(nd_jobs *jobs, nd_deferral *deferral);
/* The work may be destroyed at any time from this call on. */
void nd_jobs_conclude(nd_jobs *jobs, nd_deferral *deferral, const nd_status *outcome);
/* Interrupts the work whose deadline had passed by then. */
void nd_jobs_time_out(nd_jobs *jobs, double now);
/* For a client that is about to end: interrupts all of it, and refuses more, with this failure. */
void nd_jobs_dismiss(nd_jobs *jobs, nd_status reason);
/* For the caller of nd_work_run, once it has left its place. */
void nd_jobs_await(nd_jobs *jobs, const nd_work *work);
