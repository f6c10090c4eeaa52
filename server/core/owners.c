#include "server/core/owners.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"

/* A live owner whose connection was cut is back within this time of its way being clear. */
#define GRACE_SECONDS 0.5
#define AWAIT_SECONDS 1.0
#define AWAIT_STEP_MICROSECONDS 5000
/* Of an owner or a claim, with its part in a snapshot. */
#define RECORD_BYTES (2 * ND_KIB)

typedef enum {
    RENEWED,
    HUNG_UP,
    CUT_OFF,  /* a relay hung up, either because the owner had or for reasons of its own */
    RESTORED, /* and not heard from since, so it is waited for, but keeps nobody out */
} last_event;

typedef struct nd_owner {
    nd_identity identity;
    last_event last;
    uint64_t renewal;
    double lapses_at, ends_at;
    nd_charge record;
    LIST_ENTRY(nd_owner) link;
} owner;

typedef struct nd_held_claim {
    nd_claim claim;
    owner *owner;
    nd_charge record;
    LIST_ENTRY(nd_held_claim) link;
} held_claim;

/* ---- What goes with a claim ---- */

static void free_buffers(nd_buffers *buffers, const nd_key *key)
{
    const nd_buffer_prefix prefix = nd_key_prefix(key);
    for (nd_buffer *buffer = nd_buffers_next(buffers, prefix.text, NULL), *next; buffer;
         buffer = next) {
        next = nd_buffers_next(buffers, prefix.text, buffer);
        if (!buffer->bound_to) nd_buffers_remove(buffers, buffer);
    }
}

void nd_owners_free_optimizer(nd_owners *owners, const char *name)
{
    nd_resource *optimizer = nd_resources_peek(owners->resources, ND_OPTIMIZERS, name);
    const nd_key key = nd_optimizer_key(name, ND_ALONE);
    if (optimizer) nd_resources_remove(owners->resources, optimizer);
    free_buffers(owners->buffers, &key);
}

bool nd_claims_cover(nd_owners *owners, const nd_buffer *buffer, int kind)
{
    bool covered = false;
    const held_claim *held;
    pthread_mutex_lock(&owners->lock);
    LIST_FOREACH (held, &owners->claims, link) {
        const nd_key *key = &held->claim.key;
        if ((int)key->kind != kind || (key->kind != ND_RUN_KEY && !held->claim.temporary)) continue;
        const nd_buffer_prefix prefix = nd_key_prefix(key);
        if (strncmp(buffer->name, prefix.text, strlen(prefix.text))) continue;
        covered =
            !buffer->bound_to || (held->claim.temporary && !strcmp(buffer->bound_to, key->name));
    }
    pthread_mutex_unlock(&owners->lock);
    return covered;
}

/* ---- With the lock held ---- */

static bool is_live(const owner *who)
{
    return who->last == RENEWED && nd_now() < who->lapses_at;
}

static owner *find_owner(const nd_owners *owners, const char *id)
{
    owner *who = LIST_FIRST(&owners->owners);
    while (who && strcmp(who->identity.id, id))
        who = LIST_NEXT(who, link);
    return who;
}

static bool belongs_to(const held_claim *held, const char *id)
{
    return !strcmp(held->owner->identity.id, id);
}

static held_claim *find_own(const nd_owners *owners, const nd_key *key, const char *id)
{
    held_claim *held;
    LIST_FOREACH (held, &owners->claims, link)
        if (nd_keys_overlap(&held->claim.key, key) && held->claim.key.member == key->member &&
            belongs_to(held, id))
            break;
    return held;
}

static nd_claim copy_of(const held_claim *held)
{
    nd_claim claim = held->claim;
    claim.owner = held->owner->identity;
    claim.silent = !is_live(held->owner);
    claim.lapsed = nd_now() >= held->owner->lapses_at;
    return claim;
}

static void end_at(nd_owners *owners, owner *who, double when)
{
    who->ends_at = when;
    owners->next_end = fmin(owners->next_end, when);
}

