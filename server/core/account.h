/* Counts bytes against a limit. Memory is charged before it is allocated. Thread-safe. */
#pragma once

#include <stdatomic.h>

#include "common/status.h"

typedef struct nd_account nd_account;

/* Whoever keeps memory only until the room is needed. reclaim frees some that the account is
 * charged for, or returns false. */
typedef struct {
    bool (*reclaim)(void *context, const nd_account *account);
    void *context;
} nd_reclaimer;

struct nd_account {
    _Atomic uint64_t used;
    _Atomic uint64_t limit;    /* may be lowered to less than is used */
    struct nd_account *parent; /* charged too, if there is one */
    /* How a refusal is worded. */
    nd_code refusal;
    const char *name, *remedy;
    /* Set only while a snapshot is restored: an nd_charge that does not fit is waived. */
    bool lenient;
    _Atomic uint64_t refunded;         /* in all */
    const nd_reclaimer *reclaimers[2]; /* asked in order before a charge is refused, unless NULL */
};

/* Charges the account and all those above it, or none of them. */
nd_status nd_account_charge(nd_account *account, uint64_t bytes);
/* Has one of its reclaimers free some memory, or returns false. */
bool nd_account_reclaim(const nd_account *account);
/* Charges memory that cannot be refused. Later charges are refused until there is room again. */
void nd_account_overdraw(nd_account *account, uint64_t bytes);
void nd_account_refund(nd_account *account, uint64_t bytes);
/* The most that a charge could take just now. */
uint64_t nd_account_room(const nd_account *account);

/* What one object has been charged, so that it can give all of that back at its end. Start it at
 * {account}; without an account, everything is free. It is not thread-safe. */
typedef struct {
    nd_account *account;
    uint64_t bytes;
} nd_charge;

nd_status nd_charge_add(nd_charge *charge, uint64_t bytes);
/* Refunds all that was added, after which the charge can be used again. */
void nd_charge_refund(nd_charge *charge);
