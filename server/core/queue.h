/* Gives one client's work its turns, one at a time and in order of arrival.
 *
 * A caller that waits for its work takes the turn on its own thread, which costs no hand-over when
 * the queue is empty. Work that nobody waits for is posted to the queue's thread. */
#pragma once

#include <pthread.h>

#include "common/status.h"

typedef struct nd_task {
    void (*run)(struct nd_task *task); /* may free the task */
    /* The queue's own. */
    pthread_cond_t *wake;
    struct nd_task *next;
} nd_task;

typedef struct {
    pthread_mutex_t lock;
    nd_task *first, *last; /* those waiting */
    bool taken;            /* somebody has the turn */
    bool closing;
    bool has_thread; /* started by the first post */
    pthread_t thread;
    pthread_cond_t wake_thread;
} nd_queue;

void nd_queue_open(nd_queue *queue);
/* Runs what has been posted first. Nobody may be in nd_queue_enter. */
void nd_queue_close(nd_queue *queue);

void nd_queue_enter(nd_queue *queue);
void nd_queue_leave(nd_queue *queue);

/* Borrows task until it has run. After a failure it never will. */
nd_status nd_queue_post(nd_queue *queue, nd_task *task);
