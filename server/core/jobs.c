#include "server/core/jobs.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

/* The list holds a job until it has finished and is deleted or expired; so a deleted job that is
 * still queued counts against the limit. */
struct nd_job {
    nd_task task; /* first: the queue hands back its address */
    nd_jobs *jobs;
    nd_work *work;
    nd_id id;
    atomic_uint holders;
    /* Guarded by the lock of jobs. */
    bool finished, fetched, deleted;
    nd_job *next;
};

static void perform(nd_work *work)
{
    work->started_at = nd_now();
    work->outcome = work->perform(work);
    work->finished_at = nd_now();
}

void nd_work_run(nd_work *work, nd_place *place)
{
    work->queued_at = nd_now();
    nd_place_await_turn(place);
    perform(work);
}

const nd_work *nd_job_work(const nd_job *job)
{
    return job->work;
}

void nd_job_drop(nd_job *job)
{
    if (atomic_fetch_sub(&job->holders, 1) > 1) return;
    job->work->destroy(job->work);
    free(job);
}

static void drop_list(nd_job *first)
{
    for (nd_job *job = first, *next; job; job = next) {
        next = job->next;
        nd_job_drop(job);
    }
}

void nd_jobs_open(nd_jobs *jobs, size_t limit, double ttl)
{
    *jobs = (nd_jobs){.lock = PTHREAD_MUTEX_INITIALIZER,
                      .finished = PTHREAD_COND_INITIALIZER,
                      .limit = limit,
                      .ttl = ttl};
}

void nd_jobs_close(nd_jobs *jobs)
{
    drop_list(jobs->first);
    pthread_cond_destroy(&jobs->finished);
    pthread_mutex_destroy(&jobs->lock);
}

void nd_jobs_expire(nd_jobs *jobs)
{
    const double oldest = nd_now() - jobs->ttl;
    nd_job *gone = NULL;
    pthread_mutex_lock(&jobs->lock);
    for (nd_job **link = &jobs->first, *job; (job = *link);) {
        if (job->finished && (job->deleted || job->work->finished_at <= oldest)) {
            *link = job->next;
            job->next = gone;
            gone = job;
            jobs->count--;
        } else {
            link = &job->next;
        }
    }
    pthread_mutex_unlock(&jobs->lock);
    drop_list(gone);
}

static void run_job(nd_task *task)
{
    nd_job *job = (nd_job *)task;
    nd_jobs *jobs = job->jobs;
    perform(job->work);

    pthread_mutex_lock(&jobs->lock);
    job->finished = true;
    const bool unwanted = job->deleted;
    pthread_cond_broadcast(&jobs->finished);
    pthread_mutex_unlock(&jobs->lock);
    if (unwanted) nd_jobs_expire(jobs);
}

/* Needs the lock held. */
static nd_status enlist(nd_jobs *jobs, nd_place *place, nd_job *job)
{
    if (jobs->count >= jobs->limit)
        return nd_fail(ND_BUSY, "this client has %zu jobs (--max-jobs); delete finished ones",
                       jobs->limit);
    ND_TRY(nd_place_hand_over(place, &job->task));
    nd_job **link = &jobs->first;
    while (*link)
        link = &(*link)->next;
    *link = job;
    jobs->count++;
    return nd_ok();
}

nd_status nd_jobs_submit(nd_jobs *jobs, nd_place *place, nd_work *work, nd_id *id)
{
    nd_job *job = malloc(sizeof *job);
    if (!job) {
        work->destroy(work);
        return nd_no_host_memory();
    }
    *id = nd_id_new();
    *job = (nd_job){.task.run = run_job, .jobs = jobs, .work = work, .id = *id, .holders = 1};
    work->queued_at = nd_now();

    pthread_mutex_lock(&jobs->lock);
    const nd_status st = enlist(jobs, place, job);
    pthread_mutex_unlock(&jobs->lock);
    if (st.code) {
        work->destroy(work);
        free(job);
    }
    return st;
}

/* Needs the lock held. */
static nd_job *find(nd_jobs *jobs, const char *id)
{
    nd_job *job = jobs->first;
    while (job && (job->deleted || strcmp(job->id.text, id)))
        job = job->next;
    return job;
}

static nd_status no_such_job(const char *id)
{
    return nd_fail(ND_NOT_FOUND, "this client has no job \"%.60s\"; it may have expired", id);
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

nd_status nd_jobs_delete(nd_jobs *jobs, const char *id)
{
    pthread_mutex_lock(&jobs->lock);
    nd_job *job = find(jobs, id);
    if (job) job->deleted = true;
    pthread_mutex_unlock(&jobs->lock);
    if (!job) return no_such_job(id);
    nd_jobs_expire(jobs);
    return nd_ok();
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
