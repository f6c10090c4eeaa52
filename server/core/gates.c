#include "server/core/gates.h"

#include <inttypes.h>
#include <linux/futex.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/clock.h"
#include "server/core/thread.h"

enum { MOST_GATES = 64 };

#define THREAD_BYTES (256 * ND_KIB)
/* How soon a thread notices that a claim has ended, or that a waiter has left. */
#define CHECK_SECONDS 0.1
/* A poll comes after this share of the wait so far, but no sooner than the shortest time. */
#define POLL_SHARE 0.001
#define SHORTEST_POLL_SECONDS 20e-6

typedef struct nd_gate {
    nd_work turn; /* first: the pipeline hands back its address */
    nd_gates *gates;
    nd_key key;
    char owner[ND_MAX_LABEL + 1];
    nd_part *part;
    nd_gate_page *page;
    nd_charge record;

    nd_gated_work held; /* its work is NULL once that has ended */
    double held_since;
    bool closing;
    LIST_ENTRY(nd_gate) link;
} nd_gate;

static void free_gate(nd_gate *gate)
{
    if (gate->part) nd_part_drop(gate->part);
    nd_charge_refund(&gate->record);
    free(gate);
}

/* Needs the lock held. */
static void await_change(nd_gates *gates)
{
    const struct timespec deadline = nd_deadline(nd_now() + CHECK_SECONDS);
    pthread_cond_clockwait(&gates->changed, &gates->lock, CLOCK_MONOTONIC, &deadline);
}

/* ---- A gate's thread ---- */

static bool is_claimed(const nd_gate *gate)
{
    return nd_claim_is_held(gate->gates->owners, &gate->key, gate->owner);
}

/* Needs the lock held. */
static bool is_wanted(const nd_gate *gate)
{
    return !gate->closing && gate->page->thread != FUTEX_OWNER_DIED && is_claimed(gate);
}

/* Returns false if the gate is to close instead. */
static bool await_ready_work(nd_gate *gate)
{
    nd_gates *gates = gate->gates;
    bool wanted;
    pthread_mutex_lock(&gates->lock);
    while ((wanted = is_wanted(gate)) && !gate->held.work)
        await_change(gates);
    while (wanted && gate->page->ready < gate->held.number) {
        const double share = POLL_SHARE * (nd_now() - gate->held_since);
        pthread_mutex_unlock(&gates->lock);
        usleep((useconds_t)(1e6 * fmin(fmax(share, SHORTEST_POLL_SECONDS), CHECK_SECONDS)));
        pthread_mutex_lock(&gates->lock);
        wanted = is_wanted(gate);
    }
    pthread_mutex_unlock(&gates->lock);
    return wanted;
}

/* Needs the lock held. */
static void let_go(nd_gate *gate)
{
    gate->gates->held -= gate->held.work != NULL;
    gate->held.work = NULL;
    pthread_cond_broadcast(&gate->gates->changed);
}

/* Claims end in a turn, so only in one is it certain that the name has not gone to another. */
static nd_status perform_held(nd_work *turn)
{
    nd_gate *gate = (nd_gate *)turn;
    nd_work *work = gate->held.work;
    if (!is_claimed(gate)) return nd_ok();
    work->outcome = work->perform(work);
    gate->held.report(work, gate->page);

    /* These go together, so that a caller which has seen done finds the gate free. */
    pthread_mutex_lock(&gate->gates->lock);
    gate->page->done = gate->held.number;
    let_go(gate);
    pthread_mutex_unlock(&gate->gates->lock);
    nd_work_destroy(work);
    return nd_ok();
}

static void take_turn(nd_gate *gate)
{
    nd_pipeline *pipeline = gate->gates->pipeline;
    nd_place place;
    gate->turn = (nd_work){perform_held};
    nd_place_take(&place, pipeline->queue);
    nd_work_run(pipeline, &gate->turn, &place, (nd_waiter){0});
    nd_place_leave(&place);
}

static void end_gate(nd_gate *gate)
{
    nd_gates *gates = gate->gates;
    pthread_mutex_lock(&gates->lock);
    if (gate->held.work) nd_work_destroy(gate->held.work);
    let_go(gate);
    LIST_REMOVE(gate, link);
    free_gate(gate);
    gates->count--;
    pthread_mutex_unlock(&gates->lock);
}

typedef struct {
    nd_gate *gate;
    sem_t has_begun;
} gate_start;

/* The page's thread is a robust futex, which the kernel marks when its owner dies. A robust mutex
 * would do that too, but it has pointers, which must not lie where a caller can write. */
static void *serve(void *context)
{
    gate_start *start = context;
    nd_gate *gate = start->gate;
    struct robust_list_head own, *usual;
    struct robust_list entry = {&own.list};
    own = (struct robust_list_head){{&entry},
                                    (long)((intptr_t)&gate->page->thread - (intptr_t)&entry)};
    syscall(SYS_get_robust_list, 0, &usual, &(size_t){0});
    syscall(SYS_set_robust_list, &own, sizeof own);
    prctl(PR_SET_TIMERSLACK, 1000); /* in nanoseconds; the usual slack is longer than a poll */
    gate->page->thread = (uint32_t)gettid();
    sem_post(&start->has_begun);

    while (await_ready_work(gate))
        take_turn(gate);
    gate->page->thread = FUTEX_OWNER_DIED;
    syscall(SYS_set_robust_list, usual, sizeof own);
    end_gate(gate);
    return NULL;
}

