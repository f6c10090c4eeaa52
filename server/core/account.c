#include "server/core/account.h"

#include "common/parse.h"

static uint64_t room_beside(const nd_account *account, uint64_t used)
{
    const uint64_t limit = account->limit;
    return limit > used ? limit - used : 0;
}

static nd_status refuse(const nd_account *account, uint64_t bytes, uint64_t used)
{
    nd_status st =
        nd_fail(account->refusal, "this needs %s more, but %s is %s with %s in use; %s",
                nd_size_show(bytes).text, account->name, nd_size_show(account->limit).text,
                nd_size_show(used).text, account->remedy);
    nd_status_add_detail(&st, "needed", (int64_t)bytes);
    nd_status_add_detail(&st, "used", (int64_t)used);
    nd_status_add_detail(&st, "limit", (int64_t)account->limit);
    return st;
}

bool nd_account_reclaim(const nd_account *account)
{
    for (size_t i = 0; i < ND_COUNT(account->reclaimers); i++) {
        const nd_reclaimer *reclaimer = account->reclaimers[i];
        if (reclaimer && reclaimer->reclaim && reclaimer->reclaim(reclaimer->context, account))
            return true;
    }
    return false;
}

nd_status nd_account_charge(nd_account *account, uint64_t bytes)
{
    uint64_t used = atomic_load(&account->used);
    do {
        for (; bytes > room_beside(account, used); used = atomic_load(&account->used))
            if (bytes > account->limit || !nd_account_reclaim(account))
                return refuse(account, bytes, used);
    } while (!atomic_compare_exchange_weak(&account->used, &used, used + bytes));

    const nd_status st = account->parent ? nd_account_charge(account->parent, bytes) : nd_ok();
    if (st.code) atomic_fetch_sub(&account->used, bytes);
    return st;
}

void nd_account_overdraw(nd_account *account, uint64_t bytes)
{
    for (; account; account = account->parent)
        account->used += bytes;
}

void nd_account_refund(nd_account *account, uint64_t bytes)
{
    for (; account && bytes; account = account->parent) {
        account->used -= bytes;
        account->refunded += bytes;
    }
}

uint64_t nd_account_room(const nd_account *account)
{
    uint64_t room = UINT64_MAX;
    for (; account; account = account->parent) {
        const uint64_t own = room_beside(account, account->used);
        room = ND_MIN(room, own);
    }
    return room;
}

nd_status nd_charge_add(nd_charge *charge, uint64_t bytes)
{
    if (!charge->account) return nd_ok();
    const nd_status st = nd_account_charge(charge->account, bytes);
    if (!st.code) charge->bytes += bytes;
    return charge->account->lenient ? nd_ok() : st;
}

void nd_charge_refund(nd_charge *charge)
{
    nd_account_refund(charge->account, charge->bytes);
    charge->bytes = 0;
}
