#include "server/core/queue.h"

#include "common/clock.h"
#include "server/core/thread.h"

/* The helpers down to wake_next need the lock held. */

static void append(nd_queue *queue, nd_task *task, pthread_cond_t *wake)
{
    task->wake = wake;
    task->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = task;
    queue->last = task;
    queue->waiting++;
}

/* Takes task out of the line, and puts heir there unless that is NULL. */
static void replace(nd_queue *queue, const nd_task *task, nd_task *heir)
{
    nd_task **link = &queue->first, *ahead = NULL;
    while (*link != task) {
        ahead = *link;
        link = &ahead->next;
    }
    if (heir) heir->next = task->next;
    *link = heir ? heir : task->next;
    if (queue->last == task) queue->last = heir ? heir : ahead;
    if (!heir) queue->waiting--;
}

static bool is_due(const nd_queue *queue, const pthread_cond_t *wake)
{
    const nd_task *first = queue->first;
    return !queue->taken && !queue->pauses && first && first->wake == wake &&
           (first->overlaps || !queue->flights);
}

static nd_task *take_turn(nd_queue *queue)
{
    nd_task *task = queue->first;
    replace(queue, task, NULL);
    queue->taken = true;
    return task;
}

static void wake_next(nd_queue *queue)
{
    if (queue->pauses)
        pthread_cond_broadcast(&queue->changed);
    else if (!queue->taken && queue->first)
        pthread_cond_signal(queue->first->wake);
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
    *queue = (nd_queue){.lock = ND_BRIEF_LOCK,
                        .changed = PTHREAD_COND_INITIALIZER,
                        .wake_thread = PTHREAD_COND_INITIALIZER};
}

void nd_queue_close(nd_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->closing = true;
    pthread_cond_signal(&queue->wake_thread);
    pthread_mutex_unlock(&queue->lock);
    if (queue->has_thread) pthread_join(queue->thread, NULL);
    pthread_cond_destroy(&queue->wake_thread);
    pthread_cond_destroy(&queue->changed);
    pthread_mutex_destroy(&queue->lock);
}

size_t nd_queue_depth(nd_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    const size_t depth = queue->waiting + queue->taken + queue->flights;
    pthread_mutex_unlock(&queue->lock);
    return depth;
}

nd_status nd_queue_post(nd_queue *queue, nd_task *task)
{
    nd_place place;
    nd_place_take(&place, queue);
    return nd_place_hand_over(&place, task);
}

/* ---- Pauses ---- */

void nd_queue_halt(nd_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->pauses++;
    pthread_mutex_unlock(&queue->lock);
}

void nd_queue_pause(nd_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->pauses++;
    while (queue->taken && !queue->reading)
        pthread_cond_wait(&queue->changed, &queue->lock);
    pthread_mutex_unlock(&queue->lock);
}

void nd_queue_resume(nd_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->pauses--;
    pthread_cond_broadcast(&queue->changed);
    wake_next(queue);
    pthread_mutex_unlock(&queue->lock);
}

void nd_queue_begin_reading(nd_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->reading = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
}

void nd_queue_end_reading(nd_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    while (queue->reading && queue->pauses)
        pthread_cond_wait(&queue->changed, &queue->lock);
    queue->reading = false;
    pthread_mutex_unlock(&queue->lock);
}

/* ---- Places ---- */

static void forget(nd_place *place)
{
    pthread_cond_destroy(&place->wake);
    *place = (nd_place){0};
}

void nd_place_take(nd_place *place, nd_queue *queue)
{
    *place = (nd_place){.wake = PTHREAD_COND_INITIALIZER, .queue = queue};
    pthread_mutex_lock(&queue->lock);
    append(queue, &place->link, &place->wake);
    pthread_mutex_unlock(&queue->lock);
}

void nd_place_take_first(nd_place *place, nd_queue *queue)
{
    *place = (nd_place){{.overlaps = true, &place->wake}, PTHREAD_COND_INITIALIZER, queue};
    pthread_mutex_lock(&queue->lock);
    place->link.next = queue->first;
    if (!queue->first) queue->last = &place->link;
    queue->first = &place->link;
    queue->waiting++;
    pthread_mutex_unlock(&queue->lock);
}

