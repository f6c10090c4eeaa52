/* The processes that are using a client's runs and optimizers, and the names that each has claimed.
 *
 * An owner is live while it keeps renewing. If it falls silent it has lapsed: others may take its
 * names, but it keeps the rest for a long time, since it may only be asleep. If it hangs up it is
 * taken to be dead, and ends after a moment's grace. A relay may hang up on a live owner's behalf,
 * as when it restarts, so the grace is then longer.
 *
 * Thread-safe, and no other lock is taken under its own. Ending a claim can free buffers, so the
 * functions that do so need the client's turn.
 */
#pragma once

#include <sys/queue.h>

#include "server/core/buffers.h"
#include "server/core/claim_key.h"
#include "server/core/resources.h"

/* Who an owner says that it is. */
typedef struct {
    char id[ND_MAX_LABEL + 1];
    char host[128];
    int64_t process;
    bool relayed; /* its latest renewal came through a proxy or a tunnel */
    bool exiting; /* so a hang-up is its own doing, even through a relay */
} nd_identity;

typedef struct {
    nd_key key;
    nd_identity owner;
    bool temporary; /* the optimizer and its buffers go when the claim does */
    nd_key run;     /* that a temporary optimizer is a part of; its name is empty if none */
    nd_id instance; /* of the daemon that the owner last made the claim with */
    /* These are set in the copies that are handed out. */
    bool silent; /* its owner is not live */
    bool lapsed; /* and has not been for the whole timeout */
} nd_claim;

typedef struct {
    const nd_limits *limits; /* these four are borrowed */
    nd_account *records;
    nd_buffers *buffers;
    nd_resources *resources;
    atomic_size_t count;     /* of owners */
    _Atomic uint64_t edits;  /* rises whenever the claims change */
    _Atomic double next_end; /* no owner ends sooner */

    pthread_mutex_t lock; /* guards the rest */
    LIST_HEAD(, nd_owner) owners;
    LIST_HEAD(, nd_held_claim) claims;
} nd_owners;

void nd_owners_open(nd_owners *owners, const nd_limits *limits, nd_account *records,
                    nd_buffers *buffers, nd_resources *resources);

/* ---- Owners ---- */

/* Registers the owner if it is new. Unless renewal is NULL, the owner now relies on this renewal,
 * whose number is for the next two functions. */
nd_status nd_owner_renew(nd_owners *owners, const nd_identity *identity, uint64_t *renewal);
/* Whether the owner still relies on that renewal, and is live. */
bool nd_owner_relies_on(nd_owners *owners, const char *id, uint64_t renewal);
/* The connection that brought that renewal has closed. It counts only if the owner relied on it. */
void nd_owner_hang_up(nd_owners *owners, const char *id, uint64_t renewal);

/* These three need the turn. The last ends those owners that were due to end by then. */
void nd_owner_end(nd_owners *owners, const char *id);
void nd_owners_end_hung_up(nd_owners *owners);
void nd_owners_expire(nd_owners *owners, double now);

/* ---- Claims. id is the caller's, or "" if it is no owner. ---- */

/* Waits a moment for the other owners of key to turn out dead, and likewise for any that were cut
 * off on the caller's host. Needs no place in the queue. */
void nd_claims_await(nd_owners *owners, const nd_key *key, const char *id);
/* Fails with in_use if key has other live owners, and the caller is none of its owners. */
nd_status nd_claims_check(nd_owners *owners, const nd_key *key, const char *id, nd_claim *rival);
/* In the turn. Fails with in_use if another live owner has key, and otherwise ends the claims that
 * others have on it. */
nd_status nd_claims_evict(nd_owners *owners, const nd_key *key, const char *id, nd_claim *rival);

/* In the turn. Makes the claim, for the owner whose id it has, after nd_claims_evict. */
nd_status nd_claim_make(nd_owners *owners, const nd_claim *claim);
/* Passes an owner's claim from the instance since to the instance now. It fails with restarted or
 * changed if there is no such claim. */
nd_status nd_claim_carry_on(nd_owners *owners, const nd_key *key, const char *id, const char *since,
                            const nd_id *now);
/* Makes that owner's temporary optimizer, if it has one of that name, a part of the run. */
void nd_claim_join_run(nd_owners *owners, const char *optimizer, const char *id, const nd_key *run);
/* In the turn. Ends that owner's claims that overlap key. */
void nd_claim_end(nd_owners *owners, const nd_key *key, const char *id);
/* In the turn. Brings back a claim from before a restart. Its owner has yet to be heard from. */
nd_status nd_claim_restore(nd_owners *owners, const nd_claim *claim);

/* Finds a claim that overlaps key, a live one if there is any. */
bool nd_claims_find(nd_owners *owners, const nd_key *key, nd_claim *out);
bool nd_claim_is_held(nd_owners *owners, const nd_key *key, const char *id);
/* Counts the live claims on other members of key's name. */
size_t nd_claims_count_team(nd_owners *owners, const nd_key *key);
/* visit must not use owners. */
void nd_claims_each(nd_owners *owners, void (*visit)(void *context, const nd_claim *claim),
                    void *context);

/* Whether the buffer goes when a claim of that kind ends. */
bool nd_claims_cover(nd_owners *owners, const nd_buffer *buffer, int kind);
/* In the turn. Deletes the optimizer, if there is one, and the buffers that go with it. */
void nd_owners_free_optimizer(nd_owners *owners, const char *name);
