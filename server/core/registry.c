#include "server/core/registry.h"

#include <stdlib.h>

#include "server/core/areas.h"

#define SWEEP_SECONDS 0.1

/* The hold on previous has kept it in the index since the last call. */
nd_client *nd_registry_next(nd_registry *registry, nd_client *previous)
{
    pthread_mutex_lock(&registry->lock);
    nd_client *client =
        previous ? nd_index_next(&previous->node) : nd_index_from(&registry->clients, "");
    while (client && nd_client_is_vacant(client))
        client = nd_index_next(&client->node);
    if (client) nd_client_hold(client);
    nd_client_drop(previous);
    pthread_mutex_unlock(&registry->lock);
    return client;
}

void nd_registry_each(nd_registry *registry, void (*visit)(void *context, nd_client *client),
                      void *context)
{
    for (nd_client *client = NULL; (client = nd_registry_next(registry, client));)
        visit(context, client);
}

static void sweep(void *context)
{
    nd_registry *registry = context;
    for (nd_client *client = NULL; (client = nd_registry_next(registry, client));) {
        nd_pipeline_cancel(&client->pipeline, registry->stopping ? ND_STOPPING : ND_ABANDONED);
        nd_client_sweep(client);
    }
    nd_areas_tidy(&registry->memory);
    nd_memory_tidy(&registry->memory);
}

/* Returns false if *give_up was raised before the client's turn came. */
static bool drain_client(nd_client *client, const atomic_bool *give_up)
{
    nd_place place;
    nd_place_take(&place, &client->queue);
    while (!nd_place_await_turn_for(&place, *give_up ? 0 : SWEEP_SECONDS) && !*give_up)
        continue;
    const bool drained = place.has_turn;
    if (drained) nd_jobs_dismiss(&client->jobs, nd_fail(ND_UNAVAILABLE, "the daemon is stopping"));
    nd_place_leave(&place);
    return drained;
}

bool nd_registry_drain(nd_registry *registry, const atomic_bool *give_up)
{
    bool whole = true;
    registry->stopping = true;
    for (nd_client *client = NULL; (client = nd_registry_next(registry, client));)
        whole &= drain_client(client, give_up);
    return whole;
}

nd_status nd_registry_open(nd_device *device, const nd_limits *limits, nd_registry **out)
{
    nd_registry *registry = malloc(sizeof *registry);
    if (!registry) return nd_no_host_memory();
    *registry = (nd_registry){.limits = *limits, .instance = nd_id_new(), .lock = ND_BRIEF_LOCK};
    nd_status st = nd_memory_open(&registry->memory, device, limits);
    registry->memory.area_reclaimer = (nd_reclaimer){nd_areas_reclaim, &registry->memory};
    if (!st.code) st = nd_usage_open(limits->max_clients, &registry->usage);
    if (!st.code) st = nd_ticker_start(&registry->sweeper, SWEEP_SECONDS, sweep, registry);
    if (st.code)
        nd_registry_close(registry);
    else
        *out = registry;
    return st;
}

void nd_registry_close(nd_registry *registry)
{
    if (!registry) return;
    nd_ticker_stop(&registry->sweeper);
    for (nd_client *client; (client = nd_index_from(&registry->clients, ""));) {
        nd_index_remove(&registry->clients, &client->node);
        nd_client_close(client);
    }
    nd_usage_close(registry->usage);
    nd_memory_close(&registry->memory);
    pthread_mutex_destroy(&registry->lock);
    free(registry);
}

/* The next three need the lock held. */

static nd_client *hold_by_name(nd_registry *registry, const char *name)
{
    nd_client *client = nd_index_find(&registry->clients, name);
    return client ? nd_client_hold(client) : NULL;
}

static nd_client *unlink_vacant(nd_registry *registry)
{
    ND_EACH_INDEXED (nd_client, client, &registry->clients) {
        if (!nd_client_is_vacant(client)) continue;
        nd_index_remove(&registry->clients, &client->node);
        registry->count--;
        return client;
    }
    return NULL;
}

/* Returns the client that now has fresh's name, which another thread may have added first. *spare
 * is a client for the caller to close, or NULL. The limits on clients and on connections bound how
 * many cannot be evicted. */
static nd_client *admit(nd_registry *registry, nd_client *fresh, nd_client **spare)
{
    *spare = fresh;
    nd_client *existing = hold_by_name(registry, fresh->name);
    if (existing) return existing;

    const bool full = registry->count >= registry->limits.max_clients;
    *spare = full ? unlink_vacant(registry) : NULL;
    fresh->registry = registry;
    nd_index_add(&registry->clients, &fresh->node, fresh->name);
    registry->count++;
    return nd_client_hold(fresh);
}

nd_status nd_registry_client(nd_registry *registry, const char *name, nd_client **out)
{
    ND_TRY(nd_check_label(name, "client"));
    *out = nd_registry_find(registry, name);
    if (*out) return nd_ok();

    /* Making and closing a client call the driver, so neither happens under the lock. */
    nd_client *fresh, *spare;
    ND_TRY(nd_client_open(name, &registry->memory, &registry->limits, registry->usage, &fresh));
    pthread_mutex_lock(&registry->lock);
    *out = admit(registry, fresh, &spare);
    pthread_mutex_unlock(&registry->lock);
    nd_client_close(spare);
    return nd_ok();
}

nd_status nd_registry_seat(nd_client *client)
{
    if (client->seated) return nd_ok();
    nd_registry *registry = client->registry;
    size_t others = 0;
    pthread_mutex_lock(&registry->lock);
    ND_EACH_INDEXED (nd_client, other, &registry->clients) {
        if (nd_client_is_vacant(other)) other->seated = false;
        others += other->seated;
    }
    if (others < registry->limits.max_clients || client->restoring) client->seated = true;
    pthread_mutex_unlock(&registry->lock);
    if (client->seated) return nd_ok();
    return nd_fail(ND_BUSY,
                   "%zu other clients hold buffers, pruners or jobs (--max-clients), so this one "
                   "can only make calls that store nothing",
                   others);
}

nd_client *nd_registry_find(nd_registry *registry, const char *name)
{
    pthread_mutex_lock(&registry->lock);
    nd_client *client = hold_by_name(registry, name);
    pthread_mutex_unlock(&registry->lock);
    return client;
}
