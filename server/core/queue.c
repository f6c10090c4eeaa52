#include "server/core/queue.h"

/* The four static helpers need the lock held. */

static void append(nd_queue *queue, nd_task *task, pthread_cond_t *wake)
{
    task->wake = wake;
    task->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = task;
    queue->last = task;
}

static bool is_due(const nd_queue *queue, const pthread_cond_t *wake)
{
    return !queue->taken && queue->first && queue->first->wake == wake;
}

static nd_task *take_turn(nd_queue *queue)
{
    nd_task *task = queue->first;
    queue->first = task->next;
    if (!queue->first) queue->last = NULL;
    queue->taken = true;
    return task;
}

static void wake_next(nd_queue *queue)
{
    if (!queue->taken && queue->first) pthread_cond_signal(queue->first->wake);
}

static void *run_posted(void *context)
{
    nd_queue *queue = context;
    pthread_mutex_lock(&queue->lock);
    while (!queue->closing || queue->first) {
        if (!is_due(queue, &queue->wake_thread)) {
            pthread_cond_wait(&queue->wake_thread, &queue->lock);
            continue;
        }
        nd_task *task = take_turn(queue);
        pthread_mutex_unlock(&queue->lock);
        task->run(task);
        pthread_mutex_lock(&queue->lock);
        queue->taken = false;
        wake_next(queue);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

void nd_queue_open(nd_queue *queue)
{
    *queue = (nd_queue){.lock = PTHREAD_MUTEX_INITIALIZER, .wake_thread = PTHREAD_COND_INITIALIZER};
}

void nd_queue_close(nd_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->closing = true;
    pthread_cond_signal(&queue->wake_thread);
    pthread_mutex_unlock(&queue->lock);
    if (queue->has_thread) pthread_join(queue->thread, NULL);
    pthread_cond_destroy(&queue->wake_thread);
    pthread_mutex_destroy(&queue->lock);
}

void nd_queue_enter(nd_queue *queue)
{
    pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
    nd_task place = {0};
    pthread_mutex_lock(&queue->lock);
    append(queue, &place, &wake);
    while (!is_due(queue, &wake))
        pthread_cond_wait(&wake, &queue->lock);
    take_turn(queue);
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_destroy(&wake);
}

void nd_queue_leave(nd_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->taken = false;
    wake_next(queue);
    pthread_mutex_unlock(&queue->lock);
}

nd_status nd_queue_post(nd_queue *queue, nd_task *task)
{
    pthread_mutex_lock(&queue->lock);
    if (!queue->has_thread)
        queue->has_thread = pthread_create(&queue->thread, NULL, run_posted, queue) == 0;
    const bool posted = queue->has_thread;
    if (posted) {
        append(queue, task, &queue->wake_thread);
        wake_next(queue);
    }
    pthread_mutex_unlock(&queue->lock);
    return posted ? nd_ok() : nd_fail(ND_BUSY, "no thread can be started; try again shortly");
}
