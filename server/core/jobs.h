/* Work that was queued without waiting for it, and its outcome until that is deleted or expires.
 * Thread-safe. */
#pragma once

#include <stdatomic.h>

#include "server/core/names.h"
#include "server/core/queue.h"

/* Whatever is to be done embeds this as its first member. */
typedef struct nd_work {
    /* Called once, in the client's turn. It lets go of its inputs and keeps only its results. */
    nd_status (*perform)(struct nd_work *work);
    void (*destroy)(struct nd_work *work);
    /* Set by nd_work_run and for a job. */
    nd_status outcome;
    double queued_at, started_at, finished_at;
} nd_work;

/* Waits for the turn and performs work on the calling thread, which then still has the turn. */
void nd_work_run(nd_work *work, nd_place *place);

typedef struct nd_job nd_job;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t finished;
    nd_job *first; /* oldest first */
    atomic_size_t count;
    size_t limit;
    double ttl; /* seconds from a job's end to its expiry */
} nd_jobs;

void nd_jobs_open(nd_jobs *jobs, size_t limit, double ttl);
/* The queue must have been closed. */
void nd_jobs_close(nd_jobs *jobs);

/* Puts work at the caller's place in the queue. Takes it over, even if that fails. */
nd_status nd_jobs_submit(nd_jobs *jobs, nd_place *place, nd_work *work, nd_id *id);

/* Waits up to so many seconds. *out is NULL if the job is still pending then; otherwise it counts
 * as fetched, and the caller may read its work until nd_job_drop. */
nd_status nd_jobs_fetch(nd_jobs *jobs, const char *id, double seconds, nd_job **out);
const nd_work *nd_job_work(const nd_job *job);
void nd_job_drop(nd_job *job);

/* A pending job still runs. */
nd_status nd_jobs_delete(nd_jobs *jobs, const char *id);
/* Visits the jobs that failed and have not been fetched. visit must not use jobs. */
void nd_jobs_each_failure(nd_jobs *jobs, void (*visit)(void *context, const char *id),
                          void *context);
void nd_jobs_expire(nd_jobs *jobs);
