/* /v1/runs: listing, claiming and deleting them. checkpoints.c has the routes for their contents.
 */
#include "server/http/routes/runs.h"

#include <inttypes.h>

#include "common/clock.h"
#include "server/http/claims.h"
#include "server/http/route.h"
#include "server/optim/optimizer.h"

const nd_argument nd_rank_argument = {"rank",
                                      ND_ARGUMENT_INTEGER,
                                      {.integer = ND_ALONE},
                                      .max = ND_MAX_MEMBER,
                                      .doc = "which rank's part of the run, if it has several"};

nd_status nd_request_run_key(const nd_request *request, nd_key *out)
{
    nd_scalar rank;
    ND_TRY(nd_check_run_name(request->name));
    ND_TRY(nd_request_scalar(request, &nd_rank_argument, &rank));
    *out = nd_run_key(request->name, (int)rank.integer);
    return nd_ok();
}

/* ---- Describing ---- */

static const char *truth(bool value)
{
    return value ? "true" : "false";
}

/* Leaves the object open. */
static void print_members(nd_text *json, const nd_run *run)
{
    const nd_checkpoint *newest = nd_checkpoint_previous(run, NULL);
    nd_claim claim;
    const bool owned = nd_claims_find(&run->client->owners, &run->key, &claim);
    nd_text_item(json, "{\"name\": \"%s\", \"kind\": \"run\"", run->key.name);
    if (run->key.member != ND_ALONE) nd_text_item(json, "\"rank\": %d", run->key.member);
    nd_text_item(json, "\"step\": %" PRId64, newest ? newest->step : 0);
    nd_print_owner(json, owned ? &claim : NULL);
    nd_text_item(json, "\"idle\": %.3f", run->owner[0] ? 0 : nd_now() - run->idle_since);
    nd_text_item(json, "\"steps_per_second\": %.6g", run->steps_per_second);
    nd_text_item(json, "\"host_bytes\": %" PRIu64, nd_run_host_bytes(run));
    nd_text_item(json, "\"disk_bytes\": %" PRIu64, nd_run_disk_bytes(run));
    nd_text_item(json, "\"disk_due\": %s", truth(nd_run_is_due(run)));
    nd_text_member(json, "error", run->error.code ? run->error.message : NULL);
    nd_text_item(json, "\"checkpoints\": [");
    ND_EACH_CHECKPOINT(item, run)
    nd_text_item(json,
                 "{\"step\": %" PRId64 ", \"tag\": \"%s\", \"bytes\": %" PRIu64
                 ", \"age\": %.3f, \"memory\": %s, \"disk\": %s}",
                 item->step, item->tag, item->bytes, nd_now() - item->taken_at, truth(item->copy),
                 truth(item->on_disk));
    nd_text_print(json, "]");
}

static void print_run(void *json, const nd_run *run)
{
    print_members(json, run);
    nd_text_print(json, "}");
}

nd_status nd_answer_run(nd_request *request, const nd_key *key, bool settled)
{
    return nd_runs_visit(request->service->runs, request->client, key, settled, print_run,
                         &request->reply.json);
}

static nd_status describe(nd_request *request)
{
    nd_key key;
    ND_TRY(nd_request_run_key(request, &key));
    return nd_answer_run(request, &key, true);
}

/* ---- Listing, in the client's turn ---- */

static uint64_t bytes_going_with(nd_client *client, const nd_key *key)
{
    uint64_t bytes = 0;
    const nd_buffer_prefix prefix = nd_key_prefix(key);
    for (const nd_buffer *buffer = NULL;
         (buffer = nd_buffers_next(&client->buffers, prefix.text, buffer));)
        if (!buffer->bound_to) bytes += buffer->tensor.block->bytes;
    return bytes;
}

typedef struct {
    uint64_t device, host;
    double used_at;
} footprint;

