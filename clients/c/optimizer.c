#include "clients/c/optimizer.h"

#include <stdio.h>
#include <stdlib.h>

#include "clients/c/info.h"

nd_request nd_optimizer_request(const char *method, const char *name, const char *suffix)
{
    nd_request request = {.method = method, .accept = ND_FORMAT_JSON};
    nd_text_print(&request.target, "/v1/optimizers/");
    nd_target_escape(&request.target, name);
    nd_text_print(&request.target, "%s", suffix);
    return request;
}

nd_request nd_pinned_request(const numd_optimizer *optimizer, const char *method,
                             const char *suffix)
{
    nd_request request = nd_optimizer_request(method, optimizer->name, suffix);
    request.headers[0] = optimizer->instance_header;
    request.headers[1] = optimizer->match_header;
    return request;
}

static numd_status learn(numd_optimizer *optimizer, nd_request request)
{
    nd_json json = {0};
    nd_reply_head head = {0};
    request.json = &json;
    request.head = &head;
    numd_status status = nd_request_send(optimizer->client, &request);
    if (!status) status = nd_reply_integer(json.root, "step", &optimizer->steps);
    snprintf(optimizer->instance_header, sizeof optimizer->instance_header, "X-Numd-Instance: %s",
             head.instance);
    snprintf(optimizer->match_header, sizeof optimizer->match_header, "If-Match: %s", head.etag);
    nd_json_free(&json);
    return status;
}

numd_status nd_optimizer_open(numd_client *client, const char *name, nd_request request,
                              numd_optimizer **out)
{
    numd_optimizer *optimizer = malloc(sizeof *optimizer);
    if (optimizer) *optimizer = (numd_optimizer){client, strdup(name)};
    if (!optimizer || !optimizer->name) {
        free(optimizer);
        nd_text_free(&request.target);
        return nd_error_no_memory();
    }
    const numd_status status = learn(optimizer, request);
    if (status)
        numd_optimizer_close(optimizer);
    else
        *out = optimizer;
    return status;
}

numd_status numd_optimizer_attach(numd_client *client, const char *name, numd_optimizer **out)
{
    ND_CLIENT_TRY(nd_optimizer_check(client, name, out));
    return nd_optimizer_open(client, name, nd_optimizer_request("GET", name, ""), out);
}

void numd_optimizer_close(numd_optimizer *optimizer)
{
    if (!optimizer) return;
    free(optimizer->name);
    free(optimizer);
}

int64_t numd_optimizer_steps(const numd_optimizer *optimizer)
{
    return optimizer ? optimizer->steps : 0;
}

numd_status numd_optimizer_describe(numd_optimizer *optimizer, numd_fact_visitor visit,
                                    void *context)
{
    ND_REQUIRE(optimizer);
    ND_REQUIRE(visit);
    return nd_request_facts(optimizer->client, nd_pinned_request(optimizer, "GET", ""), visit,
                            context);
}

numd_status numd_optimizer_delete(numd_optimizer *optimizer)
{
    ND_REQUIRE(optimizer);
    nd_request request = nd_pinned_request(optimizer, "DELETE", "");
    request.once = true; /* a repeat would report not_found */
    return nd_request_send(optimizer->client, &request);
}

static numd_status visit_optimizers(const cJSON *reply, numd_optimizer_visitor visit, void *context)
{
    const cJSON *list = cJSON_GetObjectItemCaseSensitive(reply, "optimizers");
    if (!list) return nd_error_raise(NUMD_BAD_REPLY, "the daemon's reply lists no optimizers");
    for (const cJSON *each = list->child; each; each = each->next) {
        const char *name = nd_reply_string(each, "name");
        const char *algorithm = nd_reply_string(each, "algorithm");
        if (!name || !algorithm)
            return nd_error_raise(NUMD_BAD_REPLY, "the daemon's reply describes no optimizer");
        int64_t steps = 0;
        ND_CLIENT_TRY(nd_reply_integer(each, "step", &steps));
        visit(context, name, algorithm, steps);
    }
    return NUMD_OK;
}

numd_status numd_optimizer_list(numd_client *client, numd_optimizer_visitor visit, void *context)
{
    ND_REQUIRE(client);
    ND_REQUIRE(visit);
    nd_json json = {0};
    numd_status status = nd_request_json(client, "/v1/optimizers", &json);
    if (!status) status = visit_optimizers(json.root, visit, context);
    nd_json_free(&json);
    return status;
}
