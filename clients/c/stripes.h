/* Moves a range of bytes in pieces, over all of a client's connections at once. One connection is
 * bound by one core at each end, so several are several times as fast. */
#pragma once

#include "clients/c/client.h"

/* Below this, the extra requests and threads cost more than they save. */
#define ND_STRIPE_BYTES (16 * ND_MIB)

static inline bool nd_worth_striping(const numd_client *client, uint64_t bytes)
{
    return client->connections > 1 && bytes >= ND_STRIPE_BYTES;
}

/* Runs on the connection's own thread. */
typedef numd_status (*nd_piece_mover)(void *context, int connection, uint64_t offset,
                                      uint64_t length);

/* Moves [begin, end). After a failure no further piece starts, but those under way run to their
 * end, so that the daemon holds nothing for them once this returns the first failure. */
numd_status nd_stripes_run(const numd_client *client, uint64_t begin, uint64_t end,
                           nd_piece_mover move, void *context);