static footprint footprint_of(nd_client *client, const nd_optimizer *optimizer)
{
    const nd_key key = nd_optimizer_key(optimizer->resource.name, ND_ALONE);
    footprint taken = {bytes_going_with(client, &key)};
    const bool paged = optimizer->definition.settings[ND_SET_PAGED].flag;
    *(paged ? &taken.host : &taken.device) += nd_optimizer_state_bytes(optimizer);
    for (size_t i = 0; i < optimizer->definition.member_count; i++) {
        const nd_buffer *buffer = optimizer->states[i].buffer;
        taken.device += buffer->tensor.block->bytes;
        taken.used_at = ND_MAX(taken.used_at, buffer->used_at);
    }
    return taken;
}

static bool find_claim(nd_client *client, const nd_resource *optimizer, nd_claim *out)
{
    const nd_key key = nd_optimizer_key(optimizer->name, ND_ALONE);
    return nd_claims_find(&client->owners, &key, out);
}

/* A silent owner's optimizer is listed by itself, so that it can be removed without its run. */
static bool counts_with_run(nd_client *client, const nd_claim *claim)
{
    return !claim->silent && nd_claim_is_held(&client->owners, &claim->run, claim->owner.id);
}

static void list_run(void *json, const nd_run *run)
{
    nd_client *client = run->client;
    uint64_t bytes = bytes_going_with(client, &run->key);
    nd_claim claim;
    ND_EACH_RESOURCE (item, &client->resources, ND_OPTIMIZERS)
        if (find_claim(client, item, &claim) && counts_with_run(client, &claim) &&
            nd_keys_overlap(&claim.run, &run->key))
            bytes += footprint_of(client, (nd_optimizer *)item).device;
    print_members(json, run);
    nd_text_item(json, "\"device_bytes\": %" PRIu64 "}", bytes);
}

static void list_optimizer(nd_client *client, const nd_optimizer *optimizer, nd_text *json)
{
    nd_claim claim;
    const bool owned = find_claim(client, &optimizer->resource, &claim);
    if (owned && counts_with_run(client, &claim)) return;
    const footprint taken = footprint_of(client, optimizer);
    nd_text_item(json, "{\"name\": \"%s\", \"kind\": \"optimizer\", \"step\": %" PRId64,
                 optimizer->resource.name, optimizer->last.number);
    nd_print_owner(json, owned ? &claim : NULL);
    nd_text_item(json, "\"idle\": %.3f", owned || !taken.used_at ? 0 : nd_now() - taken.used_at);
    nd_text_item(json, "\"device_bytes\": %" PRIu64 ", \"host_bytes\": %" PRIu64 "}", taken.device,
                 taken.host);
}

static nd_status list_in_turn(nd_request *request)
{
    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"runs\": [");
    nd_runs_each(request->service->runs, request->client, list_run, json);
    ND_EACH_RESOURCE (item, &request->client->resources, ND_OPTIMIZERS)
        list_optimizer(request->client, (nd_optimizer *)item, json);
    nd_text_print(json, "]}");
    return nd_ok();
}

/* ---- Claiming ---- */

static nd_status begin_claim(nd_request *request)
{
    return nd_request_expect_tensors(request, ND_HOST);
}

static nd_status read_claim(const nd_body *body, int64_t *bytes, const cJSON **optimizers)
{
    const cJSON *root = body->json.root, *size = nd_json_member(root, "bytes");
    if (body->format != ND_FORMAT_NONE && !cJSON_IsObject(root))
        return nd_fail(ND_BAD_REQUEST, "this route takes a JSON object, or no body");
    for (const cJSON *member = root ? root->child : NULL; member; member = member->next)
        ND_TRY(nd_check_listed(member->string, (const char *const[]){"bytes", "optimizers", NULL},
                               "key"));
    *bytes = 0;
    if (size && (nd_json_integer(size, bytes).code || *bytes < 0 || *bytes > INT64_MAX / 4))
        return nd_fail(ND_BAD_ARGUMENT, "bytes must be a size");
    return nd_json_strings(nd_json_member(root, "optimizers"), "optimizers", optimizers);
}

