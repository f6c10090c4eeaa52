/* All the clients, and the thread that sweeps them. Thread-safe. */
#pragma once

#include "server/core/client.h"
#include "server/core/thread.h"

typedef struct nd_registry {
    nd_limits limits;
    nd_memory memory;
    nd_usage *usage;
    nd_id instance;
    atomic_bool stopping;
    nd_ticker sweeper;

    pthread_mutex_t lock; /* guards the rest */
    nd_index clients;
    size_t count;
} nd_registry;

/* Borrows device until nd_registry_close. */
nd_status nd_registry_open(nd_device *device, const nd_limits *limits, nd_registry **out);
/* Finishes every queue and frees everything. No client may be held. Accepts NULL. */
void nd_registry_close(nd_registry *registry);

/* Waits for the work that has been queued so far. Work that waits for other work gets a 503, and
 * so does dispensable work that takes long. Returns false if *give_up was raised first. */
bool nd_registry_drain(nd_registry *registry, const atomic_bool *give_up);
/* Visits each client that is not vacant, with no lock held. */
void nd_registry_each(nd_registry *registry, void (*visit)(void *context, nd_client *client),
                      void *context);

/* Gives the client of that name, which is made at first use. Past --max-clients, a vacant one gives
 * way to it. The caller ends its hold with nd_client_drop. */
nd_status nd_registry_client(nd_registry *registry, const char *name, nd_client **out);
/* Returns the client of that name with a hold, or NULL if there is none. */
nd_client *nd_registry_find(nd_registry *registry, const char *name);
/* Walks the clients that are not vacant, in order of name: drops previous, and returns the next one
 * held, or NULL at the end. Start with NULL. */
nd_client *nd_registry_next(nd_registry *registry, nd_client *previous);

/* Gives a client one of the --max-clients seats, which it needs before it comes to hold anything,
 * or fails with busy. The seat is its own until it is vacant. The caller holds the client, or is
 * one of its jobs. */
nd_status nd_registry_seat(nd_client *client);
