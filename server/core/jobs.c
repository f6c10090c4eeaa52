#include "server/core/jobs.h"

#include <math.h>
#include <stdlib.h>

#include "common/clock.h"

/* The list holds a job until it has finished and is deleted or expired; so a deleted job that is
 * still queued counts against the limit. */
struct nd_job {
    nd_index_node node;
    nd_task task;
    nd_jobs *jobs;
    nd_work *work;
    nd_id id;
    atomic_uint holders;
    /* Guarded by the lock of jobs. */
    bool finished, fetched, deleted;
    nd_job *next, **link;
};

const nd_work *nd_job_work(const nd_job *job)
{
    return job->work;
}

void nd_job_drop(nd_job *job)
{
    if (atomic_fetch_sub(&job->holders, 1) > 1) return;
    nd_work_destroy(job->work);
    free(job);
}

static void drop_list(nd_job *first)
{
    for (nd_job *job = first, *next; job; job = next) {
        next = job->next;
        nd_job_drop(job);
    }
}

/* Needs the lock held. The caller takes over the list's hold. */
static void unlist(nd_jobs *jobs, nd_job *job)
{
    nd_index_remove(&jobs->index, &job->node);
    *job->link = job->next;
    if (job->next)
        job->next->link = job->link;
    else
        jobs->end = job->link;
    jobs->count--;
}

void nd_jobs_open(nd_jobs *jobs, const nd_limits *limits, nd_pipeline *pipeline)
{
    *jobs = (nd_jobs){.pipeline = pipeline,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .finished = PTHREAD_COND_INITIALIZER,
                      .end = &jobs->first,
                      .limit = limits->max_jobs,
                      .ttl = (double)limits->job_ttl,
                      /* Each may hold a connection, and most of those are for other clients. */
                      .deferral_limit =
                          ND_MAX(limits->max_client_connections, limits->max_connections / 4),
                      .next_deadline = INFINITY};
}

void nd_jobs_close(nd_jobs *jobs)
{
    nd_jobs_dismiss(jobs, nd_fail(ND_UNAVAILABLE, "the client has been closed"));
    for (nd_job *job; (job = jobs->first); nd_job_drop(job))
        unlist(jobs, job);
    pthread_cond_destroy(&jobs->finished);
    pthread_mutex_destroy(&jobs->lock);
}

void nd_jobs_expire(nd_jobs *jobs)
{
    const double oldest = nd_now() - jobs->ttl;
    nd_job *gone = NULL;
    pthread_mutex_lock(&jobs->lock);
    for (nd_job *job = jobs->first, *next; job; job = next) {
        next = job->next;
        if (!job->finished || (!job->deleted && job->work->finished_at > oldest)) continue;
        unlist(jobs, job);
        job->next = gone;
        gone = job;
    }
    pthread_mutex_unlock(&jobs->lock);
    drop_list(gone);
}

/* For work that has a caller too, since that caller may be awaiting it as deferred. */
static void finish(nd_jobs *jobs, nd_work *work)
{
    nd_job *job = work->job;
    pthread_mutex_lock(&jobs->lock);
    if (job) job->finished = true;
    if (job && work->deferred) jobs->deferred_jobs--;
    work->deferred = false;
    const bool unwanted = job && job->deleted;
    if (unwanted) unlist(jobs, job);
    pthread_cond_broadcast(&jobs->finished);
    pthread_mutex_unlock(&jobs->lock);
    if (unwanted) nd_job_drop(job);
}

static void finish_job(nd_work *work)
{
    finish(work->job->jobs, work);
}

static void run_job(nd_task *task)
{
    const nd_job *job = (nd_job *)((char *)task - offsetof(nd_job, task));
    nd_work_run_posted(job->jobs->pipeline, job->work);
}

/* Needs the lock held. */
static nd_status enlist(nd_jobs *jobs, nd_place *place, nd_job *job)
{
    if (jobs->count - jobs->deferred_jobs >= jobs->limit)
        return nd_fail(ND_BUSY, "this client has %zu jobs (--max-jobs); delete finished ones",
                       jobs->limit);
    nd_index_add(&jobs->index, &job->node, job->id.text);
    job->link = jobs->end;
    *jobs->end = job;
    jobs->end = &job->next;
    jobs->count++;
    const nd_status st = nd_work_post(jobs->pipeline, job->work, place, &job->task);
    if (st.code) unlist(jobs, job);
    return st;
}

nd_status nd_jobs_submit(nd_jobs *jobs, nd_place *place, nd_work *work, nd_id *id)
{
    nd_job *job = malloc(sizeof *job);
    if (!job) {
        nd_work_destroy(work);
        return nd_no_host_memory();
    }
    *id = nd_id_new();
    *job = (nd_job){.task.run = run_job, .jobs = jobs, .work = work, .id = *id, .holders = 1};
    work->job = job;
    work->on_finish = finish_job;

    pthread_mutex_lock(&jobs->lock);
    const nd_status st = enlist(jobs, place, job);
    pthread_mutex_unlock(&jobs->lock);
    if (st.code) {
        nd_work_destroy(work);
        free(job);
    }
    return st;
}

/* Needs the lock held. */
static nd_job *find(nd_jobs *jobs, const char *id)
{
    nd_job *job = nd_index_find(&jobs->index, id);
    return job && !job->deleted ? job : NULL;
}

