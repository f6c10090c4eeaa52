#include "server/core/registry.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

#define SWEEP_SECONDS 0.1

/* Needs the lock held, and takes it off during each visit; a hold keeps that client in the list. */
static void visit_occupied(nd_registry *registry, void (*visit)(nd_client *client))
{
    for (nd_client *client = registry->clients; client; client = client->next) {
        if (nd_client_is_vacant(client)) continue;
        nd_client_hold(client);
        pthread_mutex_unlock(&registry->lock);
        visit(client);
        pthread_mutex_lock(&registry->lock);
        nd_client_drop(client);
    }
}

static void *sweep(void *context)
{
    nd_registry *registry = context;
    pthread_mutex_lock(&registry->lock);
    while (!registry->closing) {
        const struct timespec deadline = nd_deadline(nd_now() + SWEEP_SECONDS);
        pthread_cond_clockwait(&registry->wake_sweeper, &registry->lock, CLOCK_MONOTONIC,
                               &deadline);
        visit_occupied(registry, nd_client_sweep);
        pthread_mutex_unlock(&registry->lock);
        registry->memory.device->tidy(registry->memory.device);
        pthread_mutex_lock(&registry->lock);
    }
    pthread_mutex_unlock(&registry->lock);
    return NULL;
}

static void drain_client(nd_client *client)
{
    nd_place place;
    nd_place_take(&place, &client->queue);
    nd_place_await_turn(&place);
    nd_jobs_dismiss(&client->jobs, nd_fail(ND_UNAVAILABLE, "the daemon is stopping"));
    nd_place_leave(&place);
}

void nd_registry_drain(nd_registry *registry)
{
    pthread_mutex_lock(&registry->lock);
    visit_occupied(registry, drain_client);
    pthread_mutex_unlock(&registry->lock);
}

nd_status nd_registry_open(nd_device *device, const nd_limits *limits, nd_registry **out)
{
    nd_registry *registry = malloc(sizeof *registry);
    if (!registry) return nd_no_host_memory();
    *registry = (nd_registry){.limits = *limits,
                              .instance = nd_id_new(),
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .wake_sweeper = PTHREAD_COND_INITIALIZER};
    nd_status st = nd_memory_open(&registry->memory, device, limits);
    if (!st.code) st = nd_usage_open(limits->max_clients, &registry->usage);
    if (!st.code && pthread_create(&registry->sweeper, NULL, sweep, registry))
        st = nd_fail(ND_UNAVAILABLE, "no thread can be started");
    if (st.code) {
        nd_usage_close(registry->usage);
        nd_memory_close(&registry->memory);
        free(registry);
        return st;
    }
    *out = registry;
    return st;
}

void nd_registry_close(nd_registry *registry)
{
    if (!registry) return;
    pthread_mutex_lock(&registry->lock);
    registry->closing = true;
    pthread_cond_signal(&registry->wake_sweeper);
    pthread_mutex_unlock(&registry->lock);
    pthread_join(registry->sweeper, NULL);

    for (nd_client *client = registry->clients, *next; client; client = next) {
        next = client->next;
        nd_client_close(client);
    }
    nd_usage_close(registry->usage);
    nd_memory_close(&registry->memory);
    pthread_cond_destroy(&registry->wake_sweeper);
    pthread_mutex_destroy(&registry->lock);
    free(registry);
}

/* The next three need the lock held. */

static nd_client *hold_by_name(nd_registry *registry, const char *name)
{
    for (nd_client *client = registry->clients; client; client = client->next)
        if (!strcmp(client->name, name)) return nd_client_hold(client);
    return NULL;
}

static nd_client *unlink_vacant(nd_registry *registry)
{
    for (nd_client **link = &registry->clients, *client; (client = *link); link = &client->next) {
        if (!nd_client_is_vacant(client)) continue;
        *link = client->next;
        registry->count--;
        return client;
    }
    return NULL;
}

/* Gives the client now known by fresh's name, or NULL if there is no room. *spare is a client for
 * the caller to close, or NULL. */
static nd_client *admit(nd_registry *registry, nd_client *fresh, nd_client **spare)
{
    *spare = fresh;
    nd_client *rival = hold_by_name(registry, fresh->name);
    if (rival) return rival;

    const bool full = registry->count >= registry->limits.max_clients;
    nd_client *evicted = full ? unlink_vacant(registry) : NULL;
    if (full && !evicted) return NULL;
    *spare = evicted;
    fresh->next = registry->clients;
    registry->clients = fresh;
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
    if (*out) return nd_ok();
    return nd_fail(ND_BUSY, "%zu other clients hold buffers or jobs (--max-clients)",
                   (size_t)registry->limits.max_clients);
}

nd_client *nd_registry_find(nd_registry *registry, const char *name)
{
    pthread_mutex_lock(&registry->lock);
    nd_client *client = hold_by_name(registry, name);
    pthread_mutex_unlock(&registry->lock);
    return client;
}

nd_status nd_registry_list(nd_registry *registry, nd_client ***out, size_t *count)
{
    *count = 0;
    pthread_mutex_lock(&registry->lock);
    nd_client **list = *out = calloc(registry->count + 1, sizeof(nd_client *));
    for (nd_client *client = registry->clients; client && list; client = client->next)
        if (!nd_client_is_vacant(client)) list[(*count)++] = nd_client_hold(client);
    pthread_mutex_unlock(&registry->lock);
    return list ? nd_ok() : nd_no_host_memory();
}
