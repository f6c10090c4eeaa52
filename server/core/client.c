#include "server/core/client.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "server/core/areas.h"
#include "server/core/log.h"

static void expire(nd_task *task)
{
    nd_client *client = (nd_client *)((char *)task - offsetof(nd_client, expiry));
    nd_buffers_expire(&client->buffers, client->expiry_posted_at);
    nd_resources_expire(&client->resources, client->expiry_posted_at);
    nd_owners_expire(&client->owners, client->expiry_posted_at);
    nd_jobs_time_out(&client->jobs, client->expiry_posted_at);
    client->expiry_posted = false;
}

static void change_priority(nd_task *task)
{
    nd_client *client = (nd_client *)((char *)task - offsetof(nd_client, priority_change));
    client->priority_change_posted = false;
    const nd_status st = client->stream->device->set_priority(client->stream, client->priority);
    if (st.code) nd_log("%s keeps its old priority: %s", client->name, st.message);
}

void nd_client_set_terms(nd_client *client, const nd_terms *terms)
{
    nd_heap *heap = &client->heap;
    /* Whatever one client does, an eighth of the host's budget is left for the others. */
    const uint64_t total = heap->memory->total.limit, host = heap->memory->host.limit;
    heap->account.limit = ND_MIN(terms->memory, total);
    heap->host.limit = ND_MIN(terms->host_memory, host - host / 8);
    /* And whatever it holds, it has room left to send a request. */
    heap->records.limit = heap->host.limit / 4 * 3;

    const nd_priority old = atomic_exchange(&client->priority, terms->priority);
    if (old == terms->priority || atomic_exchange(&client->priority_change_posted, true)) return;
    if (!nd_queue_post(&client->queue, &client->priority_change).code) return;
    client->priority = old; /* so that the next request tries again */
    client->priority_change_posted = false;
}

static void set_restoring(nd_client *client, bool restoring)
{
    nd_heap *heap = &client->heap;
    client->restoring = heap->records.lenient = heap->memory->descriptors.lenient = restoring;
}

void nd_client_begin_restoring(nd_client *client, const nd_terms *terms)
{
    nd_client_set_terms(client, terms);
    client->heap.account.limit = client->heap.host.limit = UINT64_MAX;
    set_restoring(client, true);
}

void nd_client_end_restoring(nd_client *client, const nd_terms *terms)
{
    set_restoring(client, false);
    nd_client_set_terms(client, terms);
}

nd_status nd_client_open(const char *name, nd_memory *memory, const nd_limits *limits,
                         nd_usage *usage, nd_client **out)
{
    nd_client *client = calloc(1, sizeof *client);
    if (!client) return nd_no_host_memory();
    nd_status st = nd_client_usage_hold(usage, name, &client->usage);
    if (!st.code) st = memory->device->open_stream(memory->device, &client->stream);
    if (st.code) {
        nd_client_usage_drop(client->usage);
        free(client);
        return st;
    }
    snprintf(client->name, sizeof client->name, "%s", name);
    client->heap = (nd_heap){
        .memory = memory,
        .account = {.parent = &memory->total,
                    .refusal = ND_QUOTA_EXCEEDED,
                    .name = "the client's quota",
                    .remedy = "delete buffers or jobs, or send less at once",
                    .reclaimers = {&memory->area_reclaimer}},
        .host = {.parent = &memory->host,
                 .refusal = ND_BUSY,
                 .name = "the client's share of --host-memory",
                 .remedy = "have less under way at once, or keep less paged state",
                 .reclaimers = {&memory->area_reclaimer, &memory->image_reclaimer}},
        .records = {.parent = &client->heap.host,
                    .refusal = ND_QUOTA_EXCEEDED,
                    .name = "the client's room for records (three quarters of its share of "
                            "--host-memory)",
                    .remedy = "hold fewer buffers, parameters, groups or jobs"},
    };
    client->priority = ND_NORMAL;
    client->priority_change.run = change_priority;
    nd_client_set_terms(client, &ND_USUAL_TERMS);
    client->expiry.run = expire;
    nd_resources_open(&client->resources);
    nd_queue_open(&client->queue);
    nd_pipeline_open(&client->pipeline, &client->queue, client->stream, client->usage);
    nd_jobs_open(&client->jobs, limits, &client->pipeline);
    nd_buffers_open(&client->buffers, limits->max_buffers, &client->heap.records);
    nd_owners_open(&client->owners, limits, &client->heap.records, &client->buffers,
                   &client->resources);
    nd_gates_open(&client->gates, &client->pipeline, &client->owners, &client->heap);
    *out = client;
    return st;
}

void nd_client_close(nd_client *client)
{
    if (!client) return;
    nd_gates_close(&client->gates);
    nd_pipeline_close(&client->pipeline);
    nd_queue_close(&client->queue);
    nd_jobs_close(&client->jobs);
    nd_owners_expire(&client->owners, INFINITY);
    nd_resources_clear(&client->resources);
    nd_buffers_clear(&client->buffers);
    nd_areas_clear(&client->heap);
    client->stream->device->close_stream(client->stream);
    nd_client_usage_drop(client->usage);
    free(client);
}

bool nd_client_empty_in_turn(nd_client *client)
{
    const bool held = client->buffers.count || client->resources.total || client->jobs.count ||
                      client->owners.count;

    nd_owners_expire(&client->owners, INFINITY);
    nd_resources_clear(&client->resources);
    nd_buffers_clear(&client->buffers);
    nd_jobs_delete_finished(&client->jobs);
    nd_areas_clear(&client->heap);
    nd_slab_retire_all(&client->heap);
    return held;
}

bool nd_client_empty(nd_client *client)
{
    nd_place place;
    nd_pipeline_cancel(&client->pipeline, ND_DELETING);
    nd_place_take(&place, &client->queue);
    nd_place_await_turn(&place);
    const bool held = nd_client_empty_in_turn(client);
    nd_place_leave(&place);
    return held;
}

nd_client *nd_client_hold(nd_client *client)
{
    client->holders++;
    return client;
}

void nd_client_drop(nd_client *client)
{
    if (client) client->holders--;
}

bool nd_client_is_vacant(nd_client *client)
{
    /* The order matters: only a holder makes jobs, and only a holder or a job makes the rest. */
    return client->holders == 0 && client->jobs.count == 0 && client->buffers.count == 0 &&
           client->resources.total == 0 && client->owners.count == 0 && client->gates.count == 0;
}

void nd_client_sweep(nd_client *client)
{
    nd_jobs_expire(&client->jobs);
    const double due = fmin(fmin(client->buffers.next_expiry, client->resources.next_expiry),
                            fmin(client->jobs.next_deadline, client->owners.next_end));
    if (due > nd_now() || atomic_exchange(&client->expiry_posted, true)) return;
    client->expiry_posted_at = nd_now();
    if (nd_queue_post(&client->queue, &client->expiry).code) client->expiry_posted = false;
}