static void prolong(nd_owners *owners, owner *who, last_event event)
{
    who->last = event;
    who->lapses_at = nd_now() + (double)owners->limits->owner_timeout;
    end_at(owners, who, who->lapses_at + (double)owners->limits->owner_ttl);
}

/* Ends the claims that match. Their memory is freed after the lock has been let go, which this
 * does.
 */
static void end_claims_and_unlock(nd_owners *owners,
                                  bool (*matches)(const held_claim *held, const nd_claim *wanted),
                                  const nd_claim *wanted)
{
    LIST_HEAD(, nd_held_claim) ended = {0};
    for (held_claim *held = LIST_FIRST(&owners->claims), *next; held; held = next) {
        next = LIST_NEXT(held, link);
        if (!matches(held, wanted)) continue;
        LIST_REMOVE(held, link);
        LIST_INSERT_HEAD(&ended, held, link);
        owners->edits++;
    }
    pthread_mutex_unlock(&owners->lock);
    for (held_claim *held = LIST_FIRST(&ended), *next; held; held = next) {
        next = LIST_NEXT(held, link);
        if (held->claim.temporary) nd_owners_free_optimizer(owners, held->claim.key.name);
        if (held->claim.key.kind == ND_RUN_KEY) free_buffers(owners->buffers, &held->claim.key);
        nd_charge_refund(&held->record);
        free(held);
    }
}

/* ---- Owners ---- */

void nd_owners_open(nd_owners *owners, const nd_limits *limits, nd_account *records,
                    nd_buffers *buffers, nd_resources *resources)
{
    *owners = (nd_owners){limits,
                          records,
                          buffers,
                          resources,
                          .next_end = INFINITY,
                          .lock = PTHREAD_MUTEX_INITIALIZER};
}

/* A charge can wait for room, so it is made before the lock is taken, in case it is needed.
 * Whatever is not used is refunded afterwards. */
typedef struct {
    nd_charge charge;
    nd_status outcome;
} deposit;

static deposit lock_with_deposit(nd_owners *owners)
{
    deposit paid = {{owners->records}};
    paid.outcome = nd_charge_add(&paid.charge, RECORD_BYTES);
    pthread_mutex_lock(&owners->lock);
    return paid;
}

static void unlock_and_refund(nd_owners *owners, deposit *paid)
{
    pthread_mutex_unlock(&owners->lock);
    nd_charge_refund(&paid->charge);
}

static nd_status note_event(nd_owners *owners, const nd_identity *identity, last_event event,
                            uint64_t *renewal)
{
    deposit paid = lock_with_deposit(owners);
    owner *who = find_owner(owners, identity->id);
    if (!who && !paid.outcome.code && (who = malloc(sizeof *who))) {
        *who = (owner){.record = paid.charge};
        paid.charge.bytes = 0;
        LIST_INSERT_HEAD(&owners->owners, who, link);
        owners->count++;
    }
    if (who) {
        static _Atomic uint64_t renewals; /* so that an owner which comes back reuses no number */
        who->identity = *identity;
        if (renewal) *renewal = who->renewal = ++renewals;
        prolong(owners, who, event);
    }
    unlock_and_refund(owners, &paid);
    return who ? nd_ok() : paid.outcome.code ? paid.outcome : nd_no_host_memory();
}

nd_status nd_owner_renew(nd_owners *owners, const nd_identity *identity, uint64_t *renewal)
{
    return note_event(owners, identity, RENEWED, renewal);
}

bool nd_owner_relies_on(nd_owners *owners, const char *id, uint64_t renewal)
{
    pthread_mutex_lock(&owners->lock);
    const owner *who = find_owner(owners, id);
    const bool relies = who && who->renewal == renewal && is_live(who);
    pthread_mutex_unlock(&owners->lock);
    return relies;
}

