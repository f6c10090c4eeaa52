/* /v1/clients, for admins. Neither route needs a client or a connection of the caller's own, so
 * both work when the daemon is full. */
#include <inttypes.h>
#include <string.h>

#include "server/http/route.h"

/* The clients that the registry has and those that could not be restored are both in order of name,
 * and are merged as they are printed. */
typedef struct {
    nd_text *json;
    const nd_service *service;
    nd_client *next; /* held; NULL after the last */
} listing;

/* unrestored says why the client's snapshot could not be restored, or is NULL. */
static void print_client(listing *list, const char *name, const nd_client *client,
                         const char *unrestored)
{
    const nd_terms terms = nd_access_terms(list->service->access, name);
    const nd_heap *heap = &client->heap;
    nd_text *json = list->json;
    nd_text_item(json, "{\"name\": \"%s\", \"priority\": \"%s\"", name,
                 nd_priority_name(terms.priority));
    nd_text_item(json, "\"memory_used\": %" PRIu64, (uint64_t)heap->account.used);
    nd_text_item(json, "\"memory_limit\": %" PRIu64,
                 ND_MIN(terms.memory, list->service->registry->limits.memory));
    nd_text_item(json, "\"host_memory_used\": %" PRIu64, (uint64_t)heap->host.used);
    nd_text_item(json, "\"buffers\": %zu", (size_t)client->buffers.count);
    nd_text_item(json, "\"optimizers\": %zu", (size_t)client->resources.counts[ND_OPTIMIZERS]);
    nd_text_item(json, "\"pruners\": %zu", (size_t)client->resources.counts[ND_PRUNERS]);
    nd_text_item(json, "\"jobs\": %zu", (size_t)client->jobs.count);
    nd_text_item(json, "\"requests\": %u", (unsigned)client->requests);
    nd_text_member(json, "unrestored", unrestored);
    nd_text_print(json, "}");
}

/* With NULL for the name, it prints all the clients that are left. */
static void print_clients_before(listing *list, const char *name)
{
    while (list->next && (!name || strcmp(list->next->name, name) < 0)) {
        print_client(list, list->next->name, list->next, NULL);
        list->next = nd_registry_next(list->service->registry, list->next);
    }
}

static void print_if_unrestored(void *list, const nd_snapshot_state *state)
{
    static const nd_client holds_nothing;
    if (!state->unrestored) return;
    print_clients_before(list, state->client);
    print_client(list, state->client, &holds_nothing, state->unrestored);
}

/* It takes no turn, so it answers however busy the clients are. */
static nd_status list_clients(nd_request *request)
{
    const nd_service *service = request->service;
    listing list = {&request->reply.json, service, nd_registry_next(service->registry, NULL)};
    nd_text_print(list.json, "{\"clients\": [");
    nd_snapshots_each(service->snapshots, NULL, print_if_unrestored, &list);
    print_clients_before(&list, NULL);
    nd_text_print(list.json, "]}");
    return nd_ok();
}

static nd_status empty_client(const nd_service *service, const char *name, bool *found)
{
    if (service->snapshots) ND_TRY(nd_snapshots_delete_client(service->snapshots, name, found));
    nd_client *client = nd_registry_find(service->registry, name);
    if (!service->snapshots) *found = client && nd_client_empty(client);
    *found |= client && nd_runs_doom(service->runs, client, NULL) > 0;
    const nd_status st = client ? nd_runs_delete(service->runs, client) : nd_ok();
    nd_client_drop(client);
    return st;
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