bool nd_place_await_turn_for(nd_place *place, double seconds)
{
    nd_queue *queue = place->queue;
    pthread_mutex_lock(&queue->lock);
    if (!is_due(queue, &place->wake) && seconds > 0) {
        const struct timespec deadline = nd_deadline(nd_now() + seconds);
        for (bool late = false; !is_due(queue, &place->wake) && !late;)
            late = pthread_cond_clockwait(&place->wake, &queue->lock, CLOCK_MONOTONIC, &deadline);
    }
    place->has_turn = is_due(queue, &place->wake);
    if (place->has_turn) take_turn(queue);
    pthread_mutex_unlock(&queue->lock);
    return place->has_turn;
}

static bool has_given_up(const nd_task *task)
{
    return task->give_up && __atomic_load_n(task->give_up, __ATOMIC_ACQUIRE);
}

bool nd_place_await_turn_or_follow(nd_place *place, const int *flag, void *offer)
{
    nd_queue *queue = place->queue;
    pthread_mutex_lock(&queue->lock);
    place->link.give_up = flag;
    place->link.offer = offer;
    while (place->following ? !place->dismissed
                            : !is_due(queue, &place->wake) && !has_given_up(&place->link))
        pthread_cond_wait(&place->wake, &queue->lock);
    place->link.give_up = place->link.offer = NULL;
    place->has_turn = is_due(queue, &place->wake);
    if (place->has_turn) take_turn(queue);
    pthread_mutex_unlock(&queue->lock);
    if (place->following) forget(place);
    return place->has_turn;
}

bool nd_place_await_turn_unless(nd_place *place, const int *flag)
{
    return nd_place_await_turn_or_follow(place, flag, NULL);
}

void nd_place_await_turn(nd_place *place)
{
    nd_place_await_turn_unless(place, NULL);
}

void nd_queue_rouse(nd_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    for (const nd_task *task = queue->first; task; task = task->next)
        if (has_given_up(task)) pthread_cond_signal(task->wake);
    pthread_mutex_unlock(&queue->lock);
}

nd_place *nd_queue_take_follower(nd_queue *queue, bool (*suits)(void *offer))
{
    pthread_mutex_lock(&queue->lock);
    nd_task *first = queue->pauses ? NULL : queue->first;
    nd_place *follower = first && first->offer && suits(first->offer) ? (nd_place *)first : NULL;
    if (follower) {
        replace(queue, first, NULL);
        follower->following = true;
    }
    pthread_mutex_unlock(&queue->lock);
    return follower;
}

void nd_place_dismiss(nd_place *follower)
{
    nd_queue *queue = follower->queue;
    pthread_mutex_lock(&queue->lock);
    follower->dismissed = true;
    pthread_cond_signal(&follower->wake);
    pthread_mutex_unlock(&queue->lock);
}

/* Whether heir has taken the place; it cannot without the queue's thread. */
static bool vacate(nd_place *place, nd_task *heir)
{
    nd_queue *queue = place->queue;
    pthread_mutex_lock(&queue->lock);
    if (heir && !queue->has_thread)
        queue->has_thread = pthread_create(&queue->thread, NULL, run_posted, queue) == 0;
    if (!queue->has_thread) heir = NULL;
    if (heir) heir->wake = &queue->wake_thread;
    if (place->has_turn)
        queue->taken = false;
    else
        replace(queue, &place->link, heir);
    wake_next(queue);
    pthread_mutex_unlock(&queue->lock);
    forget(place);
    return heir != NULL;
}

nd_status nd_place_hand_over(nd_place *place, nd_task *task)
{
    if (vacate(place, task)) return nd_ok();
    return nd_fail(ND_BUSY, "no thread can be started; try again shortly");
}

void nd_place_leave(nd_place *place)
{
    if (place->queue) vacate(place, NULL);
}
