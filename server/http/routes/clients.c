/* /v1/clients, for admins. Neither route needs a client or a connection of the caller's own, so
 * both work when the daemon is full. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "server/http/route.h"

/* The clients that the registry has and those that could not be restored are both in order of name,
 * and are merged as they are printed. */
typedef struct {
    nd_text *json;
    const nd_service *service;
    nd_client **clients;
    size_t count, taken, printed;
} listing;

static int compare_names(const void *a, const void *b)
{
    return strcmp((*(nd_client *const *)a)->name, (*(nd_client *const *)b)->name);
}

/* Leaves the object open. */
static void print_client(listing *list, const char *name, const nd_client *client)
{
    const nd_terms terms = nd_access_terms(list->service->access, name);
    const nd_heap *heap = &client->heap;
    nd_text_print(list->json,
                  "%s{\"name\": \"%s\", \"priority\": \"%s\", \"memory_used\": %" PRIu64
                  ", \"memory_limit\": %" PRIu64 ", \"host_memory_used\": %" PRIu64,
                  list->printed++ ? ", " : "", name, nd_priority_name(terms.priority),
                  (uint64_t)heap->account.used,
                  ND_MIN(terms.memory, list->service->registry->limits.memory),
                  (uint64_t)heap->host.used);
    nd_text_print(list->json,
                  ", \"buffers\": %zu, \"optimizers\": %zu, \"pruners\": %zu, "
                  "\"jobs\": %zu, \"requests\": %u",
                  (size_t)client->buffers.count, (size_t)client->resources.counts[ND_OPTIMIZERS],
                  (size_t)client->resources.counts[ND_PRUNERS], (size_t)client->jobs.count,
                  (unsigned)client->requests);
}

/* With NULL, all that are left. */
static void print_clients_before(listing *list, const char *name)
{
    for (; list->taken < list->count; list->taken++) {
        const nd_client *client = list->clients[list->taken];
        if (name && strcmp(client->name, name) >= 0) return;
        print_client(list, client->name, client);
        nd_text_print(list->json, "}");
    }
}

static void print_if_unrestored(void *context, const nd_snapshot_state *state)
{
    static const nd_client holds_nothing;
    listing *list = context;
    if (!state->unrestored) return;
    print_clients_before(list, state->client);
    print_client(list, state->client, &holds_nothing);
    nd_text_print(list->json, ", \"unrestored\": ");
    nd_text_quote(list->json, state->unrestored);
    nd_text_print(list->json, "}");
}

/* It takes no turn, so it answers however busy the clients are. */
static nd_status list_clients(nd_request *request)
{
    listing list = {&request->reply.json, request->service};
    ND_TRY(nd_registry_list(list.service->registry, &list.clients, &list.count));
    qsort(list.clients, list.count, sizeof(nd_client *), compare_names);

    nd_text_print(list.json, "{\"clients\": [");
    nd_snapshots_each(list.service->snapshots, NULL, print_if_unrestored, &list);
    print_clients_before(&list, NULL);
    nd_text_print(list.json, "]}");
    for (size_t i = 0; i < list.count; i++)
        nd_client_drop(list.clients[i]);
    free(list.clients);
    return nd_ok();
}

static nd_status empty_client(const nd_service *service, const char *name, bool *found)
{
    if (service->snapshots) return nd_snapshots_delete_client(service->snapshots, name, found);
    nd_client *client = nd_registry_find(service->registry, name);
    *found = client && nd_client_empty(client);
    nd_client_drop(client);
    return nd_ok();
}

static nd_status delete_client(nd_request *request)
{
    bool found;
    ND_TRY(nd_check_label(request->name, "client"));
    ND_TRY(empty_client(request->service, request->name, &found));
    if (!found)
        return nd_fail(ND_NOT_FOUND, "no client named \"%s\" holds anything", request->name);
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_ok();
}

const nd_route nd_client_routes[] = {
    {"GET", "/v1/clients", list_clients, ND_NO_KEYS, ND_ADMINISTRATIVE},
    {"DELETE", "/v1/clients/{name}", delete_client, ND_NO_KEYS, ND_ADMINISTRATIVE,
     .subject = ND_ABOUT_CLIENT},
    {0},
};
