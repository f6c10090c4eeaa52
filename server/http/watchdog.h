/* Knows every connection, shares them out among clients, and hangs up on those that are too slow.
 *
 * A connection is anonymous until a request on it is admitted. Only clients' connections count
 * against the limits; anonymous ones have what is left and a few more, and past that the one that
 * has waited longest makes room. So those who never say who they are keep nobody out. Thread-safe.
 */
#pragma once

#include <stdatomic.h>

#include "common/status.h"
#include "server/core/limits.h"

typedef struct nd_watchdog nd_watchdog;
typedef struct nd_watch nd_watch;

typedef enum {
    ND_AWAITING_HEADERS,
    ND_RECEIVING,
    ND_WORKING, /* the wait is the daemon's, so it is never cut */
    ND_SENDING,
    ND_IDLE,    /* between requests, and until the next one's first line is whole */
    ND_CLOSING, /* and no longer its client's */
} nd_phase;

/* Borrows limits. If it sets *out, call nd_watchdog_stop, after a failure too. */
nd_status nd_watchdog_start(const nd_limits *limits, nd_watchdog **out);
/* Every watch must have ended. Accepts NULL. */
void nd_watchdog_stop(nd_watchdog *watchdog);

/* Counts the connections that are open. */
size_t nd_watchdog_count(nd_watchdog *watchdog);
/* Whether more are open than the host has memory for, so that an anonymous one should close. */
bool nd_watchdog_is_crowded(nd_watchdog *watchdog);
/* Counts those that are between a request's headers and the end of its reply. Takes no lock. */
size_t nd_watchdog_count_busy(const nd_watchdog *watchdog);

/* Borrows socket until nd_watch_end. Without memory it hangs up, and gives NULL. */
nd_watch *nd_watch_begin(nd_watchdog *watchdog, int socket);
/* Accepts NULL. */
void nd_watch_end(nd_watch *watch);

void nd_watch_enter(nd_watch *watch, nd_phase phase);
/* Returns the counter to which the connection's thread adds the bytes that it has received or sent.
 */
_Atomic uint64_t *nd_watch_meter(nd_watch *watch);

/* Assigns the connection to that client, or fails with busy. *keep is false if the client has its
 * share without this one, or all clients keep as many as the host has memory for. It should then
 * close after its reply; the client may have most_extra such connections. */
nd_status nd_watch_claim(nd_watch *watch, const char *client, size_t most_extra, bool *keep);
