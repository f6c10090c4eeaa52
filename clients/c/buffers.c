#include "clients/c/buffers.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "clients/c/request.h"

/* This is enough for the daemon to cancel a call. */
#define PARTING_SECONDS 2

numd_status nd_temporary_name(nd_temporary *temporary)
{
    uint64_t bits[2];
    if (getentropy(bits, sizeof bits))
        return nd_error_raise(NUMD_INVALID, "no random name for a temporary buffer: %s",
                              strerror(errno));
    snprintf(temporary->name, sizeof temporary->name, ".libnumd/%016" PRIx64 "%016" PRIx64, bits[0],
             bits[1]);
    return NUMD_OK;
}

void nd_temporary_discard(numd_client *client, nd_temporary *temporary)
{
    if (!temporary->name[0]) return;
    const nd_error before = *nd_last_error();
    nd_request request = nd_buffer_request("DELETE", temporary->name);
    /* A call that stores runs on after its caller has cancelled. The delete is queued behind it,
     * and gets its turn even if nobody waits for that. */
    if (before.status == NUMD_CANCELLED) request.patience = PARTING_SECONDS;
    nd_request_send(client, &request);
    nd_error_restore(&before);
    temporary->name[0] = '\0';
}

numd_status numd_delete(numd_client *client, const char *name)
{
    ND_CLIENT_TRY(nd_buffer_check(client, name));
    nd_request request = nd_buffer_request("DELETE", name);
    request.once = true; /* a repeat would report not_found */
    return nd_request_send(client, &request);
}

numd_status numd_describe(numd_client *client, const char *name, numd_tensor *out)
{
    ND_REQUIRE(out);
    *out = (numd_tensor){0};
    ND_CLIENT_TRY(nd_buffer_check(client, name));
    nd_json json = {0};
    nd_request request = nd_buffer_request("GET", name);
    nd_text_print(&request.target, "?view=info");
    request.json = &json;
    numd_status status = nd_request_send(client, &request);
    if (!status) status = nd_reply_buffer(json.root, out);
    nd_json_free(&json);
    return status;
}

static numd_status visit_buffers(const cJSON *reply, numd_buffer_visitor visit, void *context)
{
    const cJSON *list = cJSON_GetObjectItemCaseSensitive(reply, "buffers");
    if (!list) return nd_error_raise(NUMD_BAD_REPLY, "the daemon's reply lists no buffers");
    for (const cJSON *info = list->child; info; info = info->next) {
        numd_tensor description;
        ND_CLIENT_TRY(nd_reply_buffer(info, &description));
        visit(context, nd_reply_string(info, "name"), &description);
    }
    return NUMD_OK;
}

numd_status numd_list(numd_client *client, const char *prefix, numd_buffer_visitor visit,
                      void *context)
{
    ND_REQUIRE(client);
    ND_REQUIRE(visit);
    nd_json json = {0};
    nd_request request = {.method = "GET", .accept = ND_FORMAT_JSON, .json = &json};
    nd_text_print(&request.target, "/v1/buffers");
    if (prefix && *prefix) {
        nd_text_print(&request.target, "?prefix=");
        nd_target_escape(&request.target, prefix);
    }
    numd_status status = nd_request_send(client, &request);
    if (!status) status = visit_buffers(json.root, visit, context);
    nd_json_free(&json);
    return status;
}