void nd_owner_hang_up(nd_owners *owners, const char *id, uint64_t renewal)
{
    pthread_mutex_lock(&owners->lock);
    owner *who = find_owner(owners, id);
    if (who && who->renewal == renewal && is_live(who)) {
        const bool in_doubt = who->identity.relayed && !who->identity.exiting;
        const double grace = in_doubt ? (double)owners->limits->owner_timeout : GRACE_SECONDS;
        who->last = in_doubt ? CUT_OFF : HUNG_UP;
        end_at(owners, who, nd_now() + grace);
    }
    pthread_mutex_unlock(&owners->lock);
}

/* An owner that is out of the list has ended. */
static bool is_orphan(const held_claim *held, const nd_claim *unused)
{
    (void)unused;
    return held->owner->ends_at < 0;
}

void nd_owners_expire(nd_owners *owners, double now)
{
    LIST_HEAD(, nd_owner) ended = {0};
    double soonest = INFINITY;
    pthread_mutex_lock(&owners->lock);
    for (owner *who = LIST_FIRST(&owners->owners), *next; who; who = next) {
        next = LIST_NEXT(who, link);
        if (who->ends_at > now) {
            soonest = fmin(soonest, who->ends_at);
            continue;
        }
        who->ends_at = -1;
        LIST_REMOVE(who, link);
        LIST_INSERT_HEAD(&ended, who, link);
    }
    owners->next_end = soonest;
    end_claims_and_unlock(owners, is_orphan, NULL);
    for (owner *who = LIST_FIRST(&ended), *next; who; who = next) {
        next = LIST_NEXT(who, link);
        nd_charge_refund(&who->record);
        free(who);
        owners->count--;
    }
}

/* Ends the owner with that id, or with NULL those that have hung up. */
static void end_now(nd_owners *owners, const char *id)
{
    owner *who;
    pthread_mutex_lock(&owners->lock);
    LIST_FOREACH (who, &owners->owners, link)
        if (id ? !strcmp(who->identity.id, id) : who->last == HUNG_UP) who->ends_at = 0;
    pthread_mutex_unlock(&owners->lock);
    nd_owners_expire(owners, 0);
}

void nd_owner_end(nd_owners *owners, const char *id)
{
    end_now(owners, id);
}

void nd_owners_end_hung_up(nd_owners *owners)
{
    end_now(owners, NULL);
}

/* ---- Rivals ---- */

/* Needs the lock held. Finds another owner's claim that is live, or also one that may yet be. */
static const held_claim *find_rival(const nd_owners *owners, const nd_key *key, const char *id,
                                    bool or_awaited)
{
    const held_claim *held;
    LIST_FOREACH (held, &owners->claims, link) {
        const owner *who = held->owner;
        const bool awaited = who->last == RESTORED && nd_now() < who->lapses_at;
        if (nd_keys_overlap(&held->claim.key, key) && !belongs_to(held, id) &&
            (is_live(who) || (or_awaited && awaited)))
            break;
    }
    return held;
}

/* Needs the lock held. If one process of a host comes through a relay, that works, and any other
 * that was cut off there soon does too or is dead. A rerun needs a dead one's memory before it
 * names its run. Says whether any such owner still has time. */
static bool hurry_cut_off_neighbours(nd_owners *owners, const char *id)
{
    bool any = false;
    const owner *caller = find_owner(owners, id);
    owner *who;
    if (!caller || !caller->identity.relayed) return false;
    LIST_FOREACH (who, &owners->owners, link) {
        if (who == caller || who->last != CUT_OFF) continue;
        if (strcmp(who->identity.host, caller->identity.host)) continue;
        end_at(owners, who, fmin(who->ends_at, nd_now() + GRACE_SECONDS));
        any |= nd_now() < who->ends_at;
    }
    return any;
}

void nd_claims_await(nd_owners *owners, const nd_key *key, const char *id)
{
    for (const double give_up = nd_now() + AWAIT_SECONDS; nd_now() < give_up;) {
        pthread_mutex_lock(&owners->lock);
        const bool waits =
            hurry_cut_off_neighbours(owners, id) || find_rival(owners, key, id, true);
        pthread_mutex_unlock(&owners->lock);
        if (!waits) return;
        usleep(AWAIT_STEP_MICROSECONDS);
    }
}

