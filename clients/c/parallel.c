#include "clients/c/parallel.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <time.h>

#include "clients/c/tensor.h"

/* Two threads should not both wait to have the same huge page cleared. */
#define COPIED_PART ND_HUGE_PAGE_BYTES

static _Thread_local bool has_company; /* other threads share the tasks that this one is running */

typedef struct {
    nd_task task;
    void *context;
    uint64_t count;
    bool is_shared;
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
    const bool had_company = has_company;
    has_company |= work->is_shared;
    while (!work->failed) {
        const uint64_t index = atomic_fetch_add(&work->next, 1);
        if (index >= work->count) break;
        if (work->task(work->context, self->number, index) && !atomic_exchange(&work->failed, true))
            work->failure = *nd_last_error();
    }
    has_company = had_company;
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
    const int wanted = has_company ? 1 : (int)ND_MIN((uint64_t)threads, count);
    tasks work = {task, context, count, wanted > 1};
    worker workers[ND_MAX_CONNECTIONS] = {{.work = &work}};
    const int started = start_workers(workers, wanted, &work);
    run_tasks(&workers[0]);
    for (int i = 1; i < started; i++)
        join(workers[i].thread, reporter);
    return work.failed ? nd_error_restore(&work.failure) : NUMD_OK;
}

typedef struct {
    char *dst;
    const char *src;
    uint64_t bytes;
} copy;

static numd_status copy_part(void *context, int thread, uint64_t index)
{
    (void)thread;
    const copy *whole = context;
    const uint64_t at = index * COPIED_PART;
    memcpy(whole->dst + at, whole->src + at, ND_MIN(COPIED_PART, whole->bytes - at));
    return NUMD_OK;
}

void nd_parallel_copy(int threads, void *dst, const void *src, uint64_t bytes)
{
    cpu_set_t cores;
    if (bytes < 2 * COPIED_PART)
        threads = 1;
    else if (!sched_getaffinity(0, sizeof cores, &cores))
        threads = ND_MIN(threads, CPU_COUNT(&cores));
    nd_parallel_run(threads, nd_ceil_div((int64_t)bytes, COPIED_PART), copy_part,
                    &(copy){dst, src, bytes}, NULL);
}
