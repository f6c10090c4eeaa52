/* Counts bytes against a limit. Memory is charged before it is allocated. Thread-safe. */
#pragma once

#include <stdatomic.h>

#include "common/status.h"

typedef struct nd_account {
    _Atomic uint64_t used;
    _Atomic uint64_t limit;    /* may be lowered to less than is used */
    struct nd_account *parent; /* charged too, if there is one */
    /* How a refusal is worded. */
    nd_code refusal;
    const char *name, *remedy;
} nd_account;

/* All or nothing. */
nd_status nd_account_charge(nd_account *account, uint64_t bytes);
void nd_account_refund(nd_account *account, uint64_t bytes);
/* The most that a charge could take just now. */
uint64_t nd_account_room(const nd_account *account);