static nd_status claim(nd_request *request)
{
    nd_owners *owners = &request->client->owners;
    const char *owner = nd_request_owner(request);
    const cJSON *optimizers;
    nd_key key;
    int64_t bytes;
    bool created;
    ND_TRY(nd_request_run_key(request, &key));
    ND_TRY(read_claim(&request->body, &bytes, &optimizers));
    const bool had_claim = nd_claim_is_held(owners, &key, owner);
    ND_TRY(nd_request_claim(request, &key, false));
    for (const cJSON *name = optimizers; name; name = name->next)
        nd_claim_join_run(owners, name->valuestring, owner, &key);
    nd_place_leave(&request->place);

    const nd_status st = nd_runs_enter(request->service->runs, request->client, &key, owner,
                                       (uint64_t)bytes, &created);
    if (st.code && !had_claim) {
        nd_request_take_turn(request);
        nd_claim_end(owners, &key, owner);
    }
    ND_TRY(st);
    request->reply.status = created ? MHD_HTTP_CREATED : MHD_HTTP_OK;
    return nd_answer_run(request, &key, false);
}

static nd_status release_in_turn(nd_request *request)
{
    nd_key key;
    ND_TRY(nd_request_run_key(request, &key));
    nd_claim_end(&request->client->owners, &key, nd_request_owner(request));
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_ok();
}

/* ---- Deleting ---- */

/* In the client's turn. Returns whether there was anything. */
static bool free_optimizer(nd_client *client, const nd_key *key)
{
    const size_t had = client->buffers.count + client->resources.total;
    nd_optimizer *optimizer = nd_optimizer_peek(client, key->name);
    if (optimizer) nd_optimizer_delete_with_parameters(client, optimizer);
    nd_owners_free_optimizer(&client->owners, key->name);
    return client->buffers.count + client->resources.total < had;
}

static nd_status delete_run(nd_request *request)
{
    nd_client *client = request->client;
    const char *owner = nd_request_owner(request);
    nd_key key;
    ND_TRY(nd_request_run_key(request, &key));
    /* An optimizer of that name goes too, unless the caller is using it. */
    const nd_key optimizer = nd_optimizer_key(key.name, ND_ALONE);
    const bool with_optimizer =
        key.member == ND_ALONE && !nd_claim_is_held(&client->owners, &optimizer, owner);
    const bool had_optimizer =
        with_optimizer && nd_claims_find(&client->owners, &optimizer, &(nd_claim){0});
    if (with_optimizer) {
        nd_claims_await(&client->owners, &optimizer, owner);
        ND_TRY(nd_request_check_claims(request, &optimizer));
    }
    ND_TRY(nd_request_evict(request, &key));
    if (with_optimizer) ND_TRY(nd_claims_evict(&client->owners, &optimizer, owner, &(nd_claim){0}));
    bool found = with_optimizer && (free_optimizer(client, &optimizer) || had_optimizer);
    nd_claim_end(&client->owners, &key, owner);
    found |= nd_runs_doom(request->service->runs, client, &key) > 0;
    nd_place_leave(&request->place);

    ND_TRY(nd_runs_delete(request->service->runs, client));
    if (!found)
        return nd_fail(ND_NOT_FOUND, "this client has no run or optimizer named \"%s\"",
                       nd_key_show(&key).text);
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_ok();
}

const nd_route nd_run_routes[] = {
    {"GET", "/v1/runs", list_in_turn, ND_NO_KEYS},
    {"PUT", "/v1/runs/{name}", claim, begin_claim, ND_ARGUMENTS(&nd_rank_argument),
     ND_KEYS("since"), ND_UNQUEUED},
    {"GET", "/v1/runs/{name}", describe, ND_ARGUMENTS(&nd_rank_argument), .ordering = ND_UNQUEUED},
    {"DELETE", "/v1/runs/{name}", delete_run, ND_ARGUMENTS(&nd_rank_argument),
     .ordering = ND_UNQUEUED},
    {"DELETE", "/v1/runs/{name}/owner", release_in_turn, ND_ARGUMENTS(&nd_rank_argument)},
    {0},
};