/* Needs the lock held. */
static nd_status refuse_if_taken(const nd_owners *owners, const nd_key *key, const char *id,
                                 nd_claim *rival)
{
    const held_claim *held = find_rival(owners, key, id, false);
    if (!held) return nd_ok();
    *rival = copy_of(held);
    return nd_fail(ND_IN_USE,
                   "the %s \"%s\" is in use by process %" PRId64
                   " on %s; end that process, or use another name",
                   key->kind == ND_RUN_KEY ? "run" : "optimizer", key->name, rival->owner.process,
                   rival->owner.host);
}

static bool is_own(const held_claim *held, const nd_claim *wanted)
{
    return nd_keys_overlap(&held->claim.key, &wanted->key) && belongs_to(held, wanted->owner.id);
}

static nd_claim claim_of(const nd_key *key, const char *id)
{
    nd_claim claim = {*key};
    snprintf(claim.owner.id, sizeof claim.owner.id, "%s", id);
    return claim;
}

nd_status nd_claims_check(nd_owners *owners, const nd_key *key, const char *id, nd_claim *rival)
{
    if (owners->count == 0) return nd_ok();
    const nd_claim wanted = claim_of(key, id);
    pthread_mutex_lock(&owners->lock);
    const held_claim *held = LIST_FIRST(&owners->claims);
    while (held && !is_own(held, &wanted))
        held = LIST_NEXT(held, link);
    const nd_status st = held ? nd_ok() : refuse_if_taken(owners, key, id, rival);
    pthread_mutex_unlock(&owners->lock);
    return st;
}

/* Whoever loses a run also loses its optimizers, whose memory the new owner needs. */
static bool is_evicted(const held_claim *held, const nd_claim *wanted)
{
    const bool serves = !is_live(held->owner) && nd_keys_overlap(&held->claim.run, &wanted->key);
    return (serves || nd_keys_overlap(&held->claim.key, &wanted->key)) &&
           !belongs_to(held, wanted->owner.id);
}

nd_status nd_claims_evict(nd_owners *owners, const nd_key *key, const char *id, nd_claim *rival)
{
    const nd_claim wanted = claim_of(key, id);
    nd_owners_expire(owners, nd_now());
    pthread_mutex_lock(&owners->lock);
    const nd_status st = refuse_if_taken(owners, key, id, rival);
    if (st.code)
        pthread_mutex_unlock(&owners->lock);
    else
        end_claims_and_unlock(owners, is_evicted, &wanted);
    return st;
}

/* ---- One's own claims ---- */

nd_status nd_claim_make(nd_owners *owners, const nd_claim *claim)
{
    deposit paid = lock_with_deposit(owners);
    owner *who = find_owner(owners, claim->owner.id);
    held_claim *held = find_own(owners, &claim->key, claim->owner.id);
    if (who && !held && !paid.outcome.code && (held = malloc(sizeof *held))) {
        *held = (held_claim){.owner = who, .record = paid.charge};
        paid.charge.bytes = 0;
        LIST_INSERT_HEAD(&owners->claims, held, link);
    }
    if (held) held->claim = *claim;
    owners->edits++;
    unlock_and_refund(owners, &paid);
    if (who) return held ? nd_ok() : paid.outcome.code ? paid.outcome : nd_no_host_memory();
    return nd_fail(ND_NOT_FOUND, "there is no owner with the id \"%s\"; PUT /v1/owners/ID first",
                   claim->owner.id);
}

nd_status nd_claim_restore(nd_owners *owners, const nd_claim *claim)
{
    pthread_mutex_lock(&owners->lock);
    const bool known = find_owner(owners, claim->owner.id);
    pthread_mutex_unlock(&owners->lock);
    if (!known) ND_TRY(note_event(owners, &claim->owner, RESTORED, NULL));
    ND_TRY(nd_claim_make(owners, claim));
    /* An owner that was awake at the stop is back within moments, unless it ended with the daemon,
     * as at a reboot. Its rerun then needs the memory, and has a checkpoint to go on from. */
    pthread_mutex_lock(&owners->lock);
    owner *who = find_owner(owners, claim->owner.id);
    if (who && claim->key.kind == ND_RUN_KEY && !claim->lapsed) end_at(owners, who, who->lapses_at);
    pthread_mutex_unlock(&owners->lock);
    return nd_ok();
}

