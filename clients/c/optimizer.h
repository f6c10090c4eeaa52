/* An optimizer's handle, and the requests that concern it. */
#pragma once

#include <string.h>

#include "clients/c/request.h"

struct numd_optimizer {
    numd_client *client;
    char *name;
    char instance_header[sizeof "X-Numd-Instance: " + sizeof(nd_reply_head){0}.instance];
    char match_header[sizeof "If-Match: " + sizeof(nd_reply_head){0}.etag];
    int64_t steps;
};

/* The daemon judges names. This refuses only what would make another request of it. */
static inline numd_status nd_optimizer_check(const numd_client *client, const char *name,
                                             numd_optimizer **out)
{
    ND_REQUIRE(out);
    *out = NULL;
    ND_REQUIRE(client);
    ND_REQUIRE(name);
    if (*name && !strchr(name, '/')) return NUMD_OK;
    return nd_error_raise(NUMD_INVALID, "an optimizer's name cannot be empty or hold a slash");
}

/* A request for /v1/optimizers/NAME and then suffix. */
nd_request nd_optimizer_request(const char *method, const char *name, const char *suffix);
/* The same, which only the instance of the daemon that gave the handle accepts; and if it is a
 * step, only the optimizer that did. */
nd_request nd_pinned_request(const numd_optimizer *optimizer, const char *method,
                             const char *suffix);

/* Sends a request whose reply describes the optimizer, and makes a handle of that reply. */
numd_status nd_optimizer_open(numd_client *client, const char *name, nd_request request,
                              numd_optimizer **out);
