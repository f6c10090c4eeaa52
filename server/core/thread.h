/* Starts threads, among them those that call a function at intervals. */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "common/status.h"

/* Initializes a mutex that every request takes, and that is held for less time than a sleep would
 * cost. A thread that finds it taken spins for a moment first. */
#define ND_BRIEF_LOCK PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP

nd_status nd_thread_start(pthread_t *thread, void *(*run)(void *context), void *context);

typedef struct {
    double seconds; /* from the end of one call to the start of the next */
    void (*tick)(void *context);
    void *context;
    sem_t stop;
    pthread_t thread;
    bool running;
} nd_ticker;

/* The ticker must stay where it is until it is stopped. */
nd_status nd_ticker_start(nd_ticker *ticker, double seconds, void (*tick)(void *context),
                          void *context);
/* Waits for a call that is under way. Accepts a ticker that failed to start, or is all zeros. */
void nd_ticker_stop(nd_ticker *ticker);