static nd_status no_such_job(const char *id)
{
    return nd_fail(
        ND_NOT_FOUND,
        "this client has no job \"%.60s\"; it may have been cancelled, been deleted or expired",
        id);
}

nd_status nd_jobs_fetch(nd_jobs *jobs, const char *id, double seconds, nd_job **out)
{
    const struct timespec deadline = nd_deadline(nd_now() + seconds);
    nd_job *job;
    pthread_mutex_lock(&jobs->lock);
    for (bool late = seconds <= 0; (job = find(jobs, id)) && !job->finished && !late;)
        late = pthread_cond_clockwait(&jobs->finished, &jobs->lock, CLOCK_MONOTONIC, &deadline);
    *out = job && job->finished ? job : NULL;
    if (*out) {
        job->fetched = true;
        job->holders++;
    }
    pthread_mutex_unlock(&jobs->lock);
    return job ? nd_ok() : no_such_job(id);
}

nd_status nd_jobs_delete(nd_jobs *jobs, const char *id, bool cancel, bool *cancelled)
{
    pthread_mutex_lock(&jobs->lock);
    nd_job *job = find(jobs, id);
    const bool finished = job && job->finished;
    if (job) {
        nd_work *work = job->work;
        job->deleted = true;
        if (!finished && (cancel || work->dispensable))
            *cancelled = nd_work_cancel(jobs->pipeline, work) || work->dispensable;
        else
            *cancelled = work->dispensable || (finished && work->outcome.code);
    }
    if (finished) unlist(jobs, job);
    pthread_cond_broadcast(&jobs->finished); /* Whoever waits for the job is to find it gone. */
    pthread_mutex_unlock(&jobs->lock);
    if (!job) return no_such_job(id);
    if (finished) nd_job_drop(job);
    return nd_ok();
}

void nd_jobs_delete_finished(nd_jobs *jobs)
{
    pthread_mutex_lock(&jobs->lock);
    for (nd_job *job = jobs->first; job; job = job->next)
        job->deleted |= job->finished;
    pthread_mutex_unlock(&jobs->lock);
    nd_jobs_expire(jobs);
}

void nd_jobs_each_failure(nd_jobs *jobs, void (*visit)(void *context, const char *id),
                          void *context)
{
    pthread_mutex_lock(&jobs->lock);
    for (const nd_job *job = jobs->first; job; job = job->next)
        if (job->finished && job->work->outcome.code && !job->fetched && !job->deleted)
            visit(context, job->id.text);
    pthread_mutex_unlock(&jobs->lock);
}

/* ---- Deferred work ---- */

nd_status nd_jobs_defer(nd_jobs *jobs, nd_deferral *deferral)
{
    ND_TRY(jobs->dismissal);
    if (jobs->deferral_count >= jobs->deferral_limit)
        return nd_fail(ND_BUSY,
                       "this client has %zu steps waiting for other workers (a quarter of "
                       "--max-connections, or --max-client-connections if that is more)",
                       jobs->deferral_limit);
    deferral->next = jobs->deferrals;
    jobs->deferrals = deferral;
    jobs->deferral_count++;
    jobs->next_deadline = fmin(jobs->next_deadline, deferral->deadline);

    pthread_mutex_lock(&jobs->lock);
    deferral->work->deferred = true;
    if (deferral->work->job) jobs->deferred_jobs++;
    pthread_mutex_unlock(&jobs->lock);
    return nd_ok();
}

void nd_jobs_conclude(nd_jobs *jobs, nd_deferral *deferral, const nd_status *outcome)
{
    nd_deferral **link = &jobs->deferrals;
    while (*link != deferral)
        link = &(*link)->next;
    *link = deferral->next;
    jobs->deferral_count--;

    nd_work *work = deferral->work;
    work->outcome = *outcome;
    /* The wait counts as time in the queue. */
    const double busy = work->finished_at - work->started_at;
    work->finished_at = nd_now();
    work->started_at = work->finished_at - busy;
    nd_client_usage_add_work(jobs->pipeline->usage, work->started_at - work->queued_at, busy);
    finish(jobs, work);
}

static nd_deferral *soonest(const nd_jobs *jobs)
{
    nd_deferral *found = jobs->deferrals;
    for (nd_deferral *other = found; other; other = other->next)
        if (other->deadline < found->deadline) found = other;
    return found;
}

void nd_jobs_time_out(nd_jobs *jobs, double now)
{
    /* An interruption may conclude other work too, so the search starts over after each. */
    nd_deferral *next;
    while ((next = soonest(jobs)) && next->deadline <= now)
        next->interrupt(next, NULL);
    jobs->next_deadline = next ? next->deadline : INFINITY;
}

void nd_jobs_dismiss(nd_jobs *jobs, nd_status reason)
{
    jobs->dismissal = reason;
    while (jobs->deferrals)
        jobs->deferrals->interrupt(jobs->deferrals, &reason);
}

void nd_jobs_await(nd_jobs *jobs, const nd_work *work)
{
    pthread_mutex_lock(&jobs->lock);
    while (work->deferred)
        pthread_cond_wait(&jobs->finished, &jobs->lock);
    pthread_mutex_unlock(&jobs->lock);
}
