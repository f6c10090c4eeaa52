/* Lists, deletes and exports training runs. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "clients/c/saving.h"

/* How often an export turns to a newer checkpoint, when a live run has displaced the one it chose.
 */
enum { MOST_EXPORT_TRIES = 8 };

/* The daemon judges names. This refuses only what would make another request of it. */
static numd_status check_name(const numd_client *client, const char *name)
{
    ND_REQUIRE(client);
    ND_REQUIRE(name);
    if (*name && !strchr(name, '/')) return NUMD_OK;
    return nd_error_raise(NUMD_INVALID, "a run's name cannot be empty or hold a slash");
}

static nd_request run_request(const char *method, const char *name)
{
    nd_request request = {.method = method, .accept = ND_FORMAT_JSON};
    nd_text_print(&request.target, "/v1/runs/");
    nd_target_escape(&request.target, name);
    return request;
}

/* ---- Listing ---- */

static numd_status read_optional(const cJSON *object, const char *key, int64_t *out)
{
    return nd_json_member(object, key) ? nd_reply_integer(object, key, out) : NUMD_OK;
}

static numd_status read_run(const cJSON *each, numd_run_info *out)
{
    const cJSON *owner = nd_json_member(each, "owner"), *idle = nd_json_member(each, "idle");
    const char *kind = nd_reply_string(each, "kind");
    *out = (numd_run_info){.name = nd_reply_string(each, "name"),
                           .rank = NUMD_NO_RANK,
                           .owner_host = nd_reply_string(owner, "host"),
                           .owner_silent = cJSON_IsTrue(nd_json_member(owner, "silent")),
                           .error = nd_reply_string(each, "error")};
    if (!out->name || !kind || !cJSON_IsNumber(idle))
        return nd_error_raise(NUMD_BAD_REPLY, "the daemon's reply describes no run");
    out->is_optimizer = !strcmp(kind, "optimizer");
    out->idle_seconds = idle->valuedouble;
    ND_CLIENT_TRY(nd_reply_integer(each, "step", &out->step));
    ND_CLIENT_TRY(read_optional(each, "rank", &out->rank));
    ND_CLIENT_TRY(read_optional(owner, "process", &out->owner_process));
    ND_CLIENT_TRY(read_optional(each, "device_bytes", &out->device_bytes));
    ND_CLIENT_TRY(read_optional(each, "host_bytes", &out->host_bytes));
    return read_optional(each, "disk_bytes", &out->disk_bytes);
}

numd_status numd_run_list(numd_client *client, numd_run_visitor visit, void *context)
{
    ND_REQUIRE(client);
    ND_REQUIRE(visit);
    nd_json json = {0};
    numd_status status = nd_request_json(client, "/v1/runs", &json);
    const cJSON *list = nd_json_member(json.root, "runs");
    if (!status && !list)
        status = nd_error_raise(NUMD_BAD_REPLY, "the daemon's reply lists no runs");
    for (const cJSON *each = list ? list->child : NULL; each && !status; each = each->next) {
        numd_run_info run;
        status = read_run(each, &run);
        if (!status) visit(context, &run);
    }
    nd_json_free(&json);
    return status;
}

numd_status numd_run_delete(numd_client *client, const char *name)
{
    ND_CLIENT_TRY(check_name(client, name));
    nd_request request = run_request("DELETE", name);
    request.once = true; /* a repeat would report not_found */
    return nd_request_send(client, &request);
}

/* ---- Exporting ---- */

typedef struct {
    char text[24];
} decimal;

static decimal decimal_of(int64_t number)
{
    decimal digits;
    snprintf(digits.text, sizeof digits.text, "%" PRId64, number);
    return digits;
}

static nd_request checkpoint_request(const char *name, int64_t rank, int64_t step)
{
    nd_request request = run_request("GET", name);
    nd_text_print(&request.target, "/checkpoint");
    if (rank != NUMD_NO_RANK)
        nd_target_query(&request.target, "", "rank", "", decimal_of(rank).text);
    if (step != NUMD_NEWEST)
        nd_target_query(&request.target, "", "step", "", decimal_of(step).text);
    return request;
}

/* What a checkpoint says of itself. The lists have no root if it has none. */
typedef struct {
    int64_t step;
    nd_json omitted, sharded;
} summary;

static void summary_free(summary *found)
{
    nd_json_free(&found->omitted);
    nd_json_free(&found->sharded);
    *found = (summary){0};
}

/* Any program may have written the metadata, and a value that is not JSON prevents no export. */
static numd_status parse_list(const cJSON *metadata, const char *key, nd_json *out)
{
    const char *value = nd_reply_string(metadata, key);
    nd_text text = {0};
    if (!value) return NUMD_OK;
    nd_text_append(&text, value, strlen(value));
    if (text.failed) return nd_error_no_memory();
    return nd_reply_parse(&text, out) == NUMD_NO_MEMORY ? NUMD_NO_MEMORY : NUMD_OK;
}

static numd_status summarize(numd_client *client, nd_request request, summary *out)
{
    nd_json info = {0};
    request.json = &info;
    nd_target_query(&request.target, "", "view", "", "info");
    numd_status status = nd_request_send(client, &request);
    const cJSON *metadata = nd_json_member(info.root, "metadata");
    if (!status) status = nd_reply_integer(info.root, "step", &out->step);
    if (!status) status = parse_list(metadata, "omitted", &out->omitted);
    if (!status) status = parse_list(metadata, "sharded", &out->sharded);
    nd_json_free(&info);
    return status;
}

static void visit_summary(const summary *found, const char *part, numd_fact_visitor visit,
                          void *context)
{
    const size_t stem = part ? strlen(part) : 0;
    const cJSON *item;
    visit(context, "step", decimal_of(found->step).text);
    cJSON_ArrayForEach(item, found->omitted.root)
    {
        const char *key = cJSON_IsString(item) ? item->valuestring : NULL;
        if (key && (!part || (!strncmp(key, part, stem) && key[stem] == '/')))
            visit(context, "omitted", part ? key + stem + 1 : key);
    }
    cJSON_ArrayForEach(item, found->sharded.root)
    {
        if (cJSON_IsString(item) && (!part || !strcmp(item->valuestring, part)))
            visit(context, "sharded", item->valuestring);
    }
}

numd_status numd_run_export(numd_client *client, const char *name, int64_t rank, int64_t step,
                            const char *part, const char *path, numd_fact_visitor visit,
                            void *context)
{
    ND_CLIENT_TRY(check_name(client, name));
    ND_REQUIRE(path);
    summary found = {0};
    numd_status status;
    /* The export names its step, so that the facts are those of the file. */
    for (int tries = 1;; tries++) {
        status = summarize(client, checkpoint_request(name, rank, step), &found);
        if (status) break;
        nd_request request = checkpoint_request(name, rank, found.step);
        if (part) nd_target_query(&request.target, "", "part", "", part);
        status = nd_request_save(client, request, path);
        if (step != NUMD_NEWEST || !nd_error_is(status, ND_NOT_FOUND) || tries == MOST_EXPORT_TRIES)
            break;
        summary_free(&found);
    }
    if (!status && visit) visit_summary(&found, part, visit, context);
    summary_free(&found);
    return status;
}
