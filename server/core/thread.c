#include "server/core/thread.h"

#include "common/clock.h"

nd_status nd_thread_start(pthread_t *thread, void *(*run)(void *context), void *context)
{
    if (!pthread_create(thread, NULL, run, context)) return nd_ok();
    return nd_fail(ND_UNAVAILABLE, "no thread can be started");
}

static void *run_ticker(void *context)
{
    nd_ticker *ticker = context;
    for (;;) {
        const struct timespec next = nd_deadline(nd_now() + ticker->seconds);
        if (!sem_clockwait(&ticker->stop, CLOCK_MONOTONIC, &next)) return NULL;
        ticker->tick(ticker->context);
    }
}

nd_status nd_ticker_start(nd_ticker *ticker, double seconds, void (*tick)(void *context),
                          void *context)
{
    *ticker = (nd_ticker){seconds, tick, context};
    sem_init(&ticker->stop, 0, 0);
    ND_TRY(nd_thread_start(&ticker->thread, run_ticker, ticker));
    ticker->running = true;
    return nd_ok();
}

void nd_ticker_stop(nd_ticker *ticker)
{
    if (!ticker->running) return;
    sem_post(&ticker->stop);
    pthread_join(ticker->thread, NULL);
    sem_destroy(&ticker->stop);
}
