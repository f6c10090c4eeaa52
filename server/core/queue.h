/* Gives one client's work its turns, one at a time and in order of arrival.
 *
 * A caller that waits for its work takes the turn on its own thread, which costs no hand-over when
 * the queue is empty. Work that nobody waits for is a task, and runs on the queue's thread.
 *
 * Work that ends its turn with launches still on the client's stream is in flight. A turn that
 * overlaps may begin behind such work; any other waits until every flight has been retired.
 *
 * Handing the turn to another thread takes longer than a small call does. So a place can carry an
 * offer of its work, and whoever has the turn can take the place out of the line and do that work
 * too. The place is then a follower, and its thread sleeps until the leader dismisses it.
 *
 * A pause lets a save see the client whole without waiting in line. It begins between two turns, or
 * during the part of a turn that only reads, which is where an op spends its time. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/status.h"

typedef struct nd_task {
    void (*run)(struct nd_task *task); /* may free the task */
    bool overlaps;
    /* The queue's own. */
    pthread_cond_t *wake;
    const int *give_up; /* these two are set while a place is awaiting its turn */
    void *offer;
    struct nd_task *next;
} nd_task;

typedef struct {
    pthread_mutex_t lock;
    nd_task *first, *last; /* those waiting */
    size_t waiting;
    bool taken;            /* somebody has the turn */
    bool reading;          /* and changes nothing that is saved */
    atomic_size_t flights; /* changed by whoever has the turn */
    unsigned pauses;
    pthread_cond_t changed; /* for pauses, and for a turn that waits for their end */
    bool closing;
    bool has_thread; /* started for the first task */
    pthread_t thread;
    pthread_cond_t wake_thread;
} nd_queue;

void nd_queue_open(nd_queue *queue);
/* Runs the remaining tasks first. Nobody may have a place. */
void nd_queue_close(nd_queue *queue);

/* How many have the turn, wait for it or are in flight. */
size_t nd_queue_depth(nd_queue *queue);

/* Borrows task until it has run. After a failure it never will. */
nd_status nd_queue_post(nd_queue *queue, nd_task *task);

/* Waits until no turn is changing the client, and keeps it so until nd_queue_resume. The caller
 * must have no place in the queue. */
void nd_queue_pause(nd_queue *queue);
void nd_queue_resume(nd_queue *queue);
/* Begins a pause that never ends, and does not wait for it. The queue cannot be closed after that.
 */
void nd_queue_halt(nd_queue *queue);

/* Whoever has the turn brackets long work that only reads with these. The second waits for the end
 * of any pause, and is harmless without the first. */
void nd_queue_begin_reading(nd_queue *queue);
void nd_queue_end_reading(nd_queue *queue);

/* One thread's place in a queue. Those behind wait for it, so whoever has one must not wait for
 * anything but the turn. It must not be moved. {0} is no place. */
typedef struct {
    nd_task link; /* first: the line holds its address */
    pthread_cond_t wake;
    nd_queue *queue;
    bool has_turn;
    bool following, dismissed;
} nd_place;

void nd_place_take(nd_place *place, nd_queue *queue);
/* The same at the head of the line, and overlapping, for retiring a flight. */
void nd_place_take_first(nd_place *place, nd_queue *queue);
void nd_place_await_turn(nd_place *place);
/* Gives up once *flag is set, which nd_queue_rouse must follow. Gives whether the turn came. */
bool nd_place_await_turn_unless(nd_place *place, const int *flag);
void nd_queue_rouse(nd_queue *queue);
/* Does the same with an offer, which may be NULL. A place that becomes a follower no longer gives
 * up. The call then returns false once the place has been dismissed, and the caller has no place.
 */
bool nd_place_await_turn_or_follow(nd_place *place, const int *flag, void *offer);
/* For whoever has the turn: takes the first in line as a follower, if it makes an offer that suits.
 * Otherwise it returns NULL. suits is called with the queue's lock held. */
nd_place *nd_queue_take_follower(nd_queue *queue, bool (*suits)(void *offer));
/* The follower and its offer may be gone as soon as this returns. */
void nd_place_dismiss(nd_place *follower);
/* Gives whether the turn came within so many seconds. If not, the place is kept. */
bool nd_place_await_turn_for(nd_place *place, double seconds);
/* Instead of awaiting the turn: posts task, to run at this place. */
nd_status nd_place_hand_over(nd_place *place, nd_task *task);
/* Ends the turn, or gives up the place. Harmless without one. */
void nd_place_leave(nd_place *place);
