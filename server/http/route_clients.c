/* /v1/clients, for admins. Neither route needs a client or a connection of the caller's own, so
 * both work when the daemon is full. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "server/http/routes.h"

static int compare_names(const void *a, const void *b)
{
    return strcmp((*(nd_client *const *)a)->name, (*(nd_client *const *)b)->name);
}

static void print_client(nd_text *json, const nd_client *client, nd_terms terms)
{
    const nd_heap *heap = &client->heap;
    nd_text_print(json,
                  "{\"name\": \"%s\", \"priority\": \"%s\", \"memory_used\": %" PRIu64
                  ", \"memory_limit\": %" PRIu64 ", \"host_memory_used\": %" PRIu64,
                  client->name, nd_priority_name(terms.priority), (uint64_t)heap->account.used,
                  ND_MIN(terms.memory, (uint64_t)heap->memory->total.limit),
                  (uint64_t)heap->host.used);
    nd_text_print(json,
                  ", \"buffers\": %zu, \"optimizers\": %zu, \"pruners\": %zu, "
                  "\"jobs\": %zu, \"requests\": %u}",
                  (size_t)client->buffers.count, (size_t)client->optimizers.count,
                  (size_t)client->pruners.count, (size_t)client->jobs.count,
                  (unsigned)client->requests);
}

/* It takes no turn, so it answers however busy the clients are. */
static nd_status list_clients(nd_request *request)
{
    nd_service *service = request->service;
    nd_client **clients;
    size_t count;
    ND_TRY(nd_registry_list(service->registry, &clients, &count));
    qsort(clients, count, sizeof(nd_client *), compare_names);

    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"clients\": [");
    for (size_t i = 0; i < count; i++) {
        if (i) nd_text_print(json, ", ");
        print_client(json, clients[i], nd_access_terms(service->access, clients[i]->name));
        nd_client_drop(clients[i]);
    }
    nd_text_print(json, "]}");
    free(clients);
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