/* ---- Opening and closing ---- */

void nd_gates_open(nd_gates *gates, nd_pipeline *pipeline, nd_owners *owners, nd_heap *heap)
{
    *gates = (nd_gates){pipeline, owners, heap, .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER};
}

void nd_gates_close(nd_gates *gates)
{
    nd_gate *gate;
    pthread_mutex_lock(&gates->lock);
    LIST_FOREACH (gate, &gates->open, link)
        gate->closing = true;
    pthread_cond_broadcast(&gates->changed);
    while (gates->count)
        await_change(gates);
    pthread_mutex_unlock(&gates->lock);
}

/* Needs the lock held. */
static nd_gate *find(nd_gates *gates, const nd_key *key, const char *owner)
{
    nd_gate *gate;
    LIST_FOREACH (gate, &gates->open, link)
        if (!gate->closing && nd_keys_overlap(&gate->key, key) && !strcmp(gate->owner, owner))
            break;
    return gate;
}

/* The thread takes the gate over. It cannot end before the lock is let go. */
static nd_status start_thread(nd_gate *gate)
{
    nd_gates *gates = gate->gates;
    gate_start start = {gate};
    pthread_t thread;
    sem_init(&start.has_begun, 0, 0);
    pthread_mutex_lock(&gates->lock);
    const nd_status st = nd_thread_start(&thread, serve, &start);
    if (!st.code) {
        pthread_detach(thread);
        while (sem_wait(&start.has_begun))
            continue;
        nd_gate *older = find(gates, &gate->key, gate->owner);
        if (older) older->closing = true;
        LIST_INSERT_HEAD(&gates->open, gate, link);
        gates->count++;
    }
    pthread_mutex_unlock(&gates->lock);
    sem_destroy(&start.has_begun);
    return st;
}

nd_status nd_gate_open(nd_gates *gates, const nd_key *key, const char *owner, nd_mapping *page)
{
    if (!nd_claim_is_held(gates->owners, key, owner))
        return nd_fail(ND_CONFLICT, "only an owner that has claimed \"%s\" can have a gate for it",
                       key->name);
    if (gates->count >= MOST_GATES)
        return nd_fail(ND_QUOTA_EXCEEDED, "a client can have at most %d gates", MOST_GATES);
    nd_gate *gate = malloc(sizeof *gate);
    if (!gate) return nd_no_host_memory();
    *gate = (nd_gate){.gates = gates, .key = *key, .record = {&gates->heap->records}};
    snprintf(gate->owner, sizeof gate->owner, "%s", owner);
    nd_status st = nd_charge_add(&gate->record, THREAD_BYTES);
    nd_stream on_host = {nd_serial_cpu()};
    if (!st.code) st = nd_part_carve_alone(gates->heap, &on_host, sizeof *gate->page, &gate->part);
    if (!st.code) {
        gate->page = nd_part_data(gate->part);
        st = nd_part_issue_ticket(gate->part, page);
    }
    if (!st.code) st = start_thread(gate);
    if (st.code) free_gate(gate);
    return st;
}

/* ---- Work ---- */

bool nd_gate_has_had(nd_gates *gates, const nd_key *key, const char *owner, uint32_t number)
{
    pthread_mutex_lock(&gates->lock);
    const nd_gate *gate = find(gates, key, owner);
    const bool has_had = gate && gate->held.number == number;
    pthread_mutex_unlock(&gates->lock);
    return has_had;
}

/* Needs the lock held. */
static nd_status hold(nd_gate *gate, nd_gated_work gated)
{
    if (gate->held.work)
        return nd_fail(ND_CONFLICT, "the gate still holds number %" PRIu32, gate->held.number);
    if (gated.number <= gate->held.number)
        return nd_fail(ND_CONFLICT,
                       "the gate has had number %" PRIu32 ", so the next must be higher",
                       gate->held.number);
    gate->held = gated;
    gate->held_since = nd_now();
    gate->gates->held++;
    pthread_cond_broadcast(&gate->gates->changed);
    return nd_ok();
}

nd_status nd_gate_hold(nd_gates *gates, const nd_key *key, const char *owner, nd_gated_work gated)
{
    pthread_mutex_lock(&gates->lock);
    nd_gate *gate = find(gates, key, owner);
    const nd_status st =
        gate ? hold(gate, gated)
             : nd_fail(ND_NOT_FOUND, "this owner has no gate for \"%s\"", key->name);
    pthread_mutex_unlock(&gates->lock);
    return st;
}

/* Needs the lock held. */
static bool holds_work_from_before(nd_gates *gates, const char *owner, double time)
{
    const nd_gate *gate;
    LIST_FOREACH (gate, &gates->open, link)
        if (gate->held.work && gate->held_since <= time && !strcmp(gate->owner, owner)) break;
    return gate != NULL;
}

void nd_gates_await(nd_gates *gates, const char *owner, nd_waiter waiter)
{
    const double now = nd_now();
    pthread_mutex_lock(&gates->lock);
    while (holds_work_from_before(gates, owner, now) && !waiter.has_left(waiter.context))
        await_change(gates);
    pthread_mutex_unlock(&gates->lock);
}
