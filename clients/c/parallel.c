#include "clients/c/parallel.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>

typedef struct {
    nd_task task;
    void *context;
    uint64_t count;
    _Atomic uint64_t next;
    atomic_bool failed;
    nd_error failure; /* written by the thread that set failed */
} tasks;

typedef struct {
    tasks *work;
    int number;
    pthread_t thread;
} worker;

static void *run_tasks(void *argument)
{
    const worker *self = argument;
    tasks *work = self->work;
    while (!work->failed) {
        const uint64_t index = atomic_fetch_add(&work->next, 1);
        if (index >= work->count) break;
        if (work->task(work->context, self->number, index) && !atomic_exchange(&work->failed, true))
            work->failure = *nd_last_error();
    }
    return NULL;
}

/* Returns how many threads there are, the caller's included: those that start do all the work. The
 * new threads block every signal, which belong to the application. */
static int start_workers(worker *workers, int wanted, tasks *work)
{
    if (wanted <= 1) return 1;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int count = 1;
    for (; count < wanted; count++) {
        workers[count] = (worker){.work = work, .number = count};
        if (pthread_create(&workers[count].thread, NULL, run_tasks, &workers[count])) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return count;
}

static void join(pthread_t thread, const nd_reporter *reporter)
{
    for (;;) {
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec++;
        if (!pthread_timedjoin_np(thread, NULL, &deadline)) return;
        if (reporter) nd_meter_report(reporter->client, reporter->meter);
    }
}

numd_status nd_parallel_run(int threads, uint64_t count, nd_task task, void *context,
                            const nd_reporter *reporter)
{
    tasks work = {task, context, count};
    worker workers[ND_MAX_CONNECTIONS] = {{.work = &work}};
    const int started = start_workers(workers, (int)ND_MIN((uint64_t)threads, count), &work);
    run_tasks(&workers[0]);
    for (int i = 1; i < started; i++)
        join(workers[i].thread, reporter);
    return work.failed ? nd_error_restore(&work.failure) : NUMD_OK;
}
