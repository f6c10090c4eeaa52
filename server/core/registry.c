#include "server/core/registry.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

#define SWEEP_SECONDS 0.1

/* The lock is taken off during each visit; a hold keeps that client in the list. */
void nd_registry_each(nd_registry *registry, void (*visit)(void *context, nd_client *client),
                      void *context)
{
    pthread_mutex_lock(&registry->lock);
    for (nd_client *client = registry->clients; client; client = client->next) {
        if (nd_client_is_vacant(client)) continue;
        nd_client_hold(client);
        pthread_mutex_unlock(&registry->lock);
        visit(context, client);
        pthread_mutex_lock(&registry->lock);
        nd_client_drop(client);
    }
    pthread_mutex_unlock(&registry->lock);
}

static void sweep_client(void *context, nd_client *client)
{
    (void)context;
    nd_client_sweep(client);
}

static void *sweep(void *context)
{
    nd_registry *registry = context;
    pthread_mutex_lock(&registry->lock);
    while (!registry->closing) {
        const struct timespec deadline = nd_deadline(nd_now() + SWEEP_SECONDS);
        pthread_cond_clockwait(&registry->wake_sweeper, &registry->lock, CLOCK_MONOTONIC,
                               &deadline);
        pthread_mutex_unlock(&registry->lock);
        nd_registry_each(registry, sweep_client, NULL);
        nd_memory_tidy(&registry->memory);
        pthread_mutex_lock(&registry->lock);
    }
    pthread_mutex_unlock(&registry->lock);
    return NULL;
}

typedef struct {
    const atomic_bool *give_up;
    bool whole;
} drain;

static void drain_client(void *context, nd_client *client)
{
    drain *progress = context;
    nd_place place;
    nd_place_take(&place, &client->queue);
    while (!nd_place_await_turn_for(&place, *progress->give_up ? 0 : SWEEP_SECONDS) &&
           !*progress->give_up)
        continue;
    if (place.has_turn)
        nd_jobs_dismiss(&client->jobs, nd_fail(ND_UNAVAILABLE, "the daemon is stopping"));
    else
        progress->whole = false;
    nd_place_leave(&place);
}

bool nd_registry_drain(nd_registry *registry, const atomic_bool *give_up)
{
    drain progress = {give_up, true};
    nd_registry_each(registry, drain_client, &progress);
    return progress.whole;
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

/* Gives the client now known by fresh's name. *spare is a client for the caller to close, or
 * NULL. Those that are not vacant are bounded by the limits on seats and on connections. */
static nd_client *admit(nd_registry *registry, nd_client *fresh, nd_client **spare)
{
    *spare = fresh;
    nd_client *rival = hold_by_name(registry, fresh->name);
    if (rival) return rival;

    const bool full = registry->count >= registry->limits.max_clients;
    *spare = full ? unlink_vacant(registry) : NULL;
    fresh->registry = registry;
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
    return nd_ok();
}

nd_status nd_registry_seat(nd_client *client)
{
    if (client->seated) return nd_ok();
    nd_registry *registry = client->registry;
    size_t others = 0;
    pthread_mutex_lock(&registry->lock);
    for (nd_client *other = registry->clients; other; other = other->next) {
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
