/* A gate holds work back until another process says, through shared memory, that it may run, and
 * tells that process the same way when it has. So that process's GPU can do both, in the order of
 * its stream, while its host goes on.
 *
 * Each gate has a thread, which polls while there is work. No stream of the daemon's ever waits for
 * a caller, and the work has no place in its client's queue until it may run. A gate lasts as long
 * as the claim that it was opened under. Thread-safe. */
#pragma once

#include "server/core/owners.h"
#include "server/core/slab.h"
#include "server/core/work.h"

/* The shared memory, as docs/reference/runs.md describes it. The caller can write to all of it,
 * so the daemon reads nothing but ready, and whether the caller has closed the gate. */
typedef struct {
    _Atomic uint64_t ready; /* the caller's: work with a number up to this may run */
    _Atomic uint32_t done;  /* the number of the last work that has ended */
    /* The id of the gate's thread, and FUTEX_OWNER_DIED once the gate has closed. The kernel writes
     * that if the daemon dies. With done it makes one 64-bit word that only rises, so a single wait
     * ends in either case. */
    _Atomic uint32_t thread;
    uint32_t status; /* these two are the outcome of the work in done */
    char text[4076];
} nd_gate_page;

typedef struct {
    nd_pipeline *pipeline; /* these three are borrowed */
    nd_owners *owners;
    nd_heap *heap;
    atomic_uint count, held; /* of gates, and of the work that they hold */

    pthread_mutex_t lock; /* guards the rest, and what can change in a gate */
    pthread_cond_t changed;
    LIST_HEAD(, nd_gate) open;
} nd_gates;

void nd_gates_open(nd_gates *gates, nd_pipeline *pipeline, nd_owners *owners, nd_heap *heap);
/* Drops the work that is held, and waits for the threads. The caller has no place in the queue. */
void nd_gates_close(nd_gates *gates);

/* In the turn. Opens a gate in place of any other for that claim, and issues a ticket for its page.
 */
nd_status nd_gate_open(nd_gates *gates, const nd_key *key, const char *owner, nd_mapping *page);

typedef struct {
    nd_work *work;   /* without a retire */
    uint32_t number; /* above those before it */
    /* Writes the outcome of the finished work into the page. */
    void (*report)(const nd_work *work, nd_gate_page *page);
} nd_gated_work;

/* Whether the latest work that the gate was given had that number. */
bool nd_gate_has_had(nd_gates *gates, const nd_key *key, const char *owner, uint32_t number);
/* Takes over the work, unless it fails. A gate holds one at a time. */
nd_status nd_gate_hold(nd_gates *gates, const nd_key *key, const char *owner, nd_gated_work gated);

/* Waits for the work that this owner's gates hold now, so that its next request follows that work.
 * Gives up if the waiter leaves. The caller has no place in the queue. */
void nd_gates_await(nd_gates *gates, const char *owner, nd_waiter waiter);