nd_status nd_claim_carry_on(nd_owners *owners, const nd_key *key, const char *id, const char *since,
                            const nd_id *now)
{
    pthread_mutex_lock(&owners->lock);
    held_claim *held = find_own(owners, key, id);
    /* The second case is a repeat of a request whose reply was lost. */
    const bool kept = held && (!strcmp(held->claim.instance.text, since) ||
                               !strcmp(held->claim.instance.text, now->text));
    if (kept) {
        held->claim.instance = *now;
        owners->edits++;
        /* The request shows that the owner is awake, so nobody may take over before it renews. */
        const last_event last = held->owner->last;
        if (last == RENEWED || last == RESTORED) prolong(owners, held->owner, RENEWED);
    }
    pthread_mutex_unlock(&owners->lock);
    if (kept) return nd_ok();
    if (strcmp(since, now->text))
        return nd_fail(ND_RESTARTED,
                       "the daemon has restarted, and has lost what was not on its disk of \"%s\"",
                       key->name);
    return nd_fail(ND_CHANGED,
                   "this process no longer owns \"%s\": it was deleted or taken over, or the "
                   "process was silent for too long",
                   key->name);
}

void nd_claim_join_run(nd_owners *owners, const char *optimizer, const char *id, const nd_key *run)
{
    const nd_key key = nd_optimizer_key(optimizer, ND_ALONE);
    pthread_mutex_lock(&owners->lock);
    held_claim *held = find_own(owners, &key, id);
    if (held && held->claim.temporary) held->claim.run = *run;
    owners->edits++;
    pthread_mutex_unlock(&owners->lock);
}

void nd_claim_end(nd_owners *owners, const nd_key *key, const char *id)
{
    const nd_claim wanted = claim_of(key, id);
    pthread_mutex_lock(&owners->lock);
    end_claims_and_unlock(owners, is_own, &wanted);
}

/* ---- Looking ---- */

bool nd_claims_find(nd_owners *owners, const nd_key *key, nd_claim *out)
{
    const held_claim *held, *found = NULL;
    pthread_mutex_lock(&owners->lock);
    LIST_FOREACH (held, &owners->claims, link)
        if (nd_keys_overlap(&held->claim.key, key) && (!found || is_live(held->owner)))
            found = held;
    if (found) *out = copy_of(found);
    pthread_mutex_unlock(&owners->lock);
    return found;
}

bool nd_claim_is_held(nd_owners *owners, const nd_key *key, const char *id)
{
    pthread_mutex_lock(&owners->lock);
    const bool held = find_own(owners, key, id);
    pthread_mutex_unlock(&owners->lock);
    return held;
}

size_t nd_claims_count_team(nd_owners *owners, const nd_key *key)
{
    size_t count = 0;
    const held_claim *held;
    pthread_mutex_lock(&owners->lock);
    LIST_FOREACH (held, &owners->claims, link) {
        const nd_key *other = &held->claim.key;
        count += other->kind == key->kind && !strcmp(other->name, key->name) &&
                 !nd_keys_overlap(other, key) && is_live(held->owner);
    }
    pthread_mutex_unlock(&owners->lock);
    return count;
}

void nd_claims_each(nd_owners *owners, void (*visit)(void *context, const nd_claim *claim),
                    void *context)
{
    const held_claim *held;
    pthread_mutex_lock(&owners->lock);
    LIST_FOREACH (held, &owners->claims, link) {
        const nd_claim claim = copy_of(held);
        visit(context, &claim);
    }
    pthread_mutex_unlock(&owners->lock);
}
